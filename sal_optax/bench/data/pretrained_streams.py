"""Pretrained models with the tasks that they learn in sequence."""

import dataclasses
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator
from sklearn.datasets import load_digits, load_sample_images

from sal_optax.bench.cache import hash_arrays
from sal_optax.bench.data.fashion import CLASS_COUNT, load_fashion_mnist
from sal_optax.bench.data.text import load_corpora
from sal_optax.bench.errors import DataError
from sal_optax.bench.models import Weights, checkpoints
from sal_optax.bench.pretrained import gpt2, resnet18

type Batch = dict[str, Any]  # "inputs", "targets" and other columns, with one row per example
type Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
TEXT_TASKS, IMAGE_TASKS = ("english", "german", "python", "c"), ("fashion", "digits")
_SEGMENT_COUNT = 100
_CROP_SIZE = 128
_PADDING_LOGIT = -1e4


@dataclasses.dataclass(frozen=True, eq=False)
class PretrainedStream:
    """A model and its tasks. It is hashed by identity, so it can be a static argument."""

    tasks: tuple[str, ...]
    known_task_count: int  # leading tasks that the checkpoint knows; only joint training uses them
    weights: Weights
    trainable_names: tuple[str, ...]
    new_names: tuple[str, ...]  # trainable weights that the checkpoint lacks; never adapted
    # (weights, batch, use batch statistics) -> (logits, running statistics)
    forward: Callable[[Weights, Batch, bool], tuple[jax.Array, Weights]]
    sample_task: Callable[[Generator, Split, int, int], Batch]  # (rng, split, task, row count)
    # Examples that the checkpoint generates or labels, in place of its training data.
    sample_reference: Callable[[Generator, Split, int], Batch]
    digest: Any  # identifies the checkpoint and the data in cache keys


def sample_rows(rng: Generator, rows: np.ndarray, split: Split, count: int) -> np.ndarray:
    """Samples from a split. Contiguous segments are held out, since adjacent rows correlate."""
    segment = np.arange(len(rows)) * _SEGMENT_COUNT // len(rows) % 10
    rows = rows[{"train": segment > 1, "validation": segment == 1, "test": segment == 0}[split]]
    return rng.choice(rows, count, replace=count > len(rows))


def _draw_key(rng: Generator) -> jax.Array:
    return jax.random.key(rng.integers(2**31))


def read_texts(directory: Path | None) -> dict[str, str]:
    """Reads the corpora with whitespace collapsed, so that layout does not dominate the loss."""
    texts = {}
    for name, corpus in load_corpora(directory).items():
        try:
            texts[name] = unicodedata.normalize("NFC", " ".join(corpus.decode("utf-8-sig").split()))
        except UnicodeDecodeError as error:
            raise DataError(f"The {name} text is not UTF-8: {error}. Save it as UTF-8.") from error
    return texts


def build_gpt2_stream(checkpoint: str, directory: Path | None, length: int) -> PretrainedStream:
    """GPT-2 knows English and learns German, Python and C, in rows of `length` tokens."""
    texts, (model, weights, encode) = read_texts(directory), gpt2.load(checkpoint)
    if length >= (model.max_length or 0):
        raise DataError(f"--tokens must be below the {model.max_length} positions of {checkpoint}.")

    def tokenize(task: str) -> np.ndarray:
        tokens = np.array(encode(texts[task]), np.int32)
        if (count := len(tokens) // (length + 1)) < _SEGMENT_COUNT:
            raise DataError(f"The {task} text has under {_SEGMENT_COUNT} rows of {length} tokens.")
        return tokens[: count * (length + 1)].reshape(count, -1)

    def make_batch(rows: np.ndarray) -> Batch:
        return {"inputs": rows[:, :-1], "targets": rows[:, 1:]}

    def sample_reference(rng: Generator, _: Split, count: int) -> Batch:
        rows = gpt2.sample(model, weights, _draw_key(rng), first, count, length + 1)
        return make_batch(np.asarray(rows))

    corpora, config = list(map(tokenize, TEXT_TASKS)), checkpoints.read_config(checkpoint)
    if (first := config.get("bos_token_id")) not in range(model.vocabulary_size):
        first = encode(gpt2.END_OF_TEXT)[0]
    return PretrainedStream(
        tasks=TEXT_TASKS,
        known_task_count=1,
        weights=weights,
        trainable_names=tuple(name for name in weights if name.endswith("kernel")),
        new_names=(),
        forward=lambda weights, batch, _: (gpt2.run(model, weights, batch["inputs"])[0], {}),
        sample_task=lambda rng, split, i, n: make_batch(sample_rows(rng, corpora[i], split, n)),
        sample_reference=sample_reference,
        digest=(config, hash_arrays((weights, corpora, first))),
    )


def _sample_crops(rng: Generator, photos: np.ndarray, split: Split, count: int) -> np.ndarray:
    """Each split has its own vertical strip of the photographs, so splits share no pixel."""
    strip = np.array_split(photos, len(SPLITS), axis=2)[SPLITS.index(split)]
    windows = np.lib.stride_tricks.sliding_window_view(strip, (_CROP_SIZE,) * 2, axis=(1, 2))
    crops = windows[tuple(rng.integers(extent, size=count) for extent in windows.shape[:3])]
    return np.moveaxis(crops, 1, -1)


def build_resnet_stream(checkpoint: str, directory: Path | None, size: int) -> PretrainedStream:
    """ResNet-18 learns Fashion-MNIST and then digits at `size` pixels, each with a new head.

    ImageNet is not redistributable, so the reference examples are crops of two photographs.
    """
    fashion, digits = load_fashion_mnist(directory), load_digits(return_X_y=True)
    datasets = [  # images, labels, maximum pixel value
        (fashion.train_images, fashion.train_labels, 255),
        (np.reshape(digits[0], (-1, 8, 8)), np.asarray(digits[1]), 16),
    ]
    photos = np.stack(load_sample_images().images) / np.float32(255)
    base, weights, (mean, deviation) = resnet18.load_resnet(checkpoint)
    model = base.clone(heads=(*base.heads, *((name, CLASS_COUNT) for name in IMAGE_TASKS)))
    shapes = {"kernel": (len(weights["fc.kernel"]), CLASS_COUNT), "bias": (CLASS_COUNT,)}
    heads = {f"{task}.{name}": jnp.zeros(shapes[name]) for task in IMAGE_TASKS for name in shapes}
    weights |= heads

    def forward(weights: Weights, batch: Batch, train: bool) -> tuple[jax.Array, Weights]:
        by_head, batch_stats = resnet18.apply_resnet(model, weights, batch["inputs"], train)
        width = max(class_count for _, class_count in model.heads)
        padded = [
            jnp.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=_PADDING_LOGIT)
            for x in by_head
        ]
        return jnp.stack(padded)[batch["head"], jnp.arange(len(batch["head"]))], batch_stats

    def make_batch(images: np.ndarray, head: int) -> Batch:
        resized = jax.image.resize(images, (len(images), size, size, images.shape[-1]), "bilinear")
        inputs = np.asarray((resized - mean) / deviation)
        return {"inputs": inputs, "head": np.full(len(images), head, np.int32)}

    predict = jax.jit(lambda weights, batch: forward(weights, batch, False)[0])

    def sample_reference(rng: Generator, split: Split, count: int) -> Batch:
        batch = make_batch(_sample_crops(rng, photos, split, count), 0)
        labels = jax.random.categorical(_draw_key(rng), predict(weights, batch))
        return batch | {"targets": np.asarray(labels, np.int32)}

    def sample_task(rng: Generator, split: Split, task: int, count: int) -> Batch:
        images, labels, max_value = datasets[task]
        rows = sample_rows(rng, np.arange(len(images)), split, count)
        greyscale = images[rows, :, :, None].astype(np.float32) / max_value
        return make_batch(greyscale, 1 + task) | {"targets": labels[rows].astype(np.int32)}

    names = [name for name in weights if not name.endswith(resnet18.BATCH_STATS_SUFFIXES)]
    return PretrainedStream(
        tasks=IMAGE_TASKS,
        known_task_count=0,
        weights=weights,
        trainable_names=tuple(name for name in names if not name.startswith("fc.")),
        new_names=tuple(heads),
        forward=forward,
        sample_task=sample_task,
        sample_reference=sample_reference,
        digest=hash_arrays((weights, mean, deviation, datasets, photos)),
    )
