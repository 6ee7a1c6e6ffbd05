"""Changes in the order and the amount of data."""

import numpy as np
from numpy.random import Generator

from sal_optax.bench.data.fashion import CLASS_COUNT
from sal_optax.bench.data.samplers import (
    BATCH_SIZE,
    TRAINING_IMAGE_COUNT,
    DataSources,
    Examples,
    Sampler,
    SamplerFactory,
    SizeSchedule,
    sample_images,
)
from sal_optax.bench.scenarios.harmless.scenario import Scenario
from sal_optax.bench.training.supervised import SupervisedRun


def _compute_difficulty(examples: Examples) -> np.ndarray:
    """Returns each image's distance to its class mean, minus that to the nearest other mean."""
    pixels, labels = examples.inputs.reshape(examples.size, -1), examples.targets
    means = [pixels[labels == label].mean(0) for label in range(CLASS_COUNT)]
    distances = np.stack([np.square(pixels - mean).sum(1) for mean in means], 1)
    is_label = labels[:, None] == np.arange(CLASS_COUNT)
    return distances[is_label] - np.where(is_label, np.inf, distances).min(1)


def sample_prefix(size: SizeSchedule, *, easy_first: bool = False) -> SamplerFactory:
    """Samples from the first `size(step)` images."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        train, test = sources.load_images()
        if easy_first:
            train = train.take(np.argsort(_compute_difficulty(train)))
        return Sampler(lambda step: train.take(slice(size(step))).sample(rng, BATCH_SIZE), test)

    return build


def _iterate_by_brightness(sources: DataSources, rng: Generator) -> Sampler:
    train, test = sources.load_images()
    order, offsets = np.argsort(train.inputs.mean((1, 2))), np.arange(BATCH_SIZE)
    return Sampler(lambda step: train.take(order[(step * BATCH_SIZE + offsets) % len(order)]), test)


def _vary_batch_size(size: SizeSchedule) -> SamplerFactory:
    """`size(step)` must divide `BATCH_SIZE`. Repeating rows leaves the gradient unchanged."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        get_batch, test = sample_images()(sources, rng)
        return Sampler(lambda step: get_batch(step).take(np.arange(BATCH_SIZE) % size(step)), test)

    return build


def _get_curriculum_size(step: int) -> int:
    return 2000 if step < 500 else 8000 if step < 1000 else TRAINING_IMAGE_COUNT


SCENARIOS = {
    "warm-start": Scenario(
        "256 images for 500 steps, then all",
        SupervisedRun(sample_prefix(lambda i: 256 if i < 500 else TRAINING_IMAGE_COUNT), 4000),
    ),
    "curriculum": Scenario(
        "the easiest 2,000 images, then 8,000, then all",
        SupervisedRun(sample_prefix(_get_curriculum_size, easy_first=True), 4000),
    ),
    "data-doubles": Scenario(
        "the data set doubles every 300 steps",
        SupervisedRun(sample_prefix(lambda step: 500 << min(step // 300, 6)), 3000),
        held_out=True,
    ),
    "sorted": Scenario("epochs sorted by brightness", SupervisedRun(_iterate_by_brightness, 2500)),
    "batch-grows": Scenario(
        "batch size 8, then 64",
        SupervisedRun(_vary_batch_size(lambda step: 8 if step < 800 else 64), 2000),
    ),
    "batch-shrinks": Scenario(
        "batch size 64, then 8",
        SupervisedRun(_vary_batch_size(lambda step: 64 if step < 600 else 8), 2500),
        held_out=True,
    ),
}
