"""The formulas of coherence, novelty and resonance."""

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import safe_divide, safe_sqrt
from sal_optax._core.patterns import matmul_highest
from sal_optax.field.history import FieldState, Query, get_occupied_mask

MIN_HISTORY = 3  # Fewer patterns give no estimate of the reference distances.
_DUPLICATE_DISTANCE = 1e-4  # Closer patterns are duplicates. Also the minimum reference distance.
_DISTANCE_TOLERANCE = 1e-10  # The float32 rounding error of a cosine distance.
_CONTRAST_TOLERANCE = 1e-5  # The float32 rounding error of a contrast.
_DEFAULT_REFERENCE_DISTANCE = 0.25  # Used until the history provides an estimate.


def compute_coherence(state: FieldState, query: Query) -> jax.Array:
    """Scores the difference from white noise, by smoothness or by correlation with the history."""
    coherence = jnp.maximum(_compute_smoothness(query), _compute_correlation_score(state, query))
    return jnp.where(query.contrast > _CONTRAST_TOLERANCE, coherence, 0)


def _compute_smoothness(query: Query) -> jax.Array:
    d = len(query.centered)
    z = query.centered * safe_divide(1, query.contrast)
    roughness = d / (2 * (d - 1)) * jnp.sum(jnp.square(jnp.diff(z)))

    chunk_count = min(8, max(2, d // 8))
    chunk_size, long_count = divmod(d, chunk_count)  # `long_count` chunks have one more element.
    split_index = long_count * (chunk_size + 1)
    chunk_groups = (
        z[:split_index].reshape(long_count, chunk_size + 1),
        z[split_index:].reshape(chunk_count - long_count, chunk_size),
    )
    between_variance = sum(
        jnp.sum(jnp.square(chunks.sum(axis=1))) / chunks.shape[1] for chunks in chunk_groups
    )
    within_variance = (1 - between_variance) * ((d - 1) / (d - chunk_count))
    return 1 - jnp.clip(roughness, 0, 1) * jnp.clip(within_variance, 0, 1)


def _compute_correlation_score(state: FieldState, query: Query) -> jax.Array:
    # The Pearson correlations follow from the cosine distances, offsets and contrasts.
    correction = jnp.square(state.offsets - query.offset)
    correction += jnp.square(state.contrasts - query.contrast)
    correlations = 1 - safe_divide(
        query.distances - correction / 2, state.contrasts * query.contrast, 1
    )
    max_correlation = jnp.max(jnp.where(state.contrasts > _CONTRAST_TOLERANCE, correlations, 0))
    max_correlation = jnp.clip(max_correlation, 0, 1 - 1e-6)
    # -log of the p-value under white noise, then a Bonferroni correction for the history's size.
    surprisal = -(len(query.centered) - 2) / 2 * jnp.log1p(-jnp.square(max_correlation))
    evidence = jnp.maximum(0, surprisal - jnp.log(_get_pattern_count(state)))
    return evidence / (evidence + 2)


def compute_novelty(state: FieldState, query: Query) -> jax.Array:
    """Scores the nearest-neighbor distance relative to those within the history."""
    distance = jnp.min(jnp.where(get_occupied_mask(state), query.distances, 2))
    neighbor_distances = jnp.min(
        jnp.where(state.distances > _DUPLICATE_DISTANCE, state.distances, np.inf), axis=1
    )
    neighbor_distances = jnp.where(neighbor_distances < np.inf, neighbor_distances, 0)
    reference = _DUPLICATE_DISTANCE + _compute_quantile(state, neighbor_distances, 0.75)
    # The first row is zero only if all patterns in the history are equal.
    has_estimate = (state.size >= MIN_HISTORY) & (jnp.max(state.distances[0]) > _DISTANCE_TOLERANCE)
    reference = jnp.where(has_estimate, reference, _DEFAULT_REFERENCE_DISTANCE)
    novelty = jnp.where(
        distance > _DISTANCE_TOLERANCE, distance**2 / (distance**2 + 1.5 * reference**2), 0
    )
    return jnp.where(state.size > 0, novelty, 1)


def compute_resonance(state: FieldState, query: Query) -> jax.Array:
    """Scores the proximity to the history's centroid, relative to the history's radius."""
    n = _get_pattern_count(state)
    # For unit vectors, ‖x - centroid‖² = 2 · (mean distance of x) - (mean pairwise distance).
    mean_distances = matmul_highest(state.distances, jnp.ones_like(state.offsets)) / n
    variance = jnp.sum(mean_distances) / n
    radii = safe_sqrt(2 * mean_distances - variance)
    radius = _DUPLICATE_DISTANCE + _compute_quantile(state, radii, 0.95) * safe_divide(n, n - 1)
    squared_distance = jnp.maximum(0, 2 * jnp.sum(query.distances) / n - variance)
    return jnp.where(state.size >= MIN_HISTORY, radius**2 / (radius**2 + squared_distance), 0)


def _get_pattern_count(state: FieldState) -> jax.Array:
    return jnp.maximum(state.size, 1).astype(jnp.float32)


def _compute_quantile(state: FieldState, values: jax.Array, level: float) -> jax.Array:
    """Returns the linearly interpolated quantile of non-negative `values` in occupied slots."""
    k = min(len(values), int((1 - level) * len(values)) + 3)
    largest_values, _ = jax.lax.top_k(jnp.where(get_occupied_mask(state), values, 0), k)
    indices = jnp.arange(k, dtype=jnp.float32)
    quantile_index = (1 - level) * (_get_pattern_count(state) - 1)
    return jnp.sum(largest_values * jnp.maximum(0, 1 - jnp.abs(indices - quantile_index)))
