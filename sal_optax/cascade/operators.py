"""Search operators on the unit sphere: clustering, the Newton step and mutation.

Shapes use P for the number of slots, L for the number of leaders and d for the dimension.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import cast_to_float32, safe_divide, safe_sqrt
from sal_optax._core.patterns import matmul_highest

_MAX_TRUST_RADIUS = 0.8  # In radians. The local model is inaccurate at larger angles.
_MIN_CHILDREN = 3  # Fewer samples cannot separate the gradient from the curvature.
_MIN_RADEMACHER_SIZE = 64  # From this dimension, random signs work as well as Gaussian noise.


class Clusters(NamedTuple):
    """Clusters of pulses, in order of their leaders' decreasing fitness."""

    leaders: jax.Array  # (L,) slot indices
    is_nonempty: jax.Array  # (L,)
    member_mask: jax.Array  # (L, P), including the leader
    weights: jax.Array  # (L, P) recombination weights


def cluster_pulses(
    directions: jax.Array, fitness: jax.Array, is_eligible: jax.Array, count: int, threshold: float
) -> Clusters:
    """Greedily forms `count` clusters of pulses whose cosine to the leader exceeds `threshold`."""
    order = jnp.argsort(jnp.where(is_eligible, -fitness, jnp.inf), stable=True)
    inverse_order = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))

    def form_cluster(is_free: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        leader = jnp.argmax(jnp.where(is_free, fitness, -jnp.inf))
        is_close = jnp.minimum(matmul_highest(directions, directions[leader]), 1) > threshold
        is_member = is_free & (is_close | (jnp.arange(len(is_free), dtype=leader.dtype) == leader))
        return is_free & ~is_member, (leader, is_member)

    _, (leaders, member_mask) = jax.lax.scan(form_cluster, is_eligible, length=count, unroll=2)
    ranks = jnp.cumsum(member_mask[:, order], axis=1, dtype=jnp.float32)[:, inverse_order]
    sizes = jnp.sum(member_mask, axis=1, keepdims=True, dtype=jnp.float32)
    weights = jnp.maximum(0, jnp.log((sizes + 1) / 2 / jnp.maximum(ranks, 1)))
    weights = jnp.where(member_mask, jnp.where(sizes == 1, 1, weights), 0)
    weights = safe_divide(weights, jnp.sum(weights, axis=1, keepdims=True))
    return Clusters(leaders, jnp.any(member_mask, axis=1), member_mask, weights)


def compute_newton_step(
    directions: jax.Array,
    fitness: jax.Array,
    is_child: jax.Array,
    parent_index: jax.Array,
    trust_radius: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the end point and the angle of a Newton step from a parent p.

    It fits f(u) - f(p) = g·u - k (1 - p·u) to the children u, with g orthogonal to p. The model's
    maximum is at the angle atan2(‖g‖, k) along g. The angle is 0 if the fit is degenerate.
    """
    parent = directions[parent_index]
    offsets = directions - parent[None]
    distances = jnp.where(is_child, jnp.sum(jnp.square(offsets), axis=1) / 2, 0)  # 1 - p·u
    gains = jnp.where(is_child, fitness - fitness[parent_index], 0).astype(directions.dtype)
    gains = safe_divide(gains, jnp.max(jnp.abs(gains)))  # Invariant to the scale of the fitness.
    # The children are centered on the parent, so the linear term cancels in their total gain.
    curvature = -safe_divide(jnp.sum(gains), jnp.sum(distances))
    linear_gains = gains + curvature * distances
    gradient = (
        matmul_highest(linear_gains, offsets) + matmul_highest(linear_gains, distances) * parent
    )
    gradient_norm = safe_sqrt(matmul_highest(gradient, gradient))
    ascent_direction = normalize_vectors(gradient)
    projections = jnp.where(is_child, matmul_highest(offsets, ascent_direction), 0)
    slope = safe_divide(gradient_norm, matmul_highest(projections, projections))
    has_fit = (jnp.sum(is_child) >= _MIN_CHILDREN) & (slope > 0)
    angle = jnp.arctan2(jnp.where(has_fit, slope, 1), curvature)  # Not differentiable at (0, 0).
    angle = jnp.where(has_fit, jnp.minimum(angle, trust_radius.astype(angle.dtype)), 0)
    return jnp.cos(angle) * parent + jnp.sin(angle) * ascent_direction, angle


def compute_trust_radius(last_angle: jax.Array, has_improved: jax.Array) -> jax.Array:
    """Returns twice the last Newton step's angle if it improved the fitness, and otherwise half."""
    radius = jnp.minimum(last_angle * jnp.where(has_improved, 2, 0.5), _MAX_TRUST_RADIUS)
    return jnp.where(last_angle > 0, radius, _MAX_TRUST_RADIUS)


def allocate_slots(
    weights: jax.Array, leader_count: jax.Array, slot_count: int
) -> tuple[jax.Array, jax.Array]:
    """Allocates the slots after the first `leader_count` to leaders, in proportion to `weights`.

    Returns each slot's leader index, and whether the slot is for a child.
    """
    slots = jnp.arange(slot_count, dtype=jnp.int32)
    cumulative_weights = jnp.cumsum(weights)
    positions = (
        (cast_to_float32(slots - leader_count) + 0.25)
        / cast_to_float32(jnp.maximum(slot_count - leader_count, 1))
        * cumulative_weights[-1]
    )
    is_child = (slots >= leader_count) & (cumulative_weights[-1] > 0)
    owners = jnp.sum(positions[:, None] >= cumulative_weights[None], axis=1, dtype=jnp.int32)
    return jnp.where(is_child, owners, jnp.where(slots < leader_count, slots, 0)), is_child


def sample_children(
    key: jax.Array, parents: jax.Array, step_sizes: jax.Array, child_mask: jax.Array
) -> jax.Array:
    """Samples (P, d) directions normalize(x + σ ε), with ε a random unit vector orthogonal to x.

    `parents` are the (L, d) unit vectors x, and `child_mask` (L, P) selects each one's children.
    """
    child_mask = child_mask.astype(parents.dtype)
    noise = _sample_noise(key, child_mask.shape[1], parents.shape[1]).astype(parents.dtype)
    child_counts = jnp.sum(child_mask, axis=1, keepdims=True)
    # `compute_newton_step` assumes that each family's noise has zero mean.
    weights = jnp.where(child_counts >= _MIN_CHILDREN, safe_divide(child_mask, child_counts), 0)
    noise_means = matmul_highest(weights, noise)
    parent_indices = jnp.argmax(child_mask, axis=0)
    noise, centers = noise - noise_means[parent_indices], parents[parent_indices]
    noise = normalize_vectors(noise - jnp.sum(noise * centers, axis=1, keepdims=True) * centers)
    return normalize_vectors(centers + step_sizes[parent_indices, None].astype(noise.dtype) * noise)


def _sample_noise(key: jax.Array, row_count: int, size: int) -> jax.Array:
    if size < _MIN_RADEMACHER_SIZE:
        return jax.random.normal(key, (row_count, size), jnp.float32)
    # One random bit per element: Gaussian sampling would cost more than the rest of the step.
    words = jax.random.bits(key, (-(-row_count // 32), 1, size), jnp.uint32)
    bit_masks = 1 << jnp.arange(32, dtype=jnp.uint32)[None, :, None]
    signs = jnp.where(words & bit_masks, jnp.float32(1), jnp.float32(-1))
    return signs.reshape(-1, size)[:row_count]


def normalize_vectors(vectors: jax.Array) -> jax.Array:
    """Normalizes along the last axis, and maps zero to zero. Squares must not overflow."""
    norms = safe_sqrt(jnp.sum(jnp.square(vectors), axis=-1, keepdims=True))
    return vectors * safe_divide(1, norms)
