"""Training runs on scikit-learn's digits, with detected boundaries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import sal_optax as sal

DIGITS = load_digits()
IMAGES, LABELS = jnp.float32(DIGITS.data / 16), jnp.int32(DIGITS.target)
PERMUTATIONS = jnp.array([np.random.default_rng(seed).permutation(64) for seed in range(3)])
STEPS = 1500
TASKS, SINGLE_TASK, ONES = np.arange(STEPS) // 500, np.zeros(STEPS, int), np.ones(STEPS)


def compute_logits(params, images):
    return jax.nn.relu(images @ params["w1"] + params["b1"]) @ params["w2"]


@functools.partial(jax.jit, static_argnums=(0, 1))
def train_and_evaluate(protection, optimizer, tasks, loss_scales, rates):
    first, second, batches = jax.random.split(jax.random.key(0), 3)
    initializer = jax.nn.initializers.lecun_normal()
    params = {
        "w1": initializer(first, (64, 128)),
        "b1": jnp.zeros(128),
        "w2": initializer(second, (128, 10)),
    }
    tx = optax.chain(protection(), optimizer(1.0))

    def loss_fn(params, rows, task, scale):
        outputs = compute_logits(params, IMAGES[rows][:, PERMUTATIONS[task]])
        return scale * optax.softmax_cross_entropy_with_integer_labels(outputs, LABELS[rows]).mean()

    def train_step(carry, inputs):
        (params, state), (*batch, rate) = carry, inputs
        updates, state = tx.update(jax.grad(loss_fn)(params, *batch), state, params)
        return (optax.apply_updates(params, optax.tree.scale(rate, updates)), state), None

    rows = jax.random.randint(batches, (STEPS, 64), 0, 1300)
    (params, _), _ = jax.lax.scan(
        train_step, (params, tx.init(params)), (rows, tasks, loss_scales, rates)
    )
    predictions = jax.vmap(lambda order: compute_logits(params, IMAGES[1300:, order]).argmax(-1))(
        PERMUTATIONS
    )
    return jnp.mean(predictions == LABELS[1300:], axis=1)


@pytest.mark.parametrize(("optimizer", "rate"), [(optax.adam, 0.005), (optax.sgd, 0.5)])
def test_closes_most_of_the_gap_to_joint_training(optimizer, rate):
    def get_mean_accuracy(protection, tasks):
        return train_and_evaluate(protection, optimizer, tasks, ONES, rate * ONES).mean()

    baseline, joint = (
        get_mean_accuracy(optax.identity, TASKS),
        get_mean_accuracy(optax.identity, np.arange(STEPS) % 3),
    )
    assert joint - baseline > 0.05
    assert get_mean_accuracy(sal.protect, TASKS) > baseline + 0.7 * (joint - baseline)


@pytest.mark.parametrize(
    ("loss_scales", "rates"),
    [
        (np.where(np.arange(STEPS) == 300, 1000.0, 1.0), ONES),
        (ONES, np.minimum(1, np.arange(STEPS) / 400)),
        (ONES, 0.5 + 0.5 * np.cos(np.arange(STEPS) % 300 / 300 * np.pi)),
    ],
    ids=["outlier", "warm-up", "restarts"],
)
def test_disturbance_within_one_task_costs_no_accuracy(loss_scales, rates):
    baseline, protected = (
        train_and_evaluate(protection, optax.adam, SINGLE_TASK, loss_scales, 0.005 * rates)[0]
        for protection in (optax.identity, sal.protect)
    )
    assert protected >= baseline - 0.005


def append_protect(optimizer):
    return lambda rate: optax.chain(optimizer(rate), sal.protect())


@pytest.mark.parametrize(("optimizer", "rate"), [(optax.adam, 0.005), (optax.sgd, 0.5)])
def test_has_no_effect_after_the_optimizer(optimizer, rate):
    baseline, protected = (
        train_and_evaluate(optax.identity, make_optimizer, TASKS, ONES, rate * ONES)
        for make_optimizer in (optimizer, append_protect(optimizer))
    )
    np.testing.assert_allclose(protected, baseline, atol=0.02)


@pytest.mark.parametrize("is_after_optimizer", [False, True])
def test_report_shows_the_chain_order_after_calibration(is_after_optimizer):
    protect = sal.protect(detect=False, dimension_numbers=optax.contrib.MuonDimensionNumbers(0, 1))
    stages = [protect, optax.adam(optax.linear_schedule(0, 0.01, 100))]
    tx = optax.chain(*(stages[::-1] if is_after_optimizer else stages))
    grads = jax.random.normal(jax.random.key(0), (200, 8, 8))
    start = jnp.ones((8, 8))
    state = optax.tree.set(
        tx.init(start), count=jnp.int32(1)
    )  # A learning rate of 0 would zero the updates.

    def train_step(carry, grad):
        updates, state = tx.update(grad + 1, carry[1], carry[0])
        return (carry[0] + updates, state), None

    (_, state), _ = jax.lax.scan(
        train_step, (start, sal.calibrate(tx, state, start, grads[:3])), grads
    )
    assert sal.report(state)["protect/order"] == is_after_optimizer
    assert ("after the optimizer" in str(sal.report(state))) == is_after_optimizer
