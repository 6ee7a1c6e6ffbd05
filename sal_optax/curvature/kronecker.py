"""Kronecker-factored curvature of one parameter, and functions of it.

Each layer's curvature is `mean * (left ⊗ right)`, where both factors have a mean eigenvalue of 1.
Eigenvectors are stored, so any function of the curvature costs four thin matrix products.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import safe_divide

type Axes = tuple[int, ...]


class Factor(NamedTuple):
    """A symmetric matrix for each layer: low-rank plus isotropic, or diagonal."""

    eigenvectors: Any  # (layers, size, rank), leading first; None if the factor is diagonal
    eigenvalues: Any  # (layers, 1, rank), or None
    diagonal: Any  # (layers, size), or (layers, 1): the eigenvalue of all remaining directions


class Curvature(NamedTuple):
    """The curvature of every layer in one parameter."""

    mean_eigenvalue: jax.Array  # (layers, 1, 1)
    left: Factor
    right: Factor


@dataclass(frozen=True)
class Factorization:
    """The static split of a parameter's axes. A rank of 0 selects a diagonal factor."""

    shape: tuple[int, ...]
    layer_axes: Axes
    side_axes: tuple[Axes, Axes]
    ranks: tuple[int, int]

    @property
    def _axis_order(self) -> Axes:
        return self.layer_axes + self.side_axes[0] + self.side_axes[1]

    @property
    def axis_sides(self) -> np.ndarray:
        """For each axis, 0 if it counts layers, 1 if it is on the left and 2 if on the right."""
        sides = np.zeros(max(len(self.shape), 1), np.int32)  # Orbax stores no empty array
        sides[list(self.side_axes[0])], sides[list(self.side_axes[1])] = 1, 2
        return sides

    def get_size(self, axes: Axes) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return tuple(map(self.get_size, (self.layer_axes, *self.side_axes)))

    def to_matrices(self, x: jax.Array) -> jax.Array:
        """Reshapes a parameter-shaped array to (layers, rows, columns), in float32 or float64."""
        dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
        return x.astype(dtype).transpose(self._axis_order).reshape(self.matrix_shape)

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        ordered = matrices.reshape([self.shape[axis] for axis in self._axis_order])
        return ordered.transpose(np.argsort(self._axis_order).tolist())


def make_zero_curvature(factorization: Factorization) -> Curvature:
    layer_count, *sizes = factorization.matrix_shape

    def make_zeros(*shape: int) -> jax.Array:
        return jnp.zeros((layer_count, *shape), jnp.float32)

    left, right = (
        Factor(make_zeros(size, rank), make_zeros(1, rank), make_zeros(1))
        if rank
        else Factor(None, None, make_zeros(size))
        for size, rank in zip(sizes, factorization.ranks, strict=True)
    )
    return Curvature(make_zeros(1, 1), left, right)


def _get_eigenvalue_blocks(curvature: Curvature) -> dict[tuple[bool, bool], jax.Array]:
    """Relative eigenvalues, keyed by whether the left and the right direction is a stored one."""
    _, left, right = curvature
    rows, columns = {False: left.diagonal[:, :, None]}, {False: right.diagonal[:, None]}
    if left.eigenvalues is not None:
        rows[True] = left.eigenvalues.mT
    if right.eigenvalues is not None:
        columns[True] = right.eigenvalues
    return {(i, j): row * column for i, row in rows.items() for j, column in columns.items()}


def _matmul_fast(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies at the device's fast precision, which suffices for a preconditioner."""
    return jnp.matmul(a, b, precision="default")


def _project_blocks(
    function: Callable[[jax.Array], jax.Array], curvature: Curvature, x: jax.Array
) -> dict[tuple[bool, bool], tuple[jax.Array, jax.Array]]:
    """Returns each block's coefficient and its projection of `x`.

    The projections are nested, so each coefficient excludes those of the blocks that contain it.
    """
    values = {key: function(block) for key, block in _get_eigenvalue_blocks(curvature).items()}
    left, right = curvature.left.eigenvectors, curvature.right.eigenvectors
    base = values[False, False]
    blocks = {(False, False): (base, x)}
    if left is not None:
        blocks[True, False] = values[True, False] - base, _matmul_fast(left.mT.astype(x.dtype), x)
    if right is not None:
        blocks[False, True] = values[False, True] - base, _matmul_fast(x, right.astype(x.dtype))
    if left is not None and right is not None:
        coefficient = values[True, True] - values[True, False] - values[False, True] + base
        blocks[True, True] = (
            coefficient,
            _matmul_fast(blocks[True, False][1], right.astype(x.dtype)),
        )
    return blocks


def apply_spectral_function(
    function: Callable[[jax.Array], jax.Array], curvature: Curvature, x: jax.Array
) -> jax.Array:
    """Computes `function(left ⊗ right) @ x` for `x` of shape (layers, rows, columns)."""
    blocks = {
        key: coefficient.astype(x.dtype) * projection
        for key, (coefficient, projection) in _project_blocks(function, curvature, x).items()
    }
    left, right = curvature.left.eigenvectors, curvature.right.eigenvectors
    result = blocks[False, False]
    if left is not None:
        inner = blocks[True, False]
        if right is not None:
            inner += _matmul_fast(blocks[True, True], right.mT.astype(x.dtype))
        result += _matmul_fast(left.astype(x.dtype), inner)
    if right is not None:
        result += _matmul_fast(blocks[False, True], right.mT.astype(x.dtype))
    return result


def compute_quadratic_form(curvature: Curvature, x: jax.Array) -> jax.Array:
    """Computes `xᵀ F x`, summed over the layers."""
    blocks = _project_blocks(lambda eigenvalues: eigenvalues, curvature, x).values()
    terms = (
        jnp.sum(curvature.mean_eigenvalue * coefficient * jnp.square(projection.astype("f4")))
        for coefficient, projection in blocks
    )
    return jnp.maximum(sum(terms), 0)


def get_min_eigenvalue(curvature: Curvature) -> jax.Array:
    """Returns the smallest eigenvalue of `left ⊗ right`, as (layers, 1, 1)."""
    left, right = (jnp.min(factor.diagonal, axis=1) for factor in curvature[1:])
    return (left * right)[:, None, None]


def normalize_factor(factor: Factor, mean_eigenvalue: jax.Array) -> Factor:
    """Divides a factor by its mean eigenvalue, of shape (layers, 1)."""
    eigenvalues = factor.eigenvalues
    if eigenvalues is not None:
        eigenvalues = safe_divide(eigenvalues, mean_eigenvalue[..., None])
    return Factor(factor.eigenvectors, eigenvalues, safe_divide(factor.diagonal, mean_eigenvalue))
