"""The role of each axis of a weight."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Kind = Literal["matrix", "embedding", "vector"]


@dataclass(frozen=True)
class Layout:
    """Describes a weight as a batch of linear maps from inputs to outputs.

    The three tuples are sorted, and together they contain each axis once.

    Attributes:
        kind: ``"matrix"``, ``"embedding"`` for a lookup table, or ``"vector"`` for a weight that
            is applied elementwise.
        batch_axes: Axes of stacked layers or experts. Each slice is treated as a separate weight.
        input_axes: The contracted axes of a matrix or the rows of an embedding. Empty for a vector.
        output_axes: The remaining axes.
    """

    kind: Kind
    batch_axes: tuple[int, ...]
    input_axes: tuple[int, ...]
    output_axes: tuple[int, ...]

    @property
    def outputs_first(self) -> bool:
        """Whether the weight is applied as `W @ x`."""
        return self.output_axes < self.input_axes


def make_layout(
    kind: Kind, rank: int, input_axes: Collection[int], output_axes: Collection[int]
) -> Layout:
    """A layout in which all other axes are batch axes."""
    batch_axes = sorted(set(range(rank)).difference(input_axes, output_axes))
    return Layout(kind, tuple(batch_axes), tuple(sorted(input_axes)), tuple(sorted(output_axes)))


def make_vector(rank: int, batch_rank: int = 0) -> Layout:
    """(*batch, *outputs)."""
    return make_layout("vector", rank, (), range(batch_rank, rank))


def make_embedding(rank: int) -> Layout:
    """(*batch, rows, features)."""
    return make_layout("embedding", rank, [rank - 2], [rank - 1])


def make_inputs_first(rank: int, batch_rank: int = 0, output_rank: int = 1) -> Layout:
    """(*batch, *inputs, *outputs), as in Flax."""
    first_output = rank - output_rank
    return make_layout("matrix", rank, range(batch_rank, first_output), range(first_output, rank))


def make_single_output(rank: int, output_axis: int, batch_rank: int = 0) -> Layout:
    """A matrix in which every axis after the batch axes is an input, except `output_axis`."""
    return make_layout("matrix", rank, set(range(batch_rank, rank)) - {output_axis}, [output_axis])


def make_outputs_first(rank: int, batch_rank: int = 0) -> Layout:
    """(*batch, output, *inputs), as in Equinox and PyTorch."""
    return make_single_output(rank, batch_rank, batch_rank)


def list_common_layouts(rank: int) -> list[Layout]:
    """Flax's order with one or two output axes, then every other position of one output axis."""
    flax_layouts = [
        make_inputs_first(rank, batch_rank, output_rank)
        for output_rank in (1, 2)
        for batch_rank in range(rank - output_rank)
    ]
    return flax_layouts + [make_single_output(rank, axis) for axis in range(rank - 1)]
