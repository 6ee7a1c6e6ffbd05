"""H, the decayed sum of the input covariances of all consolidated tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import safe_divide
from sal_optax.curvature import lowrank
from sal_optax.protection.sketch import CovarianceSketch


class LowRankCovariance(NamedTuple):
    """The H of several layers: F Fᵀ, plus a diagonal that makes its own diagonal exact."""

    factor: jax.Array | None  # (layers, rows, rank) F, with columns by decreasing norm.
    diagonal: jax.Array  # (layers, rows). Each task adds a mean of 1.
    gradient_rms: jax.Array  # (layers,) the geometric mean of the tasks' rms(G).

    @property
    def task_count(self) -> jax.Array:
        """The decayed number of tasks in each layer's H."""
        return jnp.mean(self.diagonal, axis=-1)

    @property
    def residual_diagonal(self) -> jax.Array:
        """The diagonal of H - F Fᵀ, as (layers, rows)."""
        if self.factor is None:
            return self.diagonal
        return jnp.maximum(self.diagonal - jnp.sum(jnp.square(self.factor), axis=-1), 0)

    def scale(self, weight: jax.Array) -> LowRankCovariance:
        """Multiplies H by a scalar, or by one number for each layer."""
        weight = jnp.broadcast_to(weight, self.gradient_rms.shape)[:, None]
        factor = None if self.factor is None else jnp.sqrt(weight)[..., None] * self.factor
        return LowRankCovariance(factor, weight * self.diagonal, self.gradient_rms)


def estimate_covariances(sketches: Sequence[CovarianceSketch]) -> list[LowRankCovariance]:
    """Returns one task's covariance for each group. It is 0 for a layer that had no gradient."""
    scales = [safe_divide(x.diagonal.shape[-1], x.trace)[:, None] for x in sketches]
    pairs = list(zip(scales, sketches, strict=True))
    products = [scale[..., None] * x.product for scale, x in pairs if x.product is not None]
    factors = iter(lowrank.compute_nystrom_factors(products))
    return [
        LowRankCovariance(
            None if x.product is None else next(factors), scale * x.diagonal, x.gradient_rms
        )
        for scale, x in pairs
    ]


def add_covariances(
    first: Sequence[LowRankCovariance], second: Sequence[LowRankCovariance]
) -> list[LowRankCovariance]:
    """Returns each group's sum. If a factorization fails, only the diagonal gains `second`."""
    factors = ([x.factor for x in term if x.factor is not None] for term in (first, second))
    sums = iter(lowrank.add_and_truncate(*factors))

    def add_group(old: LowRankCovariance, new: LowRankCovariance) -> LowRankCovariance:
        fraction = safe_divide(new.task_count, new.task_count + old.task_count)
        return LowRankCovariance(
            None if old.factor is None else lowrank.select_finite_layers(next(sums), old.factor),
            old.diagonal + new.diagonal,
            old.gradient_rms ** (1 - fraction) * new.gradient_rms**fraction,
        )

    return list(map(add_group, first, second, strict=True))
