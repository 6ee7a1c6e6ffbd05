"""Distillation targets: model outputs stored in full, or as top-k logits plus a tail."""

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import cast_to_float32

# `values`, and for top-k logits also `class_indices` and `tail_logsumexp`.
type Target = dict[str, jax.Array]

# Replaces -inf and other masking values. Its softmax probability is still exactly 0.
_MIN_LOGIT = -1e4


def normalize_outputs(outputs: jax.Array, is_logits: bool) -> jax.Array:
    """Casts to float32 and makes masked logits finite. NaN is preserved."""
    outputs = cast_to_float32(outputs)
    return jnp.maximum(outputs, _MIN_LOGIT) if is_logits else outputs


def compress_outputs(outputs: jax.Array, top_k: int | None) -> Target:
    """Keeps the `top_k` largest logits of each position, and the log-sum-exp of the others."""
    if top_k is None or outputs.shape[-1] <= 2 * top_k + 1:  # the full array is no larger
        return {"values": outputs}
    matrix = outputs.reshape(-1, outputs.shape[-1])  # the fast CPU top-k kernel needs two axes
    values, indices = (x.reshape(*outputs.shape[:-1], -1) for x in jax.lax.top_k(matrix, top_k))
    tail_logsumexp = _compute_tail_logsumexp(outputs, indices)
    return {"values": values, "class_indices": indices, "tail_logsumexp": tail_logsumexp}


def decompress_target(target: Target, outputs: jax.Array) -> jax.Array:
    """Returns dense targets. The tail's mass is distributed as in the current `outputs`."""
    if "class_indices" not in target:
        return target["values"]
    indices = target["class_indices"]
    offset = target["tail_logsumexp"] - _compute_tail_logsumexp(outputs, indices)
    return _set_classes(outputs + offset[..., None], indices, target["values"])


def backpropagate_through_tail(
    drift_grad: jax.Array, outputs: jax.Array, class_indices: jax.Array | None
) -> jax.Array:
    """Converts a gradient w.r.t. `outputs - decompress_target(...)` to one w.r.t. `outputs`.

    Tail classes drift only through their log-sum-exp, so each gets its softmax fraction of the
    tail's gradient. With equal fractions, logits of negligible probability would diverge.
    """
    if class_indices is None:
        return drift_grad
    is_tail = _make_tail_mask(outputs, class_indices)
    tail_grad = jnp.sum(drift_grad, -1, keepdims=True, where=is_tail)
    return jnp.where(is_tail, tail_grad * jax.nn.softmax(outputs, where=is_tail), drift_grad)


def _set_classes(logits: jax.Array, indices: jax.Array, values: jax.Array | bool) -> jax.Array:
    return jnp.put_along_axis(logits, indices, values, -1, inplace=False, mode="drop")


def _make_tail_mask(logits: jax.Array, class_indices: jax.Array) -> jax.Array:
    """XLA shares this mask between its uses, where each scatter into logits would copy them."""
    return _set_classes(jnp.ones_like(logits, bool), class_indices, False)


def _compute_tail_logsumexp(logits: jax.Array, class_indices: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, axis=-1, where=_make_tail_mask(logits, class_indices))
