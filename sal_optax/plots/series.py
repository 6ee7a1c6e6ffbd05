"""Reads one metric from a history of reports, and plots it by step."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

type History = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def plot_series(values: np.ndarray, name: str, ax: Axes | None, style: dict[str, Any]) -> Axes:
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.plot(values, **style)
    ax.set(xlabel="step", ylabel=name)
    return ax


def get_metric_series(history: History, metric_name: str, stage: str | None) -> np.ndarray:
    for key, value in stack_reports(history).items():
        stage_name, _, name = key.partition("/")
        if name == metric_name and stage in (None, stage_name):
            return to_step_array(value)
    raise ValueError(f"`history` has no `{stage or '<stage>'}/{metric_name}`. Is it in the chain?")


def stack_reports(history: History) -> Mapping[str, Any]:
    if isinstance(history, Mapping):
        return history
    if not history:
        raise ValueError("`history` is empty.")
    reports = jax.device_get(list(history))
    return {key: np.array([report[key] for report in reports]) for key in reports[0]}


def to_step_array(value: Any) -> np.ndarray:
    values = np.atleast_1d(value)
    if values.ndim > 1:
        raise ValueError(
            f"`history` must contain one run, but its metrics have shape {values.shape}. "
            "Select one with jax.tree.map(lambda x: x[0], history)."
        )
    return values
