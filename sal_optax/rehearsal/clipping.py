"""Clips the sum of the training and replay gradients to the norm that the optimizer is tuned for.

Confident targets need a replay gradient many times the training gradient, at which SGD diverges.
Scaling the sum keeps the ratio of the two, which is all that Adam depends on.
"""

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import (
    apply_in_float32,
    compute_tree_norm,
    get_ema_step_size,
    safe_divide,
)
from sal_optax._core.sharding import get_varying_axes

_MIN_STEP_SIZE = 1 / 4096  # of the geometric mean, so that it follows a very long run
_MAX_RATIO = 2.0  # to the mean norm. With 4, SGD loses several points; with 1, Adam does.
_TOLERANCE = 1.001  # Without replay, rounding in the two norms must not change the gradient.


def update_mean_norm(mean_norm: jax.Array, norm: jax.Array, step_count: jax.Array) -> jax.Array:
    """Returns a geometric mean, which a burst hardly moves. It is 0 before any positive `norm`."""
    norm = jax.lax.stop_gradient(norm)
    step_size = get_ema_step_size(_MIN_STEP_SIZE, step_count)
    updated = jnp.where(mean_norm > 0, mean_norm * safe_divide(norm, mean_norm) ** step_size, norm)
    return jnp.where((updated > 0) & jnp.isfinite(updated), updated, mean_norm)


def clip_gradients(
    grads: list[jax.Array], training_norm: jax.Array, mean_norm: jax.Array
) -> list[jax.Array]:
    """Limits the norm of `grads` to `training_norm` or twice `mean_norm`, unless both are 0."""
    if axes := get_varying_axes(mean_norm) - get_varying_axes(grads):  # keeps `grads` replicated
        mean_norm = jax.lax.pmean(mean_norm, tuple(sorted(axes, key=str)))
    max_norm = jnp.maximum(_TOLERANCE * training_norm, _MAX_RATIO * mean_norm)
    norm = compute_tree_norm(grads)
    factor = jnp.where((norm > max_norm) & (max_norm > 0), safe_divide(max_norm, norm), 1)
    return [apply_in_float32(grad, jnp.multiply, factor) for grad in grads]
