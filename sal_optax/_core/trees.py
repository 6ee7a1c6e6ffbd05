"""Parameter trees of Linen, NNX and Equinox.

A box is a variable wrapper. NNX passes boxed parameters to `init` and unboxed ones to `update`, so
states store no tree definition and no paths. Parameter-sized buffers keep the boxes, and hence
their sharding annotations. Other arrays are stored in the order of `jax.tree.leaves`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, KeyPath
from jax.typing import DTypeLike

from sal_optax._core.placement import read_refs


def _is_box(node: Any) -> bool:
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if len(children) != 1:
        return False
    path, child = children[0]
    return path == (GetAttrKey("value"),) and jax.tree_util.all_leaves([child])


def unbox_tree(tree: Any) -> Any:
    """Replaces each NNX variable or Linen `Partitioned` box by the array inside it."""
    return jax.tree.map(lambda box: jax.tree.leaves(box)[0], tree, is_leaf=_is_box)


def format_path(path: KeyPath) -> str:
    """Returns a name such as `params/Dense_0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/") or "params"


def get_parameter_names(tree: Any) -> list[str]:
    """Returns each leaf's name, which does not depend on whether it is boxed."""
    return [format_path(path) for path, _ in jax.tree.leaves_with_path(unbox_tree(tree))]


def unflatten_like(tree: Any, leaves: Sequence[Any]) -> Any:
    """Returns `leaves` in the structure of `tree`, including its boxes."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def mask_leaves(tree: Any, is_kept: Sequence[bool]) -> Any:
    """Replaces each leaf whose flag is false, together with its box, with `None`."""
    flags = iter(is_kept)
    return jax.tree.map(lambda node: node if next(flags) else None, tree, is_leaf=_is_box)


def is_placeholder(params: Any) -> bool:
    """Whether `init` was given the leafless placeholder of `optax.tree.map_params`.

    Optax maps over the fields in which `init` stores the placeholder. Any other leaf of that state
    matches an array or a whole subtree of the real state.
    """
    placeholder_types: list[type] = []  # Optax does not export the class.

    def init(placeholder: Any) -> Any:
        placeholder_types.append(type(placeholder))
        return ()

    optax.tree.map_params(init, lambda leaf: leaf, ())
    return type(params) in placeholder_types


def materialize_shapes(params: Any) -> Any:
    """Replaces each `jax.ShapeDtypeStruct` with zeros of its sharding, and reads each ref."""

    def materialize_leaf(param: Any) -> Any:
        if not isinstance(param, jax.ShapeDtypeStruct):
            return param
        sharding = param.sharding
        if isinstance(sharding, jax.NamedSharding) and not isinstance(
            sharding.mesh, jax.sharding.Mesh
        ):
            return jnp.zeros_like(param)  # `jax.eval_shape` names axes but no devices
        return jnp.zeros(param.shape, param.dtype, device=sharding)

    return jax.tree.map(materialize_leaf, read_refs(params))


def copy_params(params: Any, dtype: DTypeLike = jnp.float32) -> Any:
    """Returns a copy that keeps each sharding and shares no buffer, so donation works.

    A `jax.ShapeDtypeStruct` has no values, so its copy is zeros.
    """
    return jax.tree.map(lambda param: jnp.copy(param).astype(dtype), materialize_shapes(params))


def make_zeros_like_params(params: Any) -> Any:
    """Returns float32 zeros sharded like `params`; under `jit`, `zeros_like` is replicated."""
    return jax.tree.map(lambda param: jnp.nan_to_num(param) * 0, copy_params(params))


def _get_dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)


def is_floating(leaf: Any, *, allow_complex: bool = False) -> bool:
    """Whether a leaf has a floating dtype, unlike a quantized weight, a PRNG key or a `float0`."""
    return jnp.issubdtype(_get_dtype(leaf), jnp.inexact if allow_complex else jnp.floating)


def get_fast_params(params: Any) -> Any:
    """Returns the parameters that gradients refer to: `params.fast` under `optax.lookahead`."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def check_real_floating(caller: str, params: Any) -> None:
    """Raises for a parameter whose dtype is not real floating."""
    for name, param in zip(get_parameter_names(params), jax.tree.leaves(params), strict=True):
        dtype = _get_dtype(param)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"{caller}() supports real floating weights, but `{name}` is {dtype}. "
                "Leave it out with optax.masked."
            )


def check_same_shapes(caller: str, argument: str, tree: Any, stored: Any) -> None:
    """Requires the leaves of `tree` to have the shapes of those in the buffer `stored`."""
    actual, expected = jax.tree.leaves(tree), jax.tree.leaves(stored)
    hint = "Was this state made for, or restored from, another model?"
    if len(actual) != len(expected):
        raise ValueError(
            f"{caller}() has state for {len(expected)} weights, "
            f"but `{argument}` has {len(actual)}. {hint}"
        )
    for name, leaf, stored_leaf in zip(get_parameter_names(tree), actual, expected, strict=True):
        if jnp.shape(leaf) != jnp.shape(stored_leaf):
            raise ValueError(
                f"{caller}() has state of shape {jnp.shape(stored_leaf)} for `{name}`, "
                f"but in `{argument}` it has shape {jnp.shape(leaf)}. {hint}"
            )
