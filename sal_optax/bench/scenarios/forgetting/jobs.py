"""Tunes a method on a stream, trains every seed and summarizes the runs."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from sal_optax.bench.cache import hash_arrays
from sal_optax.bench.data.streams import Stream
from sal_optax.bench.runner import Job, JobContext, Result
from sal_optax.bench.scenarios.forgetting.experiments import Experiment
from sal_optax.bench.training.continual import MAX_SCAN_LENGTH, RunResult, train_on_stream
from sal_optax.bench.training.methods import METHODS
from sal_optax.bench.tuner import search_log_grid

TUNING_SEED = 2**31 - 1
MAX_DETECTION_DELAY = 200  # steps


def make_job(
    experiment: Experiment,
    name: str,
    seeds: Sequence[int] = (0, 1, 2),
    *,
    strengths: Sequence[tuple[str, float]] = (),
    grid_size: int = 3,
    vmap_size: int | None = None,
    max_scan_length: int = MAX_SCAN_LENGTH,
) -> Job:
    """Returns the job of one method on one stream, with one result per strength.

    Args:
        experiment: The stream and its training config.
        name: A key of `METHODS`.
        seeds: The reported seeds.
        strengths: (variant, strength) pairs to run. Without them a baseline is tuned.
        grid_size: The number of decades that tuning evaluates first.
        vmap_size: How many runs of a baseline share a `vmap`. The default suits the device.
        max_scan_length: The maximum number of steps in one compiled call.
    """
    method, (_, config, lengths, test_stream, _) = METHODS[name], experiment
    sign = test_stream.objective.sign
    size = vmap_size or (9 if config.model.startswith("mlp") else 3)
    # Our transformations use conds, and a vmap would run both branches for every element.
    if not method.is_tuned or (vmap_size is None and jax.default_backend() == "cpu"):
        size = 1

    def train_trials(
        context: JobContext, stream: Stream, variant: str, trials: list, is_tuning: bool
    ) -> list[RunResult]:
        groups = list(itertools.batched(trials, size, strict=False))
        context.start_phase("tuning" if is_tuning else "training", len(groups) * sum(lengths))
        key, runs = (name, variant, config, lengths, stream.objective.name, hash_arrays(stream)), []
        for index, group in enumerate(groups):
            padded = list(group + group[-1:] * (size - len(group)))  # another size would recompile
            options = {
                "record_curves": index == 0 and not is_tuning,
                "max_scan_length": max_scan_length,
            }
            arguments = method.get_variants()[variant], config, stream, lengths, padded
            train = functools.partial(
                train_on_stream, *arguments, on_steps=context.advance, **options
            )
            runs += context.cache.get_or_compute((key, padded, options), train)[: len(group)]
        return runs

    def run_job(context: JobContext) -> Iterator[Result]:
        def score_strengths(variant: str, values: Sequence[float]) -> list[float]:
            trials = [(TUNING_SEED, value) for value in values]
            runs = train_trials(context, experiment.get_validation_stream(), variant, trials, True)
            return [sign * float(run.final_scores.mean()) for run in runs]

        choices, tuning = strengths or [(method.variant, method.strength)], {}
        if method.is_tuned and not strengths:
            centers = {key: variant.strength for key, variant in method.get_variants().items()}
            best = search_log_grid(score_strengths, centers, grid_size, size)
            grid = {k: [[x, sign * y] for x, y in v.items()] for k, v in best.scores.items()}
            choices, tuning = [(best.variant, best.value)], {"grid": grid, "at_edge": best.at_edge}
        for variant, strength in choices:
            trials = [(seed, strength or 0) for seed in seeds]
            runs = train_trials(context, test_stream, variant, trials, False)
            settings = {"form": variant, "strength": strength, "seeds": list(seeds), "lanes": size}
            yield summarize_runs(experiment, name, runs) | tuning | settings

    return Job((experiment.name, name), run_job)


def count_detection_errors(
    detection_steps: Sequence[int], task_lengths: Sequence[int], blur: float = 0.0
) -> tuple[int, int]:
    """Returns the number of missed boundaries and of false detections."""
    unmatched, missed_count = list(detection_steps), 0
    neighbours = zip(np.cumsum(task_lengths), task_lengths, task_lengths[1:], strict=False)
    for boundary, previous_length, next_length in neighbours:
        first = boundary - blur * previous_length
        last = boundary + min(blur * next_length + MAX_DETECTION_DELAY, next_length - 1)
        if matches := [step for step in unmatched if first <= step <= last]:
            unmatched.remove(matches[0])
        else:
            missed_count += 1
    return missed_count, len(unmatched)


def summarize_runs(experiment: Experiment, name: str, runs: Sequence[RunResult]) -> Result:
    """Returns one method's metrics on one stream, averaged over seeds."""
    objective, method, lengths = experiment.stream.objective, METHODS[name], experiment.task_lengths
    final = np.array([run.final_scores for run in runs], float)
    learned = np.array([run.task_end_scores for run in runs], float)
    forgetting = objective.sign * (learned - final)[:, :-1]
    result = {
        "stream": experiment.name,
        "method": name,
        "told": method.needs_boundaries or method.adds_reference,
        "metric": objective.name,
        "sign": objective.sign,
        "digits": objective.digits,
        "score": final.mean(),
        "spread": final.mean(1).std(ddof=1) if len(runs) > 1 else None,
        "forgetting": forgetting.mean() if forgetting.size and not method.is_joint else None,
        "just_learned": None if method.is_joint else learned.mean(),
        "newest": final[:, -1].mean(),
        "step_ms": np.mean([run.step_ms for run in runs]),
        "score_by_seed": final.mean(1).tolist(),
        "final_by_task": final.mean(0).tolist(),
        "just_learned_by_task": learned.mean(0).tolist(),
        "lengths": lengths,
        "recipe": dataclasses.asdict(experiment.config),
        "curve_steps": runs[0].curve_steps,
        "curves": runs[0].curves,
    }
    if method.detects_boundaries:
        blur, detections = float(experiment.stream.blur), [run.detection_steps for run in runs]
        errors = [count_detection_errors(steps, lengths, blur) for steps in detections]
        result["missed"], result["false"] = np.mean(errors, 0).tolist()
        result["detections"] = detections
    return result


def add_relative_metrics(results: Sequence[Result]) -> list[Result]:
    """Adds the gap to joint training, and the percentage of Adam's gap that is closed."""
    scores = {(result["stream"], result["method"]): result["score"] for result in results}

    def compare(result: Result) -> Result:
        sign, score = result["sign"], result["score"]
        joint, adam = (scores.get((result["stream"], name)) for name in ("joint", "adam"))
        gap = 0 if joint is None or adam is None else sign * (joint - adam)
        has_gap = gap > 0 and len(result["lengths"]) > 1
        return result | {
            "shortfall": None if joint is None else sign * (joint - score),
            "gap_closed": 100 * sign * (score - adam) / gap if has_gap else None,
        }

    return list(map(compare, results))
