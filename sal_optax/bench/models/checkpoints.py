"""Reads a checkpoint of any architecture from a local directory or the Hugging Face Hub.

`checkpoint` is a directory if one exists at that path, and otherwise a model name on the Hub.
Every function raises `DataError` with the name of the file or entry at fault.
"""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import traverse_util
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import CompiledTokenizer, Tokenizer

from sal_optax.bench.errors import DataError
from sal_optax.bench.models import Weights

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


class MissingFileError(DataError):
    """The checkpoint has no such file, or the Hub is unreachable."""


def read_file[T](checkpoint: str | Path, name: str, parse: Callable[[str], T]) -> T:
    """Returns `parse(path)` for the file `name`, which is downloaded once if necessary."""
    directory = Path(checkpoint).expanduser()
    path = None
    try:
        path = directory / name if directory.is_dir() else hf_hub_download(str(checkpoint), name)
        return parse(str(path))
    except Exception as error:  # the parsers and the Hub client share no narrower base class
        raise (DataError if path and Path(path).exists() else MissingFileError)(
            f"Could not read {name} of {checkpoint}, which must be a directory or the name of a "
            f"model on Hugging Face: {error!r}"
        ) from error


def read_json[T](checkpoint: str | Path, name: str, parse: Callable[[Any], T] = dict) -> T:
    """Returns `parse(content)` for the JSON file `name`."""
    return read_file(checkpoint, name, lambda path: parse(json.loads(Path(path).read_bytes())))


def read_config(
    checkpoint: str | Path, supported: Mapping[str, Collection[Any]] | None = None
) -> dict[str, Any]:
    """Reads config.json.

    Args:
        checkpoint: A directory or a model name.
        supported: The values that the caller implements for some entries, which may also be
            absent. Any other value raises, as do quantization and custom model code.
    """
    config = read_json(checkpoint, "config.json")
    unset = {"quantization_config": [None], "auto_map": [None, {}]}
    for key, values in (unset | dict(supported or {})).items():
        if key in config and config[key] not in list(values):
            raise DataError(
                f"config.json of {checkpoint} sets `{key}` to {config[key]!r}. "
                f"Supported values: {', '.join(map(repr, values))}."
            )
    return config


def read_weights(checkpoint: str | Path, dtype: Any = jnp.float32) -> Weights:
    """Reads the floating-point arrays of single-file or sharded safetensors, by stored name."""
    try:
        arrays = read_file(checkpoint, WEIGHTS_FILE, load_file)
    except MissingFileError as error:
        try:
            shards = read_json(checkpoint, INDEX_FILE, lambda index: dict(index["weight_map"]))
        except MissingFileError:
            raise error from None
        arrays = {}
        for shard in dict.fromkeys(shards.values()):
            stored = read_file(checkpoint, shard, load_file)
            arrays |= {name: x for name, x in stored.items() if shards.get(name) == shard}
        if missing := sorted(shards.keys() - arrays.keys()):
            message = f"{shards[missing[0]]} of {checkpoint} does not contain `{missing[0]}`."
            raise DataError(message) from None
    # Sorted, because seeded adapters must not depend on how the file was sharded.
    return {
        name: arrays[name].astype(dtype)
        for name in sorted(arrays)
        if jnp.issubdtype(arrays[name].dtype, jnp.floating)
    }


def read_tokenizer(checkpoint: str | Path) -> CompiledTokenizer:
    """Reads tokenizer.json without the truncation, padding and BPE dropout saved in it."""

    def parse(content: dict[str, Any]) -> CompiledTokenizer:
        content["model"].pop("dropout", None)
        content |= {"truncation": None, "padding": None}
        return Tokenizer.from_str(json.dumps(content)).compile()

    return read_json(checkpoint, "tokenizer.json", parse)


def merge_tied_weights(checkpoint: str | Path, weights: Weights, name: str, alias: str) -> Weights:
    """Returns `weights` with a tied array under `name` only. It may be stored under either."""
    weights = dict(weights)
    if alias in weights:
        stored = weights.pop(alias)
        if not jnp.array_equal(weights.setdefault(name, stored), stored):
            raise DataError(
                f"`{alias}` of {checkpoint} differs from `{name}`, but config.json ties them. "
                "Set `tie_word_embeddings` to false."
            )
    return weights


def flatten_weights(tree: Any) -> Weights:
    """Flattens nested dictionaries, joining the keys with dots."""
    return dict(traverse_util.flatten_dict(tree, sep="."))  # pyright: ignore[reportReturnType]


def check_shapes(checkpoint: str | Path, weights: Weights, expected: Mapping[str, Any]) -> None:
    """Raises unless `weights` has exactly the names and shapes of `expected`."""
    for name in sorted({*weights, *expected}):
        shapes = [tree[name].shape if name in tree else "nothing" for tree in (weights, expected)]
        if shapes[0] != shapes[1]:
            raise DataError(
                f"{checkpoint} does not match its config.json: for `{name}` it stores "
                f"{shapes[0]}, and the model needs {shapes[1]}."
            )
