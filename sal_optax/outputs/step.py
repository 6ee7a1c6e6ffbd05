"""One update of `protect_outputs`: G' = (G + w ∇D + λ F̄ f Δ) / (1 + d f)."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax._core.chain_order import ChainOrderState
from sal_optax._core.numerics import cast_to_float32, safe_divide, safe_sqrt
from sal_optax._core.sharding import cast_to_varying
from sal_optax._core.xla_workarounds import (
    apply_if,
    apply_if_or_select,
    prevent_fusion,
    split_without_specializing,
)
from sal_optax.curvature.kronecker import Curvature, apply_spectral_function, get_min_eigenvalue
from sal_optax.outputs import measurement
from sal_optax.outputs.model import ByName, Model
from sal_optax.outputs.stacks import concatenate_by_name
from sal_optax.outputs.state import ProtectOutputsState

_PENALTY_WEIGHT = 5.0  # λ, over the measured scales
_REPLAY_WEIGHT = 0.3  # w, over the loss's scale
_DAMPING = 10.0  # d
_REPLAY_FRACTION = 1 / 8  # of a batch
_MAX_NORM_RATIO = 2.0  # bounds each result by its raw gradient, so that SGD stays stable


def compute_step(
    model: Model,
    strength: jax.Array,
    max_divergence: jax.Array | None,
    grads: ByName,
    old_state: ProtectOutputsState,
    params: ByName,
) -> tuple[dict[str, jax.Array], ProtectOutputsState]:
    """Returns the regularized gradients of the protected parameters, and the next state."""
    names, anchors = list(model.factorizations), old_state.get_anchors()
    norms = _compute_norms(model, [stack.to_matrices(grads) for stack in model.stacks])
    is_finite = jnp.isfinite(jnp.sum(norms))
    is_active = is_finite & (old_state.reference_count > 0)
    is_due = is_active & (old_state.statistics.age % measurement.MEASUREMENT_INTERVAL == 0)

    def measure(_: Any, state: ProtectOutputsState, *arrays: ByName) -> Any:
        return measurement.measure_divergence(model, state, *arrays)

    statistics = apply_if(is_due, measure, old_state.statistics, old_state, params, anchors)
    mean_norms = measurement.update_gradient_norms(old_state.gradient_norms, norms, statistics.age)
    state = old_state._replace(statistics=statistics)
    # This weighs the mean divergence of all references. Their sum would soon stop new tasks.
    weight = strength * measurement.compute_loss_scale(model, state, mean_norms)
    if max_divergence is not None:
        statistics, factor = measurement.update_budget(statistics, max_divergence)
        weight *= factor
    # After the optimizer, updates point against the gradient.
    weight *= 1 - 2 * state.chain_order.after_optimizer.astype(jnp.float32)

    replay_grads = _compute_replay_gradient(model, state, params)
    scales = (
        _DAMPING * 1.1 * strength / (strength + 0.1),  # fades out smoothly towards strength 0
        _REPLAY_WEIGHT * weight,
        _PENALTY_WEIGHT * weight * measurement.compute_curvature_correction(state),
    )
    regularize = functools.partial(_regularize_matrices, *prevent_fusion(scales))
    matrices = [
        regularize(
            stack.get_curvature(state.curvature),
            *map(stack.to_matrices, (grads, replay_grads, params, anchors)),
        )
        for stack in model.stacks
    ]
    result_norms = _compute_norms(model, matrices)
    limits = _MAX_NORM_RATIO * jnp.maximum(norms, mean_norms)

    def observe(order: ChainOrderState) -> ChainOrderState:
        weights = [stack.to_matrices(params) for stack in model.stacks]
        return order.observe(*jax.lax.stop_gradient((matrices, weights)))

    order = apply_if(is_due, observe, state.chain_order)
    # With this dependency XLA overwrites the parameters after `observe`, instead of copying them.
    is_applied = is_active & (strength > 0) & jnp.isfinite(order.vote_count)
    results = apply_if_or_select(
        is_applied,
        functools.partial(_scale_results, model),
        dict(grads),
        *(matrices, jnp.minimum(safe_divide(limits, result_norms), 1), jnp.isfinite(result_norms)),
    )

    sizes = np.array([results[name].size for name in names], np.float32)
    statistics = statistics._replace(
        age=optax.safe_increment(statistics.age),
        clipped_fraction=jnp.sum(sizes / sizes.sum(), where=result_norms > limits),
    )
    statistics, gradient_norms = optax.tree.where(
        is_active, (statistics, mean_norms), (old_state.statistics, old_state.gradient_norms)
    )
    state = state._replace(
        step_count=jnp.where(is_finite, optax.safe_increment(state.step_count), state.step_count),
        gradient_norms=gradient_norms,
        statistics=statistics,
        chain_order=order,
    )
    return results, state.with_sharded_arrays()


def _compute_norms(model: Model, matrices: Sequence[jax.Array]) -> jax.Array:
    """Returns each parameter's float32 norm, from the matrices of each stack."""
    pairs = zip(model.stacks, matrices, strict=True)
    sums = [stack.sum_by_parameter(jnp.square(cast_to_float32(x))) for stack, x in pairs]
    return safe_sqrt(concatenate_by_name(model.stacks, sums))


def _scale_results(
    model: Model,
    grads: ByName,
    matrices: Sequence[jax.Array],
    factors: jax.Array,
    is_finite: jax.Array,
) -> dict[str, jax.Array]:
    """Returns each parameter's result times its factor, or its gradient if that is not finite."""
    results = {}
    for stack, x in zip(model.stacks, matrices, strict=True):
        results |= stack.from_matrices(x)
    scalars = split_without_specializing((factors, is_finite), [1] * len(factors))
    for name, (factor, is_valid) in zip(model.factorizations, scalars, strict=True):
        scaled = results[name] * factor[0].astype(results[name].dtype)
        results[name] = jnp.where(is_valid[0], scaled.astype(grads[name].dtype), grads[name])
    return results


def _compute_replay_gradient(model: Model, state: ProtectOutputsState, params: ByName) -> ByName:
    """Returns the gradient of the divergence in nats on the next rows, or zeros if not finite."""
    row_count = model.config.get_row_count(_REPLAY_FRACTION)
    rows = state.replay.read_rows(state.statistics.age, row_count)

    def compute_loss(protected: ByName) -> jax.Array:
        leaves = model.apply({**params, **protected}, rows.inputs)
        return jnp.sum(
            state.nats_per_unit * model.compute_divergences(leaves, rows.targets, rows.masks)
        )

    # Inside `shard_map`, the gradient of a replicated parameter would be summed over devices.
    grads = jax.grad(compute_loss)(cast_to_varying(model.select_protected(params), rows))
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), grads)


@jax.jit  # traced once for all parameters of one shape
def _regularize_matrices(
    damping: jax.Array,
    replay_weight: jax.Array,
    penalty_weight: jax.Array,
    curvature: Curvature,
    gradient: jax.Array,
    replay_gradient: jax.Array,
    weights: jax.Array,
    anchor: jax.Array,
) -> jax.Array:
    """Applies the rule with one spectral function, since d f / (1 + d f) = 1 - 1 / (1 + d f)."""
    scales = damping, replay_weight, penalty_weight, curvature
    damping, replay_weight, penalty_weight, curvature = jax.tree.map(
        lambda x: x.astype(gradient.dtype), scales
    )
    penalty = safe_divide(penalty_weight * curvature.mean_eigenvalue, damping) * (weights - anchor)
    residual = gradient + replay_weight * replay_gradient - penalty
    result = penalty + apply_spectral_function(lambda f: 1 / (1 + damping * f), curvature, residual)
    # The flattest direction passes undamped, so SGD keeps its learning rate.
    return result * (1 + damping * get_min_eigenvalue(curvature))
