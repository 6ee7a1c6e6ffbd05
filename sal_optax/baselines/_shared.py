"""Shared parts of the regularization baselines: the quadratic penalty and state updates.

A step works on lists of float32 leaves, and `update_fields` restores the state's tree structure.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_number, require_argument
from sal_optax._core.nonfinite import all_finite, select_if_valid
from sal_optax._core.numerics import (
    apply_in_float32,
    cast_hyperparameter,
    cast_to_float32,
    compute_squared_norms,
    safe_divide,
)
from sal_optax._core.placement import read_refs
from sal_optax._core.states import Metrics
from sal_optax._core.transformations import make_transformation, skip_non_floating
from sal_optax._core.trees import (
    check_real_floating,
    check_same_shapes,
    get_fast_params,
    get_parameter_names,
    is_floating,
    unflatten_like,
)
from sal_optax._core.versions import FORMAT_VERSION
from sal_optax._core.xla_workarounds import prevent_fusion

type Leaves = list[jax.Array]


def make_baseline(
    init_fn: optax.TransformInitFn, update_fn: Callable[..., tuple[Any, Any]]
) -> optax.GradientTransformationExtraArgs:
    """Builds a transformation that accepts refs, integer leaves and `optax.LookaheadParams`."""
    inner = skip_non_floating(optax.GradientTransformationExtraArgs(init_fn, update_fn))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        return inner.update(updates, state, get_fast_params(params), **extra_args)

    return make_transformation(lambda params: inner.init(get_fast_params(params)), update)


def init_counters(caller: str, params: Any, *counter_names: str) -> dict[str, jax.Array]:
    """Validates `params`, and returns the `format_version` and zero counters of a new state."""
    check_real_floating(caller, params)
    counters = {name: jnp.zeros((), jnp.int32) for name in counter_names}
    return {"format_version": jnp.array(FORMAT_VERSION, jnp.int32), **counters}


def init_boundary_counters(caller: str, params: Any, *counter_names: str) -> dict[str, jax.Array]:
    """Like `init_counters`, plus the fields of a method that takes task boundaries."""
    counters = init_counters(caller, params, "boundaries", *counter_names)
    return {**counters, "at_boundary": jnp.zeros((), bool)}


def flatten_arguments(caller: str, template: Any, **arguments: Any) -> list[Leaves]:
    """Returns the float32 leaves of each argument, which must have the shapes of `template`."""
    trees = []
    for name, tree in arguments.items():
        trees.append(_apply_mask_of(template, require_argument(caller, name, tree)))
        check_same_shapes(caller, name, trees[-1], template)
    return [[cast_to_float32(x) for x in jax.tree.leaves(tree)] for tree in trees]


def _apply_mask_of(template: Any, tree: Any) -> Any:
    """Masks an extra argument, which `optax.masked` and `optax.partition` forward unmasked."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if len(jax.tree.leaves(tree)) <= len(jax.tree.leaves(template)):
        return tree
    if not any(map(is_masked, jax.tree.leaves(template, is_leaf=is_masked))):
        return tree
    return jax.tree.map(
        lambda node, x: node if is_masked(node) else x, template, tree, is_leaf=is_masked
    )


def map_leaves(leaf_fn: Callable[..., jax.Array], *trees: Any) -> Leaves:
    """Maps over corresponding leaves, even if the trees' variable wrappers differ."""
    return [leaf_fn(*leaves) for leaves in zip(*map(jax.tree.leaves, trees), strict=True)]


def convert_to_schedule(strength: optax.ScalarOrSchedule) -> optax.Schedule:
    """Validates a constant `strength` and wraps it in a schedule."""
    if callable(strength):
        return strength
    check_number("strength", strength, 0)
    return lambda count: strength


def check_floor(floor: ArrayLike | None) -> None:
    """Accepts `None`, the default, for which `optax.inject_hyperparams` stores no array."""
    if floor is not None:
        check_number("floor", floor, 0)


def normalize_importance(importance: Leaves, floor: ArrayLike | None) -> Leaves:
    """Returns `importance / mean(importance) + floor`, or `importance` if `floor` is `None`."""
    if floor is None:
        return importance
    size = max(sum(leaf.size for leaf in importance), 1)
    mean = prevent_fusion(jnp.sum(jnp.array([jnp.sum(leaf) for leaf in importance])) / float(size))
    # Adding 0 * mean propagates a NaN, which `safe_divide` would treat as a zero mean.
    return [
        safe_divide(leaf, mean) + (cast_hyperparameter(floor) + 0 * mean) for leaf in importance
    ]


def update_fields[State: Any](state: State, inputs: Sequence[Leaves], **fields: Any) -> State:
    """Replaces `fields`, unless an entry of `inputs` or its square is not finite."""
    is_finite = all_finite(jnp.sum(compute_squared_norms(jax.tree.leaves(inputs))))
    old = {name: getattr(state, name) for name in fields}
    new = {
        name: unflatten_like(old[name], jax.tree.leaves(value)) for name, value in fields.items()
    }
    return state._replace(**select_if_valid(is_finite, new, old))


def apply_boundary(state: Any, weights: Leaves) -> dict[str, Any]:
    """Returns the next boundary fields. At a task boundary, the anchor becomes `weights`."""
    return {
        "anchor": optax.tree.where(state.at_boundary, weights, jax.tree.leaves(state.anchor)),
        "boundaries": state.boundaries + jnp.asarray(state.at_boundary, jnp.int32),
        "at_boundary": jnp.zeros((), bool),
    }


def add_penalty_gradient(
    updates: Any, weights: Leaves, anchor: Leaves, importance: Sequence[Any], strength: ArrayLike
) -> Any:
    """Adds the gradient of the penalty ½ strength Σ importance (weight - anchor)²."""

    def add_to_leaf(
        update: jax.Array, weight: jax.Array, anchor: jax.Array, importance: Any
    ) -> jax.Array:
        coefficient = cast_hyperparameter(strength) * cast_to_float32(importance)
        return apply_in_float32(update, jnp.add, coefficient * (weight - anchor))

    return unflatten_like(updates, map_leaves(add_to_leaf, updates, weights, anchor, importance))


def mark_boundary[State: Any](state: State) -> State:
    """Sets `at_boundary` for the next update, preserving its variable wrapper and sharding."""
    return state._replace(at_boundary=jax.tree.map(lambda flag: flag | True, state.at_boundary))


def make_mean_metrics(stage: str, overall: dict[str, jax.Array], state: Any, field: str) -> Metrics:
    """Returns metrics with the mean of the parameter-shaped `field` for each parameter."""
    tree = getattr(state, field)
    mapped_axis_count = jnp.ndim(state.format_version)  # added by `pmap` or `vmap`

    def compute_mean(leaf: jax.Array) -> jax.Array:
        total = jnp.sum(leaf, axis=tuple(range(mapped_axis_count, leaf.ndim)))
        return total / max(math.prod(leaf.shape[mapped_axis_count:]), 1)

    named_means = zip(get_parameter_names(tree), map_leaves(compute_mean, tree), strict=True)
    return Metrics(stage, overall, {name: {field: mean} for name, mean in named_means})


def average_example_gradients(
    magnitude_fn: Callable[[jax.Array], jax.Array],
    objective_fn: Callable[[Any, Any], jax.Array],
    params: Any,
    examples: Any,
) -> Any:
    """Returns the mean of `magnitude_fn(gradient)` over examples, one gradient at a time."""
    example_count = len(jax.tree.leaves(examples)[0])
    if example_count == 0:
        raise ValueError("`examples` is empty.")

    def add_leaf(total: jax.Array, grad: jax.Array) -> jax.Array:
        if not is_floating(grad):  # an integer parameter has importance 0
            return total
        return total + magnitude_fn(cast_to_float32(grad)) / example_count

    def add_example(totals: Any, example: Any) -> tuple[Any, None]:
        grads = jax.grad(objective_fn, allow_int=True)(params, example)
        return jax.tree.map(add_leaf, totals, grads), None

    params = read_refs(params)
    zeros = jax.tree.map(lambda weight: jnp.zeros_like(weight, jnp.float32), params)
    return jax.lax.scan(add_example, zeros, examples)[0]
