"""Low-rank algebra on lists of factors, each of shape (layers, rows, rank).

Each function runs one batched factorization for the whole model. That keeps compilation short,
and two concurrent batched LAPACK calls can deadlock XLA's thread pool on a CPU with few cores.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.factorisations import (
    compute_eigh,
    compute_inverse_root,
    eye_like,
    matmul_float32,
)
from sal_optax._core.numerics import safe_divide
from sal_optax.layouts.views import make_sign_matrix

_DIAGONAL_SHIFT = 1e-5  # Relative to the trace. It keeps a singular core definite in float32.


def make_test_matrix(row_count: int, rank: int) -> jax.Array:
    """Returns a sketch's fixed Ω: the identity at full rank, else signs with unit columns."""
    if rank == row_count:
        return jnp.eye(row_count, dtype=jnp.float32)
    return make_sign_matrix(row_count, rank) * row_count**-0.5


def compute_nystrom_factors(sketches: Sequence[jax.Array]) -> list[jax.Array]:
    """For each Y = CΩ, returns F with F Fᵀ = Y (ΩᵀY)⁻¹ Yᵀ, a lower bound on C."""
    cores = []
    for sketch in sketches:
        core = matmul_float32(make_test_matrix(*sketch.shape[1:]).T[None], sketch)
        trace = jnp.trace(core, axis1=1, axis2=2)[:, None, None]
        cores.append(core + jnp.where(trace > 0, _DIAGONAL_SHIFT * trace, 1) * eye_like(core))
    roots = _factorize_batched(compute_inverse_root, cores, 1.0)
    return list(map(matmul_float32, sketches, roots, strict=True))


def add_and_truncate(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> list[jax.Array]:
    """For each A and B of one rank, returns the best factor of that rank for A Aᵀ + B Bᵀ."""
    joined = [jnp.concatenate(pair, axis=-1) for pair in zip(first, second, strict=True)]
    grams = [matmul_float32(factor.mT, factor) for factor in joined]
    # At unit trace, the padding's eigenvalue of -1 sorts last and costs no precision.
    grams = [safe_divide(gram, jnp.trace(gram, axis1=1, axis2=2)[:, None, None]) for gram in grams]
    eigenvectors = _factorize_batched(lambda gram: compute_eigh(gram)[1][..., ::-1], grams, -1.0)
    return [
        matmul_float32(factor, vectors[..., : factor.shape[-1] // 2])
        for factor, vectors in zip(joined, eigenvectors, strict=True)
    ]


def compute_woodbury_factors(
    inverse_diagonals: Sequence[jax.Array], factors: Sequence[jax.Array]
) -> list[jax.Array]:
    """For each diagonal D⁻¹ and factor F, returns B with (D + F Fᵀ)⁻¹ = D⁻¹ - B Bᵀ."""
    scaled = [x[..., None] * factor for x, factor in zip(inverse_diagonals, factors, strict=True)]
    cores = [matmul_float32(factor.mT, x) for factor, x in zip(factors, scaled, strict=True)]
    cores = [core + eye_like(core) for core in cores]
    roots = _factorize_batched(compute_inverse_root, cores, 1.0)
    return list(map(matmul_float32, scaled, roots, strict=True))


def select_finite_layers[T](result: T, fallback: T) -> T:
    """Returns `result`, with `fallback` for each layer (first axis) that is not finite."""
    # A sum is finite only if its terms are, and it compiles to fewer kernels than `all`.
    is_finite = jnp.isfinite(sum(x.sum(range(1, x.ndim), "f4") for x in jax.tree.leaves(result)))
    return jax.tree.map(
        lambda new, old: jnp.where(is_finite.reshape(-1, *[1] * (new.ndim - 1)), new, old),
        result,
        fallback,
    )


def _factorize_batched(
    factorize: Callable[[jax.Array], jax.Array], matrices: Sequence[jax.Array], padding: float
) -> list[jax.Array]:
    """Applies `factorize` to square matrices of any sizes, padded with `padding` times I."""
    if not matrices:
        return []
    sizes = [matrix.shape[-1] for matrix in matrices]
    max_size = max(sizes)
    padded = [
        jnp.pad(matrix, ((0, 0), (0, max_size - size), (0, max_size - size)))
        + np.diag(np.float32(padding) * (np.arange(max_size) >= size))[None]
        for matrix, size in zip(matrices, sizes, strict=True)
    ]
    results = jax.lax.split(factorize(jnp.concatenate(padded)), list(map(len, matrices)))
    return [result[:, :size, :size] for result, size in zip(results, sizes, strict=True)]
