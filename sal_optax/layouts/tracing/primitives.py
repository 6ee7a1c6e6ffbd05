"""The effect of each primitive on the weights in its operands."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jax.extend import core

from sal_optax._core.jaxprs import get_shape
from sal_optax.layouts.tracing import shape_rules
from sal_optax.layouts.tracing.axis_maps import AxisMap
from sal_optax.layouts.tracing.shape_rules import DotAxes, Positions, list_other_axes
from sal_optax.layouts.tracing.values import Role, Stage, Use, Value, make_value

_SCALING_PRIMITIVES = {"mul", "div", "pow"}
_ELEMENTWISE_PRIMITIVES = {
    *_SCALING_PRIMITIVES,
    *("add", "add_any", "sub", "max", "min", "rem", "atan2", "complex", "clamp", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"),
}


def make_elementwise_use(axis_map: AxisMap, role: Role, primitive: str = "") -> Use:
    """A use without input axes."""
    return Use(axis_map, role, primitive, frozenset(), axis_map.get_axes())


def restore_loop_axes(axis_map: AxisMap, position: int, loops: frozenset[int]) -> AxisMap:
    """Assigns the axes that `loops` iterate over to the `position` where they stack results."""
    axes = (axis for axis, index in axis_map.indices if index.loops & loops)
    return axis_map.assign_axes(position, axes)


class PrimitiveRules:
    """Computes the abstract outputs of one equation, and appends its uses of weights to `uses`."""

    def __init__(self, eqn: core.JaxprEqn, operands: Sequence[Value], uses: list[Use]) -> None:
        self.eqn, self.name, self.operands, self.uses = eqn, eqn.primitive.name, operands, uses
        self.operand_shapes = list(map(get_shape, eqn.invars))
        self.output_shapes = list(map(get_shape, eqn.outvars))
        self.shape = self.output_shapes[0] if eqn.outvars else ()
        self.stage = max((operand.stage for operand in operands), default=Stage.CONSTANT)
        self.axis_maps = [axis_map for operand in operands for axis_map in operand.axis_maps]
        # A layer that is applied to constants may reconstruct a weight, as a codebook does.
        self.layer_stage = Stage.INPUT if self.stage == Stage.CONSTANT else Stage.ACTIVATION

    def compute_outputs(self) -> list[Value]:
        """One value for each output of the equation."""
        count = len(self.output_shapes)
        if self.name.startswith(("random_", "threefry")):
            return [Value()] * count  # a weight with added noise remains a weight
        if dot_axes := shape_rules.get_dot_axes(self.eqn):
            return [self._apply_dot(dot_axes)]
        if self.name == "conv_general_dilated":
            return [self._apply_convolution()]
        if not self.axis_maps or all(0 in shape for shape in self.output_shapes):
            return [Value(self.stage)] * count
        moved = list(map(self._move_first_operand, range(count)))
        if any(value.axis_maps for value in moved):
            return moved
        if self.name in _ELEMENTWISE_PRIMITIVES:
            return [self._apply_elementwise()]
        if self.name.startswith("scatter"):
            return [self._apply_scatter()]
        match self.name:
            case "concatenate" | "stack":
                return [self._apply_concatenation()]
            case "dynamic_update_slice":
                return [self._apply_dynamic_update_slice()]
            case "dynamic_slice":
                return [self._apply_dynamic_slice()]
            case "gather":
                return [self._apply_gather()]
        if self.operand_shapes == self.output_shapes and "call" not in self.name:
            return list(self.operands)  # casts, unary functions, barriers, sharding constraints
        if not self.name.startswith(("reduce_", "arg")):  # reductions occur in norms and penalties
            self._record_elementwise(self.axis_maps, Role.UNKNOWN)
        return [Value(self.stage)] * count

    def _move_first_operand(self, output_index: int) -> Value:
        if 0 in self.output_shapes[output_index]:
            return Value()
        return self.operands[0].transform(
            lambda axis_map: shape_rules.move_axes(self.eqn, axis_map, output_index)
        )

    def _record_layer(
        self,
        axis_map: AxisMap,
        role: Role,
        input_positions: Iterable[int],
        output_positions: Iterable[int],
        layer_input: Value,
    ) -> None:
        inputs, outputs = axis_map.get_axes(input_positions), axis_map.get_axes(output_positions)
        if role in (Role.EMBEDDING, Role.SELECTION) and inputs & axis_map.contracted_axes:
            role = Role.MATRIX  # the other factor is the embedding
        if inputs:
            self.uses.append(Use(axis_map, role, self.name, inputs, outputs, layer_input))
        else:
            self._record_elementwise([axis_map], Role.SCALE)

    def _record_elementwise(self, axis_maps: Iterable[AxisMap], role: Role) -> None:
        self.uses += [make_elementwise_use(axis_map, role, self.name) for axis_map in axis_maps]

    def _apply_elementwise(self) -> Value:
        """A weight that is not broadcast remains a weight unless an operand is an activation."""
        stage = max(
            min(operand.stage, Stage.INPUT)
            if math.prod(shape) == 1 < math.prod(self.shape)
            else operand.stage
            for operand, shape in zip(self.operands, self.operand_shapes, strict=True)
        )
        retained = []
        for axis_map in (each.broadcast(self.shape) for each in self.axis_maps):
            if stage != Stage.CONSTANT or axis_map.is_broadcast:
                self._record_elementwise([axis_map], self._get_elementwise_role(axis_map))
            if not axis_map.is_broadcast and (stage == Stage.CONSTANT or axis_map.is_matrix):
                retained.append(axis_map)
        return make_value(stage if retained else self.stage, retained)

    def _get_elementwise_role(self, axis_map: AxisMap) -> Role:
        if self.name not in _SCALING_PRIMITIVES:
            return Role.OFFSET
        varying = [i for i, size in enumerate(self.shape) if size > 1 and axis_map.get_axes([i])]
        is_outer_product = axis_map.is_matrix and any(
            shape[i] == 1 for shape in self.operand_shapes if shape for i in varying
        )
        return Role.UNKNOWN if is_outer_product else Role.SCALE  # a sum may complete the product

    def _apply_concatenation(self) -> Value:
        """Concatenated weights form a larger weight. Next to data, a weight is a learned token."""
        if self.stage != Stage.CONSTANT:
            self._record_elementwise(self.axis_maps, Role.OFFSET)
            return Value(self.stage)
        position = self.eqn.params["axis" if self.name == "stack" else "dimension"]
        positions: Positions = [*range(len(self.operand_shapes[0]))]
        if self.name == "stack":
            positions.insert(position, None)
        indices = defaultdict(set)
        for axis_map in self.axis_maps:
            for axis, index in axis_map.indices:
                indices[axis_map.source, axis].add(index)

        def map_part(part: AxisMap) -> AxisMap:
            axes = [axis for axis, _ in part.indices if len(indices[part.source, axis]) > 1]
            is_single_slice = self.name == "stack" or part.shape[position] == 1
            resized = part.permute(positions).resize(self.shape)
            return resized.assign_axes(position, axes if is_single_slice else [])

        return make_value(self.stage, map(map_part, self.axis_maps))

    def _apply_update(
        self, update: Value, indexed: dict[int, Value], positions: Positions
    ) -> Value:
        """Writes `update` into the first operand, at the indices in `indexed` by position."""
        target = self.operands[0]
        axis_maps = list(target.axis_maps)
        for axis_map in update.axis_maps:
            written = axis_map.permute(positions).resize(self.shape)
            for position, index in indexed.items():
                written = restore_loop_axes(written, position, index.loops)
            if written.is_matrix:
                axis_maps.append(written)
            else:  # a row or the values of a sparse update
                self._record_elementwise([axis_map], Role.OFFSET)
        stage = max(target.stage, update.stage, min(self.stage, Stage.INPUT))
        if stage == Stage.CONSTANT:
            return make_value(stage, axis_maps)
        self._record_elementwise([*target.axis_maps, *update.axis_maps], Role.OFFSET)
        return make_value(stage, (x for x in axis_maps if x.is_matrix and not x.is_broadcast))

    def _apply_scatter(self) -> Value:
        _, indices, update = self.operands
        indexed, positions = shape_rules.get_scatter_positions(self.eqn)
        return self._apply_update(update, dict.fromkeys(indexed[:1], indices), positions)

    def _apply_dynamic_update_slice(self) -> Value:
        _, update, *starts = self.operands
        return self._apply_update(update, dict(enumerate(starts)), [*range(len(self.shape))])

    def _apply_dynamic_slice(self) -> Value:
        operand, *starts = self.operands
        indexed = [
            i
            for i, start in enumerate(starts)
            if start.stage != Stage.CONSTANT and self.shape[i] == 1 < self.operand_shapes[0][i]
        ]
        if indexed:
            positions = [None if i in indexed else i for i in range(len(self.shape))]
            return self._apply_lookup(indexed, positions, starts[indexed[0]])
        indices = [start.to_index() for start in starts]
        return operand.transform(lambda axis_map: axis_map.slice(self.shape, indices))

    def _apply_gather(self) -> Value:
        """Constant indices along one axis select a part of a weight, like a slice."""
        operand, indices = self.operands
        indexed, positions = shape_rules.get_gather_positions(self.eqn)
        index_rank = len(self.operand_shapes[1]) - 1
        numbers = self.eqn.params["dimension_numbers"]
        is_single_axis = len(indexed) == 1 and index_rank < 2 and not numbers.operand_batching_dims
        if indices.stage != Stage.CONSTANT or not is_single_axis:
            return self._apply_lookup(indexed, positions, indices)
        window = [i for i in positions if i is not None]
        if index_rank == 0:
            shape = self.eqn.params["slice_sizes"]
            starts = [indices.to_index()] * len(shape)
            return operand.transform(lambda each: each.slice(shape, starts).permute(positions))
        if window:  # the result may be used as embedded positions or as a matrix
            for axis_map in operand.axis_maps:
                self._record_layer(axis_map, Role.SELECTION, indexed, window, indices)
        positions[list_other_axes(len(positions), numbers.offset_dims)[0]] = indexed[0]
        selected = (each.permute(positions).resize(self.shape) for each in operand.axis_maps)
        return make_value(Stage.INPUT if window else self.stage, selected)

    def _apply_lookup(self, indexed: Sequence[int], positions: Positions, indices: Value) -> Value:
        """A selected row is the output of an embedding. A selected matrix may be an expert."""
        window, matrices = [i for i in positions if i is not None], []
        for axis_map in self.operands[0].axis_maps:
            selected = axis_map.permute(positions).resize(self.shape)
            role = Role.SELECTION if selected.is_matrix else Role.EMBEDDING
            self._record_layer(axis_map, role, indexed, window, indices)
            if selected.is_matrix:
                matrices.append(selected)
        return Value(Stage.INPUT if matrices else self.layer_stage, tuple(matrices))

    def _find_weight_operands(self) -> list[int]:
        """Which of the first two operands are weights. A broadcast weight is a layer's input."""
        pair = self.operands[:2]
        sides = [i for i in (0, 1) if any(not each.is_broadcast for each in pair[i].axis_maps)]
        if not sides and pair[0].stage != pair[1].stage:
            sides = [i for i in (0, 1) if pair[i].axis_maps]
        min_stage = min((pair[i].stage for i in sides), default=None)
        if len(sides) == 1 and pair[sides[0]].stage > pair[1 - sides[0]].stage:
            return []  # the constant operand is a frozen weight
        return [i for i in sides if pair[i].stage == min_stage]

    def _apply_dot(self, dot_axes: Sequence[DotAxes]) -> Value:
        sides, products = self._find_weight_operands(), []
        for side in list_other_axes(2, sides):
            self._record_elementwise(self.operands[side].axis_maps, Role.OFFSET)
        for scales in self.operands[2:]:
            self._record_elementwise(scales.axis_maps, Role.SCALE)
        is_factorization = len(sides) == 2 and self.name != "ragged_dot_general"
        role = Role.FACTOR if is_factorization else Role.MATRIX
        for side in sides:
            contracted, free, positions = dot_axes[side]
            for axis_map in self.operands[side].axis_maps:
                self._record_layer(axis_map, role, contracted, free, self.operands[1 - side])
                if is_factorization:
                    products.append(axis_map.contract(contracted, positions, self.shape))
        return make_value(self.stage if is_factorization else self.layer_stage, products)

    def _apply_convolution(self) -> Value:
        output, *inputs = self.eqn.params["dimension_numbers"].rhs_spec
        image, kernel = self.operands
        self._record_elementwise(image.axis_maps, Role.OFFSET if kernel.axis_maps else Role.UNKNOWN)
        for axis_map in kernel.axis_maps:
            ungrouped = axis_map.remove_groups(output, self.eqn.params["feature_group_count"])
            self._record_layer(ungrouped, Role.MATRIX, inputs, [output], image)
        return Value(self.layer_stage)
