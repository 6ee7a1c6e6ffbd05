"""Matrix operations on a weight of any layout, viewed as (layers, inputs, outputs).

A layer is one slice along the batch axes. The weight itself is never reshaped or stacked, because
that would reshard it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import cast_to_float32
from sal_optax._core.sharding import shard_large_arrays
from sal_optax._core.xla_workarounds import broadcast_under_vmap
from sal_optax.layouts.layout import Layout

_MIN_SIZE_FOR_BF16 = 2**19  # elements in a layer; one that fits a CPU's cache gains nothing from it


def _compute_einsum(
    lhs: jax.Array, lhs_axes: list[int], rhs: jax.Array, rhs_axes: list[int], out_axes: list[int]
) -> jax.Array:
    """An einsum at the full precision of its operands, accumulated in float32 or float64."""
    dtype = jnp.float64 if lhs.dtype == jnp.float64 else jnp.float32
    precision = "highest" if lhs.dtype == dtype else "default"
    return jnp.einsum(
        lhs, lhs_axes, rhs, rhs_axes, out_axes, precision=precision, preferred_element_type=dtype
    )


def make_sign_matrix(rows: int, width: int) -> jax.Array:
    """A pseudorandom matrix of ±1 whose existing rows do not change when `rows` increases.

    Checkpoints contain sketches made with it, so it uses a hash that is independent of JAX's PRNG.
    """
    bits = jnp.arange(1, rows * width + 1, dtype=jnp.uint32).reshape(rows, width)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return 1 - 2 * cast_to_float32(bits >> 31)


@dataclass(frozen=True)
class MatrixView:
    """The shape and layout of one weight."""

    shape: tuple[int, ...]
    layout: Layout

    @property
    def layer_count(self) -> int:
        return math.prod(self.sizes(self.layout.batch_axes))

    @property
    def input_size(self) -> int:
        return math.prod(self.sizes(self.layout.input_axes))

    @property
    def output_size(self) -> int:
        return math.prod(self.sizes(self.layout.output_axes))

    @property
    def is_large(self) -> bool:
        return self.input_size * self.output_size >= _MIN_SIZE_FOR_BF16

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def cast_for_matmul(self, x: jax.Array) -> jax.Array:
        """Casts to bf16 for a large weight, which halves memory traffic, or else to float32."""
        if x.dtype == jnp.float64:
            return x
        return x.astype(jnp.bfloat16 if self.is_large else jnp.float32)

    def _get_einsum_labels(self) -> tuple[list[int], list[int], list[int]]:
        """Einsum labels of the weight, of an input basis, and of the weight in that basis."""
        batch, basis_axis = self.layout.batch_axes, len(self.shape)
        return (
            list(range(basis_axis)),
            [*batch, *self.layout.input_axes, basis_axis],
            [*batch, basis_axis, *self.layout.output_axes],
        )

    @functools.partial(jax.jit, static_argnums=0)
    def compute_row_energy(self, x: jax.Array) -> jax.Array:
        """The float32 sums of squares of a weight-shaped array, as (layers, inputs)."""
        kept_axes = [*self.layout.batch_axes, *self.layout.input_axes]
        summed = jnp.sum(jnp.square(cast_to_float32(x)), self.layout.output_axes)
        return summed.transpose(np.argsort(np.argsort(kept_axes))).reshape(
            self.layer_count, self.input_size
        )

    def broadcast_to_parameter(self, values: jax.Array) -> jax.Array:
        """Reshapes (layers,) or (layers, inputs) to broadcast against the weight."""
        axes = self.layout.batch_axes + (self.layout.input_axes if values.ndim == 2 else ())
        ordered = values.reshape(self.sizes(axes)).transpose(np.argsort(axes))
        return ordered.reshape([size if i in axes else 1 for i, size in enumerate(self.shape)])

    def project(self, transposed: jax.Array, x: jax.Array) -> jax.Array:
        """Bᵀx, for a Bᵀ of (layers, width, inputs) and a weight-shaped x."""
        weight, inputs, projected = self._get_einsum_labels()
        batch, rows = self.layout.batch_axes, self.layout.input_axes
        transposed = transposed.astype(x.dtype).reshape(*self.sizes(batch), -1, *self.sizes(rows))
        return _compute_einsum(transposed, [*batch, inputs[-1], *rows], x, weight, projected)

    def lift(self, basis: jax.Array, z: jax.Array) -> jax.Array:
        """Bz, weight-shaped, for a B of (layers, inputs, width) and a z from `project`."""
        weight, inputs, projected = self._get_einsum_labels()
        basis = basis.astype(z.dtype).reshape(*self.sizes(inputs[:-1]), -1)
        return _compute_einsum(basis, inputs, z, projected, weight)

    def probe(self, probes: jax.Array, x: jax.Array) -> jax.Array:
        """Ωᵀx, for an Ω of (inputs, width) that all layers share."""
        transposed = jnp.broadcast_to(probes.T, (self.layer_count, *probes.T.shape))
        return self.project(broadcast_under_vmap(transposed, jax.lax.stop_gradient(x)), x)

    @functools.partial(jax.jit, static_argnums=0)
    def multiply_gram(self, x: jax.Array, probes: jax.Array) -> jax.Array:
        """x xᵀΩ as (layers, inputs, width), for an Ω of (inputs, width), without forming x xᵀ."""
        weight, inputs, projected = self._get_einsum_labels()
        product = _compute_einsum(x, weight, self.probe(probes, x), projected, inputs)
        return shard_large_arrays(product.reshape(self.layer_count, *probes.shape))
