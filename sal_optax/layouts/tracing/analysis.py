"""The abstract interpreter that records the uses of weights in a jaxpr."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import numpy as np
from jax.extend import core

from sal_optax._core.jaxprs import AbstractInterpreter, Shape
from sal_optax.layouts.tracing.axis_maps import AxisMap, Index
from sal_optax.layouts.tracing.primitives import (
    PrimitiveRules,
    make_elementwise_use,
    restore_loop_axes,
)
from sal_optax.layouts.tracing.shape_rules import remove_dimension
from sal_optax.layouts.tracing.values import Role, Stage, Use, Value, make_value


def _collect_loops(values: Sequence[Value]) -> frozenset[int]:
    return frozenset().union(*(value.loops for value in values))


class WeightUseAnalysis(AbstractInterpreter[Value, Use]):
    """Tracks the axes of each weight up to the equations that apply it to data."""

    def _get_current_loop(self) -> frozenset[int]:
        return frozenset(map(id, self.active_loops[-1:]))

    @override
    def make_constant(self, atom: Any) -> Value:
        is_scalar = isinstance(atom, core.Literal) and np.ndim(atom.val) == 0
        return Value(number=hash(str(atom.val)) if is_scalar else id(atom))

    @override
    def apply_primitive(self, eqn: core.JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        results = PrimitiveRules(eqn, operands, self.records).compute_outputs()
        loops = _collect_loops(operands).intersection(map(id, self.active_loops))
        number = hash((eqn.primitive, *eqn.params.values(), *(each.number for each in operands)))
        return [
            replace(result, loops=loops, number=hash((number, index)))
            for index, result in enumerate(results)
        ]

    @override
    def join_values(self, values: Sequence[Value]) -> Value:
        stage, loops = max(value.stage for value in values), _collect_loops(values)
        axis_maps = [axis_map for value in values for axis_map in value.axis_maps]
        if stage == Stage.ACTIVATION:  # a weight in place of an activation is a learned state
            self.records += [make_elementwise_use(each, Role.OFFSET) for each in axis_maps]
        number, *others = numbers = tuple(dict.fromkeys(value.number for value in values))
        if others:
            number, loops = hash(numbers), loops | self._get_current_loop()
        return replace(make_value(stage, axis_maps), loops=loops, number=number)

    @override
    def resize_value(self, value: Value, source: Shape, target: Shape) -> Value:
        loop = self._get_current_loop()
        if 0 in target:
            return replace(value, axis_maps=())
        if len(target) < len(source):
            sliced = value.transform(lambda each: remove_dimension(each, 0, Index(loops=loop)))
            return replace(sliced, loops=value.loops | loop, number=hash((value.number, loop)))
        if len(target) == len(source):
            return value.transform(lambda axis_map: axis_map.resize(target))

        def stack_iterations(axis_map: AxisMap) -> AxisMap:
            stacked = axis_map.permute([None, *range(len(source))]).resize(target)
            return restore_loop_axes(stacked, 0, loop)

        return value.transform(stack_iterations)
