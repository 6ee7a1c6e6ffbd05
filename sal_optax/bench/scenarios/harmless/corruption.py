"""Bursts of corrupt batches."""

import numpy as np
from numpy.random import Generator

from sal_optax.bench.data.fashion import CLASS_COUNT
from sal_optax.bench.data.samplers import (
    Examples,
    corrupt_batches,
    sample_images,
    sample_regression,
)
from sal_optax.bench.scenarios.harmless.scenario import LOSS, Scenario
from sal_optax.bench.scenarios.harmless.trainers import REGRESSOR, SMALL_CNN
from sal_optax.bench.training.supervised import SupervisedRun


def _shift_labels(batch: Examples, rng: Generator) -> Examples:
    return batch._replace(targets=(batch.targets + 1) % CLASS_COUNT)


def _shuffle_labels(batch: Examples, rng: Generator) -> Examples:
    return batch._replace(targets=rng.permutation(batch.targets))


def _offset_targets(batch: Examples, rng: Generator) -> Examples:
    return batch._replace(targets=batch.targets + 10)


def _add_noise(batch: Examples, rng: Generator) -> Examples:
    return batch._replace(inputs=batch.inputs + rng.standard_normal(batch.inputs.shape, np.float32))


def _invert_pixels(batch: Examples, rng: Generator) -> Examples:
    return batch._replace(inputs=1 - batch.inputs)


_IMAGES, _REGRESSION = sample_images(), sample_regression()
_BURST_STEPS = frozenset(start + step for start in (300, 800, 1300) for step in range(25))

SCENARIOS = {
    "bad-labels": Scenario(
        "10 batches with wrong labels",
        SupervisedRun(corrupt_batches(_IMAGES, range(200, 210), _shift_labels), 4000),
    ),
    "glitch": Scenario(
        "3 regression batches with offset targets",
        SupervisedRun(
            corrupt_batches(_REGRESSION, range(150, 153), _offset_targets), 8000, 1e-3, REGRESSOR
        ),
        LOSS,
    ),
    "bad-inputs": Scenario(
        "20 batches with unit Gaussian pixel noise",
        SupervisedRun(corrupt_batches(_IMAGES, range(400, 420), _add_noise), 2500),
    ),
    "repeated-bursts": Scenario(
        "3 bursts of 25 batches with shuffled labels",
        SupervisedRun(corrupt_batches(_IMAGES, _BURST_STEPS, _shuffle_labels), 2500),
        held_out=True,
    ),
    "cnn-bad-inputs": Scenario(
        "a CNN, and 15 batches of inverted images",
        SupervisedRun(
            corrupt_batches(_IMAGES, range(300, 315), _invert_pixels), 1500, 1e-3, SMALL_CNN
        ),
        held_out=True,
    ),
}
