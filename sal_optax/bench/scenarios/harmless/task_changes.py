"""Real task changes where protection must not interfere: concept drift, replay, wrong order."""

import numpy as np
from numpy.random import Generator

from sal_optax.bench.data.fashion import CLASS_COUNT
from sal_optax.bench.data.samplers import (
    UPRIGHT,
    DataSources,
    Examples,
    ImageTask,
    Sampler,
    sample_images,
    sample_regression,
    sample_task_sequence,
)
from sal_optax.bench.scenarios.harmless.scenario import ONLINE_ERROR, Scenario
from sal_optax.bench.scenarios.harmless.trainers import REGRESSOR
from sal_optax.bench.training.supervised import SupervisedRun, Trainer

_RELABEL_PERIOD = 500
_ROTATED_30, _ROTATED_60 = ([UPRIGHT, ImageTask(degrees=degrees)] for degrees in (30, 60))
_CLASS_PAIRS = [ImageTask(range(first, first + 2)) for first in range(0, 10, 2)]
_EVEN_THEN_ODD = [ImageTask(range(first, 10, 2)) for first in (0, 1)]


def _sample_relabelled(sources: DataSources, rng: Generator) -> Sampler:
    get_original, test = sample_images()(sources, rng)
    permutation = np.arange(CLASS_COUNT, dtype=np.int32)

    def get_batch(step: int) -> Examples:
        if step and step % _RELABEL_PERIOD == 0:
            rng.shuffle(permutation)
        batch = get_original(step)
        return batch._replace(targets=permutation[batch.targets])

    return Sampler(get_batch, test)


def _make_wrong_order_scenario(optimizer: str, learning_rate: float) -> Scenario:
    trainer = Trainer(optimizer=optimizer, wrong_order=True)
    run = SupervisedRun(sample_task_sequence(_ROTATED_30, 500), 1500, learning_rate, trainer)
    return Scenario(f"chain({optimizer}, protect()); images rotate 30 degrees at step 500", run)


SCENARIOS = {
    "new-targets": Scenario(
        "the same regression inputs, with a new function every 1,000 steps",
        SupervisedRun(sample_regression(1000), 5000, trainer=REGRESSOR, online_from=1000),
        ONLINE_ERROR,
    ),
    "new-labels": Scenario(
        "labels are permuted every 500 steps",
        SupervisedRun(_sample_relabelled, 2500, online_from=_RELABEL_PERIOD),
        ONLINE_ERROR,
        held_out=True,
    ),
    "replay-split": Scenario(
        "five class pairs; a quarter of each batch is replayed from 2,000 images",
        SupervisedRun(sample_task_sequence(_CLASS_PAIRS, 600, 2000), 3500),
    ),
    "replay-split-200": Scenario(
        "two sets of five classes, with replay from 200 images",
        SupervisedRun(sample_task_sequence(_EVEN_THEN_ODD, 800, 200), 2000),
        held_out=True,
    ),
    "replay-rotated": Scenario(
        "upright, then rotated 60 degrees, with replay from 2,000 images",
        SupervisedRun(sample_task_sequence(_ROTATED_60, 800, 2000), 2000),
        held_out=True,
    ),
    "replay-rotated-200": Scenario(
        "upright, then rotated 30 degrees, with replay from 200 images",
        SupervisedRun(sample_task_sequence(_ROTATED_30, 1000, 200), 2000),
    ),
    "wrong-order-adam": _make_wrong_order_scenario("adam", 1e-3),
    "wrong-order-sgd": _make_wrong_order_scenario("sgd", 0.02),
}
