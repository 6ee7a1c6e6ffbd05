"""Groups layers of equal input size, so that their statistics share arrays during a step.

A layer is a matrix, an embedding or a vector, or one slice of a stacked one. With groups, the
compiled program hardly grows with depth. They depend on names and shapes, not on tree order.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.checks import is_traced
from sal_optax._core.sharding import shard_large_arrays
from sal_optax._core.xla_workarounds import prevent_recomputation, split_without_specializing
from sal_optax.layouts.views import MatrixView


@dataclass(frozen=True)
class Group:
    """The parameters whose layers have the same input size and rank."""

    input_size: int
    rank: int
    names: tuple[str, ...]
    layer_counts: tuple[int, ...]  # Of each parameter.
    layer_sizes: np.ndarray  # (layers,) the number of elements.
    is_convolution: np.ndarray  # (layers,) in two or more spatial dimensions.

    @property
    def layer_count(self) -> int:
        return len(self.layer_sizes)


@dataclass(frozen=True)
class ParameterGroups:
    """The protected parameters, as a sequence of groups. It is hashable, for `jit`."""

    names: tuple[str, ...]  # In the order of the tree.
    views: tuple[MatrixView, ...]
    max_rank: int

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    @functools.cached_property
    def view_by_name(self) -> dict[str, MatrixView]:
        return dict(zip(self.names, self.views, strict=True))

    @property
    def layer_count(self) -> int:
        return sum(view.layer_count for view in self.views)

    @property
    def layer_sizes(self) -> np.ndarray:
        """The number of elements in each layer, concatenated over the groups."""
        return np.concatenate([group.layer_sizes for group in self])

    def get_rank(self, name: str) -> int:
        """Returns the rank of the factor: 0 if the diagonal is exact, as for an embedding."""
        view = self.view_by_name[name]
        has_factor = view.layout.kind == "matrix" and view.input_size > 1
        return min(self.max_rank, view.input_size) if has_factor else 0

    def get_offsets(self) -> dict[str, tuple[int, int]]:
        """Returns each parameter's group index, and the index of its first layer there."""
        return {
            name: (group_index, sum(group.layer_counts[:index]))
            for group_index, group in enumerate(self)
            for index, name in enumerate(group.names)
        }

    def key_by_name(self, tree: Any) -> dict[str, jax.Array]:
        """Returns the leaves of a tree that is structured like the protected parameters."""
        return dict(zip(self.names, jax.tree.leaves(tree), strict=True))

    def concatenate(self, by_name: Mapping[str, Any]) -> list[Any]:
        """Concatenates the layers of each group. Values are arrays, or trees of one structure."""
        has_tracers = any(map(is_traced, jax.tree.leaves(dict(by_name))))
        by_name = shard_large_arrays(dict(by_name)) if has_tracers else by_name
        concatenate = jnp.concatenate if has_tracers else np.concatenate  # NumPy compiles nothing.
        return [
            jax.tree.map(lambda *parts: concatenate(parts), *map(by_name.get, group.names))
            for group in self
        ]

    def split(self, by_group: Sequence[Any], axis: int = 0) -> dict[str, Any]:
        """The inverse of `concatenate`."""
        return {
            name: part
            for group, tree in zip(self, by_group, strict=True)
            for name, part in zip(
                group.names, split_without_specializing(tree, group.layer_counts, axis), strict=True
            )
        }

    def compute_row_energies(self, arrays: Mapping[str, jax.Array]) -> list[jax.Array]:
        """Returns each input row's sum of squares, as (layers, rows) for each group."""
        views = self.view_by_name
        energies = {name: views[name].compute_row_energy(x) for name, x in arrays.items()}
        return prevent_recomputation(self.concatenate(energies))

    @functools.cached_property
    def _groups(self) -> list[Group]:
        names_by_shape: dict[tuple[int, int], list[str]] = {}
        for name in sorted(self.names):
            shape = self.view_by_name[name].input_size, self.get_rank(name)
            names_by_shape.setdefault(shape, []).append(name)
        return [self._make_group(*shape, names) for shape, names in sorted(names_by_shape.items())]

    def _make_group(self, input_size: int, rank: int, names: Sequence[str]) -> Group:
        views = [self.view_by_name[name] for name in names]
        counts = tuple(view.layer_count for view in views)
        sizes = np.repeat([input_size * view.output_size for view in views], counts)
        is_convolution = np.repeat([len(view.layout.input_axes) > 2 for view in views], counts)
        return Group(input_size, rank, tuple(names), counts, sizes.astype("f4"), is_convolution)
