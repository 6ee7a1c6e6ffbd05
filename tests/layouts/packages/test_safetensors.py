"""PyTorch checkpoints from Hugging Face, as flat dicts under their own names."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import sal_optax as sal

from ..notation import format_inferred, group_by_suffix, make_array, make_tokens
from .checks import assert_protects, assert_requires_tracing, format_matrices


def load_checkpoint(name, *excluded_suffixes):
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    return {key: value for key, value in stored.items() if not key.endswith(excluded_suffixes)}


def apply_t5_encoder(params, batch):
    def apply_norm(name, x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * params[name]

    def apply_linear(name, x):
        return x @ params[f"{name}.weight"].T

    x, positions = params["shared.weight"][batch], np.arange(batch.shape[1])
    distance = positions - positions[:, None]  # one bucket per distance, up to 8 tokens
    embedding = params["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    bias = embedding[16 * (distance > 0) + abs(distance)].transpose(2, 0, 1)[None]
    for block in range(6):
        first, second = (f"encoder.block.{block}.layer.{index}" for index in range(2))
        y = apply_norm(f"{first}.layer_norm.weight", x)
        heads = [
            apply_linear(f"{first}.SelfAttention.{n}", y).reshape(*batch.shape, 8, 64)
            for n in "qkv"
        ]
        y = jax.nn.dot_product_attention(*heads, bias, scale=1.0).reshape(x.shape)
        x += apply_linear(f"{first}.SelfAttention.o", y)
        y = apply_linear(
            f"{second}.DenseReluDense.wi", apply_norm(f"{second}.layer_norm.weight", x)
        )
        x += apply_linear(f"{second}.DenseReluDense.wo", jax.nn.relu(y))
    return apply_norm("encoder.final_layer_norm.weight", x)


def apply_resnet_18(params, images):
    def apply_convolution(conv, norm, x, stride=1):
        kernel = params[f"{conv}.weight"]
        x = jax.lax.conv(x, kernel, (stride, stride), "SAME")
        x = jax.nn.standardize(x, (0, 2, 3))
        return x * params[f"{norm}.weight"][:, None, None] + params[f"{norm}.bias"][:, None, None]

    x = jax.nn.relu(apply_convolution("conv1", "bn1", images, 2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in params else 1
        y = jax.nn.relu(apply_convolution(f"{block}.conv1", f"{block}.bn1", x, stride))
        if stride > 1:
            x = apply_convolution(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = jax.nn.relu(x + apply_convolution(f"{block}.conv2", f"{block}.bn2", y))
    return x.mean((2, 3)) @ params["fc.weight"].T + params["fc.bias"]


def test_distilgpt2_layouts_are_inferred_from_biases():
    params = load_checkpoint("distilbert/distilgpt2", ".attn.bias")
    groups = group_by_suffix(params, format_inferred(params))
    assert {suffix: letters for suffix, letters in groups.items() if letters != "o"} == {
        **{f"{name}/weight": "io" for name in ("c_attn", "c_proj", "c_fc")},
        **{f"{name}/weight": "eo" for name in ("wte", "wpe")},
    }


def test_t5_layouts():
    stored = load_checkpoint("google-t5/t5-small")
    assert_requires_tracing(stored)
    params = {name: x for name, x in stored.items() if not name.startswith("decoder")}
    assert format_matrices(apply_t5_encoder, params, make_tokens(1, 8)) == {
        **{f"{name}/weight": "oi" for name in ("q", "k", "v", "o", "wi", "wo")},
        **{f"{name}/weight": "eo" for name in ("shared", "relative_attention_bias")},
    }


def test_resnet_18():
    params = load_checkpoint("timm/resnet18.a1_in1k", "_mean", "_var", "_tracked")
    images = make_array(2, 3, 224, 224)
    assert_requires_tracing(params)
    convolutions = {f"{name}/weight": "oiii" for name in ("conv1", "conv2", "0")}
    assert format_matrices(apply_resnet_18, params, images) == convolutions | {"fc/weight": "oi"}
    tx = sal.protect(dimension_numbers=sal.trace_layouts(apply_resnet_18, params, images))
    updates, _ = jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)
    assert jax.tree.map(np.shape, updates) == jax.tree.map(np.shape, params)


def test_last_t5_block_forgets_less():
    frozen = jax.device_put(load_checkpoint("google-t5/t5-small"))
    params = {name: x for name, x in frozen.items() if "encoder.block.5.layer.0" in name}
    random = np.random.default_rng(0)
    old, new = ((random.integers(0, 32_000, (1, 8)), random.normal(0, 0.2, (8, 512))) for _ in "on")

    def loss_fn(params, batch):
        return jnp.mean((apply_t5_encoder(frozen | params, batch[0]) - batch[1]) ** 2)

    assert_protects(loss_fn, params, old, new)
