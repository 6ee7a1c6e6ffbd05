"""Reduces each layer's gradient to a fixed-size sketch, and that to statistics of its inputs."""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.factorisations import matmul_float32
from sal_optax._core.numerics import cast_to_float32, compute_squared_norms, safe_divide, safe_sqrt
from sal_optax._core.sharding import replicate_arrays
from sal_optax.layouts.views import MatrixView, make_sign_matrix

SKETCH_ROWS, SKETCH_COLUMNS = 16, 32
STATISTICS_SIZE = SKETCH_ROWS**2
_ZERO_SUM_TOLERANCE = 0.03  # The bf16 rounding error of a zero sum, over the norm of its terms.


def get_layer_kinds(views: Sequence[MatrixView]) -> np.ndarray:
    """Returns "matrix", "embedding", "vector" or "skipped" for each layer."""
    return np.repeat(_get_parameter_kinds(views), [view.layer_count for view in views])


def has_inputs(kinds: np.ndarray) -> np.ndarray:
    """Returns which layers have input statistics."""
    return np.isin(kinds, ("matrix", "embedding"))


def sketch_gradients(views: Sequence[MatrixView], grads: Sequence[jax.Array]) -> jax.Array:
    """Returns all that the detector reads of the gradients, as (layers, rows, columns).

    For a matrix it is ΩᵀGΨ, with fixed sign matrices Ω and Ψ. For an embedding it is each token's
    squared gradient, and for a softmax bias whether each class is among the labels, both bucketed.
    For a skipped matrix it only shows whether there is a gradient.
    """
    # Equally long vectors are batched, to save kernels. Matrices may have different shardings.
    indices, sketches, vectors_by_size = [], [], collections.defaultdict(list)
    skipped_indices = []
    for index, (view, kind) in enumerate(zip(views, _get_parameter_kinds(views), strict=True)):
        if kind == "vector":
            vectors_by_size[view.output_size].append(index)
        elif kind == "skipped":
            skipped_indices.append(index)
        else:
            indices.append(index)
            sketches.append(_sketch_weight_gradient(view, grads[index]))
    for vector_indices in vectors_by_size.values():
        indices += vector_indices
        vectors = [_flatten_layers(views[index], grads[index]) for index in vector_indices]
        sketches.append(_find_present_classes(jnp.concatenate(vectors)))
    if skipped_indices:  # XLA shares these sums with the gradient's norm.
        indices += skipped_indices
        is_trained = compute_squared_norms([grads[index] for index in skipped_indices]) > 0
        counts = np.array([views[index].layer_count for index in skipped_indices])
        sketches.append(_sum_into_buckets(jnp.repeat(cast_to_float32(is_trained), counts)[:, None]))
    layer_indices = np.repeat(indices, [views[index].layer_count for index in indices])
    return jnp.concatenate(replicate_arrays(sketches))[np.argsort(layer_indices, kind="stable")]


def sample_input_energies(views: Sequence[MatrixView], grads: Sequence[jax.Array]) -> jax.Array:
    """Returns the fraction of each matrix's squared gradient in evenly spaced input rows."""
    samples = []
    for view, grad, kind in zip(views, grads, _get_parameter_kinds(views), strict=True):
        if kind == "matrix":
            energy = replicate_arrays(view.compute_row_energy(grad))
            energy = energy[:, :: -(-view.input_size // STATISTICS_SIZE) | 1]  # An odd stride.
            samples.append(jnp.pad(energy, ((0, 0), (0, STATISTICS_SIZE - energy.shape[1]))))
    is_matrix = get_layer_kinds(views) == "matrix"
    energies = jnp.concatenate([jnp.zeros((1, STATISTICS_SIZE), jnp.float32), *samples])
    energies = safe_divide(energies, jnp.sum(energies, axis=1, keepdims=True))
    return energies[np.cumsum(is_matrix, dtype=np.int32) * is_matrix]


def compute_input_statistics(
    kinds: np.ndarray, sketch: jax.Array, last_sketch: jax.Array
) -> jax.Array:
    """Returns one batch's input covariance, or its token or class frequencies, for each layer.

    Two consecutive gradients share the model's error, which says little about the inputs. Their
    difference is the noise of individual examples.
    """
    noise = sketch - last_sketch
    noise = safe_divide(noise, jnp.linalg.norm(noise, axis=(1, 2), keepdims=True))
    buckets = sketch.reshape(len(sketch), -1)[:, :STATISTICS_SIZE]
    frequencies = safe_divide(buckets, jnp.sum(buckets, axis=1, keepdims=True))
    covariance = matmul_float32(noise, noise.mT).reshape(-1, STATISTICS_SIZE)
    return jnp.where((kinds == "matrix")[:, None], covariance, frequencies)


def _get_parameter_kinds(views: Sequence[MatrixView]) -> list[str]:
    """Of equally shaped matrices it reads the first two and the last, whatever the depth."""
    kinds, indices_by_view = list(map(_get_kind, views)), collections.defaultdict(list)
    for index, view in enumerate(views):
        if kinds[index] == "matrix":
            indices_by_view[view].append(index)
    skipped = {index for indices in indices_by_view.values() for index in indices[2:-1]}
    return ["skipped" if index in skipped else kind for index, kind in enumerate(kinds)]


def _get_kind(view: MatrixView) -> str:
    return view.layout.kind if view.input_size > 1 else "vector"


def _make_projection(size: int, width: int) -> jax.Array:
    if size > width:
        return make_sign_matrix(size, width)
    return jnp.eye(size, width, dtype=jnp.float32)


def _sum_into_buckets(values: jax.Array) -> jax.Array:
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % STATISTICS_SIZE)))
    buckets = jnp.sum(padded.reshape(len(values), -1, STATISTICS_SIZE), axis=1)
    padding = SKETCH_ROWS * SKETCH_COLUMNS - STATISTICS_SIZE
    return jnp.pad(buckets, ((0, 0), (0, padding))).reshape(-1, SKETCH_ROWS, SKETCH_COLUMNS)


def _flatten_layers(view: MatrixView, grad: jax.Array) -> jax.Array:
    batch_axes = view.layout.batch_axes
    grad = jnp.moveaxis(replicate_arrays(cast_to_float32(grad)), batch_axes, range(len(batch_axes)))
    return grad.reshape(view.layer_count, -1)


def _find_present_classes(grads: jax.Array) -> jax.Array:
    """A softmax gradient sums to 0, and is negative only for a class that is in the batch."""
    sums_to_zero = jnp.abs(jnp.sum(grads, 1)) < _ZERO_SUM_TOLERANCE * jnp.linalg.norm(grads, axis=1)
    return _sum_into_buckets(cast_to_float32(sums_to_zero[:, None] & (grads < 0)))


@functools.partial(jax.jit, static_argnums=0)
def _sketch_weight_gradient(view: MatrixView, grad: jax.Array) -> jax.Array:
    if _get_kind(view) == "embedding":
        return _sum_into_buckets(replicate_arrays(view.compute_row_energy(grad)))
    projected = view.probe(_make_projection(view.input_size, SKETCH_ROWS), cast_to_float32(grad))
    projected = projected.reshape(view.layer_count, SKETCH_ROWS, view.output_size)
    # Outputs respond to different examples, so normalizing them keeps one from dominating.
    squared_norms = jnp.sum(jnp.square(projected), axis=1, keepdims=True)
    projected = safe_divide(projected, safe_sqrt(squared_norms))
    return matmul_float32(projected, _make_projection(view.output_size, SKETCH_COLUMNS)[None])
