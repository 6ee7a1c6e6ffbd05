"""Each task's score over time, with one panel per method."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sal_optax.bench.report.tables import group_results
from sal_optax.bench.runner import Result

MAX_COLUMNS = 4


def _draw_curves(axes: Axes, result: Result) -> None:
    lengths, steps = result["lengths"], np.array(result["curve_steps"])
    starts = np.cumsum([0, *lengths]).tolist()
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(lengths)))
    for task, scores in result["curves"].items():
        task = int(task)
        is_started = steps >= (0 if result["method"] == "joint" else starts[task])
        axes.plot(
            steps[is_started],
            np.array(scores, float)[is_started],
            color=colours[task],
            label=f"task {task + 1}",
        )
    if len(lengths) <= 20:
        for boundary in starts[1:-1]:
            axes.axvline(boundary, color="0.85", linewidth=1, zorder=0, label="true change")
    if detections := result.get("detections", [[]])[0]:
        axes.plot(
            detections,
            np.full(len(detections), 0.03),
            "^",
            color="crimson",
            transform=axes.get_xaxis_transform(),
            label="detected change",
        )
    name = result["method"]
    if result["strength"] is not None:
        name += f" ({result['form']} {result['strength']:.3g})".replace("( ", "(")
    axes.set_title(f"{name}: {result['score']:.{result['digits']}f}", fontsize=10)
    axes.set_xlabel("step")
    axes.set_xlim(0, starts[-1])
    axes.spines[["top", "right"]].set_visible(False)


def save_chart(path: Path, results: Sequence[Result]) -> None:
    """Plots the first seed's curves. Titles give the mean final score of all seeds."""
    groups = group_results(results, "stream")
    columns = min(MAX_COLUMNS, max(map(len, groups.values())))
    rows = [-(-len(group) // columns) for group in groups.values()]
    size = (3.3 * columns + 1.8, 3.2 * sum(rows) + 0.3)
    figure = Figure(figsize=size, layout="constrained")
    subfigures = figure.subfigures(len(groups), squeeze=False, height_ratios=rows).ravel()
    for subfigure, height, (name, group) in zip(subfigures, rows, groups.items(), strict=True):
        grid = subfigure.subplots(height, columns, sharey=True, squeeze=False)
        subfigure.suptitle(f"{name}, {group[0]['recipe']['model']}", fontweight="bold")
        legend = {}
        for axes, result in zip(grid.flat, group, strict=False):
            _draw_curves(axes, result)
            handles, labels = axes.get_legend_handles_labels()
            legend.update(zip(labels, handles, strict=True))
        for axes in grid.flat[len(group) :]:
            axes.remove()
        for axes in grid[:, 0]:
            axes.set_ylabel(group[0]["metric"])
        subfigure.legend(
            legend.values(), legend, loc="outside right center", frameon=False, fontsize=9
        )
    figure.savefig(path, dpi=120)
