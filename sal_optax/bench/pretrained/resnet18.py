"""Loads and runs timm's ResNet-18 checkpoints, such as timm/resnet18.a1_in1k."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import traverse_util

from sal_optax.bench.models import ResNet, Weights, checkpoints

BATCH_STATS_SUFFIXES = (".mean", ".var")
_SUPPORTED_CONFIG = {"architecture": ["resnet18"], "global_pool": ["avg"], "model_args": [None, {}]}
_NAME_SUBSTITUTIONS = {  # from PyTorch to Flax, in this order
    r"(layer\d)\.": r"\1_",
    r"downsample\.0": "conv3",
    r"downsample\.1": "bn3",
    r"(bn\d)\.weight": r"\1.scale",
    r"weight": "kernel",
    r"running_": "",
}


def _convert_name(name: str) -> str:
    for pattern, replacement in _NAME_SUBSTITUTIONS.items():
        name = re.sub(pattern, replacement, name)
    return name


def load_resnet(checkpoint: str | Path) -> tuple[ResNet, Weights, jax.Array]:
    """Returns the model, its flat weights, and the input mean and deviation by channel."""

    def parse(config: dict) -> tuple[ResNet, jax.Array]:
        heads = (("fc", int(config["num_classes"])),)
        model = ResNet(config["num_features"] // 8, 4, 2, timm_format=True, heads=heads)
        return model, jnp.array([config["pretrained_cfg"][key] for key in ("mean", "std")])

    checkpoints.read_config(checkpoint, _SUPPORTED_CONFIG)
    model, moments = checkpoints.read_json(checkpoint, "config.json", parse)
    weights = {
        _convert_name(name): weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        for name, weight in checkpoints.read_weights(checkpoint).items()
    }
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    params, batch_stats = map(checkpoints.flatten_weights, shapes.values())
    checkpoints.check_shapes(checkpoint, weights, params | batch_stats)
    return model, weights, moments


def apply_resnet(
    model: ResNet, weights: Weights, images: jax.Array, train: bool = False
) -> tuple[list[jax.Array], Weights]:
    """Returns each head's logits and the BatchNorm statistics, which `train` updates."""
    variables = {
        ("batch_stats" if k.endswith(BATCH_STATS_SUFFIXES) else "params", *k.rsplit(".", 1)): x
        for k, x in weights.items()
    }
    variables = traverse_util.unflatten_dict(variables)
    logits, updated = model.apply(variables, images, train, mutable="batch_stats")
    return list(logits), checkpoints.flatten_weights(updated["batch_stats"])
