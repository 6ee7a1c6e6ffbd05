"""Parameter trees of real checkpoints are inferred correctly or raise with a working remedy."""

import itertools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sal_optax as sal

from .models import KEY, make_linen_model
from .notation import format_inferred, format_traced, make_array


def make_einsum(equation, shape):
    """A weight with the product that uses it."""
    input_labels, weight_labels = equation.partition("->")[0].split(",")
    sizes = dict(zip(weight_labels, shape, strict=True))
    x = np.ones([sizes.get(letter, 2) for letter in input_labels], "f4")
    return make_array(*shape), lambda w: jnp.einsum(equation, x, w)


def make_vector(*shape):
    return make_array(*shape), lambda w: w


def make_embedding(*shape):
    return make_array(*shape), lambda w: w[np.arange(2)]


def make_linear(outputs, inputs):
    return make_einsum("ti,oi->to", (outputs, inputs))


def make_dense(inputs, outputs):
    return make_einsum("ti,io->to", (inputs, outputs))


def make_transposed_convolution(*shape):
    x, axes = np.ones((1, shape[0], 8, 8), "f4"), ("NCHW", "IOHW", "NCHW")
    return make_array(*shape), lambda w: jax.lax.conv_transpose(x, w, (2, 2), "SAME", None, axes)


NAMES = ("token_head", "embed_out", "norm_out_proj", "ada_ln")
INFERRED = {
    "Flax GPT-2's attention": (
        {"c_attn/bias": make_vector(18), "c_attn/kernel": make_linear(18, 6)},
        "o oi",
    ),
    "ada_ln with a bias": ({"ada_ln/b": make_vector(36), "ada_ln/w": make_dense(6, 36)}, "o io"),
    "ConvTranspose2d": (
        {"up.bias": make_vector(4), "up.weight": make_transposed_convolution(8, 4, 3, 3)},
        "o ioii",
    ),
    **{f"{name}/kernel": ({f"{name}/kernel": make_dense(6, 50)}, "io") for name in NAMES},
}
AMBIGUOUS = {
    "Llama": ({"q_proj.weight": make_linear(6, 6), "up_proj.weight": make_linear(16, 6)}, "oi oi"),
    "T5": ({"shared.weight": make_embedding(50, 6)}, "eo"),
    "PEFT": ({"q.lora_A.weight": make_linear(2, 6), "q.lora_B.weight": make_linear(6, 2)}, "oi oi"),
    "loralib": ({"q.lora_A": make_linear(2, 6), "q.lora_B": make_linear(6, 2)}, "oi oi"),
    "Flax GPT-2": (
        INFERRED["Flax GPT-2's attention"][0]
        | {"c_proj/bias": make_vector(6), "c_proj/kernel": make_linear(6, 6)},
        "o oi o oi",
    ),
    "Gemma": ({"kv_einsum/w": make_einsum("td,ckdh->ctkh", (2, 1, 12, 4))}, "ooio"),
    "Qwix": ({"q_einsum/w_lora_b": make_einsum("tr,rnh->tnh", (2, 3, 4))}, "ioo"),
    "MaxText": ({"layers/moe/wi_0": make_einsum("eltd,eldf->eltf", (8, 2, 6, 16))}, "bbio"),
    **{
        name: ({name: make_einsum("letd,ledf->letf", (4, 4, 64, 256))}, "bbio")
        for name in ("layers/wi", "layers/wi/kernel")
    },
    **{
        name: ({name: make_einsum("td,cdnh->ctnh", (3, 512, 8, 64))}, "oioo")
        for name in ("qkv", "qkv/kernel")
    },
    **{
        name + key: ({name + key: make_dense(6, 50)}, "io")
        for name, key in itertools.product(NAMES, ("", "/w", ".weight"))
    },
    "Keras": ({"0": make_embedding(50, 6), "1": make_dense(6, 7), "2": make_vector(7)}, "eo io o"),
    "Keras with a norm": (
        {"0": make_embedding(50, 6), "1": make_vector(6), "2": make_vector(6)},
        "eo o o",
    ),
    "square ConvTranspose2d": (
        {"up.bias": make_vector(8), "up.weight": make_transposed_convolution(8, 8, 3, 3)},
        "o ioii",
    ),
}


def make_model(weights):
    params = {name: weight for name, (weight, _) in weights.items()}
    return lambda params: [weights[name][1](w) for name, w in params.items()], params


@pytest.mark.parametrize("name", INFERRED)
def test_inferred_layouts_match_traced_layouts(name):
    weights, expected = INFERRED[name]
    apply_fn, params = make_model(weights)
    with warnings.catch_warnings(action="error"):
        assert format_inferred(params) == format_traced(apply_fn, params) == expected


def assert_error_suggests_tracing(expected, apply_fn, params, *example_inputs):
    with pytest.raises(ValueError, match="ambiguous") as error:
        sal.protect().init(params)
    _, line = str(error.value).splitlines()[1].split("dimension_numbers=")
    assert format_inferred(params, eval(line, {"sal": sal}, locals())) == expected


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_tree_raises_and_can_be_traced(name):
    weights, expected = AMBIGUOUS[name]
    assert_error_suggests_tracing(expected, *make_model(weights))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda x: nn.DenseGeneral((3, 4), use_bias=False)(x), "ioo"),
        (lambda x: nn.DenseGeneral((3, 4), use_bias=False, name="dense")(x), "ioo"),
        (lambda x: nn.Einsum((3, 6, 4), "btd,ndh->btnh", use_bias=False)(x), "oio"),
        (lambda x: nn.Conv(7, 3, use_bias=False, name="stem")(x), "iio"),
    ],
)
def test_ambiguous_flax_layer_raises_and_can_be_traced(layer, expected):
    assert_error_suggests_tracing(expected, *make_linen_model(layer, 1, 5, 6)())


def test_pytorch_dict_and_linen_model_get_equal_updates():
    """The weights are square, so that shapes do not reveal a transposition."""
    linen_model = nn.Sequential([nn.Embed(8, 8), nn.Dense(8, use_bias=False)])
    old, new = np.array([0, 1, 2]), np.array([2, 3, 4])
    params = jax.jit(linen_model.init)(KEY, old)

    def apply_torch(params, tokens):
        return params["shared.weight"][tokens] @ params["proj.weight"].T

    def convert_to_torch(params):
        first, second = params["params"].values()
        return {"shared.weight": first["embedding"], "proj.weight": second["kernel"].T}

    def compute_updates(apply_fn, params, dimension_numbers=None):
        gradient = jax.jit(jax.grad(lambda p, tokens: jnp.sum(jnp.cos(apply_fn(p, tokens)))))
        tx = sal.protect(detect=False, dimension_numbers=dimension_numbers)
        step, state = jax.jit(tx.update), jax.jit(tx.init)(params)
        state = sal.consolidate(step(gradient(params, old), state, params)[1])
        return step(gradient(params, new), state, params)[0], gradient(params, new)

    expected, unprotected = map(convert_to_torch, compute_updates(linen_model.apply, params))
    layouts = sal.trace_layouts(apply_torch, convert_to_torch(params), old)
    actual, _ = compute_updates(apply_torch, convert_to_torch(params), layouts)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4)
        assert optax.tree.norm(actual[name] - unprotected[name]) > 0.05
