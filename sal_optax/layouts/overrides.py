"""Parsing and validation of the `mask` and `dimension_numbers` arguments."""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from sal_optax._core.trees import format_path
from sal_optax.layouts.layout import Kind, Layout, make_layout
from sal_optax.layouts.scopes import ScopeTree, Weight, split_path


class Override(NamedTuple):
    """The entry of `mask` or `dimension_numbers` that applies to a weight."""

    value: Any
    is_exact: bool  # False if the entry is for a whole module or model


def _match_entries(
    argument: str,
    tree: Any,
    params: Any,
    scopes: ScopeTree,
    is_leaf: Callable[[Any], bool] | None = None,
) -> dict[Weight, Override]:
    """Matches by path, so `tree` may be partial or flattened, with or without variable wrappers."""
    # An Equinox module is callable too, but it is not a leaf.
    is_function = isinstance(tree, jax.tree_util.Partial) or jax.tree_util.all_leaves([tree])
    if callable(tree) and is_function:
        tree = tree(params)
    entries = {split_path(path): value for path, value in jax.tree.leaves_with_path(tree, is_leaf)}
    if jax.tree_util.all_leaves([params]) and ("params",) in entries:
        entries[()] = entries.pop(("params",))  # the name of `params` that are a single array
    skipped = scopes.skipped_paths
    overrides, valid_paths = {}, {path[:n] for path in skipped for n in range(len(path) + 1)}
    for weight in scopes.root.weights:
        wrapped = (*weight.parts, "value")
        prefixes = [wrapped[:n] for n in range(len(wrapped), -1, -1) if wrapped[:n] in entries]
        valid_paths.update(prefixes)
        if prefixes:
            longest = prefixes[0]
            overrides[weight] = Override(entries[longest], len(longest) >= len(weight.parts))
    for path in sorted(entries.keys() - valid_paths):
        if path and not any(path[: len(prefix)] == prefix for prefix in skipped):
            raise ValueError(f"`{argument}` names `{'/'.join(path)}`, which is not in `params`.")
    return overrides


def select_weights(mask: Any, params: Any, scopes: ScopeTree) -> list[Weight]:
    """The weights for which `mask` is true."""
    if mask is None:
        return scopes.root.weights
    overrides = _match_entries("mask", mask, params, scopes)
    for weight in scopes.root.weights:
        value = overrides[weight].value if weight in overrides else None
        if np.asarray(value).ndim or np.asarray(value).dtype != bool:
            raise ValueError(
                f"`mask` must be True or False for `{format_path(weight.path)}`, got {value!r}."
            )
    return [weight for weight in scopes.root.weights if overrides[weight].value]


def parse_dimension_numbers(tree: Any, params: Any, scopes: ScopeTree) -> dict[Weight, Override]:
    """The entry of `dimension_numbers` for each weight that has one."""

    def is_spec(node: Any) -> bool:
        return isinstance(node, MuonDimensionNumbers | Layout)

    overrides = _match_entries("dimension_numbers", tree, params, scopes, is_spec)
    for weight, (value, _) in overrides.items():
        if not (is_spec(value) or (isinstance(value, str) and value in ("embedding", "vector"))):
            raise ValueError(
                "`dimension_numbers` must be an optax.contrib.MuonDimensionNumbers, a Layout, "
                f"'embedding', 'vector' or None for `{format_path(weight.path)}`, got {value!r}."
            )
    return overrides


def convert_muon_spec(weight: Weight, spec: MuonDimensionNumbers) -> Layout:
    """As in Muon, axes that `spec` does not list are batch axes."""
    rank = len(weight.shape)
    inputs, outputs = (np.ravel(axes).tolist() for axes in spec)
    valid_axes = {axis % rank for axis in inputs + outputs if axis in range(-rank, rank)}
    if not inputs or len(valid_axes) != len(inputs + outputs):
        raise ValueError(
            f"`dimension_numbers` is {spec} for `{format_path(weight.path)}` of shape "
            f"{weight.shape}. The axes must be distinct and in range, with at least one "
            "`reduction_axis`."
        )
    inputs, outputs = ([int(axis) % rank for axis in axes] for axes in (inputs, outputs))
    return make_layout("matrix", rank, inputs, outputs)


def validate_layout(weight: Weight, layout: Layout) -> Layout:
    """Returns `layout` with sorted axes, or raises if it is invalid for `weight`."""
    rank, (kind, batch, inputs, outputs) = len(weight.shape), astuple(layout)
    is_partition = sorted([*batch, *inputs, *outputs]) == list(range(rank))
    if not is_partition or kind not in get_args(Kind) or (kind == "vector") == bool(inputs):
        raise ValueError(
            f"`dimension_numbers` is {layout} for `{format_path(weight.path)}` of shape "
            f"{weight.shape}. It must contain each axis once, `kind` must be one of "
            f"{get_args(Kind)}, and `input_axes` must be empty for a vector only."
        )
    return make_layout(kind, rank, inputs, outputs)
