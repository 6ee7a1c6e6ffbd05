"""Measures the loss scale that incoming gradients carry, so that replay can adopt it.

An unscaled replay gradient would vanish beside a gradient scaled by 2^15.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import cast_to_float32, compute_tree_norm, safe_divide
from sal_optax._core.xla_workarounds import apply_if

_MEASUREMENT_INTERVAL = 64  # in steps; dynamic loss scaling doubles every 2,000 by convention

# The gradient of the same loss on the same batch differs by the scale and by rounding only.
_MIN_EXACT_COSINE, _MIN_EXACT_RATIO = 0.99, 1.5
# Another dropout mask or other micro-batches change the norm too, but by far less than this early
# in training. Later, one well-fitted batch can have an arbitrarily small gradient.
_MIN_INITIAL_COSINE, _MIN_INITIAL_RATIO = 0.5, 64.0


def update_loss_scale(
    loss_scale: jax.Array,
    step_count: jax.Array,
    is_finite: jax.Array,
    grads: list[jax.Array],
    compute_reference: Callable[[jax.Array], list[jax.Array]],
) -> jax.Array:
    """Measures `loss_scale` again if it is due.

    Args:
        loss_scale: The last estimate, or 0 if there is none.
        step_count: The number of finite steps so far.
        is_finite: Whether `grads` are finite.
        grads: The incoming gradients.
        compute_reference: Maps `scale` to the gradients of `scale * loss_fn` on the batch.
    """

    def measure_scale(previous: jax.Array) -> jax.Array:
        # Backpropagating at the last scale avoids the float16 underflow that it is there for.
        reference_grads = compute_reference(jnp.maximum(previous, 1))
        return _estimate_scale(previous, *jax.lax.stop_gradient((grads, reference_grads)))

    is_due = (step_count % _MEASUREMENT_INTERVAL == 0) | (loss_scale == 0)
    return apply_if(is_finite & is_due, measure_scale, jax.lax.stop_gradient(loss_scale))


def _estimate_scale(
    previous: jax.Array, grads: list[jax.Array], reference_grads: list[jax.Array]
) -> jax.Array:
    """Keeps `previous` without clear evidence. Factors below 1 come from clipping, and give 1."""
    norm, reference_norm = compute_tree_norm(grads), compute_tree_norm(reference_grads)
    products = [
        jnp.sum(cast_to_float32(grad) * cast_to_float32(reference))
        for grad, reference in zip(grads, reference_grads, strict=True)
    ]
    cosine = safe_divide(safe_divide(sum(products), norm), reference_norm)
    current = jnp.maximum(previous, 1)
    ratio = current * safe_divide(norm, reference_norm)
    is_exact = cosine >= _MIN_EXACT_COSINE
    is_initial = (previous == 0) & (cosine >= _MIN_INITIAL_COSINE) & (ratio >= _MIN_INITIAL_RATIO)
    is_measured = (is_exact | is_initial) & jnp.isfinite(ratio)
    return jnp.where(is_measured, jnp.where(ratio >= _MIN_EXACT_RATIO, ratio, 1), current)
