"""Host-side batch samplers for `bench harmless`.

All batches of a sampler have one shape, so that scenarios share compiled training steps.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from sal_optax.bench.cache import hash_arrays
from sal_optax.bench.data.fashion import CLASS_COUNT, load_fashion_mnist
from sal_optax.bench.data.streams import append_black_pixel, compute_rotation_indices
from sal_optax.bench.data.text import build_text_stream, load_corpora

TRAINING_IMAGE_COUNT = 20_000
BATCH_SIZE = 64
CONTEXT_LENGTH = 32
IGNORE_INDEX = -1  # a target that the loss excludes


class Examples(NamedTuple):
    """Inputs and targets, of a batch or a whole split."""

    inputs: np.ndarray
    targets: np.ndarray

    @property
    def size(self) -> int:
        return len(self.inputs)

    def take(self, rows: np.ndarray | slice) -> Examples:
        return Examples(self.inputs[rows], self.targets[rows])

    def sample(self, rng: Generator, count: int) -> Examples:
        return self.take(rng.integers(self.size, size=count))

    def concatenate(self, other: Examples) -> Examples:
        return Examples(*map(np.concatenate, zip(self, other, strict=True)))


class ImageTask(NamedTuple):
    """A subset of the classes, rotated by an angle."""

    classes: range = range(CLASS_COUNT)
    degrees: int = 0


UPRIGHT = ImageTask()
_load_fashion_once = functools.cache(load_fashion_mnist)


@functools.cache
def _load_images(directory: Path | None, task: ImageTask) -> tuple[Examples, Examples]:
    def preprocess(images: np.ndarray, labels: np.ndarray) -> Examples:
        mask = np.isin(labels, task.classes)
        indices = compute_rotation_indices(images.shape[1:], task.degrees)
        rotated = append_black_pixel(images[mask])[:, indices].astype(np.float32)
        height, width = (extent // 2 * 2 for extent in images.shape[1:])
        pooled = np.mean([rotated[:, i:height:2, j:width:2] for i in (0, 1) for j in (0, 1)], 0)
        return Examples(np.ascontiguousarray(pooled / 255), labels[mask].astype(np.int32))

    data = _load_fashion_once(directory)
    return preprocess(*(x[:TRAINING_IMAGE_COUNT] for x in data[:2])), preprocess(*data[2:])


@functools.cache
def _load_english(directory: Path | None) -> tuple[np.ndarray, np.ndarray]:
    stream = build_text_stream([load_corpora(directory)["english"]], CONTEXT_LENGTH)
    return np.asarray(stream.text, np.int32), np.asarray(stream.held_out, np.int32)


@dataclasses.dataclass(frozen=True)
class DataSources:
    """Loads the images and the text. A directory of `None` selects the system's data."""

    image_directory: Path | None = None
    text_directory: Path | None = None
    _loaded: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)

    def load_images(self, task: ImageTask = UPRIGHT) -> tuple[Examples, Examples]:
        """Returns Fashion-MNIST's training and test splits at half the resolution."""
        return self._loaded.setdefault(task, _load_images(self.image_directory, task))

    def load_english(self) -> tuple[Examples, Examples]:
        """Returns all training windows and 512 held-out ones. Targets are the next bytes."""
        text, held_out = self._loaded.setdefault("english", _load_english(self.text_directory))
        train = np.lib.stride_tricks.sliding_window_view(text, CONTEXT_LENGTH + 1)
        test = held_out.reshape(-1, CONTEXT_LENGTH + 1)
        return Examples(train[:, :-1], train[:, 1:]), Examples(test[:, :-1], test[:, 1:])

    def hash_data(self, factory: SamplerFactory) -> str | None:
        """Loads the data that `factory` reads, and returns its digest."""
        recorder = DataSources(self.image_directory, self.text_directory)
        factory(recorder, np.random.default_rng(0))
        return hash_arrays(list(recorder._loaded.values()))


class Sampler(NamedTuple):
    """`get_batch(step)` must be called in order of steps. `test` scores the run."""

    get_batch: Callable[[int], Examples]
    test: Examples


type SamplerFactory = Callable[[DataSources, Generator], Sampler]
type Corruption = Callable[[Examples, Generator], Examples]
type SizeSchedule = Callable[[int], int]


def sample_images(task: ImageTask = UPRIGHT) -> SamplerFactory:
    """Samples images with replacement."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        train, test = sources.load_images(task)
        return Sampler(lambda step: train.sample(rng, BATCH_SIZE), test)

    return build


def sample_regression(teacher_period: int | None = None) -> SamplerFactory:
    """Samples noisy outputs of a random tanh network, replaced every `teacher_period` steps."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        teacher = rng.normal(size=(16, 8)) / 4

        def generate(count: int) -> Examples:
            inputs = rng.normal(size=(count, 16))
            targets = np.tanh(inputs @ teacher) @ np.linspace(-1, 1, 8)[:, None]
            targets += 0.1 * rng.normal(size=targets.shape)
            return Examples(inputs.astype(np.float32), targets.astype(np.float32))

        def get_batch(step: int) -> Examples:
            if teacher_period and step and step % teacher_period == 0:
                teacher[:] = rng.normal(size=(16, 8)) / 4
            return generate(32)

        return Sampler(get_batch, generate(4000))

    return build


def sample_text(length: SizeSchedule = lambda step: CONTEXT_LENGTH) -> SamplerFactory:
    """Samples eight windows of English, and ignores targets beyond `length(step)`."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        train, test = sources.load_english()

        def get_batch(step: int) -> Examples:
            inputs, targets = train.sample(rng, 8)
            mask = np.arange(CONTEXT_LENGTH) < length(step)
            return Examples(inputs, np.where(mask, targets, IGNORE_INDEX))

        return Sampler(get_batch, test)

    return build


def corrupt_batches(
    factory: SamplerFactory, steps: Container[int], corrupt: Corruption
) -> SamplerFactory:
    """Applies `corrupt(batch, rng)` to the batches at `steps`."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        get_batch, test = factory(sources, rng)
        return Sampler(lambda i: corrupt(get_batch(i), rng) if i in steps else get_batch(i), test)

    return build


def sample_task_sequence(
    tasks: Sequence[ImageTask], task_length: int, buffer_size: int = 0
) -> SamplerFactory:
    """Samples `tasks` in order, and scores all of them. The last one continues indefinitely.

    With `buffer_size`, a quarter of each later batch is replayed from that many earlier examples.
    """

    def build(sources: DataSources, rng: Generator) -> Sampler:
        trains, tests = zip(*map(sources.load_images, tasks), strict=True)
        histories = itertools.accumulate(trains[:-1], Examples.concatenate)
        buffers = [seen.take(rng.permutation(seen.size)[:buffer_size]) for seen in histories]

        def get_batch(step: int) -> Examples:
            task = min(step // task_length, len(tasks) - 1)
            if not (task and buffer_size):
                return trains[task].sample(rng, BATCH_SIZE)
            replayed = buffers[task - 1].sample(rng, BATCH_SIZE // 4)
            return replayed.concatenate(trains[task].sample(rng, BATCH_SIZE - replayed.size))

        return Sampler(get_batch, functools.reduce(Examples.concatenate, tests))

    return build
