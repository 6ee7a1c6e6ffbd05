"""Replay starts promptly after a distribution shift, and not before."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest

import sal_optax as sal

from .linear_models import cross_entropy, sample_normal

STEPS, SHIFT_STEP, BATCH_SIZE = 400, 200, 16
PARAMS = {"embedding": sample_normal(0, 1000, 3), "kernel": sample_normal(1, 4, 3)}


def loss_fn(params, batch):
    logits = batch["x"] @ params["kernel"] + params["embedding"][batch["token"]].mean(1)
    return (batch["weight"] * cross_entropy(logits, batch["y"])).mean(), logits


def make_stationary_batches():
    rng = np.random.default_rng(0)
    return {
        "x": sample_normal(2, STEPS, BATCH_SIZE, 4),
        "token": rng.integers(1000, size=(STEPS, BATCH_SIZE, 16), dtype="i4"),
        "y": rng.integers(3, size=(STEPS, BATCH_SIZE), dtype="i4"),
        "weight": np.ones((STEPS, BATCH_SIZE), "f4"),
    }


TX = sal.rehearse(loss_fn, jax.tree.map(lambda x: x[0], make_stationary_batches()), 32)


@jax.jit
def run_steps(batches):
    """Returns each step's replay scale and replay gradient norm."""

    def step(carry, batch):
        params, state = carry
        gradient, state = TX.update(optax.tree.zeros_like(params), state, params, batch=batch)
        params = jax.tree.map(lambda weight, x: (1 - 1e-6) * weight - 0.01 * x, params, gradient)
        return (params, state), (sal.report(state)["rehearse/need"], optax.tree.norm(gradient))

    return jax.lax.scan(step, (PARAMS, TX.init(PARAMS)), batches)[1]


def make_shifted_batches(name, shift_fn):
    batches = make_stationary_batches()
    batches[name][SHIFT_STEP:] = shift_fn(batches[name][SHIFT_STEP:])
    return batches


@pytest.mark.parametrize(
    "batches",
    [
        make_stationary_batches(),
        jax.tree.map(lambda x: np.broadcast_to(x[0], x.shape), make_stationary_batches()),
        make_shifted_batches("y", lambda y: (y + 1) % 3),
        make_shifted_batches("weight", lambda weight: 5 * weight),
    ],
    ids=["stationary", "one batch", "relabelled", "an array that the model does not read"],
)
def test_stationary_inputs_get_no_replay_gradient(batches):
    chex.assert_trees_all_equal(run_steps(batches), (np.zeros(STEPS, "f4"),) * 2)


@pytest.mark.parametrize(
    ("name", "shift_fn"),
    [
        ("x", lambda x: x + 1),
        ("x", lambda x: 2 * x),
        ("token", lambda token: token - token % 4),
        ("y", functools.partial(np.minimum, 1)),
    ],
    ids=["mean", "scale", "vocabulary", "classes"],
)
def test_shift_starts_replay_permanently(name, shift_fn):
    replay_scale, gradient = run_steps(make_shifted_batches(name, shift_fn))
    assert not gradient[:SHIFT_STEP].any()
    assert replay_scale[SHIFT_STEP + 30 :].min() == 1
    assert gradient[SHIFT_STEP + 30 :].min() > 0
