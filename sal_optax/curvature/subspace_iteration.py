"""Estimates Kronecker factors from gradient samples without forming a square matrix.

For samples G whose covariance is the curvature, the factors are E[G Gᵀ] and E[Gᵀ G]. One pass over
the samples multiplies each factor by a thin probe matrix. The Nyström approximation of that sketch
gives eigenvectors, which are the probes of the next pass.
"""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.factorisations import matmul_float32
from sal_optax._core.numerics import safe_divide
from sal_optax.curvature.kronecker import Curvature, Factor, normalize_factor
from sal_optax.layouts.views import make_sign_matrix

_RELATIVE_SHIFT = 1e-6  # of the trace; bounds the inverse of a singular core in float32
_RELATIVE_RESOLUTION = 1e-5


class Sketch(NamedTuple):
    """Running sums for one factor C."""

    product: Any  # (layers, size, rank): C times the probes; None for a diagonal factor
    diagonal: jax.Array  # (layers, size), or its mean as (layers, 1) beside a product


type Sides[T] = tuple[T, T]


def make_initial_probes(curvature: Curvature) -> Sides[Any]:
    """Returns probes with unit columns for each low-rank factor."""

    def make_probes(factor: Factor) -> Any:
        if factor.eigenvectors is None:
            return None
        _, size, rank = shape = factor.eigenvectors.shape
        if size == rank:
            return jnp.broadcast_to(jnp.eye(size, rank, dtype=jnp.float32), shape)
        return jnp.broadcast_to(make_sign_matrix(size, rank) * size**-0.5, shape)

    return make_probes(curvature.left), make_probes(curvature.right)


def sketch_gradient(gradient: jax.Array, probes: Sides[Any]) -> Sides[Sketch]:
    """Sketches G Gᵀ and Gᵀ G for one sample of shape (layers, rows, columns)."""

    def sketch_side(matrix: jax.Array, probe: Any) -> Sketch:
        diagonal = jnp.sum(jnp.square(matrix), axis=-1)
        if probe is None:
            return Sketch(None, diagonal)
        product = matmul_float32(matrix, matmul_float32(probe.mT, matrix).mT)
        return Sketch(product, jnp.mean(diagonal, axis=-1, keepdims=True))

    gradient = gradient.astype(jnp.float32)
    return sketch_side(gradient, probes[0]), sketch_side(gradient.mT, probes[1])


def sketch_curvature(curvature: Curvature, probes: Sides[Any]) -> Sides[Sketch]:
    """Returns the expected `sketch_gradient` under an earlier estimate, so the two can be mixed."""

    def sketch_side(factor: Factor, other: Factor, probe: Any) -> Sketch:
        scale = curvature.mean_eigenvalue * get_factor_size(other)
        if probe is None:
            return Sketch(None, scale[:, 0] * factor.diagonal)
        residual, vectors = factor.diagonal[..., None], factor.eigenvectors
        excess = matmul_float32(
            vectors * (factor.eigenvalues - residual), matmul_float32(vectors.mT, probe)
        )
        return Sketch(scale * (excess + residual * probe), scale[:, 0])

    _, left, right = curvature
    return sketch_side(left, right, probes[0]), sketch_side(right, left, probes[1])


def get_factor_size(factor: Factor) -> int:
    return (factor.diagonal if factor.eigenvectors is None else factor.eigenvectors).shape[1]


def decompose_sketches(
    sketches: Mapping[str, Sides[Sketch]], probes: Mapping[str, Sides[Any]]
) -> dict[str, Curvature]:
    """Returns each parameter's curvature. Factors of equal shape share one compiled loop."""
    normalized, groups = {}, collections.defaultdict(list)
    for name, sides in sketches.items():
        for side, (product, diagonal) in enumerate(sides):
            mean = jnp.mean(diagonal, axis=-1, keepdims=True)
            if product is None:
                normalized[name, side] = normalize_factor(Factor(None, None, diagonal), mean)
            else:
                normalized[name, side] = safe_divide(product, mean[..., None]), probes[name][side]
                groups[product.shape[1:]].append((name, side))

    for keys in groups.values():
        stacked = jax.tree.map(lambda *x: jnp.concatenate(x), *(normalized[key] for key in keys))
        # Sequential, because a batched LAPACK call can deadlock XLA's thread pool on a CPU.
        factors = jax.lax.map(lambda pair: _decompose_nystrom(*pair), stacked)
        ends = np.cumsum([len(normalized[key][0]) for key in keys])[:-1]
        pieces = (jnp.split(field, ends) for field in factors)
        normalized |= zip(keys, map(Factor, *pieces, strict=True), strict=True)

    def assemble_curvature(name: str) -> Curvature:
        left, right = normalized[name, 0], normalized[name, 1]
        mean = jnp.mean(sketches[name][0].diagonal, axis=-1) / get_factor_size(right)
        return Curvature(mean[:, None, None], left, right)

    return {name: assemble_curvature(name) for name in sketches}


def _decompose_nystrom(product: jax.Array, probe: jax.Array) -> Factor:
    """Eigendecomposes Y (ΩᵀY)⁻¹ Yᵀ for Y = CΩ, where C has a mean eigenvalue of 1."""
    size, rank = product.shape
    shift = _RELATIVE_SHIFT * size
    product += shift * probe
    core_values, core_vectors = jnp.linalg.eigh(matmul_float32(probe.T, product))
    whitening = core_vectors * jax.lax.rsqrt(jnp.maximum(core_values, shift / 4))[None]
    basis, triangle = jnp.linalg.qr(matmul_float32(product, whitening))
    values, rotation = jnp.linalg.eigh(matmul_float32(triangle, triangle.T))
    # Anything below the resolution is rounding error, which would damp arbitrary directions.
    resolution = _RELATIVE_RESOLUTION * size
    values = jnp.where(values > resolution, values - shift, 0)[::-1]
    residual = jnp.clip((size - resolution - jnp.sum(values)) / max(size - rank, 1), 0, 1)
    residual = residual if size > rank else values[-1]
    eigenvalues = jnp.maximum(values, residual)
    return Factor(matmul_float32(basis, rotation[:, ::-1]), eigenvalues[None], residual[None])
