"""Runs each method's grid, and compares the methods' forgetting at equal gain."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax

from sal_optax.bench.cache import hash_arrays
from sal_optax.bench.finetuning import methods
from sal_optax.bench.finetuning.comparison import OURS, get_leading_points
from sal_optax.bench.finetuning.scenarios import SCENARIOS
from sal_optax.bench.finetuning.training import train_weights
from sal_optax.bench.runner import Job, JobContext, Result
from sal_optax.bench.tuner import climb_log_grid

METHODS = {
    "adamw": methods.AdamW,
    OURS: methods.ProtectOutputs,
    "replay": methods.Replay,
    "l2": methods.L2,
    "lora": methods.LoRA,
    "osf": methods.OSF,
    "protect": methods.Protect,
    "budget": methods.Budget,
}
_CHECKPOINT_SHARES = (0.3,)  # in the weight average
_TUNING_SEEDS, _MAZE_SEED_COUNT = range(100, 104), 8


def make_curve_job(
    name: str,
    selected: Collection[str],
    seed_count: int | None,
    is_full: bool,
    directory: Path | None,
) -> Job:
    """The first seed runs the whole grid. The others repeat the points that validation selects."""
    scenario = SCENARIOS[name]
    size, grid = (
        (scenario.full_size, scenario.full_grid) if is_full else (scenario.size, scenario.grid)
    )

    def run(context: JobContext) -> Iterator[Result]:
        problem = scenario.make_problem(size, directory)
        digest = hash_arrays((problem.weights, problem.references, problem.sample_batches(0, 0)))
        get_method = functools.cache(lambda method: METHODS[method](problem))

        def train_and_evaluate(
            method: str, rate: float, strength: float, seed: int
        ) -> list[Result]:
            context.start_phase(
                f"{method} at {rate:g}, seed {seed}", size.step_count * len(problem.references)
            )
            weights = train_weights(
                get_method(method), rate, float(strength), seed, lambda _: context.advance()
            )
            variants: list[Any] = [(method, strength, weights)]
            if method == "adamw" and "replay" in grid:  # only the language models list it
                variants += [
                    ("average", x, optax.incremental_update(problem.weights, weights, x))
                    for x in _CHECKPOINT_SHARES
                ]
            splits: Any = ("test",) if seed else ("validation", "test")
            return [
                {"scenario": name, "method": label, "rate": rate, "strength": value, "seed": seed}
                | {split: problem.evaluate(variant, split) for split in splits}
                for label, value, variant in variants
            ]

        def run_points(
            points: Sequence[tuple[str, float, float]], seeds: Sequence[int]
        ) -> Iterator[Result]:
            for point, seed in itertools.product(points, seeds):
                compute = functools.partial(train_and_evaluate, *point, seed)
                for result in context.cache.get_or_compute((digest, size, point, seed), compute):
                    results.append(result)
                    yield result

        results: list[Result] = []
        points = [
            (method, float(f"{factor * scenario.learning_rate:.2g}"), strength)
            for method in grid
            if method in selected
            for factor, strength in grid[method]
        ]
        yield from run_points(points, [0])
        repeated = [
            ("adamw", x["rate"], 0)
            if x["method"] == "average"
            else (x["method"], x["rate"], x["strength"])
            for x in get_leading_points(results)
        ]
        yield from run_points(
            list(dict.fromkeys(repeated)), range(1, seed_count or scenario.seed_count)
        )
        # Each budget is what a fixed strength reached, so that the two can be compared.
        fixed = [x for x in results if x["method"] == OURS and x["strength"] != 1 and not x["seed"]]
        budgets = [
            ("budget", x["rate"], float(f"{x['validation']['sample_divergence']:.2g}"))
            for x in fixed
        ]
        yield from run_points(budgets if "budget" in selected else [], [0])

    return Job((name,), run)


def make_maze_job(selected: Collection[str], seed_count: int | None) -> Job:
    """Tunes each baseline on other seeds, and reports the success rate over eight."""

    def run(context: JobContext) -> Iterator[Result]:
        from sal_optax.bench.finetuning import mazes  # Jumanji is optional

        def compute_scores(name: str, strength: float, seeds: range) -> np.ndarray:
            train = functools.partial(mazes.train_on_mazes, name, float(strength))
            return np.array(
                [
                    context.cache.get_or_compute(
                        (name, strength, seed), lambda seed=seed: np.asarray(train(seed))
                    )
                    for seed in context.track(seeds, name)
                ]
            )

        for name, method in mazes.METHODS.items():
            if name not in selected:
                continue
            strength = 1.0
            if method.grid_center is not None:
                strength = climb_log_grid(
                    lambda x, name=name: compute_scores(name, x, _TUNING_SEEDS)[:, -1].mean(),
                    method.grid_center,
                )
            scores = compute_scores(name, strength, range(seed_count or _MAZE_SEED_COUNT))
            losses = np.einsum("stt->st", scores)[:, :-1] - scores[:, -1, :-1]
            yield {
                "scenario": "mazes",
                "method": name,
                "strength": None if name == "adamw" else strength,
                "final": scores[:, -1].mean(axis=1).tolist(),
                "lost": losses.mean(axis=1).tolist(),
            }

    return Job(("mazes",), run)
