"""Layout inference from the names and shapes in a whole parameter tree."""

from typing import Any

from sal_optax._core.trees import format_path, unbox_tree
from sal_optax.layouts import conventions, libraries, overrides
from sal_optax.layouts.biases import pair_biases
from sal_optax.layouts.conventions import Candidates
from sal_optax.layouts.errors import make_ambiguity_error
from sal_optax.layouts.layout import Layout, list_common_layouts, make_embedding, make_vector
from sal_optax.layouts.scopes import Axes, Scope, Weight, build_scope_tree
from sal_optax.layouts.stacks import find_stack_axes, insert_stack_axes


class _LayoutInference:
    """Finds each weight's candidates. Unambiguous weights determine the axis order of the rest."""

    def __init__(self, root: Scope) -> None:
        self.bias_by_weight = pair_biases(root)
        self.weight_by_bias = {bias: weight for weight, bias in self.bias_by_weight.items()}
        self.stack_axes = find_stack_axes(root, self._find_candidates)
        self.candidates = {
            weight: self._find_candidates(weight, axes) for weight, axes in self.stack_axes.items()
        }
        self.kernel_orders = self._collect_orders(is_kernel=True)
        self.other_orders = self._collect_orders(is_kernel=False)

    def _find_candidates(self, weight: Weight, stack_axes: Axes) -> Candidates:
        if weight in self.weight_by_bias:
            return Candidates([make_vector(len(weight.shape) - len(stack_axes))])
        return conventions.find_candidates(weight, self.bias_by_weight.get(weight), stack_axes)

    def _collect_orders(self, is_kernel: bool) -> set[bool]:
        """The values of `outputs_first` among dense weights whose bias determines their layout."""
        return {
            layouts[0].outputs_first
            for weight in self.bias_by_weight
            if (weight.key == "kernel") == is_kernel
            and len(layouts := self.candidates[weight].layouts) == 1
            and len(layouts[0].input_axes) == 1
            and libraries.match_equinox_layer(weight, len(weight.shape)) is None
        }

    def _filter_by_order(self, weight: Weight) -> list[Layout]:
        """The candidates that agree with the axis order of the model's other dense weights."""
        layouts, default, is_dense = self.candidates[weight]
        if weight.key == "kernel":  # one transposed kernel invalidates Flax's default order
            return [default] if default and True not in self.kernel_orders else layouts
        if not is_dense or not self.other_orders:
            return [default] if default else layouts
        return [
            layout for layout in layouts if layout.outputs_first in self.other_orders
        ] or layouts

    def list_layouts(self, weight: Weight) -> list[Layout]:
        """The possible layouts of the whole weight, including its stack axes."""
        rank, stack_axes = len(weight.shape), self.stack_axes[weight]
        layouts = [
            insert_stack_axes(layout, weight, stack_axes)
            for layout in self._filter_by_order(weight)
        ]
        return layouts or ([make_vector(rank)] if rank < 2 else list_common_layouts(rank))

    def apply_override(self, weight: Weight, override: overrides.Override | None) -> Layout | None:
        """The user's layout. An entry for a whole module skips its vectors and embeddings."""
        if override is None:
            return None
        rank, stack_axes = len(weight.shape), self.stack_axes[weight]
        if override.value == "vector":
            return insert_stack_axes(make_vector(rank - len(stack_axes)), weight, stack_axes)
        layouts = self.candidates[weight].layouts
        is_matrix = rank > 1 and all(layout.kind == "matrix" for layout in layouts)
        if not (override.is_exact or is_matrix):
            return None
        if isinstance(override.value, Layout):
            return overrides.validate_layout(weight, override.value)
        if override.value != "embedding":
            return overrides.convert_muon_spec(weight, override.value)
        if rank < 2:
            raise ValueError(
                f"`dimension_numbers` is 'embedding' for `{format_path(weight.path)}` of shape "
                f"{weight.shape}, but an embedding needs at least two axes."
            )
        return make_embedding(rank)

    def infer_bias_layout(self, bias: Weight, weight_layout: Layout | None) -> Layout | None:
        """A bias has the same leading batch axes as its weight."""
        weight = self.weight_by_bias[bias]
        layouts = [weight_layout] if weight_layout else self.list_layouts(weight)
        batch_axes = layouts[0].batch_axes if len(layouts) == 1 else ()
        batch_rank, rank = len(batch_axes), len(bias.shape)
        has_leading_batch = 0 < batch_rank < rank and max(batch_axes) < batch_rank
        if has_leading_batch and bias.shape[:batch_rank] == weight.shape[:batch_rank]:
            return make_vector(rank, batch_rank)
        return None


def infer_layouts(
    params: Any, dimension_numbers: Any = None, mask: Any = None
) -> list[Layout | None]:
    """Infers one layout for each leaf, in the order of `jax.tree.leaves(params)`.

    Only shapes, names and the types of Equinox layers are used, so the result is the same for
    weights, gradients and tracers, with or without variable wrappers.

    Args:
        params: The weights, or a tree of the same structure and shapes.
        dimension_numbers: An `optax.contrib.MuonDimensionNumbers`, a `Layout`, `"embedding"` or
            `"vector"`; a tree of them, which may be partial or keyed by names such as
            `"Dense_0/kernel"`; or a function from the unwrapped `params` to such a tree. Weights
            with `None` or no entry are inferred.
        mask: A tree of bools, a prefix of one, or a function from the unwrapped `params` to either.

    Returns:
        The layouts, with `None` for each leaf that is masked out, empty or not floating-point.

    Raises:
        ValueError: If a layout is ambiguous or an argument does not match `params`.
    """
    params = unbox_tree(params)
    scopes = build_scope_tree(params)
    selected = overrides.select_weights(mask, params, scopes)
    entries = overrides.parse_dimension_numbers(dimension_numbers, params, scopes)
    inference = _LayoutInference(scopes.root)
    explicit = {
        weight: inference.apply_override(weight, entries.get(weight)) for weight in selected
    }
    candidates = {}
    for weight, layout in explicit.items():
        if layout is None and weight in inference.weight_by_bias:
            weight_layout = explicit.get(inference.weight_by_bias[weight])
            layout = inference.infer_bias_layout(weight, weight_layout)
        candidates[weight] = [layout] if layout else inference.list_layouts(weight)
    if ambiguous := {weight: layouts for weight, layouts in candidates.items() if len(layouts) > 1}:
        raise make_ambiguity_error(ambiguous)
    layout_by_index = {weight.index: layouts[0] for weight, layouts in candidates.items()}
    return list(map(layout_by_index.get, range(scopes.leaf_count)))
