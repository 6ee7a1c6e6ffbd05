"""The checkpoint readers and the GPT-2 and ResNet-18 loaders."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special

from sal_optax.bench.errors import DataError
from sal_optax.bench.models import checkpoints
from sal_optax.bench.pretrained import gpt2, resnet18

TOKENS = np.array([[3, 1, 4, 1, 5]])
ACTIVATIONS = {
    "gelu_new": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu": lambda x: x * special.ndtr(x),
    "quick_gelu": lambda x: x * special.expit(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
}


@pytest.fixture
def checkpoint(gpt2_directory, tmp_path):
    ignore = shutil.ignore_patterns("*.txt")
    return shutil.copytree(gpt2_directory, tmp_path / "checkpoint", ignore=ignore)


def update_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    return json.loads(path.read_text())


def compute_reference_logits(weights, config):
    """GPT-2 as Transformers defines it, in NumPy, for one sequence."""

    def normalize(x, name):
        variance = x.var(-1, keepdims=True) + config.get("layer_norm_epsilon", 1e-5)
        x = (x - x.mean(-1, keepdims=True)) / variance**0.5
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def project(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = np.float64(weights["wte.weight"][TOKENS[0]] + weights["wpe.weight"][:5])
    for i in range(config["n_layer"]):
        qkv = project(normalize(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
        query, key, value = qkv.reshape(5, 3, 2, 4).transpose(1, 2, 0, 3)
        scores = query @ key.mT / (2 if config.get("scale_attn_weights", True) else 1)
        scores /= i + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        attended = special.softmax(np.where(np.tri(5), scores, -np.inf), -1) @ value
        x += project(attended.transpose(1, 0, 2).reshape(5, 8), f"h.{i}.attn.c_proj")
        hidden = project(normalize(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
        activation = ACTIVATIONS[config.get("activation_function", "gelu_new")]
        x += project(activation(hidden), f"h.{i}.mlp.c_proj")
    return normalize(x, "ln_f") @ weights.get("lm_head.weight", weights["wte.weight"]).T


@pytest.mark.parametrize(
    "entries",
    [
        *({"activation_function": name} for name in ACTIVATIONS),
        {"layer_norm_epsilon": 0.5},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"n_inner": 5, "tie_word_embeddings": False},
    ],
    ids=str,
)
def test_gpt2_applies_every_supported_config_entry(checkpoint, entries):
    config = update_json(checkpoint / "config.json", n_layer=2, **entries)
    stored = load_file(checkpoint / "model.safetensors")
    shapes = {name.removeprefix("transformer."): x.shape for name, x in stored.items()}
    shapes |= {name.replace("h.0", "h.1"): shape for name, shape in shapes.items()}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = shapes["wte.weight"]
    rng, resize = np.random.default_rng(0), {32: config.get("n_inner", 32)}
    weights = {
        name: np.float32(0.6 * rng.normal(size=[resize.get(size, size) for size in shape]))
        for name, shape in shapes.items()
    }
    save_file(weights, checkpoint / "model.safetensors")
    logits, _ = gpt2.run(*gpt2.load(checkpoint)[:2], TOKENS)
    np.testing.assert_allclose(logits[0], compute_reference_logits(weights, config), atol=2e-5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("activation_function", "mish"),
        ("add_cross_attention", True),
        ("auto_map", {"AutoModel": "custom.Model"}),
        ("layer_norm_epsilon", "1e-5"),
        ("layer_norm_epsilon", float("nan")),
        ("model_type", "gpt_bigcode"),
        ("n_head", 3),
        ("pruned_heads", {"0": [1]}),
        ("quantization_config", {"bits": 4}),
        ("tie_word_embeddings", "false"),
        ("vocab_size", None),
    ],
)
def test_unsupported_config_entry_is_named(checkpoint, key, value):
    update_json(checkpoint / "config.json", **{key: value})
    with pytest.raises(DataError, match=f"`{key}`"):
        gpt2.load(checkpoint)


def test_weights_that_do_not_match_the_config_are_named(checkpoint):
    update_json(checkpoint / "config.json", n_layer=2)
    with pytest.raises(DataError, match=r"`h_1\..*stores nothing"):
        gpt2.load(checkpoint)


def test_saved_truncation_and_padding_are_ignored(checkpoint):
    truncation = {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": gpt2.END_OF_TEXT}
    update_json(checkpoint / "tokenizer.json", truncation=truncation, padding=padding)
    encode = gpt2.load(checkpoint)[2]
    assert (encode("english0 " * 100), encode("english0")) == ([1] * 100, [1])


def test_saved_bpe_dropout_is_ignored(checkpoint):
    model = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]], "dropout": 0.9}
    update_json(checkpoint / "tokenizer.json", model=model)
    assert checkpoints.read_tokenizer(checkpoint).encode("aa " * 50).ids == [1] * 50


def test_token_id_or_length_outside_the_embeddings_raises(checkpoint):
    words = {"type": "WordLevel", "vocab": {"a": 0, "b": 99}, "unk_token": "a"}
    update_json(checkpoint / "tokenizer.json", model=words)
    model, weights, encode = gpt2.load(checkpoint)
    with pytest.raises(DataError, match="token id 99"):
        encode("b")
    with pytest.raises(ValueError, match="40 positions"):
        gpt2.run(model, weights, np.zeros((1, 41), int))


def test_sharded_checkpoint_loads_the_same_weights_in_the_same_order(checkpoint):
    expected, stored = gpt2.load(checkpoint)[1], load_file(checkpoint / "model.safetensors")
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(DataError, match=r"Could not read model\.safetensors of"):
        gpt2.load(checkpoint)
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file({k: x for k, x in stored.items() if shards[k] == shard}, checkpoint / shard)
    (checkpoint / checkpoints.INDEX_FILE).write_text(json.dumps({"weight_map": shards}))
    actual = gpt2.load(checkpoint)[1]
    chex.assert_trees_all_equal(actual, expected)
    assert list(actual) == list(expected)

    save_file({}, checkpoint / "model-1.safetensors")
    with pytest.raises(DataError, match=r"model-1\.safetensors .* does not contain `transformer"):
        gpt2.load(checkpoint)


def test_tied_head_may_be_stored_under_either_name_if_equal(checkpoint):
    expected, stored = gpt2.load(checkpoint)[1], load_file(path := checkpoint / "model.safetensors")
    embedding = stored.pop("transformer.wte.weight")
    for names in (["lm_head.weight"], ["lm_head.weight", "transformer.wte.weight"]):
        save_file(stored | dict.fromkeys(names, embedding), path)
        chex.assert_trees_all_equal(gpt2.load(checkpoint)[1], expected)
    save_file(stored | {"transformer.wte.weight": embedding, "lm_head.weight": -embedding}, path)
    with pytest.raises(DataError, match="tie_word_embeddings"):
        gpt2.load(checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(checkpoint, encoding):
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text(), encoding)
    assert gpt2.load(checkpoint)[2]("english1 german0") == [2, 5]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_truncated_file_is_named(checkpoint, name):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:20])
    with pytest.raises(DataError, match=f"Could not read {name}"):
        gpt2.load(checkpoint)


@pytest.mark.parametrize(
    ("key", "value"),
    [("architecture", "resnet18d"), ("global_pool", "max"), ("model_args", {"act_layer": "silu"})],
)
def test_unsupported_resnet_config_entry_is_named(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps({key: value}))
    with pytest.raises(DataError, match=f"`{key}`"):
        resnet18.load_resnet(tmp_path)


@pytest.mark.examples
def test_resnet18_matches_a_reference_in_pytorch_layout():
    """The input size gives feature maps from 1 to 32 pixels wide."""
    stored = checkpoints.read_weights(name := "timm/resnet18.a1_in1k")

    def apply_layer(x, conv, norm, stride):
        kernel = stored[f"{conv}.weight"]
        x = jax.lax.conv_general_dilated(x, kernel, [stride] * 2, [[kernel.shape[-1] // 2] * 2] * 2)
        keys = "running_mean", "running_var", "weight", "bias"
        mean, variance, scale, bias = (stored[f"{norm}.{key}"][:, None, None] for key in keys)
        return (x - mean) * (variance + 1e-5) ** -0.5 * scale + bias

    def apply_reference(x):
        x, edges = jax.nn.relu(apply_layer(x, "conv1", "bn1", 2)), [(0, 0), (0, 0), (1, 1), (1, 1)]
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), edges)
        for prefix in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
            downsamples = f"{prefix}.downsample.0.weight" in stored
            y = jax.nn.relu(apply_layer(x, f"{prefix}.conv1", f"{prefix}.bn1", 1 + downsamples))
            x = (
                apply_layer(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", 2)
                if downsamples
                else x
            )
            x = jax.nn.relu(x + apply_layer(y, f"{prefix}.conv2", f"{prefix}.bn2", 1))
        return x.mean((2, 3)) @ stored["fc.weight"].T + stored["fc.bias"]

    network, weights, _ = resnet18.load_resnet(name)
    images = np.random.default_rng(0).normal(size=(2, 32, 32, 3)).astype("f4")
    (logits,), _ = jax.jit(resnet18.apply_resnet, static_argnums=0)(network, weights, images)
    np.testing.assert_allclose(
        logits, jax.jit(apply_reference)(images.transpose(0, 3, 1, 2)), atol=1e-3
    )
