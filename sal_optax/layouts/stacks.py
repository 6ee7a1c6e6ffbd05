"""Detection of the axes along which `scan` or `vmap` has stacked whole modules."""

from collections.abc import Callable

from sal_optax.layouts.conventions import Candidates, is_stacked_norm_scale
from sal_optax.layouts.layout import Layout, make_layout
from sal_optax.layouts.scopes import Axes, Scope, Weight, split_words

_STACK_WORDS = {"scan", "vmap", "stack", "stacked", "layers", "blocks", "experts", "ensemble"}

type CandidateFn = Callable[[Weight, Axes], Candidates]


def _get_layer_axes(weight: Weight, stack_axes: Axes) -> list[int]:
    return [axis for axis in range(len(weight.shape)) if axis not in stack_axes]


def insert_stack_axes(layout: Layout, weight: Weight, stack_axes: Axes) -> Layout:
    """Converts the layout of one layer of a stack to the layout of the whole weight."""
    layer_axes = _get_layer_axes(weight, stack_axes)
    input_axes = [layer_axes[axis] for axis in layout.input_axes]
    output_axes = [layer_axes[axis] for axis in layout.output_axes]
    return make_layout(layout.kind, len(weight.shape), input_axes, output_axes)


def find_stack_axes(
    scope: Scope, find_candidates: CandidateFn, stack_axes: Axes = ()
) -> dict[Weight, Axes]:
    """The stack axes of each weight in `scope`, outermost module first."""
    is_list = any(name.isdecimal() for name in (*scope.children, *scope.direct_weights))
    has_stack_name = not is_list and not _STACK_WORDS.isdisjoint(split_words(scope.name))
    while (axis := _find_next_axis(scope, find_candidates, stack_axes, has_stack_name)) is not None:
        stack_axes, has_stack_name = (*stack_axes, axis), False
    axes_by_weight = dict.fromkeys(scope.weights, stack_axes)
    for child in scope.children.values():
        axes_by_weight |= find_stack_axes(child, find_candidates, stack_axes)
    return axes_by_weight


def _find_next_axis(
    scope: Scope, find_candidates: CandidateFn, stack_axes: Axes, has_stack_name: bool
) -> int | None:
    """An axis that all weights in `scope` share and that must be a batch axis of one of them."""
    shapes = [weight.get_layer_shape(stack_axes) for weight in scope.weights]
    has_stacked_matrix = any(len(shape) > 2 for shape in shapes)

    def requires_batch_axis(weight: Weight, position: int) -> bool:
        options = {layout.batch_axes for layout in find_candidates(weight, stack_axes).layouts}
        is_resolved_by_name = position == 0 and has_stack_name and len(options) > 1
        is_norm_scale = has_stacked_matrix and is_stacked_norm_scale(weight, stack_axes)
        return all(options) or is_resolved_by_name or is_norm_scale

    # Some Flax code bases scan along axis 1, so that a vector has the shape (features, layers).
    is_flax = {"kernel"} <= {weight.key for weight in scope.weights} <= {"kernel", "bias", "scale"}
    for position in (0, 1) if is_flax else (0,):
        sizes = {shape[position : position + 1] for shape in shapes}
        if len(sizes) != 1 or sizes == {()}:
            continue
        axis = _get_layer_axes(scope.weights[0], stack_axes)[position]
        is_possible = all(
            find_candidates(weight, (*stack_axes, axis)).layouts for weight in scope.weights
        )
        if is_possible and any(requires_batch_axis(weight, position) for weight in scope.weights):
            return axis
    return None
