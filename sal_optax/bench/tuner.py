"""Hyperparameter search on a logarithmic grid. Higher scores are better, and NaN is worst."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

PLATEAU_TOLERANCE = 0.02  # scores within this fraction of the best form a plateau
MAX_PLATEAU_DECADES = 4
MAX_DECADES = 12
MAX_CLIMB_DECADES = 2


class SearchResult(NamedTuple):
    """The best variant and value, with every score that was evaluated."""

    variant: str
    value: float
    scores: dict[str, dict[float, float]]  # by variant, then by increasing value
    at_edge: bool  # the best value is at the limit of the search


def _replace_nonfinite(score: float) -> float:
    return score if math.isfinite(score) else -math.inf


class _LogGrid:
    """The scores of one variant, indexed by decades from `center`."""

    def __init__(self, score_fn: Callable[[list[float]], Sequence[float]], center: float) -> None:
        self.score_fn, self.center = score_fn, center
        self.scores: dict[float, float] = {}

    def get_value(self, decade: float) -> float:
        return self.center * 10.0**decade

    def evaluate(self, decades: Sequence[float]) -> None:
        scores = self.score_fn([self.get_value(decade) for decade in decades])
        self.scores.update(zip(decades, map(_replace_nonfinite, scores), strict=True))

    def get_best_decade(self) -> float:
        return max(self.scores, key=lambda decade: (self.scores[decade], -abs(decade)))

    def get_best_score(self) -> float:
        return max(self.scores.values())

    def find_open_direction(self) -> int:
        """Returns +1 or -1 for an edge that is on the best score's plateau, or else 0."""
        best = self.get_best_score()
        if best == -math.inf:  # every run diverged, so try smaller values
            return -(min(self.scores) > -MAX_DECADES)
        threshold = best - PLATEAU_TOLERANCE * abs(best)
        plateau = [decade for decade, score in self.scores.items() if score >= threshold]
        for direction, edge in ((1, max(self.scores)), (-1, min(self.scores))):
            width = direction * (edge - min(plateau, key=abs))
            if edge in plateau and width < MAX_PLATEAU_DECADES and abs(edge) < MAX_DECADES:
                return direction
        return 0

    def expand(self, point_count: int, batch_size: int) -> None:
        point_count = math.ceil(point_count / batch_size) * batch_size
        self.evaluate([float(index - point_count // 2) for index in range(point_count)])
        while direction := self.find_open_direction():
            edge = max(self.scores) if direction > 0 else min(self.scores)
            self.evaluate([edge + direction * (index + 1) for index in range(batch_size)])

    def refine(self, batch_size: int) -> None:
        count = max(1, batch_size // 2)
        offsets = np.arange(1, count + 1) / (count + 1)
        self.evaluate((self.get_best_decade() + np.concatenate([-offsets, offsets])).tolist())


def search_log_grid(
    score_fn: Callable[[str, Sequence[float]], Sequence[float]],
    centers: Mapping[str, float | None],
    point_count: int = 3,
    batch_size: int = 1,
) -> SearchResult:
    """Expands a grid of decades until the score falls on both sides, then refines the best point.

    Args:
        score_fn: Maps a variant's name and some values to their scores.
        centers: The first value of each variant. A variant with `None` is evaluated only at the
            best value of the others.
        point_count: The size of the initial grid.
        batch_size: `score_fn` receives multiples of this many values, to fill a `vmap`.
    """
    grids = {
        variant: _LogGrid(functools.partial(score_fn, variant), center)
        for variant, center in centers.items()
        if center is not None
    }
    for grid in grids.values():
        grid.expand(point_count, batch_size)
    best = max(grids.values(), key=_LogGrid.get_best_score)
    edges = min(best.scores), max(best.scores)
    at_edge = best.get_best_score() == -math.inf or best.get_best_decade() in edges
    best.refine(batch_size)
    best_value = best.get_value(best.get_best_decade())
    for variant in [variant for variant in centers if variant not in grids]:
        grids[variant] = _LogGrid(functools.partial(score_fn, variant), best_value)
        grids[variant].evaluate([0.0])

    scores = {
        variant: {grid.get_value(decade): grid.scores[decade] for decade in sorted(grid.scores)}
        for variant, grid in grids.items()
    }
    variant, best = max(grids.items(), key=lambda item: item[1].get_best_score())
    return SearchResult(variant, best.get_value(best.get_best_decade()), scores, at_edge)


def select_best(score_fn: Callable[[float], float], values: Sequence[float]) -> float:
    """Returns the first of `values` with the highest score. A single value is not evaluated."""
    if len(values) == 1:
        return values[0]
    return max(values, key=lambda value: _replace_nonfinite(score_fn(value)))


def climb_log_grid(score_fn: Callable[[float], float], center: float, start: float = 0) -> float:
    """Moves in half decades until both neighbours score lower. For expensive runs.

    Args:
        score_fn: Maps a value, rounded to two significant digits, to its score.
        center: The search stays within `MAX_CLIMB_DECADES` of this value.
        start: The first value, in decades from `center`.
    """
    score_fn, decade = functools.cache(score_fn), start
    while True:
        nearby = [d for d in (decade, decade - 0.5, decade + 0.5) if abs(d) <= MAX_CLIMB_DECADES]
        decades = {float(f"{center * 10**d:.2g}"): d for d in nearby}
        if decades[best := select_best(score_fn, list(decades))] == decade:
            return best
        decade = decades[best]
