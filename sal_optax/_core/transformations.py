"""Adapters that let a transformation accept every parameter tree that `optax.adam` does."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from sal_optax._core.placement import read_refs
from sal_optax._core.sharding import cast_to_varying
from sal_optax._core.trees import is_floating, is_placeholder, unflatten_like


def make_transformation(
    init_fn: Callable[[Any], Any], update_fn: Callable[..., tuple[Any, Any]]
) -> optax.GradientTransformationExtraArgs:
    """Like `optax.GradientTransformationExtraArgs`, with support for refs and `shard_map`.

    Inside `shard_map`, the whole state varies over the mesh axes that the parameters vary over,
    so that it has the same type in both branches of a `cond` and at each step of a `scan`.
    """

    def init(params: Any) -> Any:
        if is_placeholder(params):
            return init_fn(params)
        params = read_refs(params)
        return cast_to_varying(init_fn(params), params)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, state, params = read_refs((updates, state, params))
        return update_fn(updates, cast_to_varying(state, (updates, params)), params, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def skip_non_floating(
    transformation: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Hides leaves such as int8 weights from a transformation, and passes their updates through.

    Unlike `optax.masked`, it does not wrap the state, so the stored format stays the same.
    """

    def mask_tree(tree: Any, is_kept: list[bool]) -> Any:
        leaves = zip(jax.tree.leaves(tree), is_kept, strict=True)
        return unflatten_like(tree, [x if flag else optax.MaskedNode() for x, flag in leaves])

    def find_kept_leaves(tree: Any) -> list[bool]:
        # Complex leaves are trained, so the transformation must see them, if only to raise.
        return [is_floating(leaf, allow_complex=True) for leaf in jax.tree.leaves(tree)]

    def init(params: Any) -> Any:
        is_kept = find_kept_leaves(params)
        return transformation.init(params if all(is_kept) else mask_tree(params, is_kept))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        is_kept = find_kept_leaves(updates if params is None else params)
        if all(is_kept):
            return transformation.update(updates, state, params, **extra_args)
        params = None if params is None else mask_tree(params, is_kept)
        masked_updates = mask_tree(updates, is_kept)
        masked_updates, state = transformation.update(masked_updates, state, params, **extra_args)
        results = iter(jax.tree.leaves(masked_updates))
        leaves = zip(jax.tree.leaves(updates), is_kept, strict=True)
        return unflatten_like(updates, [next(results) if flag else x for x, flag in leaves]), state

    return optax.GradientTransformationExtraArgs(init, update)
