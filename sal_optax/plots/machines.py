"""Plots of `FieldReading` and `CascadeInfo`."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Rectangle

from sal_optax.cascade import CascadeInfo, PulseFate
from sal_optax.field import EmergenceField, FieldReading

__all__ = ["family_tree", "field_map"]


_FATE_STYLES = {  # color, marker, area
    PulseFate.SPLIT: ("tab:blue", "o", 45),
    PulseFate.SURVIVED: ("tab:cyan", "o", 45),
    PulseFate.MERGED: ("tab:green", ".", 25),
    PulseFate.PRUNED: ("0.55", ".", 25),
    PulseFate.EXPIRED: ("tab:orange", "v", 12),
    PulseFate.DIED: ("tab:red", "x", 25),
}


def field_map(
    readings: FieldReading | Sequence[FieldReading],
    field: EmergenceField | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plots novelty against coherence for each valid reading, colored by resonance.

    Args:
        readings: One reading, a list of them, or the stacked output of ``observe_batch``.
        field: If given, the region that meets its thresholds is shaded.
        ax: The axes to draw on. Defaults to a new figure.
    """
    stacked = _stack_records("readings", readings, FieldReading)
    ax = ax or plt.subplots(layout="constrained")[1]
    if field is not None:
        x, y = field.coherence_threshold, field.novelty_threshold
        ax.add_patch(Rectangle((x, y), 1 - x, 1 - y, color="0.92", label="thresholds met"))
    points = np.array([stacked.coherence, stacked.novelty])
    colors = stacked.resonance[stacked.valid]
    scatter = ax.scatter(*points[:, stacked.valid], c=colors, s=14, vmin=0, vmax=1, zorder=2)
    ax.scatter(
        *points[:, stacked.emergent], s=55, facecolor="none", edgecolor="r", label="emergent"
    )
    ax.figure.colorbar(scatter, ax=ax, label="resonance")
    ax.set(xlabel="coherence", ylabel="novelty", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    ax.legend(loc="best")
    return ax


def family_tree(info: CascadeInfo | Sequence[CascadeInfo], *, ax: Axes | None = None) -> Axes:
    """Plots each pulse's fitness by step, with a marker for its fate.

    Thick lines connect a survivor across steps. Thin lines connect parents to children.

    Args:
        info: The output of ``run``, or a list of outputs of ``step``, for one cascade.
        ax: The axes to draw on. Defaults to a new figure.
    """
    steps = _stack_records("info", info, CascadeInfo)
    ax = ax or plt.subplots(layout="constrained")[1]
    survivor_lines, child_lines = [], []
    for step, slot in np.argwhere(steps.fates[1:] != PulseFate.EMPTY):
        for lines, source_ids in ((survivor_lines, steps.ids), (child_lines, steps.parents)):
            source_slots = np.flatnonzero(steps.ids[step] == source_ids[step + 1, slot])
            if len(source_slots):
                start = (step, steps.fitness[step, source_slots[0]])
                lines.append([start, (step + 1, steps.fitness[step + 1, slot])])
                break
    ax.add_collection(LineCollection(child_lines, colors="0.8", linewidths=0.5, zorder=0))
    ax.add_collection(LineCollection(survivor_lines, colors="tab:blue", linewidths=1.5, zorder=1))
    for fate, (color, marker, area) in _FATE_STYLES.items():
        step, slot = np.nonzero(steps.fates == fate)
        if len(step):
            fitness, label = steps.fitness[step, slot], fate.name.lower()
            ax.scatter(step, fitness, area, color, marker=marker, label=label, zorder=area)
    ax.set(xlabel="step", ylabel="fitness")
    ax.locator_params(axis="x", integer=True)
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def _stack_records[Record: (FieldReading, CascadeInfo)](
    name: str, records: Record | Sequence[Record], record_type: type[Record]
) -> Record:
    """Concatenates single or stacked records into NumPy arrays with one leading axis."""
    record_list = [records] if isinstance(records, record_type) else list(records)
    if not record_list or not all(isinstance(record, record_type) for record in record_list):
        raise TypeError(f"`{name}` must be a {record_type.__name__} or a non-empty list of them.")
    if any(np.ndim(record[0]) > 1 for record in record_list):
        raise ValueError(f"`{name}` has more than one leading axis. Select one run of the batch.")
    columns = zip(*(_ensure_leading_axis(record) for record in record_list), strict=True)
    return record_type._make(np.concatenate(column) for column in columns)


def _ensure_leading_axis(record: FieldReading | CascadeInfo) -> list[np.ndarray]:
    is_single = np.ndim(record[0]) == 0
    return [np.asarray(column)[None] if is_single else np.asarray(column) for column in record]
