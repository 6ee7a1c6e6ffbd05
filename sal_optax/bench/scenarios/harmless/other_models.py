"""Architectures other than the default MLP."""

from typing import Any

import jax.numpy as jnp
import optax
from numpy.random import Generator

from sal_optax.bench.data.objectives import SQUARED_ERROR
from sal_optax.bench.data.samplers import (
    CONTEXT_LENGTH,
    DataSources,
    Examples,
    Sampler,
    sample_images,
    sample_text,
)
from sal_optax.bench.models.mlp import Autoencoder
from sal_optax.bench.scenarios.harmless.scenario import LOSS, Scenario
from sal_optax.bench.scenarios.harmless.trainers import SMALL_CNN, SMALL_GPT
from sal_optax.bench.training.supervised import DEFAULT_MLP, SupervisedRun, Trainer


def _sample_reconstructions(sources: DataSources, rng: Generator) -> Sampler:
    def use_inputs_as_targets(examples: Examples) -> Examples:
        return examples._replace(targets=examples.inputs.reshape(examples.size, -1))

    get_batch, test = sample_images()(sources, rng)
    return Sampler(lambda step: use_inputs_as_targets(get_batch(step)), use_inputs_as_targets(test))


def _compute_restart_rate(step: Any) -> Any:
    return optax.warmup_cosine_decay_schedule(0, 5e-3, 30, 350)(jnp.mod(step, 350))


_BATCH_NORM = Trainer(DEFAULT_MLP.clone(normalization="batch"))
_COSINE_RATE = optax.warmup_cosine_decay_schedule(0, 5e-3, 300, 1000, 5e-4)

SCENARIOS = {
    "batch-norm": Scenario(
        "BatchNorm, with warm-up",
        SupervisedRun(sample_images(), 2000, optax.linear_schedule(0, 1e-3, 500), _BATCH_NORM),
    ),
    "cnn-warm-up": Scenario(
        "two convolutions, with warm-up",
        SupervisedRun(sample_images(), 1500, optax.linear_schedule(0, 1e-3, 800), SMALL_CNN),
    ),
    "transformer": Scenario(
        "width 32, 2 layers, 8 x 32 bytes of English; AdamW, warm-up, decay and clipping",
        SupervisedRun(sample_text(), 1000, _COSINE_RATE, SMALL_GPT, weight_decay=0.1, clip=1.0),
        LOSS,
    ),
    "longer-sequences": Scenario(
        "that transformer on 8 bytes, then 32",
        SupervisedRun(
            sample_text(lambda step: 8 if step < 400 else CONTEXT_LENGTH), 1000, 3e-3, SMALL_GPT
        ),
        LOSS,
    ),
    "transformer-restarts": Scenario(
        "that transformer with warm restarts",
        SupervisedRun(sample_text(), 1050, _compute_restart_rate, SMALL_GPT),
        LOSS,
        held_out=True,
    ),
    "autoencoder": Scenario(
        "an autoencoder with a 16-dimensional bottleneck",
        SupervisedRun(_sample_reconstructions, 2000, trainer=Trainer(Autoencoder(), SQUARED_ERROR)),
        LOSS,
    ),
}
