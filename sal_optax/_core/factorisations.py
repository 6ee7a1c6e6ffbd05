"""Factorizations of batches of small symmetric matrices, specialized by platform.

A CPU loops over the batch: a batched call waits for XLA's thread pool, which other host devices
may occupy. An NVIDIA GPU uses a fixed number of matmuls, because a branch that contains a loop or
a cuSOLVER call is decided by the host, which then synchronizes on every step, taken or not.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import safe_divide
from sal_optax._core.sharding import cast_to_varying

_MAX_MATMUL_SIZE = 128  # The iteration counts are tested up to this matrix size.
_ROOT_ITERATIONS = 28  # Each multiplies an eigenvalue by 2.25, which covers float32's range.
_COUPLING_TOLERANCE = 1e-6  # Relative to the largest eigenvalue. Smaller entries are rounding.


def matmul_float32(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matmul at full float32 precision, which is not the default on accelerators."""
    return jnp.matmul(a, b, precision="float32")


def eye_like(matrices: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)


def compute_eigh(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns ascending eigenvalues, and the eigenvectors as columns."""
    return _dispatch_by_platform(lambda x: tuple(jnp.linalg.eigh(x)), eigh_by_products, matrices)


def compute_inverse_root(matrices: jax.Array) -> jax.Array:
    """Returns T with T Tᵀ = M⁻¹. It is not finite if M is not positive definite."""

    def invert_cholesky(matrix: jax.Array) -> jax.Array:
        root = jnp.linalg.cholesky(matrix)
        return jax.scipy.linalg.solve_triangular(root, eye_like(matrix), lower=True).mT

    return _dispatch_by_platform(invert_cholesky, inverse_root_by_products, matrices)


def inverse_root_by_products(matrices: jax.Array) -> jax.Array:
    """Orthonormalizes a basis under each matrix's inner product, by Newton-Schulz iteration."""
    matrices = (matrices + matrices.mT) / 2
    basis = eye_like(matrices) * jax.lax.rsqrt(_get_diagonal(matrices))[..., None]
    basis *= jax.lax.rsqrt(_compute_infinity_norm(_change_basis(basis, matrices)))
    root = _iterate_unrolled(
        _ROOT_ITERATIONS, lambda x: _apply_newton_schulz(x, _change_basis(x, matrices)), basis
    )
    error = jnp.abs(_change_basis(root, matrices) - eye_like(matrices))
    return jnp.where(jnp.all(error < 0.5, axis=(-2, -1), keepdims=True), root, jnp.nan)


def eigh_by_products(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Jacobi's method, rotating all pairs at once. The eigenvectors are always orthonormal."""
    size = matrices.shape[-1]
    # O(log size) large steps approximate the eigenvectors, and four small steps refine them.
    large_step = functools.partial(_rotate_basis, matrices, 2, 4)
    small_step = functools.partial(_rotate_basis, matrices, 0.5, 2)
    identity = cast_to_varying(eye_like(matrices), matrices)
    vectors = _iterate_unrolled(4 * math.ceil(math.log2(size / 2)), large_step, identity)
    vectors = _orthonormalize_columns(2, _iterate_unrolled(4, small_step, vectors))
    values = _get_diagonal(_change_basis(vectors, matrices))
    # Ranks are counted, because a large sort is a library call too.
    ranks = jnp.sum(_compare_pairs(values) < 0, axis=-1)
    permutation = jax.nn.one_hot(ranks, size, dtype=matrices.dtype)
    return jnp.sum(values[..., None] * permutation, axis=-2), matmul_float32(vectors, permutation)


def _dispatch_by_platform[T](
    solver: Callable[..., T], matmul_solver: Callable[..., T], matrices: jax.Array
) -> T:
    cuda_solver = matmul_solver if matrices.shape[-1] <= _MAX_MATMUL_SIZE else solver
    cpu_solver = functools.partial(jax.lax.map, solver)
    return jax.lax.platform_dependent(matrices, cpu=cpu_solver, cuda=cuda_solver, default=solver)


def _iterate_unrolled(
    count: int, step_fn: Callable[[jax.Array], jax.Array], initial: jax.Array
) -> jax.Array:
    return jax.lax.fori_loop(0, count, lambda _, value: step_fn(value), initial, unroll=True)


def _apply_newton_schulz(columns: jax.Array, gram: jax.Array) -> jax.Array:
    """One iteration, which moves the columns' Gram matrix towards I."""
    return matmul_float32(columns, 1.5 * eye_like(gram) - 0.5 * gram)


def _get_diagonal(matrices: jax.Array) -> jax.Array:
    return jnp.sum(matrices * eye_like(matrices), axis=-1)


def _compute_infinity_norm(matrices: jax.Array) -> jax.Array:
    """Returns the largest absolute row sum, an upper bound on the eigenvalues."""
    return jnp.max(jnp.sum(jnp.abs(matrices), axis=-1, keepdims=True), axis=-2, keepdims=True)


def _change_basis(basis: jax.Array, matrices: jax.Array) -> jax.Array:
    return matmul_float32(basis.mT, matmul_float32(matrices, basis))


def _rotate_basis(
    matrices: jax.Array, max_norm: float, iteration_count: int, basis: jax.Array
) -> jax.Array:
    """Takes a Jacobi step of at most `max_norm`, and orthonormalizes `iteration_count` times."""
    rotated = _change_basis(basis, matrices)
    values, coupling = _get_diagonal(rotated), rotated + rotated.mT
    is_coupled = jnp.abs(coupling) > _COUPLING_TOLERANCE * jnp.max(values, axis=-1)[..., None, None]
    gaps = jnp.abs(values[..., None, :] - values[..., None])
    angles = _compare_pairs(values) * jnp.arctan2(jnp.where(is_coupled, coupling, 0), gaps) / 2
    squared = matmul_float32(angles, angles)
    norm = _compute_infinity_norm(matmul_float32(squared, squared)) ** 0.25
    scale = jnp.minimum(safe_divide(max_norm, norm), 1)
    step = (eye_like(angles) + scale * angles) * jax.lax.rsqrt(1 + (scale * norm) ** 2 / 2)
    return _orthonormalize_columns(iteration_count, matmul_float32(basis, step))


def _orthonormalize_columns(iteration_count: int, columns: jax.Array) -> jax.Array:
    return _iterate_unrolled(
        iteration_count, lambda x: _apply_newton_schulz(x, matmul_float32(x.mT, x)), columns
    )


def _compare_pairs(values: jax.Array) -> jax.Array:
    """Returns sign(values[j] - values[i]) at [i, j]. Ties are broken by index."""
    gaps = values[..., None, :] - values[..., None]
    ones = jnp.ones_like(gaps)
    return jnp.where(gaps == 0, jnp.triu(ones) - jnp.tril(ones), jnp.sign(gaps))
