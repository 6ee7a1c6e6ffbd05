"""Detects a loss that normalizes by batch statistics, as BatchNorm does in training mode.

The analysis tracks the example axis through the loss. BatchNorm is a sum over that axis, a square
root, and a product of the root with the per-example features, whose result the network then uses.
A load-balancing loss or a variance regularizer lacks at least one of these steps.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, override

import jax
import numpy as np
from jax.extend import core

from sal_optax._core.jaxprs import AbstractInterpreter, Shape, get_shape, trace_jaxpr
from sal_optax.layouts.tracing import shape_rules
from sal_optax.layouts.tracing.axis_maps import AxisMap, Factor, Index

# Source axes of the batch. The second counts only after the first has been indexed, as in a loop
# over stacked microbatches.
_EXAMPLE_AXIS, _MICROBATCH_AXIS = 0, 1


class _Tag(enum.Flag):
    """Properties of an array."""

    BATCH = enum.auto()  # depends on the batch
    PARAMETER = enum.auto()  # depends on the parameters but not on the batch
    FEATURES = enum.auto()  # depends on a layer's output other than through batch normalization
    STATISTIC = enum.auto()  # depends on the batch only through sums over the examples
    DEVIATION = enum.auto()  # the square root of a statistic
    AFFINE = enum.auto()  # a deviation times a parameter
    STANDARDIZED = enum.auto()  # per-example values scaled by a deviation
    NORMALIZED = enum.auto()  # depends on features that are scaled by a per-feature deviation
    BATCH_NORM = enum.auto()  # depends on a layer that is applied to such values


_SHARED_TAGS = _Tag.STATISTIC | _Tag.DEVIATION | _Tag.AFFINE  # hold if all batch operands have them


class _Value(NamedTuple):
    tags: _Tag = _Tag(0)
    axis_map: AxisMap | None = None  # of the batch; `None` if no example axis remains


def _find_example_positions(axis_map: AxisMap | None) -> list[int]:
    if axis_map is None:
        return []
    axis = min(axis_map.get_axes(), default=None)
    return [i for i in range(len(axis_map.shape)) if axis in axis_map.get_axes([i])]


def _select_axis_map(axis_maps: Iterable[AxisMap | None]) -> AxisMap | None:
    """The first map that contains an example axis, preferably of an array that is not broadcast."""
    candidates = [axis_map for axis_map in axis_maps if axis_map and axis_map.get_axes()]
    return min(candidates, key=lambda each: (min(each.get_axes()), each.is_broadcast), default=None)


def _mark_examples(shape: Shape, position: int) -> AxisMap:
    unmarked = AxisMap(0, tuple((Factor(size),) for size in shape))
    return unmarked.assign_axes(position, [_EXAMPLE_AXIS])


def _stack_examples(value: _Value, axis_map: AxisMap | None, shape: Shape) -> AxisMap | None:
    """The map of a loop's stacked results. A loop over single examples restores their axis."""
    is_per_example = value.tags & (_Tag.BATCH | _Tag.STATISTIC) == _Tag.BATCH
    if not is_per_example or (axis_map and _EXAMPLE_AXIS in axis_map.get_axes()):
        return axis_map
    return axis_map.assign_axes(0, [_EXAMPLE_AXIS]) if axis_map else _mark_examples(shape, 0)


def _combine_tags(values: Sequence[_Value]) -> _Tag:
    tags = functools.reduce(operator.or_, (value.tags for value in values), _Tag(0))
    for value in values:
        if _Tag.BATCH in value.tags:
            tags &= ~_Tag.PARAMETER & (value.tags | ~_SHARED_TAGS)
    return tags


def _map_operand(
    eqn: core.JaxprEqn, operand_index: int, axis_map: AxisMap, output_index: int
) -> AxisMap | None:
    """The map of an output, as far as one operand determines it."""
    name, params, shape = eqn.primitive.name, eqn.params, get_shape(eqn.outvars[output_index])
    rank = len(axis_map.shape)
    if 0 in shape:
        return None
    if operand_index == 0 and (moved := shape_rules.move_axes(eqn, axis_map, output_index)):
        return moved
    if name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        sources = {numbers.out_spec[0]: numbers.lhs_spec[0]} if operand_index == 0 else {}
        positions = list(map(sources.get, range(len(shape))))
    elif name == "gather" and operand_index == 0:
        _, positions = shape_rules.get_gather_positions(eqn)
    elif name == "gather":
        offsets, index_positions = params["dimension_numbers"].offset_dims, iter(range(rank))
        positions = [None if i in offsets else next(index_positions) for i in range(len(shape))]
    elif name.startswith("scatter") and operand_index:
        positions = shape_rules.get_scatter_positions(eqn)[1] if operand_index == 2 else None
    elif dot_axes := shape_rules.get_dot_axes(eqn):
        positions = dot_axes[operand_index].positions if operand_index < 2 else None
    elif name == "stack":
        positions = [*range(params["axis"]), None, *range(params["axis"], rank)]
    elif name == "dynamic_slice":
        return axis_map.slice(shape, [Index()] * rank) if operand_index == 0 else None
    else:
        reduced = params.get("axes", ()) if len(shape) < rank else ()
        positions = shape_rules.list_other_axes(rank, reduced)
    if positions is None or len(positions) != len(shape):
        return None
    return axis_map.permute(positions).resize(shape)


def _is_reduction(eqn: core.JaxprEqn) -> bool:
    return "axes" in eqn.params and eqn.primitive.name.startswith(("reduce_", "psum", "arg"))


def _compute_axis_map(
    eqn: core.JaxprEqn, operands: Sequence[_Value], output_index: int
) -> AxisMap | None:
    shape = get_shape(eqn.outvars[output_index])
    axis_maps = {i: each.axis_map for i, each in enumerate(operands) if each.axis_map}
    result = _select_axis_map(
        _map_operand(eqn, i, axis_map, output_index) for i, axis_map in axis_maps.items()
    )
    if eqn.primitive.name == "scatter" and len(get_shape(eqn.invars[2])) < len(shape):
        return _stack_examples(operands[2], result, shape)
    if result or _is_reduction(eqn) or eqn.primitive.name in ("slice", "dynamic_slice", "unstack"):
        return result
    # A permutation or an adjacency matrix replaces the leading axis by another of the same size.
    for axis_map in axis_maps.values():
        if shape and axis_map.shape[0] == shape[0] and _EXAMPLE_AXIS in axis_map.get_axes([0]):
            return _mark_examples(shape, 0)
    return None


def _sums_over_examples(eqn: core.JaxprEqn, operands: Sequence[_Value]) -> bool:
    """Whether `eqn` sums features over the examples. One number per example is not a feature."""
    positions = [
        set(_find_example_positions(operand.axis_map)) if len(get_shape(atom)) > 1 else set()
        for operand, atom in zip(operands, eqn.invars, strict=True)
    ]
    if dot_axes := shape_rules.get_dot_axes(eqn):
        pairs = list(zip(positions, dot_axes, strict=False))
        return any(positions) and all(own <= set(axes.contracted) for own, axes in pairs)
    return _is_reduction(eqn) and any(own.intersection(eqn.params["axes"]) for own in positions)


def _apply_product(operands: Sequence[_Value], tags: _Tag) -> _Tag:
    """The tags of an elementwise product or quotient, given the combined `tags` of its operands."""
    has_parameter = any(_Tag.PARAMETER in operand.tags for operand in operands)
    deviation = next((each.tags for each in operands if _Tag.DEVIATION in each.tags), None)
    if _Tag.DEVIATION in tags:
        return tags | _Tag.AFFINE if has_parameter else tags
    if deviation is None:
        is_per_example = any(operand.axis_map for operand in operands)
        is_affine = has_parameter and is_per_example and _Tag.STANDARDIZED in tags
        return tags | _Tag.BATCH_NORM if is_affine else tags
    if _Tag.FEATURES in deviation:
        tags &= ~_Tag.FEATURES
    if _Tag.STATISTIC in tags:
        return tags
    tags |= _Tag.STANDARDIZED
    if _Tag.FEATURES in deviation:
        tags |= _Tag.NORMALIZED
    return tags | _Tag.BATCH_NORM if _Tag.AFFINE in deviation else tags


class _BatchNormAnalysis(AbstractInterpreter[_Value, None]):
    """Propagates the tags and the example axis."""

    @override
    def make_constant(self, atom: Any) -> _Value:
        return _Value()

    @override
    def join_values(self, values: Sequence[_Value]) -> _Value:
        return _Value(_combine_tags(values), _select_axis_map(each.axis_map for each in values))

    @override
    def resize_value(self, value: _Value, source: Shape, target: Shape) -> _Value:
        axis_map = None if 0 in target else value.axis_map
        if axis_map:
            positions = [None, *range(len(source))][len(source) + 1 - len(target) :]
            axis_map = axis_map.permute(positions).resize(target)
        if len(target) > len(source) and 0 not in target:
            axis_map = _stack_examples(value, axis_map, target)
        return _Value(value.tags, _select_axis_map([axis_map]))

    @override
    def apply_primitive(self, eqn: core.JaxprEqn, operands: Sequence[_Value]) -> list[_Value]:
        name, tags = eqn.primitive.name, _combine_tags(operands)
        if _Tag.BATCH not in tags or not eqn.outvars:
            return [_Value(tags)] * len(eqn.outvars)
        axis_maps = [_compute_axis_map(eqn, operands, i) for i in range(len(eqn.outvars))]
        is_contraction = name == "conv_general_dilated" or bool(shape_rules.get_dot_axes(eqn))
        is_layer = is_contraction and any(_Tag.BATCH not in each.tags for each in operands[:2])
        if _sums_over_examples(eqn, operands) and not (is_layer and axis_maps[0]):
            tags |= _Tag.STATISTIC
        elif is_layer and _Tag.NORMALIZED in tags and _Tag.STATISTIC not in tags:
            tags |= _Tag.BATCH_NORM
        if is_contraction or _is_reduction(eqn):
            tags &= ~(_Tag.DEVIATION | _Tag.AFFINE | _Tag.STANDARDIZED)
        if is_layer or any(_Tag.PARAMETER in operand.tags for operand in operands):
            tags |= _Tag.FEATURES
        if name in ("mul", "div"):
            tags = _apply_product(operands, tags)
        elif name in ("sqrt", "rsqrt", "pow") and _Tag.STATISTIC in tags:
            tags |= _Tag.DEVIATION
            if math.prod(get_shape(eqn.outvars[0])) == 1:  # as in advantage normalization
                tags &= ~_Tag.FEATURES
        return [_Value(tags, axis_map) for axis_map in axis_maps]


def _make_batch_values(batch: Any) -> list[_Value]:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    may_be_microbatches = len({shape[:2] for shape in shapes if shape}) == 1

    def make_axis_map(shape: Shape) -> AxisMap | None:
        if not shape or 0 in shape:
            return None
        axis_map = _mark_examples(shape, 0)
        is_stacked = may_be_microbatches and len(shape) > 1
        return axis_map.assign_axes(1, [_MICROBATCH_AXIS]) if is_stacked else axis_map

    return [_Value(_Tag.BATCH, make_axis_map(shape)) for shape in shapes]


def check_no_batch_statistics(
    loss: Callable[..., Any], params: Any, batch: Any, *rest: Any
) -> None:
    """Raises if `loss(params, batch, *rest)` applies BatchNorm in training mode.

    Args:
        loss: A function that returns a scalar.
        params: The parameters.
        batch: A tree of arrays with the examples along their first axis.
        *rest: Further trees of arrays.
    """
    arguments = [
        *(_Value(_Tag.PARAMETER) for _ in jax.tree.leaves(params)),
        *_make_batch_values(batch),
        *(_Value() for _ in jax.tree.leaves(rest)),
    ]
    jaxpr = trace_jaxpr(loss, params, batch, *rest)
    tags = _combine_tags(_BatchNormAnalysis().evaluate_jaxpr(jaxpr, arguments))
    # Normalization that no layer follows is a regularizer, unless the whole loss depends on it.
    if _Tag.BATCH_NORM in tags or (_Tag.NORMALIZED in tags and _Tag.FEATURES not in tags):
        raise ValueError(
            "`loss_fn` normalizes by the statistics of its batch, as BatchNorm does in training "
            "mode. The running statistics would adapt to new data, and an optimizer cannot "
            "constrain them. Calibrate and train with `use_running_average=True`. If the model has "
            "no running statistics, pass its gradients as `grads`."
        )
