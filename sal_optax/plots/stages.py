"""Plots of the stages' metrics."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from sal_optax.plots.series import (
    History,
    get_metric_series,
    plot_series,
    stack_reports,
    to_step_array,
)

__all__ = [
    "convergence_trace",
    "protection_by_layer",
    "rate_trace",
    "salience_trace",
    "spectrum_over_time",
]

_SPECTRUM_COLORS = {"protected": "tab:blue", "neutral": "0.8", "volatile": "tab:orange"}


def spectrum_over_time(
    history: History, *, stage: str = "stability_score", ax: Axes | None = None
) -> Axes:
    """Plots the percentages of protected, neutral and volatile elements as stacked areas.

    Args:
        history: The :func:`sal_optax.report` of each step, as a list or stacked by ``scan``.
        stage: The stage's name in the report.
        ax: The axes to draw on. Defaults to a new figure.
    """
    percentages = [
        get_metric_series(history, f"{category}_percent", stage) for category in _SPECTRUM_COLORS
    ]
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.stackplot(
        np.arange(len(percentages[0])),
        percentages,
        labels=list(_SPECTRUM_COLORS),
        colors=list(_SPECTRUM_COLORS.values()),
    )
    ax.set(xlabel="step", ylabel="entries (%)", ylim=(0, 100))
    ax.margins(x=0)
    ax.legend()
    return ax


def protection_by_layer(
    history: History, *, stage: str = "soft_protect", ax: Axes | None = None
) -> Axes:
    """Plots each parameter's last ``protection_rate``, the fraction of its update removed.

    Args:
        history: One :func:`sal_optax.report`, or one per step as a list or stacked by ``scan``.
        stage: The stage's name in the report.
        ax: The axes to draw on. Defaults to a new figure.
    """
    prefix, suffix = f"{stage}/", "/protection_rate"
    rates = {
        key.removeprefix(prefix).removesuffix(suffix): to_step_array(value)[-1]
        for key, value in stack_reports(history).items()
        if key.startswith(prefix) and key.endswith(suffix)
    }
    if not rates:
        raise ValueError(f"`history` has no protection rates of `{stage}`. Is it in the chain?")
    ax = ax or plt.subplots(figsize=(6.4, 1 + 0.25 * len(rates)), layout="constrained")[1]
    ax.barh(range(len(rates)), [100 * rate for rate in rates.values()])
    ax.set_yticks(range(len(rates)), list(rates), parse_math=False)
    ax.set(xlabel="update removed (%)", xlim=(0, 100), ylim=(len(rates) - 0.5, -0.5))
    return ax


def salience_trace(
    history: History, *, stage: str | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Plots salience S' by step.

    Args:
        history: The :func:`sal_optax.report` of each step, as a list or stacked by ``scan``.
        stage: The stage's name in the report. Defaults to the first that reports salience.
        ax: The axes to draw on. Defaults to a new figure.
        **style: Keyword arguments of ``Axes.plot``, such as ``label``.
    """
    return plot_series(get_metric_series(history, "salience", stage), "salience S'", ax, style)


def convergence_trace(
    history: History, *, stage: str = "s_controlled_lr", ax: Axes | None = None, **style: Any
) -> Axes:
    """Plots the convergence score S by step.

    Args:
        history: The :func:`sal_optax.report` of each step, as a list or stacked by ``scan``.
        stage: The stage's name in the report.
        ax: The axes to draw on. Defaults to a new figure.
        **style: Keyword arguments of ``Axes.plot``, such as ``label``.
    """
    return plot_series(get_metric_series(history, "convergence", stage), "convergence S", ax, style)


def rate_trace(
    history: History, *, stage: str = "s_controlled_lr", ax: Axes | None = None, **style: Any
) -> Axes:
    """Plots the learning rate multiplier by step, on a log scale.

    Args:
        history: The :func:`sal_optax.report` of each step, as a list or stacked by ``scan``.
        stage: The stage's name in the report.
        ax: The axes to draw on. Defaults to a new figure.
        **style: Keyword arguments of ``Axes.plot``, such as ``label``.
    """
    ax = plot_series(
        get_metric_series(history, "rate_multiplier", stage), "rate multiplier", ax, style
    )
    ax.set_yscale("log")
    return ax
