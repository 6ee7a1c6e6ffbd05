"""Layout inference from names and shapes, checked against tracing for library layers."""

import re

import equinox as eqx
import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

from sal_optax._core.trees import get_parameter_names, unbox_tree
from sal_optax.layouts import Layout, infer_layouts

from .models import (
    MODELS,
    UNSTACKED_MODELS,
    Block,
    make_attention,
    make_linen_model,
    make_nnx_attention,
    stack_params,
)
from .notation import format_inferred, format_layout, format_traced, make_array


@pytest.mark.parametrize("name", [*MODELS, *UNSTACKED_MODELS])
def test_inferred_and_traced_layouts_of_library_layers(name):
    build, expected = (MODELS | UNSTACKED_MODELS)[name]
    params = build().params
    assert format_inferred(params) == expected
    assert format_inferred(unbox_tree(params)) == expected
    assert format_traced(*build()) == expected


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("layers", [(5,), (2,), (5, 9)])
def test_stacking_adds_only_batch_axes(name, layers):
    build, expected = MODELS[name]
    params = build().params
    for size in layers:
        params = stack_params(params, size)
    model = {"body": params, "head": {"kernel": make_array(12, 10), "bias": make_array(10)}}
    stacked = " ".join("b" * len(layers) + each for each in expected.split())
    assert format_inferred(model) == f"{stacked} o io"


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(
    ("axis", "layers"), [(0, 1), (0, 2), (0, 3), (0, 4), (0, 12), (1, 2), (1, 5)]
)  # 3, 4 and 12 are also the heads, the head size and the width
def test_linen_scan(use_bias, axis, layers):
    scanned = nn.scan(
        Block, variable_axes={"params": axis}, split_rngs={"params": True}, length=layers
    )
    single = make_linen_model(lambda x: Block(use_bias)(x), 1, 4, 12)()
    stacked = make_linen_model(lambda x: scanned(use_bias)(x, None), 1, 4, 12)()
    expected = [each[:axis] + "b" + each[axis:] for each in format_inferred(single.params).split()]
    assert format_inferred(stacked.params).split() == format_traced(*stacked).split() == expected


def test_experts_nested_in_layer_stack():
    experts = {"wi": {"kernel": make_array(4, 12, 24)}, "wo": {"kernel": make_array(4, 24, 12)}}
    layer = {
        "experts": experts,
        "norm": {"scale": make_array(12)},
        "router": {"kernel": make_array(12, 4)},
    }
    assert format_inferred(layer) == "bio bio o io"
    assert format_inferred({"decoder": stack_params(layer, 5)}) == "bbio bbio bo bio"


def test_stack_axes_apply_to_custom_parameters():
    layer = {
        "mix": make_array(12),
        "gate": make_array(),
        "up": {"kernel": make_array(12, 7), "bias": make_array(7)},
    }
    assert format_inferred(stack_params(layer, 5)) == "b bo bo bio"


def test_list_named_layers_is_not_a_stack():
    convolution = {"kernel": make_array(3, 3, 3, 3)}
    assert format_inferred({"layers": [convolution, convolution]}) == "iiio iiio"


CUSTOM_TREES = {
    "pairs": ([(make_array(6, 7), make_array(7)), (make_array(7, 7), make_array(7))], "io o io o"),
    "transposed pairs": (
        [(make_array(7, 6), make_array(7)), (make_array(7, 7), make_array(7))],
        "oi o oi o",
    ),
    "numbered": (
        {"W1": make_array(7, 6), "b1": make_array(7, 1), "W2": make_array(3, 7)},
        "oi oi oo",
    ),
    "stacked": ({"w": make_array(5, 6, 7), "b": make_array(5, 7)}, "bo bio"),
    "stacked transposed": ({"w": make_array(5, 7, 6), "b": make_array(5, 7)}, "bo boi"),
    "row bias": ({"w": make_array(6, 7), "b": make_array(1, 7)}, "oo io"),
    "embeddings": (
        {"wte": make_array(50, 6), "wpe": make_array(9, 6), "input_embedding": make_array(9, 6)},
        "eo eo eo",
    ),
    "projection to embeddings": ({"w_embed": make_array(6, 7), "b_embed": make_array(7)}, "o io"),
    "torch names": (
        {
            "embed_tokens.weight": make_array(50, 6),
            "fc.bias": make_array(7),
            "fc.weight": make_array(7, 6),
            "mix.bias": make_array(7),
            "mix.weight": make_array(7, 7),
        },
        "eo o oi o oi",
    ),
    "no weights": (
        (
            None,
            make_array(0, 3),
            make_array(3, 3, 3, dtype=jnp.int32),
            optax.MaskedNode(),
            jax.nn.relu,
        ),
        "- - -",
    ),
    "empty": ({}, ""),
}


@pytest.mark.parametrize("name", CUSTOM_TREES)
def test_custom_trees(name):
    params, expected = CUSTOM_TREES[name]
    assert format_inferred(params) == expected


COMMON_AMBIGUOUS_TREES = {
    "one array": make_array(6, 7),
    "flat list": [make_array(7, 6), make_array(7), make_array(3, 7), make_array(3)],
    "b is a matrix": {"a": make_array(6, 2), "b": make_array(2, 7)},
    "square": {"w1": make_array(6, 6), "b1": make_array(6)},
    "possible embedding": {"w": make_array(7, 6), "b": make_array(7), "lookup": make_array(50, 6)},
    "windows": {"first": make_array(3, 3, 8, 16), "second": make_array(16, 8, 3, 3)},
    "window alone": {"stem": {"kernel": make_array(3, 3, 6, 7)}},
    "windows in a list": {"layers": [{"kernel": make_array(3, 3, 6, 6)}] * 2},
    "embeddings": {"embed": make_array(50, 6), "pos_emb": make_array(1, 9, 6)},
    "transformer": {
        "h": {"ln1": make_array(5, 6), "wq": make_array(5, 6, 8), "wo": make_array(5, 8, 6)}
    },
}


@pytest.mark.parametrize("name", COMMON_AMBIGUOUS_TREES)
def test_common_ambiguous_tree_raises(name):
    params = COMMON_AMBIGUOUS_TREES[name]
    with pytest.raises(ValueError, match=r"dimension_numbers=sal\.trace_layouts") as error:
        infer_layouts(params)
    assert re.search(r"`(.+?)`", str(error.value))[1] in get_parameter_names(params)


def test_masked_weight_may_be_ambiguous():
    params = {"kernel": make_array(6, 7), "lookup": make_array(50, 6), "odd": make_array(5, 6, 7)}
    assert format_inferred(params, mask={"kernel": True, "lookup": False, "odd": False}) == "io - -"


def test_scalars_are_vectors():
    assert infer_layouts([1.0, np.float32(1), make_array()]) == [Layout("vector", (), (), ())] * 3


def test_custom_equinox_layer_uses_axis_order_of_other_layers():
    class CustomLayer(eqx.Module):
        weight: jax.Array

    with pytest.raises(ValueError, match=r"`weight`.* ambiguous"):
        format_inferred(CustomLayer(make_array(7, 6)))
    assert (
        format_inferred(
            {"own": CustomLayer(make_array(7, 6)), "w": make_array(3, 7), "b": make_array(3)}
        )
        == "o oi oi"
    )


def test_flattened_tree_matches_nested_tree():
    params = MODELS["linen bias-free attention"][0]().params
    for separator in ("/", ".", None):
        assert format_inferred(
            traverse_util.flatten_dict(params, sep=separator)
        ) == format_inferred(params)


def test_partitioned_wrappers_do_not_affect_layouts():
    init = nn.with_partitioning(nn.initializers.zeros, (None, "model", None))
    wrapped = make_linen_model(make_attention(use_bias=False, kernel_init=init), 1, 4, 12)()
    assert (
        format_inferred(wrapped.params)
        == format_inferred(nn.unbox(wrapped.params))
        == format_traced(*wrapped)
        == "ioo iio ioo ioo"
    )


def test_nnx_layouts_are_equal_in_init_and_update():
    model = make_nnx_attention(use_bias=False)(nnx.Rngs(0))
    mask = jax.tree.map(lambda weight: weight.shape[1] != 2, nnx.state(model))
    recorded = []

    def record_layouts(params):
        recorded.append(format_inferred(params, {"value/kernel": "vector"}, mask))
        return optax.EmptyState()

    tx = optax.GradientTransformation(
        record_layouts, lambda grads, state, params: (grads, record_layouts(grads))
    )
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.state(model))
    assert recorded == ["ioo iio ioo ooo"] * 2


def test_attention_layout_under_optax_masked():
    params = MODELS["linen attention"][0]().params
    masked = jax.tree.map_with_path(
        lambda path, w: (
            w if "['query']['kernel']" in jax.tree_util.keystr(path) else optax.MaskedNode()
        ),
        params,
    )
    assert format_inferred(masked) == "ioo"
    assert format_inferred(masked, mask=jax.tree.map(lambda _: True, params)) == "ioo"


AMBIGUOUS = {
    "kernel": {"unknown": {"kernel": make_array(5, 6, 7)}},
    "array": {"unknown": make_array(5, 6, 7)},
    "layers equal inputs": {"unknown": {"kernel": make_array(6, 6, 7), "bias": make_array(6, 7)}},
    "stack or conv3d": {"conv": {"kernel": make_array(5, 3, 3, 6, 7)}},
    "mismatched bias": {"unknown": {"kernel": make_array(5, 6, 7), "bias": make_array(9)}},
    "orders disagree": [
        (make_array(6, 7), make_array(7)),
        (make_array(3, 7), make_array(3)),
        (make_array(3, 3), make_array(3)),
    ],
    "chain": [make_array(6, 7), make_array(7, 3)],
    "convolution or its transpose": {"up.weight": make_array(8, 8, 3, 3), "up.bias": make_array(8)},
    "root": make_array(5, 6, 7),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguity_error_suggests_valid_overrides(name):
    params = AMBIGUOUS[name]
    with pytest.raises(ValueError, match="ambiguous") as error:
        infer_layouts(params)
    suggestions = re.findall(r"dimension_numbers=(.+?)  #", str(error.value))
    first = re.search(r"`(.+?)`", str(error.value))[1]
    assert first in get_parameter_names(params)
    mask = {name: name == first for name in get_parameter_names(params)}
    results = {
        format_inferred(params, eval(suggestion, {"optax": optax}), mask)
        for suggestion in suggestions
    }
    assert len(results) == len(suggestions) > 1


NAMES = st.sampled_from(
    ["kernel", "bias", "w", "b", "scale", "embedding", "query", "out", "conv", "layers", "0", "1"]
)
ARRAYS = st.lists(st.integers(0, 3), max_size=5).map(lambda shape: make_array(*shape))
TREES = st.recursive(ARRAYS, lambda inner: st.dictionaries(NAMES, inner, max_size=4), max_leaves=8)


@hypothesis.settings(max_examples=300)
@hypothesis.given(TREES)
def test_any_tree_gets_complete_layouts_or_ambiguity_error(params):
    try:
        layouts = infer_layouts(params)
    except ValueError as error:
        assert "ambiguous" in str(error)
        return
    for weight, layout in zip(jax.tree.leaves(params), layouts, strict=True):
        assert (layout is None) == (weight.size == 0)
        assert layout is None or len(format_layout(layout)) == weight.ndim
