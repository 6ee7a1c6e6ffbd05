"""The abstract values of layout tracing, and the uses of weights that it records."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sal_optax.layouts.tracing.axis_maps import AxisMap, AxisSet, Index


class Stage(enum.IntEnum):
    """How much an array depends on the data."""

    CONSTANT = enum.auto()  # computed from weights, constants and noise
    INPUT = enum.auto()  # may be data, but may also be a frozen weight or a mask
    ACTIVATION = enum.auto()  # depends on the output of a layer


@dataclass(frozen=True)
class Value:
    """The abstract value of an array.

    Attributes:
        stage: How much the array depends on the data.
        axis_maps: One for each occurrence of a weight in the array.
        loops: IDs of the loops between whose iterations the array changes.
        number: A value number, which is equal for arrays that are computed in the same way.
    """

    stage: Stage = Stage.CONSTANT
    axis_maps: tuple[AxisMap, ...] = ()
    loops: frozenset[int] = frozenset()
    number: int = field(default=0, compare=False)

    def transform(self, function: Callable[[AxisMap], AxisMap | None]) -> Value:
        """Applies `function` to each axis map, and drops those for which it returns `None`."""
        return replace(self, axis_maps=tuple(filter(None, map(function, self.axis_maps))))

    def to_index(self) -> Index:
        """This array as an index into a weight."""
        return Index(loops=self.loops) if self.loops else Index(self.number)


def make_value(stage: Stage, axis_maps: Iterable[AxisMap]) -> Value:
    """A value without duplicate axis maps. An activation contains no weights."""
    return Value(stage, () if stage == Stage.ACTIVATION else tuple(dict.fromkeys(axis_maps)))


class Role(enum.IntEnum):
    """How a weight is used. Among several uses, the largest role determines the layout."""

    OFFSET = enum.auto()
    SCALE = enum.auto()
    UNKNOWN = enum.auto()
    FACTOR = enum.auto()  # multiplied by another weight; the product may be applied to data later
    SELECTION = enum.auto()  # indexed; the slice may be applied to data later, like an expert
    MATRIX = enum.auto()
    EMBEDDING = enum.auto()  # takes precedence over a tied output layer


class Use(NamedTuple):
    """One equation that uses a weight."""

    axis_map: AxisMap
    role: Role
    primitive: str
    input_axes: AxisSet
    output_axes: AxisSet
    layer_input: Value = Value()  # the array that the weight is applied to
