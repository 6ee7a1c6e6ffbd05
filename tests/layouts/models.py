"""Linen, NNX, Equinox and Haiku layers with their expected layouts."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx

from .notation import make_array

KEY = jax.random.key(0)


class Model(NamedTuple):
    """The arguments of `trace_layouts`."""

    apply: Any
    params: Any
    x: Any


def stack_params(params, layers):
    return jax.tree.map(lambda weight: make_array(layers, *weight.shape), params)


class Wrapped(nn.Module):
    """Builds its layers inside a parent, so that Linen names them as it does in a model."""

    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def make_linen_model(body, *shape, dtype=jnp.float32):
    model, x = Wrapped(body), make_array(*shape, dtype=dtype)

    def apply(params, x):
        return model.apply({"params": params}, x)

    return functools.cache(lambda: Model(apply, jax.eval_shape(model.init, KEY, x)["params"], x))


def call_layer(layer, x):
    return layer(x)


def make_nnx_model(make, *shape, dtype=jnp.float32, call=call_layer):
    @functools.cache
    def build():
        model = nnx.eval_shape(lambda: nnx.Dict(layer=make(nnx.Rngs(0))))
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        x = make_array(*shape, dtype=dtype)
        return Model(lambda p, x: call(nnx.merge(graph, p, rest).layer, x), params, x)

    return build


def make_equinox_model(x, layer, *args, call=call_layer, **kwargs):
    @functools.cache
    def build():
        is_deterministic = layer in (eqx.nn.LayerNorm, eqx.nn.RMSNorm, eqx.nn.GroupNorm)
        model = eqx.filter_eval_shape(
            layer, *args, **kwargs, **({} if is_deterministic else {"key": KEY})
        )
        params, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
        return Model(lambda p, x: call(eqx.combine(p, rest), x), params, x)

    return build


def make_haiku_model(body, *shape, dtype=jnp.float32):
    model, x = hk.without_apply_rng(hk.transform(body)), make_array(*shape, dtype=dtype)
    return functools.cache(lambda: Model(model.apply, jax.eval_shape(model.init, KEY, x), x))


class Vision(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(12, (8, 8), 8, use_bias=False, name="embedding")(x).reshape(1, 4, 12)
        x += self.param("pos_embedding", nn.initializers.zeros, (1, 4, 12))
        return x + self.param("cls", nn.initializers.zeros, (1, 1, 12))


def apply_tied_embedding(tokens):
    embedding = nn.Embed(50, 12)
    return embedding.attend(embedding(tokens))


def apply_llama_layer(x):
    """Names as in Hugging Face's Flax models, with no bias anywhere."""
    x = nn.RMSNorm(name="input_layernorm")(x)
    q, k, v = (nn.Dense(8, use_bias=False, name=f"{n}_proj")(x) for n in "qkv")
    x = nn.Dense(12, use_bias=False, name="o_proj")(q + k + v)
    x = nn.Dense(20, use_bias=False, name="up_proj")(x)
    return nn.Dense(12, use_bias=False, name="down_proj")(x)


def apply_dense_attention(x):
    q, k, v = (nn.Dense(8, use_bias=False, name=n)(x) for n in ("query", "key", "value"))
    return nn.Dense(12, use_bias=False, name="out")(q + k + v)


def apply_learned_queries(x):
    queries = nn.Embed(4, 12)(jnp.arange(4))
    return nn.MultiHeadDotProductAttention(3)(jnp.tile(queries, (len(x), 1, 1)), x)


def make_rnn(cell):
    return lambda x: nn.RNN(cell(6))(x)


def make_attention(**kwargs):
    return lambda x: nn.MultiHeadDotProductAttention(3, **kwargs)(x)


def make_nnx_attention(**kwargs):
    return lambda r: nnx.MultiHeadAttention(4, 12, 24, decode=False, rngs=r, **kwargs)


def make_normalized_convolution(rngs):
    convolution = nnx.Conv(6, 7, (3, 3), use_bias=False, rngs=rngs)
    return nnx.Sequential(convolution, nnx.GroupNorm(7, 1, rngs=rngs))


IMAGE = (1, 8, 8, 6)
MODELS = {
    "linen dense": (make_linen_model(lambda x: nn.Dense(7)(x), 1, 6), "o io"),
    "linen square": (make_linen_model(lambda x: nn.Dense(6)(x), 1, 6), "o io"),
    "linen one output": (make_linen_model(lambda x: nn.Dense(1)(x), 1, 6), "o io"),
    "linen one input": (make_linen_model(lambda x: nn.Dense(7)(x), 1, 1), "o io"),
    "linen no bias": (make_linen_model(lambda x: nn.Dense(7, use_bias=False)(x), 1, 6), "io"),
    "linen general out": (make_linen_model(lambda x: nn.DenseGeneral((3, 4))(x), 1, 6), "oo ioo"),
    "linen general in": (
        make_linen_model(lambda x: nn.DenseGeneral(7, (1, 2))(x), 1, 3, 4),
        "o iio",
    ),
    "linen attention": (make_linen_model(make_attention(), 1, 4, 12), "oo ioo o iio oo ioo oo ioo"),
    "linen bias-free attention": (
        make_linen_model(make_attention(use_bias=False), 1, 4, 12),
        "ioo iio ioo ioo",
    ),
    "linen dense attention": (make_linen_model(apply_dense_attention, 1, 12), "io io io io"),
    "linen conv1d": (make_linen_model(lambda x: nn.Conv(7, 3)(x), 1, 8, 6), "o iio"),
    "linen conv2d": (make_linen_model(lambda x: nn.Conv(7, (3, 3))(x), *IMAGE), "o iiio"),
    "linen conv3d": (make_linen_model(lambda x: nn.Conv(7, (3, 3, 3))(x), 1, *IMAGE), "o iiiio"),
    "linen conv and norm": (
        make_linen_model(lambda x: nn.GroupNorm(1)(nn.Conv(7, (3, 3), use_bias=False)(x)), *IMAGE),
        "iiio o o",
    ),
    "linen depthwise": (
        make_linen_model(lambda x: nn.Conv(6, (3, 3), feature_group_count=6)(x), *IMAGE),
        "o iiio",
    ),
    "linen transposed": (
        make_linen_model(lambda x: nn.ConvTranspose(7, (3, 3))(x), *IMAGE),
        "o iiio",
    ),
    "linen transposed kernel": (
        make_linen_model(lambda x: nn.ConvTranspose(7, (3, 3), transpose_kernel=True)(x), *IMAGE),
        "o iioi",
    ),
    "linen local": (make_linen_model(lambda x: nn.ConvLocal(7, (3, 3))(x), *IMAGE), "bbo bbio"),
    "linen tied": (make_linen_model(apply_tied_embedding, 1, 4, dtype=jnp.int32), "eo"),
    "linen norm": (make_linen_model(lambda x: nn.LayerNorm()(x), 1, 6), "o o"),
    "linen weight norm": (
        make_linen_model(lambda x: nn.WeightNorm(nn.Dense(7))(x), 1, 6),
        "o io o",
    ),
    "linen llama": (make_linen_model(apply_llama_layer, 1, 12), "io o io io io io io"),
    "linen gru": (make_linen_model(make_rnn(nn.GRUCell), 1, 3, 4), "o io io io o io o io o io"),
    "linen lstm": (
        make_linen_model(make_rnn(nn.OptimizedLSTMCell), 1, 3, 4),
        "o io " * 4 + "io io io io",
    ),
    "nnx linear": (make_nnx_model(lambda r: nnx.Linear(6, 7, rngs=r), 1, 6), "o io"),
    "nnx general": (make_nnx_model(lambda r: nnx.LinearGeneral(6, (3, 4), rngs=r), 1, 6), "oo ioo"),
    "nnx attention": (make_nnx_model(make_nnx_attention(), 1, 5, 12), "oo ioo o iio oo ioo oo ioo"),
    "nnx grouped queries": (
        make_nnx_model(make_nnx_attention(use_bias=False, num_kv_heads=2), 1, 5, 12),
        "ioo iio ioo ioo",
    ),
    "nnx conv": (make_nnx_model(lambda r: nnx.Conv(6, 7, (3, 3), rngs=r), *IMAGE), "o iiio"),
    "nnx embed": (make_nnx_model(lambda r: nnx.Embed(50, 6, rngs=r), 4, dtype=jnp.int32), "eo"),
    "nnx norm": (make_nnx_model(lambda r: nnx.RMSNorm(6, rngs=r), 1, 6), "o"),
    "nnx lora": (make_nnx_model(lambda r: nnx.LoRA(6, 2, 7, rngs=r), 1, 6), "io io"),
    "nnx lora linear": (
        make_nnx_model(lambda r: nnx.LoRALinear(6, 7, lora_rank=2, rngs=r), 1, 6),
        "o io io io",
    ),
    "nnx gru": (
        make_nnx_model(lambda r: nnx.GRUCell(6, 6, rngs=r), 1, 6, call=lambda cell, x: cell(x, x)),
        "io o io",
    ),
    "equinox linear": (make_equinox_model(make_array(6), eqx.nn.Linear, 6, 6), "oi o"),
    "equinox no bias": (
        make_equinox_model(make_array(6), eqx.nn.Linear, 6, 50, use_bias=False),
        "oi",
    ),
    "equinox embedding": (
        make_equinox_model(make_array(dtype=jnp.int32), eqx.nn.Embedding, 50, 6),
        "eo",
    ),
    "equinox mlp": (make_equinox_model(make_array(6), eqx.nn.MLP, 6, "scalar", 7, 1), "oi o oi o"),
    "equinox attention": (
        make_equinox_model(
            make_array(5, 12), eqx.nn.MultiheadAttention, 3, 12, call=lambda f, x: f(x, x, x)
        ),
        "oi oi oi oi",
    ),
    "equinox conv1d": (
        make_equinox_model(make_array(6, 8), eqx.nn.Conv1d, 6, 7, 3, use_bias=False),
        "oii",
    ),
    "equinox conv2d": (
        make_equinox_model(make_array(6, 8, 8), eqx.nn.Conv2d, 6, 8, 3, groups=2),
        "oiii ooo",
    ),
    "equinox conv3d": (
        make_equinox_model(make_array(6, 8, 8, 8), eqx.nn.Conv3d, 6, 7, 3),
        "oiiii oooo",
    ),
    "equinox transposed": (
        make_equinox_model(make_array(6, 8, 8), eqx.nn.ConvTranspose2d, 6, 7, 3),
        "oiii ooo",
    ),
    "equinox norm": (make_equinox_model(make_array(4, 6), eqx.nn.LayerNorm, (4, 6)), "oo oo"),
    "equinox group norm": (make_equinox_model(make_array(6, 8), eqx.nn.GroupNorm, 2, 6), "o o"),
    "equinox gru": (
        make_equinox_model(
            (make_array(4), make_array(6)), eqx.nn.GRUCell, 4, 6, call=lambda f, x: f(*x)
        ),
        "oi oi o o",
    ),
    "equinox lstm": (
        make_equinox_model(
            (make_array(4), (make_array(6), make_array(6))),
            eqx.nn.LSTMCell,
            4,
            6,
            call=lambda f, x: f(*x),
        ),
        "oi oi o",
    ),
    "haiku mlp": (make_haiku_model(lambda x: hk.nets.MLP([6, 7])(x), 1, 6), "o io o io"),
    "haiku no bias": (make_haiku_model(lambda x: hk.Linear(7, with_bias=False)(x), 1, 6), "io"),
    "haiku conv": (make_haiku_model(lambda x: hk.Conv2D(7, 3)(x), *IMAGE), "o iiio"),
    "haiku transposed": (make_haiku_model(lambda x: hk.Conv2DTranspose(6, 3)(x), *IMAGE), "o iioi"),
    "haiku embed": (make_haiku_model(lambda x: hk.Embed(50, 6)(x), 4, dtype=jnp.int32), "eo"),
    "haiku norm": (make_haiku_model(lambda x: hk.LayerNorm(-1, True, True)(x), 1, 6), "o o"),
}
UNSTACKED_MODELS = {
    "vision": (make_linen_model(lambda x: Vision()(x), 1, 16, 16, 3), "ooo iiio eeo"),
    "bias-free conv1d": (
        make_linen_model(lambda x: nn.Conv(7, 3, use_bias=False)(x), 1, 8, 6),
        "iio",
    ),
    "bias-free 1x7 conv": (
        make_linen_model(lambda x: nn.Conv(7, (1, 7), use_bias=False)(x), *IMAGE),
        "iiio",
    ),
    "bias-free haiku conv1d": (
        make_haiku_model(lambda x: hk.Conv1D(4, 7, with_bias=False)(x), 1, 8, 3),
        "iio",
    ),
    "learned queries": (
        make_linen_model(apply_learned_queries, 2, 5, 12),
        "eo oo ioo o iio oo ioo oo ioo",
    ),
    "unnamed conv": (make_nnx_model(make_normalized_convolution, *IMAGE), "iiio o o"),
}


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(3, use_bias=self.use_bias)(nn.RMSNorm()(x))
        x = nn.Dense(24, use_bias=self.use_bias, name="wi")(x)
        return nn.Dense(12, use_bias=self.use_bias, name="wo")(x), None
