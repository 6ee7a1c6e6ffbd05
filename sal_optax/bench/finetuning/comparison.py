"""Selects points on validation data, and compares forgetting at equal gain on test data."""

import math
from collections.abc import Sequence

import numpy as np

from sal_optax.bench.runner import Result

OURS = "protect-outputs"
_MIN_RELATIVE_GAIN = 0.9


def _get_tuning_points(results: Sequence[Result], method: str) -> list[Result]:
    points = [x for x in results if x["method"] == method and "validation" in x]
    return [x for x in points if math.isfinite(x["validation"]["gain"])]


def get_best_adamw_point(results: Sequence[Result]) -> Result | None:
    return max(
        _get_tuning_points(results, "adamw"), key=lambda x: x["validation"]["gain"], default=None
    )


def get_default_point(results: Sequence[Result]) -> Result | None:
    """At the default strength, the rate that forgets least with 90% of AdamW's best gain."""
    adamw = get_best_adamw_point(results)
    threshold = _MIN_RELATIVE_GAIN * adamw["validation"]["gain"] if adamw else math.inf
    points = [x for x in _get_tuning_points(results, OURS) if x["strength"] == 1]
    return max(
        points,
        key=lambda x: (min(x["validation"]["gain"], threshold), -x["validation"]["forgetting"]),
        default=None,
    )


def get_bracket(results: Sequence[Result], method: str, gain: float) -> list[Result]:
    """Returns the method's Pareto points next to `gain`, or its nearest end if there is one."""
    frontier: list[Result] = []
    for point in sorted(
        _get_tuning_points(results, method), key=lambda x: -x["validation"]["gain"]
    ):
        if (
            not frontier
            or point["validation"]["forgetting"] < frontier[-1]["validation"]["forgetting"]
        ):
            frontier.append(point)
    above_count = sum(x["validation"]["gain"] >= gain for x in frontier)
    if above_count:
        return frontier[above_count - 1 : above_count + 1][::-1]
    # Of the points within 1% of the method's best gain, the one that forgets least.
    best = max((x["validation"]["gain"] for x in frontier), default=0)
    return [x for x in frontier if x["validation"]["gain"] >= best - 0.01 * abs(best)][-1:]


def interpolate_forgetting(points: Sequence[dict[str, float]], gain: float) -> float:
    """Interpolates the log of a divergence. Beyond the points, it takes the nearest one's."""
    gains, divergences = np.array(sorted((x["gain"], x["forgetting"]) for x in points)).T
    return float(np.exp(np.interp(gain, gains, np.log(np.maximum(divergences, 1e-9)))))


def rank_baselines(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Returns each baseline's bracket around our default's gain, the best baseline first."""
    if (default := get_default_point(results)) is None:
        return {}
    gain = default["validation"]["gain"]
    names = dict.fromkeys(x["method"] for x in results if x["method"] not in (OURS, "budget"))
    brackets = {name: points for name in names if (points := get_bracket(results, name, gain))}

    def get_sort_key(name: str) -> tuple[bool, float]:
        points = [x["validation"] for x in brackets[name]]
        return points[-1]["gain"] < _MIN_RELATIVE_GAIN * gain, interpolate_forgetting(points, gain)

    return {name: brackets[name] for name in sorted(brackets, key=get_sort_key)}


def get_leading_points(results: Sequence[Result]) -> list[Result]:
    """Returns the points that further seeds repeat: ours, AdamW's best, and the best baseline's."""
    points = [
        get_default_point(results),
        get_best_adamw_point(results),
        *next(iter(rank_baselines(results).values()), []),
    ]
    return [x for x in points if x is not None]


def get_test_metrics(results: Sequence[Result], point: Result) -> tuple[dict[str, float], int]:
    """Returns the mean test metrics of a point over its seeds, and their count."""
    keys = "method", "rate", "strength"
    runs = [x["test"] for x in results if all(x[key] == point[key] for key in keys)]
    return {name: float(np.mean([x[name] for x in runs])) for name in runs[0]}, len(runs)
