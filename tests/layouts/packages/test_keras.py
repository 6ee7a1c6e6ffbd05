"""Keras 3, whose parameters are a flat list without names."""

import os

import jax

from ..notation import format_traced, make_array
from .checks import (
    assert_protects,
    assert_requires_tracing,
    compute_next_token_loss,
    make_token_tasks,
)

os.environ["KERAS_BACKEND"] = "jax"
import keras
from keras import layers


def make_functional(model):
    non_trainable = [variable.value for variable in model.non_trainable_variables]
    params = [variable.value for variable in model.trainable_variables]
    return lambda params, x: model.stateless_call(params, non_trainable, x)[0], params


def test_language_model_forgets_less():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((8,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(64, 32)(tokens))
    x += layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True)
    apply, params = make_functional(keras.Model(tokens, layers.Dense(64)(x)))
    old, new = make_token_tasks(64)
    assert_requires_tracing(params)
    assert format_traced(apply, params, old) == "eo o o " + "ioo oo " * 3 + "iio o io o"
    assert_protects(
        lambda p, batch: compute_next_token_loss(apply(p, batch), batch), params, old, new
    )


def test_convolutions_and_recurrent_layers():
    stack = [
        keras.Input((8, 8, 3)),
        layers.Conv2DTranspose(5, 3),
        layers.DepthwiseConv2D(3, use_bias=False),
        layers.Reshape((8, 40)),
        layers.LSTM(6, return_sequences=True),
        layers.GRU(4, reset_after=False),
    ]
    apply, params = make_functional(keras.Sequential(stack))
    assert format_traced(apply, params, make_array(2, 8, 8, 3)) == "iioi o iibo io io o io io o"


def test_resnet_50():
    apply, params = make_functional(keras.applications.ResNet50(weights=None))
    shapes = jax.eval_shape(lambda: params)
    assert_requires_tracing(shapes)
    expected = [{1: "o", 2: "io", 4: "iiio"}[weight.ndim] for weight in shapes]
    assert format_traced(apply, shapes, make_array(1, 224, 224, 3)).split() == expected
