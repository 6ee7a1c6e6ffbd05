"""The slow stage of detection: distances between two sets of input statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sal_optax._core.factorisations import compute_eigh, matmul_float32
from sal_optax._core.numerics import cast_to_float32, safe_divide
from sal_optax.detection.features import SKETCH_ROWS, STATISTICS_SIZE, has_inputs

_UNUSED_FRACTION = 1e-3  # Of the mean. Below it, a direction or a token counts as unused.
_ABSENT_FRACTION = 0.1  # The same for a class; the reference may include a change's first steps.


class TransformedStatistics(NamedTuple):
    """Two functions of each layer's input statistics, both (layers, STATISTICS_SIZE)."""

    coordinates: jax.Array  # Euclidean distances between them measure relative changes.
    inverse: jax.Array  # Its inner product with a batch's statistics is large for novel inputs.


def count_steps(kinds: np.ndarray, statistics: jax.Array) -> jax.Array:
    """Returns the number of nonzero gradients in a sum of statistics, as (layers, 1)."""
    mask = np.where((kinds == "matrix")[:, None], np.eye(SKETCH_ROWS).ravel(), 1)
    return jnp.sum(statistics * mask.astype(np.float32), axis=1, keepdims=True)


def normalize_statistics(kinds: np.ndarray, statistics: jax.Array) -> jax.Array:
    """Scales a covariance to unit trace, and frequencies to unit sum."""
    return safe_divide(statistics, count_steps(kinds, statistics))


def transform_statistics(kinds: np.ndarray, statistics: jax.Array) -> TransformedStatistics:
    """The coordinates are the matrix logarithm of a covariance, and 2√p for frequencies p."""
    from_frequencies = TransformedStatistics(
        2 * jnp.sqrt(jnp.maximum(statistics, 0)), 1 / (jnp.abs(statistics) + _UNUSED_FRACTION)
    )
    (matrix_indices,) = np.nonzero(kinds == "matrix")
    if not matrix_indices.size:
        return from_frequencies
    covariances = statistics[matrix_indices].reshape(-1, SKETCH_ROWS, SKETCH_ROWS)
    eigenvalues, eigenvectors = compute_eigh(covariances)
    # With fewer than SKETCH_ROWS inputs, the smallest eigenvalues belong to the padding.
    input_count = _count_inputs(statistics[matrix_indices])[:, None]
    is_used = np.arange(SKETCH_ROWS, 0, -1, dtype=np.float32)[None] <= input_count
    eigenvalues = jnp.maximum(eigenvalues, 0) + _UNUSED_FRACTION / SKETCH_ROWS
    log_sum = jnp.sum(jnp.log(eigenvalues), 1, keepdims=True, where=is_used)
    centered_logs = jnp.log(eigenvalues) - log_sum / input_count

    def set_matrices(all_layers: jax.Array, spectrum: jax.Array) -> jax.Array:
        scaled = eigenvectors * jnp.where(is_used, spectrum, 0)[:, None]
        matrices = matmul_float32(scaled, eigenvectors.mT)
        return all_layers.at[matrix_indices].set(matrices.reshape(-1, STATISTICS_SIZE))

    spectra = centered_logs / jnp.sqrt(input_count), 1 / eigenvalues
    return TransformedStatistics(*map(set_matrices, from_frequencies, spectra, strict=True))


def compute_anomaly_score(
    kinds: np.ndarray, statistics: jax.Array, reference: TransformedStatistics
) -> jax.Array:
    """Returns the mean over layers of a batch's log Mahalanobis energy under `reference`."""
    energy = jnp.sum(statistics * reference.inverse, axis=1)
    is_valid = has_inputs(kinds) & (energy > 0)
    log_sum = jnp.sum(jnp.log(jnp.where(is_valid, energy, 1)))
    return safe_divide(log_sum, jnp.sum(cast_to_float32(is_valid)))


def compute_coordinate_distances(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns each layer's distance, or 0 if it had no gradient on either side."""
    is_observed = jnp.any(first != 0, axis=1) & jnp.any(second != 0, axis=1)
    return jnp.where(is_observed, jnp.linalg.norm(first - second, axis=1), 0)


def compute_reliability(kinds: np.ndarray, statistics: jax.Array) -> jax.Array:
    """Returns a factor that discounts a distance by four standard errors, more with few inputs."""

    def compute_discount(input_count: jax.Array | int) -> jax.Array:
        return 1 / (1 + 4 / jnp.sqrt(cast_to_float32(input_count * (input_count + 1))))

    discount = compute_discount(_count_inputs(statistics)) / compute_discount(SKETCH_ROWS)
    return jnp.where(kinds == "matrix", discount, 1)


def compute_input_layer_distance(
    kinds: np.ndarray,
    distance: jax.Array,
    noise: jax.Array,
    *,
    is_relative: bool = True,
    needs_both: ArrayLike = False,
) -> jax.Array:
    """Returns `distance / noise` for the layers that receive the data; 0 if none has both.

    The inputs of hidden layers drift during training, so it uses the matrix that moved least,
    relative to its noise if `is_relative`.
    A position embedding hardly depends on the data, so it uses the noisiest embedding.
    The result is the geometric mean of the two, or with `needs_both` the smaller one.
    """
    is_valid = (distance > 0) & (noise > 0)
    log_ratios = jnp.log(jnp.where(is_valid, safe_divide(distance, noise), 1))
    is_matrix, is_embedding = is_valid & (kinds == "matrix"), is_valid & (kinds == "embedding")
    movement = log_ratios if is_relative else distance
    matrix_log = log_ratios[jnp.argmin(jnp.where(is_matrix, movement, jnp.inf))]
    embedding_log = log_ratios[jnp.argmax(jnp.where(is_embedding, noise, 0))]
    is_present = jnp.stack([jnp.any(is_matrix), jnp.any(is_embedding)])
    logs = jnp.stack([matrix_log, embedding_log])
    mean_log = safe_divide(jnp.sum(logs, where=is_present), cast_to_float32(is_present).sum())
    result = jnp.where(needs_both, jnp.min(jnp.where(is_present, logs, mean_log)), mean_log)
    return jnp.where(jnp.any(is_present), jnp.exp(result), 0)


def compute_mean_distance(kinds: np.ndarray, distance: jax.Array, noise: jax.Array) -> jax.Array:
    """Returns the geometric mean of `distance / noise` over the layers that have both."""
    ratios = safe_divide(distance, noise)
    is_valid = has_inputs(kinds) & (ratios > 0)
    log_sum = jnp.sum(jnp.log(jnp.where(is_valid, ratios, 1)))
    return jnp.exp(safe_divide(log_sum, jnp.sum(cast_to_float32(is_valid))))


def compute_spread(kinds: np.ndarray, distance: jax.Array, noise: jax.Array) -> jax.Array:
    """Returns the largest `distance / noise` of a layer over the smallest."""
    ratios = safe_divide(distance, noise)
    is_valid = has_inputs(kinds) & (ratios > 0)
    largest = jnp.max(ratios, where=is_valid, initial=0)
    return safe_divide(largest, jnp.min(ratios, where=is_valid, initial=jnp.inf))


def compute_missing_class_fraction(
    kinds: np.ndarray, before: jax.Array, after: jax.Array
) -> jax.Array:
    """Returns the total frequency in `before` of the classes that are absent from `after`."""
    is_softmax = (kinds == "vector") & (jnp.sum(after, axis=1) > 0)
    missing = jnp.sum(before, axis=1, where=after < _ABSENT_FRACTION * before)
    return jnp.max(missing, where=is_softmax, initial=0)


def has_only_added_tokens(
    kinds: np.ndarray, before: jax.Array, after: jax.Array, noise: jax.Array
) -> jax.Array:
    """Whether some tokens have become frequent and hardly any rare, as when a corpus grows."""
    index = jnp.argmax(jnp.where(kinds == "embedding", noise, -1))
    before, after = before[index], after[index]
    added = jnp.sum(after, where=3 * before < after)
    removed = jnp.sum(before, where=3 * after < before)
    return jnp.logical_and(bool(np.any(kinds == "embedding")), removed < _ABSENT_FRACTION * added)


def has_only_added_inputs(
    kinds: np.ndarray, before: jax.Array, after: jax.Array, distance: jax.Array
) -> jax.Array:
    """The same for the input rows of the matrix that moved least, as when augmentation starts."""
    index = jnp.argmin(jnp.where((kinds == "matrix") & (distance > 0), distance, jnp.inf))
    before, after = (safe_divide(x[index], jnp.sum(x[index])) for x in (before, after))
    added = jnp.sum(after, where=2 * before < after)
    removed = jnp.sum(before, where=2 * after < before)
    return (removed + _UNUSED_FRACTION < _ABSENT_FRACTION * added) & jnp.any(before > 0)


def _count_inputs(covariances: jax.Array) -> jax.Array:
    """Returns the number of nonzero diagonal entries of each flattened covariance."""
    diagonals = covariances[:, :: SKETCH_ROWS + 1]
    return jnp.maximum(jnp.sum(cast_to_float32(diagonals > 0), axis=1), 1)
