"""The `dimension_numbers` and `mask` arguments."""

import jax
import numpy as np
import pytest
from optax.contrib import MuonDimensionNumbers

from sal_optax._core.trees import unbox_tree
from sal_optax.layouts import Layout, infer_layouts

from .models import MODELS
from .notation import format_inferred, make_array

PARAMS = {
    "dense": {"bias": make_array(7), "kernel": make_array(6, 7)},
    "lookup": {"kernel": make_array(50, 6)},
    "odd": make_array(5, 6, 7),
    "wte": make_array(50, 6),
}
LAST_TWO = MuonDimensionNumbers(-1, -2)


@pytest.mark.parametrize(
    ("dimension_numbers", "expected"),
    [
        (LAST_TWO, "o oi oi boi eo"),
        (lambda params: LAST_TWO, "o oi oi boi eo"),
        ({"odd": MuonDimensionNumbers((2, 0), 1), "dense": None}, "o io io ioi eo"),
        ({"odd": "embedding", "lookup/kernel": "embedding", "wte": LAST_TWO}, "o io eo beo oi"),
        ({"odd": "vector", "dense/kernel": LAST_TWO}, "o oi io ooo eo"),
        ({"odd": Layout("embedding", (1,), (0,), (2,))}, "o io io ebo eo"),
        ({"odd": "vector", "dense": LAST_TWO}, "o oi io ooo eo"),
        (lambda p: jax.tree.map(lambda w: LAST_TWO if w.ndim == 3 else None, p), "o io io boi eo"),
    ],
)
def test_dimension_numbers_override_inference(dimension_numbers, expected):
    assert format_inferred(PARAMS, dimension_numbers) == expected


@pytest.mark.parametrize("model", ["nnx linear", "equinox linear"])
def test_arguments_may_be_mapped_from_params(model):
    params = MODELS[model][0]().params
    specs = jax.tree.map(lambda w: MuonDimensionNumbers(0, ()) if w.ndim == 2 else None, params)
    mask = jax.tree.map(lambda w: w.ndim == 2, params)
    for tree in (params, unbox_tree(params)):
        assert sorted(format_inferred(tree, specs, mask).split()) == ["-", "ib"]


def test_bias_layout_follows_overridden_weight():
    params = {"unknown": {"kernel": make_array(6, 6, 7), "bias": make_array(6, 7)}}
    assert format_inferred(params, MuonDimensionNumbers(1, 2)) == "bo bio"
    assert format_inferred(params, MuonDimensionNumbers(0, (1, 2))) == "oo ioo"


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (False, "- - - - -"),
        ({"dense": True, "lookup": False, "odd": False, "wte": np.True_}, "o io - - eo"),
        (lambda params: jax.tree.map(lambda w: w.ndim == 2, params), "- io io - eo"),
    ],
)
def test_mask_excludes_weights(mask, expected):
    assert format_inferred(PARAMS, mask=mask) == expected


def test_masked_bias_still_determines_weight_layout():
    params = {"w": make_array(5, 6, 7), "b": make_array(5, 7)}
    assert format_inferred(params, mask={"w": True, "b": False}) == "- bio"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dimension_numbers": {"od": "vector"}}, "`od`, which is not in"),
        ({"dimension_numbers": {"odd": "matrix"}}, "for `odd`, got 'matrix'"),
        ({"dimension_numbers": {"odd": (0, 1)}}, "`odd/0`"),
        ({"dimension_numbers": {"odd": MuonDimensionNumbers(0, 3)}}, "`odd` of shape"),
        ({"dimension_numbers": {"odd": MuonDimensionNumbers(2, -1)}}, "`odd` of shape"),
        ({"dimension_numbers": {"odd": MuonDimensionNumbers((), 1)}}, "`odd` of shape"),
        ({"dimension_numbers": {"odd": MuonDimensionNumbers(0.5, 1)}}, "`odd` of shape"),
        ({"dimension_numbers": {"dense/bias": "embedding"}}, "'embedding' for `dense/bias`"),
        ({"dimension_numbers": {"odd": Layout("matrix", (), (0,), (1,))}}, "`odd` of shape"),
        ({"dimension_numbers": {"odd": Layout("matrix", (0,), (), (1, 2))}}, "`odd` of shape"),
        ({"dimension_numbers": {"odd": Layout("table", (0,), (1,), (2,))}}, "`odd` of shape"),
        ({"mask": {"dense": True}}, "True or False for `lookup/kernel`"),
        ({"mask": "dense"}, "True or False for `dense/bias`"),
    ],
)
def test_invalid_argument_raises_with_weight_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        infer_layouts(PARAMS, **arguments)


def test_global_entry_skips_embeddings_and_vectors():
    params = {
        "embed_tokens.weight": make_array(50, 6),
        "norm.weight": make_array(6),
        "q.weight": make_array(6, 6),
    }
    assert format_inferred(params, MuonDimensionNumbers(1, 0)) == "eo o oi"


def test_global_entry_raises_for_possible_embedding():
    with pytest.raises(ValueError, match=r"`embed_in\.weight`.*ambiguous"):
        infer_layouts({"embed_in.weight": make_array(50, 6)}, MuonDimensionNumbers(1, 0))
