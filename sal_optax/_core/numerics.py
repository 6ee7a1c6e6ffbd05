"""Norms, averages and scores that stay finite in every supported dtype."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import is_low_precision

# Optax's function, whose return annotation is too wide for a single array.
incremental_update: Callable[[Any, Any, ArrayLike], Any] = optax.incremental_update


def cast_to_float32(x: ArrayLike) -> jax.Array:
    """Casts to float32: a bf16 average stalls and an fp16 square overflows."""
    return jnp.asarray(x, jnp.float32)


def apply_in_float32(update: ArrayLike, formula: Callable[..., Any], *statistics: Any) -> jax.Array:
    """Computes `formula(update, *statistics)` in at least float32; returns `update`'s dtype."""
    dtype = jnp.result_type(update)
    compute_dtype = dtype if dtype == jnp.float64 else jnp.float32
    return formula(*(jnp.asarray(x, compute_dtype) for x in (update, *statistics))).astype(dtype)


def cast_hyperparameter(value: ArrayLike) -> jax.Array:
    """Casts to float32. A value that overflowed its dtype becomes that dtype's maximum.

    `optax.inject_hyperparams` casts hyperparameters to the parameters' dtype after validation.
    """
    max_value = float(_get_dtype_info(value).max)
    return jnp.clip(cast_to_float32(value), -max_value, max_value)


def cast_positive_hyperparameter(value: ArrayLike) -> jax.Array:
    """Casts to float32. A 0 becomes the midpoint of the positive values that round to 0."""
    min_value = max(
        float(_get_dtype_info(value).smallest_subnormal) / 4, float(jnp.finfo(jnp.float32).tiny)
    )
    return jnp.maximum(cast_hyperparameter(value), min_value)


def convert_decay_to_step_size(decay: ArrayLike) -> jax.Array:
    """Returns 1 - decay. A 1 counts as the midpoint of what rounds to 1: 0.99902 in bf16."""
    return jnp.maximum(1 - cast_to_float32(decay), float(_get_dtype_info(decay).epsneg) / 4)


def compute_bias_correction(rate: jax.Array, steps: ArrayLike) -> jax.Array:
    """Adam's bias correction 1 - (1 - rate)^steps, which stays above 0 at the smallest rate."""
    below_one = jnp.minimum(rate, 1 - float(jnp.finfo(jnp.float32).epsneg))
    return -jnp.expm1(cast_to_float32(steps) * jnp.log1p(-below_one))


def _get_dtype_info(value: ArrayLike) -> Any:
    return jnp.finfo(jnp.result_type(value) if is_low_precision(value) else jnp.float32)


def safe_divide(numerator: ArrayLike, denominator: ArrayLike, default: float = 0.0) -> jax.Array:
    """The quotient, or `default` where the denominator is not positive.

    No epsilon is added, so results do not depend on the scale of the loss.
    """
    is_positive = jnp.greater(denominator, 0)
    quotient = _divide_arrays(numerator * 1.0, jnp.where(is_positive, denominator, 1.0))
    return jnp.where(is_positive, quotient, default)


@jax.custom_jvp
def _divide_arrays(numerator: ArrayLike, denominator: ArrayLike) -> jax.Array:
    return jnp.divide(numerator, denominator)


@_divide_arrays.defjvp
def _compute_division_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule takes the denominator to the power -2, which overflows below 1e-19.
    quotient = _divide_arrays(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def safe_sqrt(x: ArrayLike) -> jax.Array:
    """The square root, with value and derivative 0 at and below 0. NaN stays NaN."""
    is_nonpositive = jnp.less_equal(x, 0)
    return jnp.where(is_nonpositive, 0, jnp.sqrt(jnp.where(is_nonpositive, 1, x)))


def compute_squared_norms(leaves: Sequence[jax.Array]) -> jax.Array:
    """Returns each leaf's float32 squared norm. Their sum is finite only if every element is."""
    return cast_to_float32(jnp.array([jnp.sum(jnp.square(cast_to_float32(x))) for x in leaves]))


def compute_tree_norm(tree: Any) -> jax.Array:
    """The float32 Euclidean norm of a whole tree."""
    other_leaves, vectors = [], collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):  # Stacked, all biases need only one kernel.
        (vectors[jax.typeof(leaf)] if jnp.ndim(leaf) == 1 else other_leaves).append(leaf)
    return safe_sqrt(
        jnp.sum(compute_squared_norms([*other_leaves, *map(jnp.stack, vectors.values())]))
    )


def get_ema_step_size(rate: ArrayLike, steps: ArrayLike) -> jax.Array:
    """Returns max(rate, 1 / steps), which starts an EMA as a plain mean. `steps` counts from 1."""
    return jnp.maximum(cast_to_float32(rate), 1 / cast_to_float32(jnp.maximum(steps, 1)))


def compute_convergence_score(late: ArrayLike, early: ArrayLike) -> jax.Array:
    """SAL's convergence score S = 1 - late / early, for two averages of a step's size.

    S approaches 1 as training converges, and drops below 0 when the data changes.
    """
    return 1 - safe_divide(late, early, default=1.0)
