"""The layouts that a state stores, and whether the loss uses the parameters in those layouts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax._core.checks import is_traced
from sal_optax._core.states import find_states
from sal_optax._core.trees import get_parameter_names, unbox_tree
from sal_optax.layouts import Layout
from sal_optax.layouts.views import MatrixView
from sal_optax.protection.consolidated import infer_groups
from sal_optax.protection.state import ProtectState


def get_stored_views(opt_state: Any) -> dict[str, MatrixView]:
    """Returns each protected parameter's view, by name."""
    views = {}
    for state in unbox_tree(find_states(opt_state, ProtectState)):
        leading_ndim, roles = jnp.ndim(state.phase), None
        if not any(map(is_traced, jax.tree.leaves(state.consolidated.axis_roles))):
            first_index = (0,) * leading_ndim
            roles = jax.tree.map(
                lambda x, index=first_index: jax.device_get(x)[index], state.consolidated.axis_roles
            )
        views |= infer_groups(state.consolidated, leading_ndim, roles).view_by_name
    return views


def check_input_axes(
    views: Mapping[str, MatrixView], params: Any, traced_layouts: Mapping[str, Layout | None]
) -> None:
    """Raises for a matrix whose stored input axes are not those that the loss contracts.

    Other differences may be intended: a tied embedding has two layouts, any parameter can be
    treated as a vector, and a wrapper may reshape the parameters that `protect` receives.
    """

    def get_input_axes(view: MatrixView, layout: Layout) -> tuple[int, ...]:
        return tuple(axis for axis in layout.input_axes if view.shape[axis] > 1)

    for name, param in zip(get_parameter_names(params), jax.tree.leaves(params), strict=True):
        view, traced = views.get(name), traced_layouts.get(name)
        if view is None or view.shape != jnp.shape(param):
            continue
        stored_axes = get_input_axes(view, view.layout)
        if traced is None or traced.kind != "matrix" or not stored_axes:
            continue
        if get_input_axes(view, traced) != stored_axes:
            raise ValueError(
                f"protect() uses axes {view.layout.input_axes} of `{name}`, of shape "
                f"{view.shape}, as its inputs, but `loss_fn` contracts axes {traced.input_axes}. "
                "Build the optimizer and its state with\n"
                "  sal.protect(dimension_numbers=sal.trace_layouts(loss_fn, params, batch))"
            )
