"""Reads each stored format of `ProtectState` into one representation, keyed by parameter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sal_optax._core.sharding import gather_to_host
from sal_optax._core.stored import (
    ArraysByPath,
    get_path_sort_key,
    select_by_parameter,
    select_subtree,
)
from sal_optax.detection import InputWatch
from sal_optax.detection.interface import init_detector_state
from sal_optax.layouts.views import MatrixView
from sal_optax.migration.schema import check_same_parameters
from sal_optax.protection.consolidated import convert_to_layer_axes, make_view
from sal_optax.protection.covariance import LowRankCovariance
from sal_optax.protection.groups import ParameterGroups
from sal_optax.protection.regularization import compute_reference_norm
from sal_optax.protection.sketch import CovarianceSketch
from sal_optax.protection.state import BoundaryStatus

# Applied in order, each to the start of a path. They never match inside a parameter's name.
_FORMAT_2_RENAMES = {
    "tally/(consolidation|detection|withdrawal)s": r"tally/\1_count",
    "tally/status": "tally/boundary_status",
    "tally/readings": "tally/detector_metrics",
    "tally": "counters",
    "durable/directions": "durable/input_factor",
    "durable/input_usage": "durable/input_diagonal",
    "durable/gradient_size": "durable/gradient_rms",
    "durable": "consolidated",
    "(running/(?:regime|trial))/age": r"\1/step_count",
    "(running/(?:regime|trial))/shock": r"\1/spike_norm",
    "(running/(?:regime|trial))/sums": r"\1/sketches",
    "running/regime": "running/task",
    "running/trial": "running/candidate_task",
    "running/recent_weights": "running/params_ema",
    "running/last_norm": "running/last_gradient_norm",
    "running": "accumulators",
    "detector/of_model": "detector/model_state",
    "detector/by_unit": "detector/layer_states",
    "cache/built_for": "cache/cached_strength",
}
_LEGACY_SKETCH_FIELDS = ("sketch", "row_usage", "mean_gradient")
_FORMAT_1_COVARIANCE_FIELDS = ("factor", "diagonal", "gradient_size")
# Of the default detector, whose later fields follow these in the flattened state.
_FORMAT_2_DETECTOR_SIZES = {"detector/model_state": 18, "detector/layer_states": 2178}
_SHARED_PATHS = re.compile(
    "phase|counters/.*|accumulators/(last_gradient_norm|(candidate_)?task/(step_count|spike_norm))"
    "|detector/model_state|cache/cached_strength|history/scalars"
)


class StoredParameter(NamedTuple):
    """The stored state of one parameter."""

    view: MatrixView
    anchor: Any
    params_ema: Any
    covariance: LowRankCovariance
    task: CovarianceSketch
    candidate_task: CovarianceSketch | None
    snapshots: LowRankCovariance | None  # Its part of `History.snapshots`.
    detector_rows: np.ndarray | None  # Its rows of `DetectorState.layer_states`.


class StoredProtectState(NamedTuple):
    """A stored state of `protect`, in any format."""

    parameters: dict[str, StoredParameter]
    shared: ArraysByPath  # The arrays that belong to no parameter, by their current paths.


def read_protect_state(arrays: ArraysByPath, parameter_names: Sequence[str]) -> StoredProtectState:
    """Reads a validated state. `parameter_names` are the current ones, in the order of the tree."""
    version = np.asarray(arrays["format_version"])
    if version.ndim:
        raise ValueError(
            f"`old` contains {len(version)} states of protect(), as from pmap or vmap. "
            "Pass one of them, as in jax.tree.map(lambda x: x[0], old)."
        )
    if version == 1:
        return _read_format_1(arrays, parameter_names)
    if version == 2:
        renamed = {_rename_format_2_path(path): array for path, array in arrays.items()}
        return _read_format_3(_extend_detector_state(renamed), _LEGACY_SKETCH_FIELDS)
    return _read_format_3(arrays, CovarianceSketch._fields)


def _rename_format_2_path(path: str) -> str:
    for pattern, replacement in _FORMAT_2_RENAMES.items():
        path = re.sub(f"^{pattern}(?=/|$)", replacement, path)
    return path


def _extend_detector_state(arrays: ArraysByPath) -> ArraysByPath:
    """Appends zeros for the fields that the default detector has gained since format 2."""
    sizes = _FORMAT_2_DETECTOR_SIZES
    if any(np.shape(arrays.get(path, ()))[-1:] != (size,) for path, size in sizes.items()):
        return arrays
    extended = dict(arrays)
    for path, initial in zip(
        sizes, jax.tree.leaves(init_detector_state(InputWatch(), 1)), strict=True
    ):
        stored = np.asarray(gather_to_host(arrays[path]))
        zeros = np.zeros((*stored.shape[:-1], np.shape(initial)[-1] - sizes[path]), stored.dtype)
        extended[path] = np.concatenate([stored, zeros], axis=-1)
    return extended


def _make_groups(
    anchors: ArraysByPath, roles: Mapping[str, Any], ranks: Mapping[str, int]
) -> ParameterGroups:
    views = (
        make_view(np.shape(anchor), np.asarray(roles[name]).tolist(), ranks[name] > 0)
        for name, anchor in anchors.items()
    )
    return ParameterGroups(tuple(anchors), tuple(views), max(1, *ranks.values()))


def _read_groups(
    arrays: ArraysByPath, prefix: str, fields: Sequence[str], groups: ParameterGroups
) -> list[list[Any]]:
    """Returns each group's `fields`, of which the first is absent at rank 0."""
    by_group = []
    for index, group in enumerate(groups):
        paths = [f"{prefix}/{index}/{field}" for field in fields]
        if missing := [path for path in paths[0 if group.rank else 1 :] if path not in arrays]:
            raise ValueError(f"Cannot read `old`: the field `{missing[0]}` is missing.")
        by_group.append(gather_to_host([arrays.get(path) for path in paths]))
    return by_group


def _read_sketches(
    arrays: ArraysByPath, prefix: str, fields: Sequence[str], groups: ParameterGroups
) -> dict[str, CovarianceSketch]:
    by_group = _read_groups(arrays, prefix, fields, groups)
    return groups.split([CovarianceSketch(*values) for values in by_group])


def _read_format_3(arrays: ArraysByPath, sketch_fields: Sequence[str]) -> StoredProtectState:
    anchors = select_by_parameter(arrays, "consolidated/anchor")
    params_ema = select_by_parameter(arrays, "accumulators/params_ema")
    fields = ("anchor", "input_factor", "input_diagonal", "gradient_rms", "axis_roles")
    required = [f"consolidated/{field}" for field in fields if field != "input_factor"]
    check_same_parameters(arrays, required + ["accumulators/params_ema"] * bool(params_ema))
    factors, diagonals, gradient_rms, roles = (
        gather_to_host(select_subtree(arrays, f"consolidated/{field}")) for field in fields[1:]
    )
    ranks = {name: factors[name].shape[-1] if name in factors else 0 for name in anchors}
    groups = _make_groups(anchors, roles, ranks)
    task, candidate = (
        _read_sketches(arrays, f"accumulators/{field}/sketches", sketch_fields, groups)
        for field in ("task", "candidate_task")
    )
    snapshots = {}
    if "history/scalars" in arrays:
        by_group = _read_groups(arrays, "history/snapshots", LowRankCovariance._fields, groups)
        snapshots = groups.split([LowRankCovariance(*values) for values in by_group])
    detector_rows = {}
    if "detector/layer_states" in arrays:
        ends = np.cumsum([groups.view_by_name[name].layer_count for name in sorted(anchors)])
        rows = np.split(np.asarray(arrays["detector/layer_states"]), ends[:-1])
        detector_rows = dict(zip(sorted(anchors), rows, strict=True))
    parameters = {
        name: StoredParameter(
            view=view,
            anchor=anchors[name],
            params_ema=params_ema.get(name),
            covariance=convert_to_layer_axes(
                view, LowRankCovariance(factors.get(name), diagonals[name], gradient_rms[name])
            ),
            task=task[name],
            candidate_task=candidate[name],
            snapshots=snapshots.get(name),
            detector_rows=detector_rows.get(name),
        )
        for name, view in groups.view_by_name.items()
    }
    shared = {path: array for path, array in arrays.items() if _SHARED_PATHS.fullmatch(path)}
    return StoredProtectState(parameters, shared)


def _restore_tree_order(stored_names: Sequence[str], current_names: Sequence[str]) -> list[str]:
    """Format 1 depends on the order of the tree's leaves, which a checkpoint does not store."""
    ordered = [name for name in current_names if name in stored_names]
    for removed in sorted(set(stored_names) - set(ordered), key=get_path_sort_key):
        key = get_path_sort_key(removed)
        successors = (index for index, name in enumerate(ordered) if get_path_sort_key(name) > key)
        ordered.insert(next(successors, len(ordered)), removed)
    return ordered


def _read_format_1(arrays: ArraysByPath, parameter_names: Sequence[str]) -> StoredProtectState:
    check_same_parameters(arrays, ("anchor", "recent_weights"))
    anchors, params_ema = (select_by_parameter(arrays, x) for x in ("anchor", "recent_weights"))
    names = _restore_tree_order(list(anchors), parameter_names)
    # Its groups order their parameters by index, so the indices serve as names.
    keys = {name: f"{index:09}" for index, name in enumerate(names)}
    groups = _make_groups(
        {keys[name]: anchors[name] for name in names},
        dict(zip(keys.values(), np.asarray(arrays["axis_roles"]), strict=True)),
        dict(zip(keys.values(), np.asarray(arrays["weight_rank"]).tolist(), strict=True)),
    )
    stored_shapes = [np.shape(arrays.get(f"memories/{i}/diagonal", ())) for i in range(len(groups))]
    if stored_shapes != [(group.layer_count, group.input_size) for group in groups]:
        raise ValueError(
            "`old` has format 1, which requires the leaves of `params` in the order in which they "
            "were saved. Carry it over to the old model first, and from there to the new one."
        )
    by_group = _read_groups(arrays, "memories", _FORMAT_1_COVARIANCE_FIELDS, groups)
    covariances = [LowRankCovariance(*values) for values in by_group]
    covariance = groups.split(covariances)
    task = _read_sketches(arrays, "regimes", _LEGACY_SKETCH_FIELDS, groups)
    views = groups.view_by_name
    parameters = {
        name: StoredParameter(
            views[key], anchors[name], params_ema[name], covariance[key], task[key], *[None] * 3
        )
        for name, key in keys.items()
    }
    # It stored the penalty scale, (spike_norm / (5 reference_norm)) ** 1.25.
    scale = float(arrays["shock/boost"])
    reference_norm = float(compute_reference_norm(groups, covariances))
    has_boundary = int(arrays["consolidations"]) > 0
    shared = {
        "phase": arrays["phase"],
        "counters/consolidation_count": arrays["consolidations"],
        "counters/detection_count": arrays["detections"],
        "counters/boundary_status": (
            BoundaryStatus.CONFIRMED if has_boundary else BoundaryStatus.FIRST
        ),
        "accumulators/task/step_count": arrays["regime_steps"],
        "accumulators/task/spike_norm": 5 * reference_norm * scale**0.8 if scale > 1 else 0.0,
        "cache/cached_strength": arrays["shield_strength"],
    }
    return StoredProtectState(parameters, shared)
