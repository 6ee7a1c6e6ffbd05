"""How JAX's primitives move axes from their operands to their outputs."""

from collections.abc import Iterable
from typing import NamedTuple

from jax.extend import core

from sal_optax._core.jaxprs import get_shape
from sal_optax.layouts.tracing.axis_maps import AxisMap, Index

type Positions = list[int | None]  # for each output dimension, the operand's dimension if any


def list_other_axes(rank: int, *excluded: Iterable[int]) -> list[int]:
    """The axes below `rank` that are in none of `excluded`."""
    return sorted(set(range(rank)).difference(*excluded))


def move_axes(eqn: core.JaxprEqn, axis_map: AxisMap, output_index: int) -> AxisMap | None:
    """Maps the first operand to an output, or returns `None` unless `eqn` only moves data."""
    params, shape = eqn.params, get_shape(eqn.outvars[output_index])
    rank, output_rank = len(axis_map.shape), len(shape)
    match eqn.primitive.name:
        case "broadcast_in_dim":
            sources = {target: i for i, target in enumerate(params["broadcast_dimensions"])}
            return axis_map.permute(map(sources.get, range(output_rank))).broadcast(shape)
        case "tile":
            return axis_map.broadcast(shape)
        case "reshape":
            return axis_map.permute(params.get("dimensions") or range(rank)).reshape(shape)
        case "transpose":
            return axis_map.permute(params["permutation"])
        case "squeeze":
            return axis_map.permute(list_other_axes(rank, params["dimensions"]))
        case "slice":
            return axis_map.slice(shape, list(map(Index, params["start_indices"])))
        case "split":
            return axis_map.slice(shape, [Index(output_index)] * rank)
        case "unstack":
            return remove_dimension(axis_map, params["axis"], Index(output_index))
        case "pad" | "all_to_all" if rank == output_rank:
            return axis_map.resize(shape)
    # Each of these collectives has several variants. Untiled ones add or remove a dimension.
    position = params.get("all_gather_dimension", params.get("scatter_dimension"))
    if position is None:
        return None
    positions: Positions = [*range(rank)]
    if output_rank > rank:
        positions.insert(position, None)
    elif output_rank < rank:
        del positions[position]
    return axis_map.permute(positions).resize(shape)


def remove_dimension(axis_map: AxisMap, position: int, index: Index) -> AxisMap:
    """The map after selecting `index` along `position`."""
    shape = tuple(1 if i == position else size for i, size in enumerate(axis_map.shape))
    sliced = axis_map.slice(shape, [index] * len(shape))
    return sliced.permute(list_other_axes(len(shape), [position]))


class DotAxes(NamedTuple):
    """The dimensions of one operand of a matrix product."""

    contracted: list[int]
    free: list[int]
    positions: Positions


def get_dot_axes(eqn: core.JaxprEqn) -> list[DotAxes] | None:
    """The dimensions of the first two operands, or `None` unless `eqn` is a matrix product."""
    groups = ()
    match eqn.primitive.name:
        case "dot_general" | "scaled_dot":
            contracted, batch = eqn.params["dimension_numbers"]
        case "scaled_matmul_wrapper":
            contracted, batch = ((2,), (2,)), ((0,), (0,))
        case "ragged_dot_general":
            numbers = eqn.params["ragged_dot_dimension_numbers"]
            (contracted, batch), groups = (
                numbers.dot_dimension_numbers,
                numbers.rhs_group_dimensions,
            )
        case _:
            return None
    lhs_free = list_other_axes(len(get_shape(eqn.invars[0])), contracted[0], batch[0])
    rhs_free = list_other_axes(len(get_shape(eqn.invars[1])), contracted[1], batch[1], groups)
    # A ragged product that contracts its ragged dimension has a leading group dimension.
    extra_rank = len(get_shape(eqn.outvars[0])) - len([*batch[0], *lhs_free, *rhs_free])
    leading = [None] * extra_rank
    lhs_positions = [*leading, *batch[0], *lhs_free, *[None] * len(rhs_free)]
    rhs_positions = [*leading, *batch[1], *[None] * len(lhs_free), *rhs_free]
    return [
        DotAxes(list(contracted[0]), lhs_free, lhs_positions),
        DotAxes(list(contracted[1]), rhs_free, rhs_positions),
    ]


def get_gather_positions(eqn: core.JaxprEqn) -> tuple[list[int], Positions]:
    """The operand dimensions that a `gather` indexes, and the positions of its other ones."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    indexed = [i for i in numbers.start_index_map if sizes[i] == 1]
    window = list_other_axes(
        len(sizes), numbers.collapsed_slice_dims, numbers.operand_batching_dims
    )
    sources = dict(zip(numbers.offset_dims, window, strict=True))
    positions = map(sources.get, range(len(get_shape(eqn.outvars[0]))))
    return indexed, [None if i in indexed else i for i in positions]


def get_scatter_positions(eqn: core.JaxprEqn) -> tuple[list[int], Positions]:
    """The output dimensions that a `scatter` indexes, and the positions of its updates."""
    numbers = eqn.params["dimension_numbers"]
    rank, update_rank = (len(get_shape(eqn.invars[i])) for i in (0, 2))
    window = list_other_axes(rank, numbers.inserted_window_dims, numbers.operand_batching_dims)
    sources = dict(zip(window, numbers.update_window_dims, strict=True))
    indexed = list_other_axes(rank, window)
    scattered = list_other_axes(update_rank, numbers.update_window_dims)
    if len(indexed) == len(scattered):
        sources |= zip(indexed, scattered, strict=True)
    return indexed, list(map(sources.get, range(rank)))
