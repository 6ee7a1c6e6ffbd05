"""Layouts implied by a bias, which has its weight's batch and output axes but no input axes."""

import math

from sal_optax._core.jaxprs import Shape
from sal_optax.layouts.layout import (
    Layout,
    make_inputs_first,
    make_outputs_first,
    make_single_output,
)
from sal_optax.layouts.scopes import Scope, Weight, split_words

WEIGHT_WORDS = {"w", "weight", "weights", "kernel", "kernels"}
_BIAS_WORDS = {"b", "bias", "biases"}


def pair_biases(scope: Scope) -> dict[Weight, Weight]:
    """Maps weights to biases: `kernel` to `bias`, `w1` to `b1`, or a list item to the next."""
    by_words = {split_words(key): weight for key, weight in scope.direct_weights.items()}
    pairs = _pair_list_items(scope)
    for words, weight in by_words.items():
        if WEIGHT_WORDS.isdisjoint(words):
            continue
        bias_names = [
            tuple(bias_word if word in WEIGHT_WORDS else word for word in words)
            for bias_word in _BIAS_WORDS
        ]
        for bias in (by_words[name] for name in sorted(bias_names) if name in by_words):
            if sum(size > 1 for size in bias.shape) < len(weight.shape) > 1:
                pairs[weight] = bias
    for child in scope.children.values():
        pairs |= pair_biases(child)
    return pairs


def _pair_list_items(scope: Scope) -> dict[Weight, Weight]:
    """Requires the whole list to alternate, since an embedding and a norm scale resemble a pair."""
    items = [weight for key, weight in scope.direct_weights.items() if key.isdecimal()]
    pairs = dict(zip(items[::2], items[1::2], strict=False))
    alternates = all(len(bias.shape) < len(weight.shape) > 1 for weight, bias in pairs.items())
    return pairs if alternates and len(items) % 2 == 0 else {}


def match_bias_shape(shape: Shape, bias_shape: Shape, key: str) -> list[Layout]:
    """The layouts of a weight named `key` whose batch and output axes have `bias_shape`."""
    rank, bias_size = len(shape), math.prod(bias_shape)
    if len(bias_shape) > 1 and max(bias_shape) == bias_size and bias_shape[0] != shape[0]:
        bias_shape = (bias_size,)  # a broadcast row
    while len(bias_shape) > 1 and bias_shape[-1] == 1 and shape[-1] != 1 and key != "kernel":
        bias_shape = bias_shape[:-1]  # a broadcast column
    bias_rank = len(bias_shape)
    if not 0 < bias_rank < rank:
        return []
    layouts = [
        make_inputs_first(rank, batch_rank, bias_rank - batch_rank)
        for batch_rank in range(bias_rank)
        if bias_shape == shape[:batch_rank] + shape[rank - bias_rank + batch_rank :]
    ]
    batch_rank = bias_rank - 1
    if (key != "kernel" or rank == 2) and bias_shape == shape[:bias_rank]:
        layouts.append(make_outputs_first(rank, batch_rank))
    # A transposed convolution is (in, out, *window) in PyTorch and (*window, out, in) in Haiku.
    output_axis = batch_rank + 1 if key == "weight" else rank - 2
    may_be_transposed = rank - batch_rank > 2 and (key == "weight" or not layouts)
    if may_be_transposed and bias_shape == (*shape[:batch_rank], shape[output_axis]):
        layouts.append(make_single_output(rank, output_axis, batch_rank))
    return layouts
