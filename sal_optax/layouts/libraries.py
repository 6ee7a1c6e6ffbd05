"""Layouts of the built-in layers of Equinox, Flax and Haiku, identified by type or name.

These functions consider a single layer of any enclosing stack. They return `None` for a weight
that they do not recognize, and an empty list if it cannot be part of such a stack.
"""

import functools
import re

from sal_optax.layouts.layout import (
    Layout,
    make_embedding,
    make_inputs_first,
    make_outputs_first,
    make_single_output,
    make_vector,
)
from sal_optax.layouts.scopes import Axes, Weight, split_words

_FLAX_ATTENTION_MODULES = {"query", "key", "value", "out"}
_DENSE_MODULE_BY_KEY = {"kernel": r"([A-Z]\w*)?Dense_\d+", "w": r"linear(_\d+)?"}


@functools.lru_cache(maxsize=256)
def get_equinox_classes(node_type: type) -> frozenset[str]:
    """The names of the base classes of `node_type` that Equinox defines."""
    return frozenset(
        base.__name__ for base in node_type.__mro__ if base.__module__.startswith("equinox")
    )


def match_equinox_layer(weight: Weight, rank: int) -> list[Layout] | None:
    """Weights of `equinox.nn` layers have known ranks, so additional axes are batch axes."""
    layer, classes = weight.parent_node, get_equinox_classes(type(weight.parent_node))
    if weight.key not in ("weight", "weight_ih", "weight_hh", "bias", "bias_n", "g"):
        return None
    is_matrix = weight.key.startswith("weight")
    if classes & {"Linear", "GRUCell", "LSTMCell", "Embedding"}:
        layer_rank = 1 + is_matrix
    elif classes & {"Conv", "ConvTranspose"}:
        layer_rank = 1 + is_matrix + layer.num_spatial_dims
    elif classes & {"LayerNorm", "RMSNorm"}:
        layer_rank, is_matrix = len(layer.shape), False
    elif classes & {"GroupNorm", "BatchNorm"}:
        layer_rank, is_matrix = 1, False
    else:
        return [make_vector(rank)] if "WeightNorm" in classes else None
    if rank < layer_rank:
        return []
    if "Embedding" in classes:
        return [make_embedding(rank)]
    return [(make_outputs_first if is_matrix else make_vector)(rank, rank - layer_rank)]


def match_layer_name(weight: Weight, stack_axes: Axes) -> list[Layout] | None:
    """Layouts of a Flax or Haiku weight of rank 3 or more, from its key and its module's name."""
    module, rank = weight.scope.name, len(weight.get_layer_shape(stack_axes))
    if weight.key in ("lora_a", "lora_b"):  # NNX; Qwix's keys have a prefix and any rank
        return [make_inputs_first(rank, rank - 2)]
    if weight.key not in _DENSE_MODULE_BY_KEY:
        return None
    if re.fullmatch(_DENSE_MODULE_BY_KEY[weight.key], module):
        return [make_inputs_first(rank, rank - 2)]
    if {"conv", "convolution"} & {*split_words(module)}:
        return _match_convolution(weight, stack_axes)
    if weight.key == "kernel" and module in _FLAX_ATTENTION_MODULES:
        return _match_attention(weight, stack_axes) or None
    return None


def _match_convolution(weight: Weight, stack_axes: Axes) -> list[Layout] | None:
    shape, is_haiku = weight.get_layer_shape(stack_axes), weight.key == "w"
    rank, module = len(shape), weight.scope.name
    if is_haiku and max(shape[2:]) < shape[0] and not re.match(r"conv\d_d", module):
        return None  # a custom layer with the window axes last
    output_axis = rank - 2 if is_haiku and "transpose" in split_words(module) else rank - 1
    block = weight.scope.parent or weight.scope
    may_be_stack = all(
        other.get_layer_shape(stack_axes)[:1] == shape[:1] for other in block.weights
    )
    if may_be_stack and shape[0] > 1 and len(set(shape[:-2])) > 1:
        return [make_single_output(rank, output_axis), make_single_output(rank, output_axis, 1)]
    return [make_single_output(rank, output_axis)]


def _match_attention(weight: Weight, stack_axes: Axes) -> list[Layout]:
    """Input projections are (in, heads, dim) if the output projection is (heads, dim, out)."""
    block, rank = weight.scope.parent, len(weight.get_layer_shape(stack_axes))
    if block is None or not block.children.keys() >= _FLAX_ATTENTION_MODULES:
        return []
    shapes = {
        name: kernel.get_layer_shape(stack_axes)
        for name in _FLAX_ATTENTION_MODULES
        if (kernel := block.children[name].direct_weights.get("kernel"))
    }
    if any(len(shape) != rank for shape in shapes.values()):
        return []
    out_shape, in_shapes = shapes.pop("out", None), list(shapes.values())
    multi_head = make_inputs_first(rank, rank - 3, 1 if weight.scope.name == "out" else 2)
    if out_shape is None or not in_shapes:
        return [multi_head] if rank == 3 else []  # optax.masked has removed the other projections
    layouts = []
    if any((*shape[:-3], *shape[-2:]) == out_shape[:-1] for shape in in_shapes):
        layouts.append(multi_head)
    if any(shape[:-2] == out_shape[:-2] and shape[-1] == out_shape[-2] for shape in in_shapes):
        layouts.append(make_inputs_first(rank, rank - 2))  # a stack of rank-2 projections
    return layouts
