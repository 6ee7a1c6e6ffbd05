"""Resolves the recorded uses of one weight into a layout."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sal_optax._core.jaxprs import Shape
from sal_optax.layouts.layout import Layout, make_layout
from sal_optax.layouts.scopes import Weight
from sal_optax.layouts.tracing.values import Role, Use


def _drop_unit_axes(shape: Shape, axes: Iterable[int]) -> set[int]:
    """An axis of size 1 is equivalent in every role."""
    return {axis for axis in axes if shape[axis] > 1}


def resolve_layout(
    weight: Weight, uses: Sequence[Use], previous: dict[Weight, Layout]
) -> Layout | str:
    """The layout of `weight`, or the reason why it has none.

    Args:
        weight: The weight.
        uses: Its uses, in program order.
        previous: The layouts of the weights that the program uses before this one.
    """
    shape, rank = weight.shape, len(weight.shape)
    first = max(uses, key=lambda use: use.role, default=None)
    if first is not None and first.role <= Role.SCALE:
        return _resolve_elementwise(shape, first, previous)
    if first is None or first.role <= Role.FACTOR:
        outputs = first.output_axes if first and first.role == Role.UNKNOWN else range(rank)
        if len(_drop_unit_axes(shape, outputs)) < 2:
            return make_layout("vector", rank, (), outputs)
    if first is None:
        return "is not used by any layer"
    unsupported = [use.primitive for use in uses if use.role == Role.UNKNOWN]
    if unsupported and first.role <= Role.FACTOR:
        return f"is an operand of the unsupported primitive `{unsupported[0]}`"
    if first.role == Role.FACTOR:
        return _resolve_layer(shape, [first])
    return _resolve_layer(shape, [use for use in uses if use.role == first.role])


def _resolve_layer(shape: Shape, uses: Sequence[Use]) -> Layout | str:
    """Combines uses of one role. Each may cover the whole weight or a slice of it."""
    main = max(uses, key=lambda use: len(_drop_unit_axes(shape, use.input_axes)))
    inputs, outputs = main.input_axes, main.output_axes - main.input_axes
    for use in uses:
        differing = _drop_unit_axes(shape, use.input_axes ^ inputs)
        if not differing <= inputs.intersection(axis for axis, _ in use.axis_map.indices):
            return "is contracted along different axes by different layers"
    has_outputs = bool(_drop_unit_axes(shape, outputs))
    if _drop_unit_axes(shape, main.output_axes) and not has_outputs:
        return "is reshaped so that one axis contains both inputs and outputs"
    indexed = {axis for axis, _ in main.axis_map.indices} - main.axis_map.get_axes()
    outputs |= {axis for axis in indexed if _is_output_axis(axis, uses, has_outputs)}
    kind = "embedding" if main.role in (Role.EMBEDDING, Role.SELECTION) else "matrix"
    return make_layout(kind, len(shape), inputs, outputs)


def _is_output_axis(axis: int, uses: Sequence[Use], has_outputs: bool) -> bool:
    """Whether the slices along `axis` are parts of one layer rather than separate layers.

    They are parts of one layer if they are all applied to the same inputs. A single slice, or a
    loop over slices, is evidence for that only if the layer would otherwise have no output axis:
    a stack of layers may also share an input, as cross-attention shares the encoder's output.
    """
    indices_by_input = defaultdict(set)
    for use in uses:
        if axis in use.output_axes:
            return True
        for index in (index for indexed, index in use.axis_map.indices if indexed == axis):
            if index.loops and (has_outputs or index.loops <= use.layer_input.loops):
                return False
            indices_by_input[use.layer_input.number].add(index)
    first, *others = indices_by_input.values()
    return all(indices == first for indices in others) and (len(first) > 1 or not has_outputs)


def _resolve_elementwise(shape: Shape, use: Use, previous: dict[Weight, Layout]) -> Layout:
    """Follows the most recent layer whose outputs match. An unmatched offset is an embedding."""
    rank, outputs = len(shape), sorted(use.output_axes)
    sliced = {axis for axis, index in use.axis_map.indices if not index.loops}
    if sliced:
        axes = sorted(_drop_unit_axes(shape, range(rank)))
        for layer, layout in reversed(previous.items()):
            matched = _match_axes(shape, axes, layer.shape, layout.batch_axes + layout.output_axes)
            if matched and layout.kind == "matrix":
                outputs = sorted(
                    {*outputs, *(a for a in sliced if matched[a] in layout.output_axes)}
                )
                return make_layout("vector", rank, (), outputs)
    varying = sorted(_drop_unit_axes(shape, outputs))
    if len(varying) < 2:
        return make_layout("vector", rank, (), outputs)
    for layer, layout in reversed(previous.items()):
        for batch_axes in ((), layout.batch_axes):  # `vmap` keeps batch axes in the operand
            if matched := _match_axes(shape, varying, layer.shape, batch_axes + layout.output_axes):
                unstacked = [axis for axis in outputs if matched.get(axis) not in batch_axes]
                return make_layout("vector", rank, (), unstacked)
    if use.role == Role.SCALE:
        return make_layout("vector", rank, (), outputs)
    return make_layout("embedding", rank, outputs[:-1], outputs[-1:])


def _match_axes(
    shape: Shape, axes: Sequence[int], layer_shape: Shape, layer_axes: Iterable[int]
) -> dict[int, int]:
    """Pairs `axes` with `layer_axes` if their sizes are equal, ignoring a layer's size-1 axes."""
    layer_axes = sorted(_drop_unit_axes(layer_shape, layer_axes))
    is_equal = [shape[axis] for axis in axes] == [layer_shape[axis] for axis in layer_axes]
    return dict(zip(axes, layer_axes, strict=True)) if is_equal else {}
