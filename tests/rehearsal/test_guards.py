"""Conditions under which replay is disabled."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import sal_optax as sal
from sal_optax.rehearsal import shift

from .linear_models import (
    classification_loss,
    cross_entropy,
    make_batch,
    make_trainer,
    sample_normal,
)

PARAMS = sample_normal(0, 4, 30)


def make_shifted_batches(steps):
    """The input mean shifts index the midpoint."""
    batches = [make_batch(seed, batch_size=16, classes=30) for seed in range(steps)]
    return [
        batch | {"x": batch["x"] + 2 * (index >= steps // 2)} for index, batch in enumerate(batches)
    ]


@pytest.mark.parametrize(
    "learning_rate", [0.1, optax.linear_schedule(0, 0.1, 10, 5)], ids=["constant", "delayed"]
)
def test_after_optimizer_is_no_op_and_reported(learning_rate):
    batches, sgd = make_shifted_batches(40), optax.chain(optax.sgd(learning_rate))
    misordered = optax.chain(
        optax.sgd(learning_rate), sal.rehearse(classification_loss, batches[0], 32)
    )
    state = sal.remember(misordered.init(PARAMS), [make_batch(99, classes=30)])
    actual, state = make_trainer(misordered, classification_loss)(PARAMS, state, batches)
    expected, _ = make_trainer(sgd, classification_loss)(PARAMS, sgd.init(PARAMS), batches)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
    assert sal.report(state)["rehearse/order"] == 1
    assert "after the optimizer" in str(sal.report(state))


def policy_gradient_loss(params, batch):
    logits = batch["x"] @ params
    advantages = jnp.where(batch["y"] % 2, 1.0, -1.0)
    return jnp.mean(advantages * cross_entropy(logits, batch["y"])), logits


def focal_loss(params, batch):
    logits = batch["x"] @ params
    losses = cross_entropy(logits, batch["y"])
    return jnp.mean((1 - jnp.exp(-losses)) ** 2 * losses), logits


@pytest.mark.parametrize(
    ("loss_fn", "expected_scale"),
    [(policy_gradient_loss, 0), (focal_loss, 1), (classification_loss, 1)],
)
def test_policy_gradient_loss_disables_replay(loss_fn, expected_scale):
    batches = make_shifted_batches(120)
    tx = optax.chain(sal.rehearse(loss_fn, batches[0], 32, share=0.5), optax.adam(0.01))
    report = sal.report(make_trainer(tx, loss_fn)(PARAMS, tx.init(PARAMS), batches)[1])
    assert (report["rehearse/need"], report["rehearse/loss"]) == (
        expected_scale,
        1 - expected_scale,
    )
    assert report["rehearse/order"] == 0


def accumulate_statistics(inputs, stored):
    def update_statistics(statistics, pair):
        batch, replay_batch = (shift.extract_features({"x": x}, ["x"]) for x in pair)
        statistics = shift.update_batch_statistics(
            statistics, batch, jnp.ones(len(pair[0]), bool), jnp.float32(1)
        )
        return shift.update_buffer_statistics(
            statistics, replay_batch, jnp.ones(len(pair[1]), bool)
        ), None

    initial = shift.init_statistics(shift.extract_features({"x": inputs[0]}, ["x"]))
    return jax.lax.scan(update_statistics, initial, (inputs, stored))[0]


@pytest.mark.parametrize(("old_rows", "expected_absence"), [(0, 1), (8, 0), (32, 0)])
def test_absence_score_requires_old_data_in_no_batch(old_rows, expected_absence):
    inputs = sample_normal(0, 600, 64, 4)
    inputs[200:, old_rows:] += 4
    statistics = accumulate_statistics(inputs, stored=sample_normal(1, 600, 8, 4))
    assert (
        shift.compute_shift_score(statistics, statistics),
        shift.compute_absence_score(statistics),
    ) == (
        1,
        expected_absence,
    )


def test_outlier_burst_causes_no_lasting_shift():
    inputs = sample_normal(0, 1000, 64, 4)
    inputs[200:220] *= 10
    statistics = accumulate_statistics(inputs, stored=inputs[:, :8])
    assert shift.compute_shift_score(statistics, statistics) == 0
