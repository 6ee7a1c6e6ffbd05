"""The location of a source array's axes in an array that is derived from it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sal_optax._core.jaxprs import Shape

type AxisSet = frozenset[int]


class Factor(NamedTuple):
    """A factor of one dimension of the derived array. Reshapes put several in one dimension."""

    size: int
    axes: AxisSet = frozenset()  # the source axes that vary along this factor
    is_broadcast: bool = False


type Dimension = tuple[Factor, ...]  # major to minor


class Index(NamedTuple):
    """Identifies the element that has been selected along a source axis."""

    key: int = 0  # equal for equal indices
    loops: frozenset[int] = frozenset()  # IDs of the loops in which the index varies


def _get_size(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def _collect_axes(factors: Iterable[Factor]) -> AxisSet:
    return frozenset().union(*(factor.axes for factor in factors))


def _fuse_factors(factors: Sequence[Factor], size: int) -> Factor:
    return Factor(size, _collect_axes(factors), any(factor.is_broadcast for factor in factors))


@dataclass(frozen=True)
class AxisMap:
    """Maps each dimension of a derived array to the source axes that vary along it.

    A *position* is an axis number in the derived array, and an *axis* is one in the source.
    """

    source: int  # index of the source among the leaves
    dimensions: tuple[Dimension, ...]
    contracted_axes: AxisSet = frozenset()  # against another weight, like the rank axis of LoRA
    indices: frozenset[tuple[int, Index]] = frozenset()  # for the axes that indexing has removed

    @classmethod
    def make_identity(cls, source: int, shape: Shape) -> AxisMap:
        """The map of the source array itself."""
        factors = [Factor(size, frozenset({axis})) for axis, size in enumerate(shape)]
        return cls(source, tuple((factor,) for factor in factors))

    @property
    def shape(self) -> Shape:
        return tuple(map(_get_size, self.dimensions))

    @property
    def factors(self) -> list[Factor]:
        return [factor for dimension in self.dimensions for factor in dimension]

    @property
    def is_broadcast(self) -> bool:
        return any(factor.is_broadcast for factor in self.factors)

    @property
    def is_matrix(self) -> bool:
        """Whether two or more source axes still vary."""
        return len(_collect_axes(factor for factor in self.factors if factor.size > 1)) > 1

    def get_axes(self, positions: Iterable[int] | None = None) -> AxisSet:
        """The source axes that vary along `positions`, or along any position."""
        return _collect_axes((self if positions is None else self.permute(positions)).factors)

    def permute(self, positions: Iterable[int | None]) -> AxisMap:
        """Selects and reorders dimensions. `None` inserts one along which no source axis varies."""
        dimensions = tuple(() if i is None else self.dimensions[i] for i in positions)
        return replace(self, dimensions=dimensions)

    def resize(self, shape: Shape) -> AxisMap:
        """The map after padding, concatenation or sharding."""
        dimensions = tuple(
            factors if _get_size(factors) == size else (_fuse_factors(factors, size),)
            for factors, size in zip(self.dimensions, shape, strict=True)
        )
        return replace(self, dimensions=dimensions)

    def slice(self, shape: Shape, starts: Sequence[Index]) -> AxisMap:
        """The map after slicing. A dimension that is reduced to size 1 counts as indexed."""
        indexed = [i for i, size in enumerate(shape) if size == 1 < self.shape[i]]
        indices = {(axis, starts[i]) for i in indexed for axis in self.get_axes([i])}
        sliced = self.permute(None if i in indexed else i for i in range(len(shape)))
        return replace(sliced.resize(shape), indices=self.indices | indices)

    def assign_axes(self, position: int, axes: Iterable[int]) -> AxisMap:
        """Marks `axes` as varying along `position`, after their slices have been stacked again."""
        axes, dimensions = frozenset(axes), list(self.dimensions)
        if axes:
            dimensions[position] = (Factor(self.shape[position], axes | self.get_axes([position])),)
        indices = frozenset(item for item in self.indices if item[0] not in axes)
        return replace(self, dimensions=tuple(dimensions), indices=indices)

    def broadcast(self, shape: Shape) -> AxisMap:
        """The map after broadcasting or tiling to `shape`."""
        dimensions = tuple(
            factors
            if _get_size(factors) == size
            else (Factor(size // _get_size(factors), is_broadcast=True), *factors)
            for factors, size in zip(self.dimensions or [()] * len(shape), shape, strict=True)
        )
        return replace(self, dimensions=dimensions)

    def reshape(self, shape: Shape) -> AxisMap:
        """Distributes the factors over `shape`, and splits or fuses those that do not divide it."""
        original, dimensions = self.factors, []
        queue = [
            each for i, each in enumerate(original) if each.size > 1 or each not in original[:i]
        ]
        for position, size in enumerate(shape):
            factors: list[Factor] = []
            while queue and (remaining := size // _get_size(factors)) > 1:
                factor = queue.pop(0)
                while remaining % factor.size and factor.size % remaining:
                    following = queue.pop(0)
                    factor = _fuse_factors([factor, following], factor.size * following.size)
                if factor.size > remaining:
                    queue.insert(0, factor._replace(size=factor.size // remaining))
                factors.append(factor._replace(size=min(factor.size, remaining)))
            if position == len(shape) - 1:
                factors += queue
            elif size == 1 and queue and queue[0].size == 1:
                factors.append(queue.pop(0))
            elif shape[position + 1] > 1:  # a size-1 axis between two dimensions belongs to both
                factors += itertools.takewhile(lambda factor: factor.size == 1, queue)
            dimensions.append(tuple(factors))
        return replace(self, dimensions=tuple(dimensions))

    def contract(
        self, contracted: Sequence[int], positions: Sequence[int | None], shape: Shape
    ) -> AxisMap:
        """The map after a product with another weight, whose free axes replace `contracted`.

        In `x @ (A @ B)`, the axis that is contracted with `x` is axis 0 of A, and it also
        represents axis 0 of B.
        """
        axes = self.get_axes(contracted)
        dimensions = tuple(
            (Factor(size, axes),) if position is None else self.dimensions[position]
            for position, size in zip(positions, shape, strict=True)
        )
        return replace(self, dimensions=dimensions, contracted_axes=self.contracted_axes | axes)

    def remove_groups(self, position: int, group_count: int) -> AxisMap:
        """Removes the axes that `vmap` has folded into the feature groups of a convolution."""
        factors = self.dimensions[position]
        while len(factors) > 1 and group_count % factors[0].size == 0:
            group_count, factors = group_count // factors[0].size, factors[1:]
        dimensions = (*self.dimensions[:position], factors, *self.dimensions[position + 1 :])
        return replace(self, dimensions=dimensions)
