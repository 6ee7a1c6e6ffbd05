"""Stacks equally shaped vectors along the layer axis, so that one kernel serves them all."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.xla_workarounds import split_without_specializing
from sal_optax.curvature.kronecker import Curvature, Factorization


class Stack(NamedTuple):
    """Parameters that share a factorization. A matrix is alone, since stacking would copy it."""

    names: tuple[str, ...]
    factorization: Factorization

    def to_matrices(self, arrays: Mapping[str, jax.Array]) -> jax.Array:
        """Returns the members' arrays as (layers, rows, columns)."""
        return jnp.concatenate([self.factorization.to_matrices(arrays[x]) for x in self.names])

    def from_matrices(self, matrices: jax.Array) -> dict[str, jax.Array]:
        """The inverse of `to_matrices`."""
        parts = [matrices]
        if len(self.names) > 1:
            sizes = [len(matrices) // len(self.names)] * len(self.names)
            parts = split_without_specializing(matrices, sizes)
        return dict(zip(self.names, map(self.factorization.from_matrices, parts), strict=True))

    def get_curvature(self, curvature: Mapping[str, Curvature]) -> Curvature:
        return jax.tree.map(lambda *x: jnp.concatenate(x), *map(curvature.get, self.names))

    def sum_by_parameter(self, matrices: jax.Array) -> jax.Array:
        """Returns the sum of each member's entries."""
        return jnp.sum(matrices, axis=(1, 2)).reshape(len(self.names), -1).sum(axis=1)


def make_stacks(
    factorizations: Mapping[str, Factorization], params: Mapping[str, Any]
) -> list[Stack]:
    """Partitions the parameters in `factorizations`."""
    names_by_key = collections.defaultdict(list)
    for name, factorization in factorizations.items():
        key = name if any(factorization.ranks) else (factorization, params[name].dtype)
        names_by_key[key].append(name)
    return [Stack(tuple(names), factorizations[names[0]]) for names in names_by_key.values()]


def concatenate_by_name(stacks: Sequence[Stack], values: Sequence[jax.Array]) -> jax.Array:
    """Joins one value for each member of each stack, sorted by the parameters' names."""
    return jnp.concatenate(values)[np.argsort([name for x in stacks for name in x.names])]
