"""The objective of `rehearse`, as a gradient with respect to the replayed examples' outputs."""

import functools
import math

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import safe_divide
from sal_optax._core.sharding import call_with_output_sharding
from sal_optax._core.xla_workarounds import prevent_recomputation
from sal_optax.rehearsal.batches import Columns, expand_rows
from sal_optax.rehearsal.loss import Outputs
from sal_optax.rehearsal.model import ReplayModel
from sal_optax.rehearsal.step import ReplayContext, ReplayResult
from sal_optax.rehearsal.targets import backpropagate_through_tail

DRIFT_WEIGHT = 0.3
# Logits must improve on a target by the drift scale, in nats, to replace it. Otherwise memorized
# outputs with the same top class would. The bound lets them replace a target from before learning.
MAX_MARGIN = math.log(2)
MIN_UNCERTAINTY = 0.03  # bounds the weight of a replay batch that is certain and unchanged
MIN_DRIFT_VARIANCE = 0.3  # of logits; bounds the gradient like a cross-entropy's


def compute_replay_gradient(
    model: ReplayModel,
    examples: Columns,
    outputs: Outputs,
    targets: Outputs,
    context: ReplayContext,
    **hyperparams: jax.Array,
) -> ReplayResult:
    """Distills each example towards its target, unless its outputs have improved on it."""
    # The target's loss is recomputed, since `loss_fn` may have a regularizer or moving labels.
    losses, target_losses = (model.compute_example_losses(x, examples) for x in (outputs, targets))
    if context.stored_losses is not None:  # a drifted head worsens outputs and targets alike
        target_losses = jnp.minimum(target_losses, context.stored_losses)
    excess_losses = losses - target_losses
    # Near 1 for a forgotten example, and near 0 for a wrong label that was never fitted.
    forgotten_fractions = jnp.clip(safe_divide(excess_losses, jnp.abs(losses)), 0, 1)
    # Without the barrier, XLA spends many seconds constant-folding the loss of these zeros.
    zeros = prevent_recomputation(jax.tree.map(jnp.zeros_like, outputs))
    loss_grads = [model.compute_output_gradient(x, examples) for x in (outputs, targets, zeros)]
    logit_names = [name for name, spec in model.output_specs.items() if spec.is_logits]
    template = ReplayResult(outputs, losses, excess_losses, losses > 0, jnp.sum(losses))
    result = call_with_output_sharding(
        template,
        functools.partial(_combine_terms, logit_names),
        outputs,
        targets,
        loss_grads,
        excess_losses,
        forgotten_fractions,
        context,
        hyperparams,
    )
    return result._replace(losses=losses)


def _combine_terms(
    logit_names: list[str],
    outputs: Outputs,
    targets: Outputs,
    loss_grads: list[Outputs],
    excess_losses: jax.Array,
    forgotten_fractions: jax.Array,
    context: ReplayContext,
    hyperparams: dict[str, jax.Array],
) -> ReplayResult:
    output_grads, target_grads, zero_grads = loss_grads
    drift_weights, margins = {}, 0
    for name in logit_names:
        weights = _compute_position_weights(zero_grads[name])
        scale = _compute_drift_scale(outputs[name], targets[name], weights)
        drift_weights[name] = scale * weights
        margin = jnp.minimum(scale, MAX_MARGIN) * weights
        margins += len(margin) * margin.reshape(len(margin), -1).sum(1)
    is_improved = excess_losses + margins <= 0
    label_weights = hyperparams["label_weight"] * forgotten_fractions
    # Only this term is non-zero before the first parameter change reveals the chain order.
    replay_weight = jnp.where(context.params_changed, hyperparams["replay_weight"], 0)

    def compute_output_gradient(name: str) -> jax.Array:
        loss_grad = output_grads[name]
        # A difference of loss gradients is the gradient of the loss's Bregman divergence.
        grad = hyperparams["divergence_weight"] * (loss_grad - target_grads[name])
        absent_grad = expand_rows(label_weights, grad) * loss_grad
        if name in logit_names:
            drift_grad = backpropagate_through_tail(
                _compute_drift_gradient(outputs[name] - targets[name]),
                outputs[name],
                context.class_indices.get(name),
            )
            absent_grad += hyperparams["logit_weight"] * drift_weights[name] * drift_grad
        # While similar examples are still in the batches, they supply the label and confidence.
        grad += expand_rows(context.absence, grad) * absent_grad
        grad = jnp.where(expand_rows(is_improved, grad), 0, grad)
        return hyperparams["strength"] * (grad + replay_weight * loss_grad)

    def compute_concavity(name: str) -> jax.Array:
        curvature = (output_grads[name] - target_grads[name]) * (outputs[name] - targets[name])
        curvature = jnp.sum(curvature.reshape(len(curvature), -1), 1)
        return safe_divide(jnp.sum(jnp.maximum(-curvature, 0)), jnp.sum(jnp.abs(curvature)))

    concavity = jnp.max(jnp.stack(list(map(compute_concavity, outputs))))
    grads = {name: compute_output_gradient(name) for name in outputs}
    loss_weights = jnp.where(is_improved, 0, context.absence * label_weights) + replay_weight
    return ReplayResult(
        grads, hyperparams["strength"] * loss_weights, excess_losses, is_improved, concavity
    )


def _compute_position_weights(zero_grad: jax.Array) -> jax.Array:
    """At zero logits, a position of weight w has a gradient of 1-norm 2w(1 - 1/class_count)."""
    class_count = zero_grad.shape[-1]
    grad_norm = jnp.sum(jnp.abs(zero_grad), -1, keepdims=True)
    return grad_norm * class_count / max(2 * class_count - 2, 1)


def _compute_drift_scale(
    logits: jax.Array, targets: jax.Array, position_weights: jax.Array
) -> jax.Array:
    """Returns c ∝ q² / (1 - q), where q is how often samples from outputs and targets agree.

    The Hessian of the KL divergence has trace 1 - Σp², so it barely constrains confident logits.
    A q near 1 shows that the buffer is memorized, and then other examples drift unless replay
    resists.
    """
    agreements = jnp.sum(jax.nn.softmax(logits) * jax.nn.softmax(targets), -1, keepdims=True)
    agreement = safe_divide(jnp.sum(position_weights * agreements), jnp.sum(position_weights))
    return DRIFT_WEIGHT * jnp.square(agreement) / (1 + MIN_UNCERTAINTY - agreement)


def _compute_drift_gradient(drift: jax.Array) -> jax.Array:
    """Returns the gradient of the log of the variance of `drift` over the classes.

    That weights each position's squared drift by its inverse. A small buffer can be held at its
    targets, and is held firmly. A large one conflicts with the new task, and its targets yield.
    """
    drift -= drift.mean(-1, keepdims=True)
    variance = jnp.mean(jnp.square(drift), -1, keepdims=True)
    return 2 * drift / (drift.shape[-1] * (MIN_DRIFT_VARIANCE + variance))
