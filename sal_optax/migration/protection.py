"""Fills a new `ProtectState` with the stored state of each of its parameters."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from sal_optax._core.sharding import call_with_output_sharding, gather_to_host
from sal_optax._core.stored import ArraysByPath, check_not_shrunk, copy_into, normalize_path
from sal_optax._core.trees import format_path, unbox_tree, unflatten_like
from sal_optax.curvature import lowrank
from sal_optax.detection.interface import DetectorState
from sal_optax.layouts.views import MatrixView
from sal_optax.migration.formats import StoredParameter
from sal_optax.protection.consolidated import (
    ConsolidatedState,
    convert_to_layer_axes,
    convert_to_parameter_axes,
    get_axis_roles,
    get_broadcast_shape,
    infer_groups,
)
from sal_optax.protection.groups import ParameterGroups
from sal_optax.protection.history import SNAPSHOT_COUNT, PackedHistory
from sal_optax.protection.projection import INVALID_STRENGTH, ProjectionCache, rebuild_projections
from sal_optax.protection.settings import Settings
from sal_optax.protection.sketch import CovarianceSketch, TaskStatistics
from sal_optax.protection.state import ProtectState, replace_parameter_copies

# An eager call would compile its loop again for every parameter.
_compute_nystrom_factors = jax.jit(lowrank.compute_nystrom_factors)


def migrate_protect_state(
    initial_state: ProtectState, parameters: Mapping[str, StoredParameter], shared: ArraysByPath
) -> Any:
    """Returns `initial_state`, filled with the fields of a `StoredProtectState`."""
    template: ProtectState = unbox_tree(initial_state)
    roles = jax.device_get(template.consolidated.axis_roles)
    groups = infer_groups(template.consolidated, roles=roles)
    stored = {
        name: parameters[key]
        for name in groups.names
        if (key := normalize_path(name)) in parameters
    }
    _check_views(groups, {name: parameter.view for name, parameter in stored.items()})

    def get_stored(field: str) -> dict[str, Any]:
        values = {name: getattr(parameter, field) for name, parameter in stored.items()}
        return {name: value for name, value in values.items() if value is not None}

    def fill_task(task: TaskStatistics, field: str) -> TaskStatistics:
        sketches = groups.split(task.sketches) | {
            name: _resize_sketch(groups, name, stored[name].view, sketch)
            for name, sketch in get_stored(field).items()
        }
        return task._replace(sketches=tuple(groups.concatenate(sketches)))

    def fill_history(history: PackedHistory) -> PackedHistory:
        if history.scalars is None:
            return history
        snapshots = groups.split(history.snapshots) | {
            name: _resize_snapshots(groups, name, stored[name].view, value)
            for name, value in get_stored("snapshots").items()
        }
        return history._replace(snapshots=tuple(groups.concatenate(snapshots)))

    def fill_copy(tree: Any, field: str) -> Any:
        if tree is None:
            return None
        leaves = groups.key_by_name(tree)
        leaves |= {name: copy_into(leaves[name], x) for name, x in get_stored(field).items()}
        return unflatten_like(tree, list(leaves.values()))

    # The statistics are small enough to edit on the host. The parameter copies stay sharded.
    statistics_template = replace_parameter_copies(template, None, None)
    statistics: ProtectState = jax.tree.map_with_path(
        lambda path, x: _select_if_same_shape(shared.get(format_path(path)), x),
        gather_to_host(statistics_template),
    )
    consolidated, accumulators = statistics.consolidated, statistics.accumulators
    covariances = groups.split(consolidated.get_covariances(groups)) | {
        name: _resize_statistics(groups, name, stored[name].view, covariance)
        for name, covariance in get_stored("covariance").items()
    }
    statistics = statistics._replace(
        consolidated=consolidated.replace_covariances(groups, groups.concatenate(covariances)),
        accumulators=accumulators._replace(
            task=fill_task(accumulators.task, "task"),
            candidate_task=fill_task(accumulators.candidate_task, "candidate_task"),
        ),
        detector=_fill_detector_state(groups, statistics.detector, get_stored("detector_rows")),
        history=fill_history(statistics.history),
    )
    state = replace_parameter_copies(
        jax.tree.map(copy_into, statistics_template, statistics),
        fill_copy(template.consolidated.anchor, "anchor"),
        fill_copy(template.accumulators.params_ema, "params_ema"),
    )
    # This cache only serves reports. The next update knows the settings, and rebuilds it.
    cache = _build_default_cache(groups, state.cache, state.consolidated)
    cache = cache._replace(cached_strength=INVALID_STRENGTH)
    state = state._replace(cache=jax.tree.map(copy_into, template.cache, cache))
    return unflatten_like(initial_state, jax.tree.leaves(state))


@functools.partial(jax.jit, static_argnums=0)
def _build_default_cache(
    groups: ParameterGroups, cache: ProjectionCache, consolidated: ConsolidatedState
) -> ProjectionCache:
    rebuild = functools.partial(rebuild_projections, groups, Settings())
    strength = abs(cache.cached_strength)
    return call_with_output_sharding(cache, rebuild, cache, consolidated, strength)


def _select_if_same_shape(stored: Any, initial: np.ndarray) -> np.ndarray:
    is_compatible = stored is not None and np.shape(stored) == initial.shape
    return np.asarray(stored) if is_compatible else initial


def _has_same_layout(old: MatrixView, new: MatrixView) -> bool:
    is_nontrivial = np.array(old.shape, int) > 1
    old_roles, new_roles = (get_axis_roles(x)[: len(old.shape)][is_nontrivial] for x in (old, new))
    has_same_kind = old.input_size == 1 or old.layout.kind == new.layout.kind
    return np.array_equal(old_roles, new_roles) and has_same_kind


def _check_views(groups: ParameterGroups, old_views: Mapping[str, MatrixView]) -> None:
    views = groups.view_by_name
    for name, view in old_views.items():
        check_not_shrunk(name, view.shape, views[name].shape)
    if changed := [
        name for name, old in old_views.items() if not _has_same_layout(old, views[name])
    ]:
        entries = "".join(f"  {name!r}: sal.{old_views[name].layout},\n" for name in changed)
        raise ValueError(
            f"`{changed[0]}` has another layout in `old`. To keep the stored layouts, pass these "
            f"entries as `dimension_numbers`:\n{entries}"
            f"If they were wrong, pass dropped={changed} and call sal.calibrate."
        )


def _resize_statistics(
    groups: ParameterGroups, name: str, old_view: MatrixView, arrays: Any
) -> Any:
    """Zero-pads a covariance or a sketch for new rows and layers, and adjusts its rank."""
    view, rank = groups.view_by_name[name], groups.get_rank(name)
    factor, diagonal, gradient_rms = convert_to_parameter_axes(old_view, arrays)
    batch_axes = view.layout.batch_axes
    row_axes = batch_axes + view.layout.input_axes

    def pad_array(array: np.ndarray, axes: tuple[int, ...], *trailing_shape: int) -> np.ndarray:
        shape = get_broadcast_shape(view, axes) + trailing_shape
        padding = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
        return np.pad(array, padding) if shape else array

    if rank:  # A parameter that had a single input row stored only the diagonal.
        factor = np.sqrt(diagonal)[..., None] if factor is None else factor[..., :rank]
        factor = pad_array(factor, row_axes, rank)
    padded = factor, pad_array(diagonal, row_axes), pad_array(gradient_rms, batch_axes)
    return convert_to_layer_axes(view, type(arrays)(*padded))


def _resize_snapshots(
    groups: ParameterGroups, name: str, old_view: MatrixView, snapshots: Any
) -> Any:
    resized = [
        _resize_statistics(groups, name, old_view, jax.tree.map(lambda x, i=i: x[:, i], snapshots))
        for i in range(SNAPSHOT_COUNT)
    ]
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *resized)


def _resize_sketch(
    groups: ParameterGroups, name: str, old_view: MatrixView, sketch: CovarianceSketch
) -> CovarianceSketch:
    """CΩ is valid only for its own Ω, so a new shape is computed from the Nyström factor."""
    shape = groups.view_by_name[name].input_size, groups.get_rank(name)
    if not shape[1] or (sketch.product is not None and sketch.product.shape[1:] == shape):
        return _resize_statistics(groups, name, old_view, sketch)
    if sketch.product is not None:
        (factor,) = _compute_nystrom_factors([sketch.product])
        vectors, singular_values, _ = np.linalg.svd(np.nan_to_num(factor), full_matrices=False)
        sketch = sketch._replace(product=vectors * singular_values[:, None])
    factor, diagonal, gradient_rms = _resize_statistics(groups, name, old_view, sketch)
    product = factor @ (factor.mT @ np.asarray(lowrank.make_test_matrix(*shape)))
    return CovarianceSketch(product, diagonal, gradient_rms)


def _fill_detector_state(
    groups: ParameterGroups, state: Any, stored_rows: Mapping[str, np.ndarray]
) -> DetectorState:
    """Keeps the detector's statistics, so that it detects a task change at the migration."""
    if state.layer_states is None:
        return state
    layer_states, start = np.array(state.layer_states), 0
    for name in sorted(groups.names):
        rows = stored_rows.get(name)
        if rows is not None and rows.shape[1] == layer_states.shape[1]:
            layer_states[start : start + len(rows)] = rows
        start += groups.view_by_name[name].layer_count
    return state._replace(layer_states=layer_states)
