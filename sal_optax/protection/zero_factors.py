"""Parameters whose gradient is blocked by an all-zero factor, as LoRA's B = 0 blocks that of A.

Such a parameter would stay unprotected, although it starts to change as soon as the factor does.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.checks import check_values, is_traced
from sal_optax._core.trees import get_parameter_names, is_floating, unflatten_like
from sal_optax.layouts.views import MatrixView

# The RMS that the penalty assumes for a zero anchor, so both factors are equally sensitive.
_NOISE_STD = 0.01


def find_zero_leaves(tree: Any) -> Any:
    """Returns whether each leaf is floating and all zero, as a NumPy array unless it is traced."""
    is_zero = _test_leaves_for_zero(jax.tree.leaves(tree))
    return is_zero if is_traced(is_zero) else jax.device_get(is_zero)


def compute_unblocked_gradient(
    gradient_fn: Callable[[Any], Any], params: Any, is_zero_param: Any, seed: Any
) -> Any:
    """Returns the gradient, with each zero leaf recomputed with noise in the zero parameters.

    The gradient of an unused or frozen parameter stays zero.

    Args:
        gradient_fn: Maps parameters to their gradient.
        params: The parameters.
        is_zero_param: `find_zero_leaves(params)`.
        seed: The seed of the noise.
    """
    grads = gradient_fn(params)
    if not is_traced(is_zero_param) and not is_zero_param.any():
        return grads
    is_blocked = find_zero_leaves(grads)

    def recompute_blocked() -> Any:
        leaves = jax.tree.leaves(params)
        may_be_zero = list(map(is_floating, leaves)) if is_traced(is_zero_param) else is_zero_param
        indices = np.flatnonzero(may_be_zero)
        noisy = _add_noise([leaves[index] for index in indices], is_zero_param[indices], seed)
        for index, leaf in zip(indices, noisy, strict=True):
            leaves[index] = leaf
        noisy_grads = jax.tree.leaves(gradient_fn(unflatten_like(params, leaves)))
        choices = zip(is_blocked, noisy_grads, jax.tree.leaves(grads), strict=True)
        return unflatten_like(grads, [jnp.where(*choice) for choice in choices])

    needs_noise = is_zero_param.any() & is_blocked.any()
    if is_traced(needs_noise):
        return jax.lax.cond(needs_noise, recompute_blocked, lambda: grads)
    return recompute_blocked() if needs_noise else grads


def check_none_blocked(views: Mapping[str, MatrixView], params: Any, has_no_gradient: Any) -> None:
    """Raises for a protected parameter with no gradient that may be a zero matrix's cofactor.

    Args:
        views: The protected parameters.
        params: All parameters.
        has_no_gradient: For each leaf of `params`, whether all of its gradients were zero.
    """
    shapes = zip(get_parameter_names(params), map(jnp.shape, jax.tree.leaves(params)), strict=True)
    check = functools.partial(_check_factor_pairs, views, list(shapes))
    check_values(check, find_zero_leaves(params), has_no_gradient)


@jax.jit
def _test_leaves_for_zero(leaves: list[jax.Array]) -> jax.Array:
    return jnp.array([is_floating(leaf) and ~jnp.any(leaf) for leaf in leaves])


@jax.jit
def _add_noise(leaves: list[jax.Array], is_zero: jax.Array, seed: int) -> list[jax.Array]:
    """Adds noise to the zero leaves. One draw serves all, since many are slow to compile."""
    sizes = [leaf.size for leaf in leaves]
    noise = _NOISE_STD * jax.random.normal(jax.random.key(seed), [sum(sizes)])
    # Nonzero leaves consume no noise, so the result does not depend on whether they are included.
    consumed = jnp.where(is_zero, np.array(sizes), 0)
    starts = jnp.cumsum(consumed) - consumed
    parts = (jax.lax.dynamic_slice_in_dim(noise, starts[i], size) for i, size in enumerate(sizes))
    return [
        leaf + jnp.where(is_zero[index], part, 0).reshape(leaf.shape).astype(leaf.dtype)
        for index, (leaf, part) in enumerate(zip(leaves, parts, strict=True))
    ]


def _check_factor_pairs(
    views: Mapping[str, MatrixView],
    shapes: list[tuple[str, tuple[int, ...]]],
    is_zero: np.ndarray,
    has_no_gradient: np.ndarray,
) -> None:
    names = (shapes[index][0] for index in np.flatnonzero(has_no_gradient))
    unprotected_names = [name for name in names if name in views]
    for index in np.flatnonzero(is_zero & ~has_no_gradient):
        zero_name, zero_shape = shapes[index]
        for name in unprotected_names:
            if _may_be_cofactors(views[name], views.get(zero_name), zero_shape):
                raise ValueError(
                    f"`{name}` would stay unprotected: it has no gradient in `grads` while "
                    f"`{zero_name}` is all zero, as in a new LoRA adapter. Pass the loss instead:\n"
                    "  sal.calibrate(tx, opt_state, params, batches, loss_fn=loss_fn)\n"
                    "If that parameter is frozen, exclude it with protect(mask=...)."
                )


def _may_be_cofactors(
    view: MatrixView, zero_view: MatrixView | None, zero_shape: tuple[int, ...]
) -> bool:
    """Whether one parameter's outputs could be the other's inputs."""
    if not view.layout.input_axes:
        return False
    if zero_view is None:  # It is not protected, so its layout is unknown.
        inner_size = min(view.input_size, view.output_size)
        return len(zero_shape) > 1 and inner_size == min(zero_shape[-2:])
    if not zero_view.layout.input_axes:
        return False
    input_sizes = zero_view.input_size, *zero_view.sizes(zero_view.layout.input_axes)
    precedes_zero = view.output_size in input_sizes
    return precedes_zero or view.input_size == zero_view.output_size < zero_view.input_size
