"""Candidate layouts of one weight, from its layer type, its bias and its name.

These functions consider a single layer of any enclosing stack. `stack_axes` are excluded, and the
returned layouts number only the remaining axes.
"""

import math
import re
from typing import NamedTuple

from sal_optax._core.jaxprs import Shape
from sal_optax.layouts import libraries
from sal_optax.layouts.biases import WEIGHT_WORDS, match_bias_shape
from sal_optax.layouts.layout import (
    Layout,
    list_common_layouts,
    make_embedding,
    make_inputs_first,
    make_layout,
    make_outputs_first,
    make_vector,
)
from sal_optax.layouts.scopes import Axes, Weight, split_words

_VECTOR_KEYS = {"scale", "bias", "offset", "gamma", "beta"}
# These patterns match the result of `_get_descriptive_name`.
_EMBEDDING_NAME = re.compile(r"(?!.*patch)(.* )?embeddings?|wte|wpe|embed (tokens|positions)")
_NORM_NAME = re.compile(r"(.* )?(ln|\w*norm|scale|gain)( f)?")
_NON_MATRIX_WORD = re.compile(
    r"\b(\w*emb(ed\w*)?|pos(ition\w*)?|tokens?|table|latents|\w*norm|ln|bias)\b"
)
_WINDOW_SIZES = (1, 3, 5, 7)  # an even size is as likely to be a number of layers or experts
_MAX_IMAGE_CHANNELS = 4  # identifies a patch embedding, whose window may have any size

_DENSE_LAYOUTS = [make_inputs_first(2), make_outputs_first(2)]


class Candidates(NamedTuple):
    """The layouts that are consistent with a weight. There are none if the stack is impossible."""

    layouts: list[Layout]
    default: Layout | None = None  # used unless other weights of the model contradict it
    is_dense: bool = False  # certainly a matrix, so other weights may determine its axis order


def _get_descriptive_name(weight: Weight) -> str:
    """The space-separated words of the weight's key, or of its module's if the key is like `w`."""
    name = weight.scope.name if weight.key.lower() in WEIGHT_WORDS else weight.key
    return " ".join(word for word in split_words(name) if not word.isdecimal())


def _match_non_matrix(weight: Weight, shape: Shape) -> Candidates | None:
    """Candidates for a weight without a bias that may be a vector or an embedding."""
    rank, name = len(shape), _get_descriptive_name(weight)
    if weight.key in ("embedding", "embeddings") and len(weight.shape) > 1:
        return Candidates([make_embedding(rank)] if rank > 1 else [])
    if weight.key in _VECTOR_KEYS:
        return Candidates([make_vector(rank, 0 if weight.key == "bias" else max(rank - 1, 0))])
    is_row = math.prod(shape[:-1]) == 1 and WEIGHT_WORDS.isdisjoint(split_words(weight.key))
    if rank < 2 or is_row or (rank > 2 and math.prod(shape[1:]) == 1):
        return Candidates([make_vector(rank)])
    if math.prod(shape[:-2]) == 1 and _EMBEDDING_NAME.fullmatch(name) and weight.key != "w":
        return Candidates([make_layout("embedding", rank, range(rank - 1), [rank - 1])])
    if (
        _NON_MATRIX_WORD.search(name)
        or _EMBEDDING_NAME.fullmatch(name)
        or _NORM_NAME.fullmatch(name)
    ):
        return Candidates([*list_common_layouts(rank), make_embedding(rank), make_vector(rank)])
    return None


def is_stacked_norm_scale(weight: Weight, stack_axes: Axes) -> bool:
    """Whether the weight is named like a norm scale but has two axes besides `stack_axes`."""
    has_two_axes = len(weight.get_layer_shape(stack_axes)) == 2
    return has_two_axes and bool(_NORM_NAME.fullmatch(_get_descriptive_name(weight)))


def _match_dense(weight: Weight, has_bias: bool) -> Candidates:
    """Candidates for a rank-2 matrix whose axis order is not determined by a bias."""
    key, words = weight.key, split_words(weight.key)
    if key.endswith(("lora_a", "lora_b")):  # NNX and Qwix
        return Candidates([make_inputs_first(2)])
    if key == "kernel" or (key == "w" and weight.scope.parent):  # Flax and Haiku
        return Candidates(_DENSE_LAYOUTS, make_inputs_first(2), is_dense=True)
    # PyTorch names embeddings and matrices of both orders `weight`.
    is_torch = key == "weight" and not libraries.get_equinox_classes(type(weight.parent_node))
    has_matrix_name = not (is_torch or "lora" in words or WEIGHT_WORDS.isdisjoint(words))
    return Candidates(_DENSE_LAYOUTS, is_dense=has_bias or has_matrix_name)


def _is_square(window: Shape) -> bool:
    return len(window) > 1 and len(set(window)) == 1


def _match_by_shape(weight: Weight, shape: Shape) -> Candidates:
    """Candidates for rank 3 or more and no bias. Only Flax's image convolution is identifiable."""
    takes_images, block = shape[-2] <= _MAX_IMAGE_CHANNELS, weight.scope.parent or weight.scope
    # In a stack, the following norm would have the leading axes too.
    has_norm = any(other.shape == shape[-1:] for other in block.weights)
    is_window = takes_images or (has_norm and shape[0] in _WINDOW_SIZES)
    if weight.key == "kernel" and _is_square(shape[:-2]) and is_window:
        return Candidates([make_inputs_first(len(shape))])
    return Candidates(list_common_layouts(len(shape)))


def find_candidates(weight: Weight, bias: Weight | None, stack_axes: Axes) -> Candidates:
    """Every layout that is consistent with the weight's layer type, bias, name and shape."""
    shape, is_kernel = weight.get_layer_shape(stack_axes), weight.key == "kernel"
    rank = len(shape)
    if (layouts := libraries.match_equinox_layer(weight, rank)) is not None:
        return Candidates(layouts)
    if bias is None and not is_kernel and (candidates := _match_non_matrix(weight, shape)):
        return candidates
    if rank < 2:
        return Candidates([])
    # In a flat list, embeddings and norm scales can alternate just as kernels and biases do.
    if weight.key.isdecimal() and len(weight.scope.direct_weights) > 2:
        return Candidates(list_common_layouts(rank))
    by_bias = match_bias_shape(shape, bias.get_layer_shape(stack_axes), weight.key) if bias else []
    if rank == 2:
        if len(by_bias) == 1 or (bias and stack_axes and is_kernel and not by_bias):
            return Candidates(by_bias)
        return _match_dense(weight, bias is not None)
    by_name = libraries.match_layer_name(weight, stack_axes) or []
    if bias is None:
        return Candidates(by_name) if by_name else _match_by_shape(weight, shape)
    # With equal input and output sizes, only the name identifies Haiku's transposed convolution.
    bias_shapes = [
        tuple(shape[axis] for axis in layout.batch_axes + layout.output_axes) for layout in by_name
    ]
    if bias_shapes == [bias.get_layer_shape(stack_axes)]:
        return Candidates(by_name)
    layouts = [layout for layout in by_bias if layout in by_name] or by_bias
    return Candidates(layouts, is_dense=all(len(layout.input_axes) == 1 for layout in layouts))
