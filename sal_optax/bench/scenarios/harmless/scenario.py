"""A scenario, its tolerance, and the job that compares it with and without a transformation."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import sal_optax as sal
from sal_optax.bench.data.samplers import DataSources
from sal_optax.bench.runner import Job, JobContext, Result
from sal_optax.bench.training.supervised import SupervisedRun
from sal_optax.bench.training.transforms import IDENTITY, Outcome, TransformSpec, get_report


class Metric(NamedTuple):
    """What a score measures, and how much worse it may get."""

    name: str
    sign: int  # +1 where a higher score is better
    digits: int
    limit: float
    relative: bool  # the limit is a percentage of the reference score

    def compute_difference(self, reference: float, score: float) -> float:
        """Returns the improvement over `reference` in the unit of `limit`. Negative is worse."""
        gain = self.sign * (score - reference)
        return 100 * gain / max(abs(reference), 1e-30) if self.relative else gain

    def exceeds_limit(self, reference: float, score: float) -> bool:
        """Returns whether `score` is worse than the limit allows, or is NaN."""
        return not self.compute_difference(reference, score) >= -self.limit


ACCURACY = Metric("accuracy, %", 1, 2, 0.5, relative=False)
LOSS = Metric("loss", -1, 4, 3, relative=True)
RETURN = Metric("return", 1, 0, 15, relative=True)
ONLINE_ERROR = Metric("online error", -1, 3, 20, relative=True)


class Scenario(NamedTuple):
    """One training run that a transformation must not make worse."""

    description: str
    train: Callable[[TransformSpec, int, DataSources], Outcome]  # takes the seed
    metric: Metric = ACCURACY
    seed_count: int = 3
    held_out: bool = False  # excluded from tuning the defaults


def make_job(
    name: str,
    scenario: Scenario,
    seeds: Sequence[int],
    sources: DataSources,
    method: str = "protect",
    settings: Mapping[str, Any] | None = None,
) -> Job:
    """Loads the scenario's data, and returns a job that compares `method` on the same seeds."""
    train, metric, settings = scenario.train, scenario.metric, dict(settings or {})
    runs = [train, train.pretraining] if isinstance(train, SupervisedRun) else []
    digests = [sources.hash_data(run.sampler) for run in runs if run]
    spec, reference = TransformSpec(getattr(sal, method), tuple(settings.items())), IDENTITY
    # Calibration is meant to cost accuracy on the new task, so only detection is under test.
    if is_calibrated := method == "protect" and bool(runs and runs[1]):
        reference = spec._replace(settings=tuple((settings | {"detect": False}).items()))

    def train_seed(spec: TransformSpec, seed: int) -> dict[str, float]:
        score, opt_state = train(spec, seed, sources)
        report = get_report(opt_state)
        keys = [key for key in ("detections", "withdrawals") if f"protect/{key}" in report]
        return {"score": score} | {key: float(report[f"protect/{key}"]) for key in keys}

    def run_job(context: JobContext) -> Iterator[Result]:
        def train_seeds(spec: TransformSpec, description: str) -> list[dict[str, float]]:
            key = name, spec.factory.__name__, spec.settings, digests
            return [
                context.cache.get_or_compute((key, seed), functools.partial(train_seed, spec, seed))
                for seed in context.track(seeds, description)
            ]

        alone, treated = train_seeds(reference, "alone"), train_seeds(spec, method)
        means = {key: float(np.mean([run[key] for run in treated])) for key in treated[0]}
        reference_mean = float(np.mean([run["score"] for run in alone]))
        yield {
            "kind": name,
            "method": method,
            "held_out": scenario.held_out,
            "calibrated": is_calibrated,
            "metric": metric._asdict(),
            "alone": reference_mean,
            method: means["score"],
            "difference": metric.compute_difference(reference_mean, means["score"]),
            "harmed": metric.exceeds_limit(reference_mean, means["score"]),
            "detections": means.get("detections"),
            "withdrawals": means.get("withdrawals"),
            "seeds": list(seeds),
            "scores_alone": [run["score"] for run in alone],
            f"scores_{method}": [run["score"] for run in treated],
        }

    return Job((name,), run_job)
