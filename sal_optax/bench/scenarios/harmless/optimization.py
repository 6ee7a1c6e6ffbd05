"""Learning rate schedules and optimizers, on data that does not change."""

import functools
from typing import Any

import jax.numpy as jnp
import optax

from sal_optax.bench.data.samplers import ImageTask, sample_images
from sal_optax.bench.scenarios.harmless.scenario import Scenario
from sal_optax.bench.training.supervised import SupervisedRun, Trainer

_run = functools.partial(SupervisedRun, sample_images())
_SGD, _LION, _MUON = (Trainer(optimizer=name) for name in ("sgd", "lion", "muon"))
_warm_up = functools.partial(optax.linear_schedule, 0)


def _compute_restart_rate(step: Any) -> Any:
    return optax.cosine_decay_schedule(3e-3, 500)(jnp.mod(step, 500))


def _compute_triangular_rate(step: Any) -> Any:
    return 1e-5 + 3e-3 * (1 - abs(jnp.mod(step, 600) / 300 - 1))


SCENARIOS = {
    "steady": Scenario("constant learning rate", _run(2000)),
    "warm-up": Scenario("2,000 warm-up steps to 0.0001", _run(3000, _warm_up(1e-4, 2000))),
    "delayed-warm-up": Scenario(
        "rate 0 for 300 steps, then 500 warm-up steps", _run(2000, _warm_up(1e-3, 500, 300))
    ),
    "calibrated-warm-up": Scenario(
        "calibrated on five classes; learns the others with 1,000 warm-up steps",
        SupervisedRun(
            sample_images(ImageTask(range(5, 10))),
            2000,
            _warm_up(1e-3, 1000),
            pretraining=SupervisedRun(sample_images(ImageTask(range(5))), 1000),
        ),
    ),
    "calibrated-slow-start": Scenario(
        "calibrated on upright images; learns rotated ones with a delayed warm-up",
        SupervisedRun(
            sample_images(ImageTask(degrees=45)),
            2000,
            _warm_up(3e-4, 800, 200),
            pretraining=_run(1000),
        ),
        held_out=True,
    ),
    "step-decay": Scenario(
        "two tenfold rate decays",
        _run(2000, optax.piecewise_constant_schedule(3e-3, {800: 0.1, 1400: 0.1})),
    ),
    "restarts": Scenario("cosine restarts every 500 steps", _run(2000, _compute_restart_rate)),
    "cycles": Scenario("triangular rate", _run(2400, _compute_triangular_rate), held_out=True),
    "tiny-rate": Scenario("rate 0.00001", _run(2000, 1e-5)),
    "large-rate": Scenario("rate 0.02", _run(2000, 2e-2)),
    "sgd": Scenario("SGD with momentum", _run(2000, 0.02, _SGD)),
    "sgd-one-cycle": Scenario(
        "SGD with a one-cycle schedule",
        _run(2000, optax.cosine_onecycle_schedule(2000, 0.1), _SGD),
        held_out=True,
    ),
    "lion": Scenario("Lion", _run(2000, 1e-4, _LION, weight_decay=0.1)),
    "adamw-cosine": Scenario(
        "AdamW with warm-up and cosine decay",
        _run(2500, optax.warmup_cosine_decay_schedule(0, 3e-3, 250, 2500), weight_decay=0.3),
        held_out=True,
    ),
    "muon": Scenario("Muon with warm-up", _run(1000, _warm_up(3e-3, 300), _MUON), held_out=True),
    "clipped": Scenario("gradient norm clipped to 0.1", _run(2000, clip=0.1)),
}
