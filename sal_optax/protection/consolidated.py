"""The part of the state that every later release can read: each parameter's anchor and H."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.trees import check_same_shapes, get_parameter_names
from sal_optax.layouts import Layout
from sal_optax.layouts.views import MatrixView
from sal_optax.protection.anchors import AnchorPolicy
from sal_optax.protection.covariance import LowRankCovariance
from sal_optax.protection.groups import ParameterGroups

OUTPUT_AXIS, BATCH_AXIS, INPUT_AXIS = range(3)
CARRY_OVER_HINT = (
    "To move a state to another model or other settings, use sal.carry_over(tx, params, old)."
)

type ByName = dict[str, Any]  # Every parameter has an entry, which is None if it is masked.


class ConsolidatedState(NamedTuple):
    """Each array has its parameter's axes, with length 1 on those that it does not span."""

    anchor: Any  # A, structured like the parameters.
    input_factor: ByName  # F, with a trailing rank axis; None for an embedding or a vector.
    input_diagonal: ByName  # The diagonal of H.
    gradient_rms: ByName
    axis_roles: ByName

    def get_covariance(self, name: str) -> LowRankCovariance:
        """Returns one parameter's covariance, in the parameter's axes."""
        return LowRankCovariance(
            self.input_factor[name], self.input_diagonal[name], self.gradient_rms[name]
        )

    def get_covariances(self, groups: ParameterGroups) -> list[LowRankCovariance]:
        """Returns each group's covariance."""
        by_name = {
            name: convert_to_layer_axes(view, self.get_covariance(name))
            for name, view in groups.view_by_name.items()
        }
        return groups.concatenate(by_name)

    def replace_covariances(
        self, groups: ParameterGroups, covariances: Sequence[LowRankCovariance]
    ) -> ConsolidatedState:
        """The inverse of `get_covariances`."""
        by_name = {
            name: convert_to_parameter_axes(groups.view_by_name[name], covariance)
            for name, covariance in groups.split(covariances).items()
        }
        return self._replace(
            input_factor=self.input_factor | {k: x.factor for k, x in by_name.items()},
            input_diagonal=self.input_diagonal | {k: x.diagonal for k, x in by_name.items()},
            gradient_rms=self.gradient_rms | {k: x.gradient_rms for k, x in by_name.items()},
        )


def get_broadcast_shape(view: MatrixView, axes: Sequence[int]) -> tuple[int, ...]:
    """Returns the parameter's shape, with length 1 on all but `axes`."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(view.shape))


def convert_to_parameter_axes(view: MatrixView, arrays: Any) -> Any:
    """Reshapes (layers,), (layers, rows) and (layers, rows, rank) to the parameter's axes."""

    def convert_array(array: jax.Array) -> jax.Array:
        axes = view.layout.batch_axes + (view.layout.input_axes if array.ndim > 1 else ())
        expanded = array.reshape(view.sizes(axes) + array.shape[2:])
        ordered = expanded.transpose([*np.argsort(axes), *range(len(axes), expanded.ndim)])
        return ordered.reshape(get_broadcast_shape(view, axes) + array.shape[2:])

    return jax.tree.map(convert_array, arrays)


def convert_to_layer_axes(view: MatrixView, arrays: Any) -> Any:
    """The inverse of `convert_to_parameter_axes`, for a covariance or a sketch."""
    factor, diagonal, gradient_rms = arrays
    axes = view.layout.batch_axes + view.layout.input_axes

    def convert_array(array: jax.Array, *shape: int) -> jax.Array:
        other_axes = (axis for axis in range(array.ndim) if axis not in axes)
        return array.transpose([*axes, *other_axes]).reshape(view.layer_count, *shape)

    return type(arrays)(
        None if factor is None else convert_array(factor, view.input_size, -1),
        convert_array(diagonal, view.input_size),
        convert_array(gradient_rms),
    )


def get_axis_roles(view: MatrixView) -> np.ndarray:
    """Returns the role of each axis. A scalar gets one too: Orbax cannot store an empty array."""
    roles = np.full(max(len(view.shape), 1), OUTPUT_AXIS, np.int32)
    roles[list(view.layout.batch_axes)] = BATCH_AXIS
    roles[list(view.layout.input_axes)] = INPUT_AXIS
    return roles


def make_view(shape: Sequence[int], roles: Sequence[int], has_factor: bool) -> MatrixView:
    """The inverse of `get_axis_roles`."""
    batch_axes, input_axes, output_axes = (
        tuple(axis for axis in range(len(shape)) if roles[axis] == role)
        for role in (BATCH_AXIS, INPUT_AXIS, OUTPUT_AXIS)
    )
    has_rows = math.prod(shape[axis] for axis in input_axes) > 1
    kind = "matrix" if has_factor else "embedding" if has_rows else "vector"
    return MatrixView(tuple(shape), Layout(kind, batch_axes, input_axes, output_axes))


def init_consolidated_state(groups: ParameterGroups, all_names: Sequence[str]) -> ConsolidatedState:
    """Returns H = 0, for which P = 0. The caller sets the anchor."""
    fields = (dict.fromkeys(all_names) for _ in ConsolidatedState._fields[1:])
    state = ConsolidatedState(None, *fields)
    for name, view in groups.view_by_name.items():
        diagonal_shape, rms_shape = _get_statistics_shapes(view)
        if rank := groups.get_rank(name):
            state.input_factor[name] = jnp.zeros((*diagonal_shape, rank), jnp.float32)
        state.input_diagonal[name] = jnp.zeros(diagonal_shape, jnp.float32)
        state.gradient_rms[name] = jnp.zeros(rms_shape, jnp.float32)
        state.axis_roles[name] = jnp.array(get_axis_roles(view))
    return state


def infer_groups(
    state: ConsolidatedState, leading_ndim: int = 0, roles: ByName | None = None
) -> ParameterGroups:
    """Returns the groups that the stored shapes imply.

    Args:
        state: An unboxed state.
        leading_ndim: The number of leading axes from `vmap` or `pmap`.
        roles: The values of `axis_roles`, which are unavailable under `jit`. Without them, an
            axis of length 1 counts as an output axis.
    """
    names, views, ranks = get_parameter_names(state.anchor), [], [1]
    for name, anchor in zip(names, jax.tree.leaves(state.anchor), strict=True):
        factor, diagonal, gradient_rms = state.get_covariance(name)
        sizes = zip(diagonal.shape[leading_ndim:], gradient_rms.shape[leading_ndim:], strict=True)
        implied_roles = [
            BATCH_AXIS if layers > 1 else INPUT_AXIS if rows > 1 else OUTPUT_AXIS
            for rows, layers in sizes
        ]
        shape = anchor.shape[leading_ndim:]
        views.append(make_view(shape, roles[name] if roles else implied_roles, factor is not None))
        ranks += [] if factor is None else [factor.shape[-1]]
    return ParameterGroups(tuple(names), tuple(views), max(ranks))


def check_compatible(
    state: ConsolidatedState, groups: ParameterGroups, params: Any, policy: AnchorPolicy
) -> None:
    """Raises for a state of other parameters or settings, which msgpack restores unchecked."""
    stored_names = {name for name, x in state.input_diagonal.items() if x is not None}
    for name in sorted(stored_names.symmetric_difference(groups.names))[:1]:
        problem = (
            f"contains parameter `{name}`, but `params` or `mask` excludes it"
            if name in stored_names
            else f"lacks parameter `{name}`, which `params` and `mask` include"
        )
        raise ValueError(
            f"The state of protect() {problem}. "
            f"Was it made for another model or another `mask`? {CARRY_OVER_HINT}"
        )
    try:
        check_same_shapes("protect", "params", params, state.anchor)
    except ValueError as error:
        raise ValueError(f"{error} {CARRY_OVER_HINT}") from None
    anchors = groups.key_by_name(state.anchor)
    for name, param in groups.key_by_name(params).items():
        has_same_dtype = anchors[name].dtype == policy.get_dtype(param)
        if setting := _find_changed_setting(state, groups, name, has_same_dtype):
            raise ValueError(
                f"The state of protect() stores `{name}` with another `{setting}`. "
                f"{CARRY_OVER_HINT}"
            )


def _get_statistics_shapes(view: MatrixView) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shapes of `input_diagonal` and `gradient_rms`."""
    batch_axes, input_axes = view.layout.batch_axes, view.layout.input_axes
    return get_broadcast_shape(view, batch_axes + input_axes), get_broadcast_shape(view, batch_axes)


def _find_changed_setting(
    state: ConsolidatedState, groups: ParameterGroups, name: str, has_same_dtype: bool
) -> str | None:
    factor, diagonal, gradient_rms = state.get_covariance(name)
    expected_shapes, rank = _get_statistics_shapes(groups.view_by_name[name]), groups.get_rank(name)
    if (diagonal.shape, gradient_rms.shape) != expected_shapes or (factor is None) != (rank == 0):
        return "dimension_numbers"
    if factor is not None and factor.shape[-1] != rank:
        return "rank"
    return None if has_same_dtype else "anchor_dtype"
