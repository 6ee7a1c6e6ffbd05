"""Plots of what `protect` and `protect_outputs` do during a run."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from sal_optax.plots.series import History, get_metric_series, plot_series

__all__ = ["divergence_trace", "protection_trace"]

_EFFECT_LABELS = {
    "drift": "drift in protected directions",
    "removed_fraction": "fraction of the gradient removed",
    "penalty_ratio": "penalty / remaining gradient",
}
_EVENT_STYLES: dict[str, Any] = {
    "consolidations": ("0.5", "solid"),
    "releases": ("tab:red", "dotted"),
}


def protection_trace(history: History, *, stage: str = "protect", ax: Axes | None = None) -> Axes:
    """Plots the effects of :func:`sal_optax.protect` by step, with each boundary and release.

    Args:
        history: The :func:`sal_optax.report` of each step, as a list or stacked by ``scan``.
        stage: The stage's name in the report.
        ax: The axes to draw on. Defaults to a new figure.
    """
    series = {x: get_metric_series(history, x, stage) for x in _EFFECT_LABELS | _EVENT_STYLES}
    ax = ax or plt.subplots(layout="constrained")[1]
    for name, label in _EFFECT_LABELS.items():
        ax.plot(series[name], label=label)
    for name, (color, style) in _EVENT_STYLES.items():
        steps = np.flatnonzero(np.diff(series[name])) + 1
        ax.vlines(steps, 0, 1, color, style, label=name, transform=ax.get_xaxis_transform())
    ax.set_yscale("symlog", linthresh=1e-3)  # Every effect is 0 before the first boundary.
    ax.set(xlabel="step", ylabel="ratio", ylim=(0, None))
    ax.legend()
    return ax


def divergence_trace(
    history: History, *, stage: str = "protect_outputs", ax: Axes | None = None, **style: Any
) -> Axes:
    """Plots the held-out divergence of :func:`sal_optax.protect_outputs` by step.

    Args:
        history: The :func:`sal_optax.report` of each step, as a list or stacked by ``scan``.
        stage: The stage's name in the report.
        ax: The axes to draw on. Defaults to a new figure.
        **style: Keyword arguments of ``Axes.plot``, such as ``label``.
    """
    series = get_metric_series(history, "divergence", stage)
    return plot_series(series, "held-out divergence", ax, style)
