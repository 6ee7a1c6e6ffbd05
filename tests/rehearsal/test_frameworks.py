"""Training on two sequential tasks with Linen, NNX and Equinox."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sal_optax as sal

from .linear_models import (
    classification_loss,
    cross_entropy,
    get_replay_gradients,
    make_batch,
    make_trainer,
    sample_normal,
)

CLASS_MEANS = sample_normal(0, 4, 6) + 2
KEY = jax.random.key(0)


def make_task_batch(seed, task):
    labels = (2 * task + np.arange(16) % 2).astype("i4")
    return CLASS_MEANS[labels] + 0.2 * sample_normal(seed, 16, 6), labels


BATCHES = [make_task_batch(step, int(step >= 60)) for step in range(160)]
OLD_BATCH = make_task_batch(999, 0)


def make_optimizer(loss_fn, **settings):
    return optax.chain(
        sal.rehearse(loss_fn, OLD_BATCH, 32, share=0.25, **settings), optax.adam(0.02)
    )


def compute_old_accuracy(logits):
    return (logits.argmax(-1) == OLD_BATCH[1]).mean()


class Network(nn.Module):
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        layer = lambda size: nn.Dense(size, dtype=self.dtype, param_dtype=self.dtype)  # noqa: E731
        return layer(4)(nn.relu(layer(16)(x)))


@pytest.mark.parametrize(
    ("dtype", "wrap", "expected"),
    [
        (jnp.float32, lambda loss_fn: make_optimizer(loss_fn, strength=0.0), 0),
        (jnp.float32, lambda loss_fn: optax.MultiSteps(make_optimizer(loss_fn), 2), 1),
        (jnp.bfloat16, make_optimizer, 1),
    ],
    ids=["zero strength", "MultiSteps", "bf16"],
)
def test_linen_retains_first_task(dtype, wrap, expected):
    def loss_fn(params, batch):
        logits = Network(dtype).apply(params, batch[0])
        return cross_entropy(logits, batch[1]).mean(), logits

    tx, params = wrap(loss_fn), Network(dtype).init(KEY, OLD_BATCH[0])
    params, _ = make_trainer(tx, loss_fn)(params, tx.init(params), BATCHES)
    assert compute_old_accuracy(loss_fn(params, OLD_BATCH)[1]) == expected


def test_linen_with_dropout_and_batch_statistics():
    class DropoutBatchNormNetwork(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(32)(x))
            return nn.Dense(4)(nn.Dropout(0.1, deterministic=not training)(nn.relu(x)))

    def loss_fn(params, batch, key, statistics):
        variables = {"params": params, **statistics}
        logits, new_statistics = DropoutBatchNormNetwork().apply(
            variables, batch[0], True, rngs=key, mutable=["batch_stats"]
        )
        return cross_entropy(logits, batch[1]).mean(), (logits, new_statistics)

    @jax.jit
    def step(params, statistics, state, batch, key):
        kwargs = {"key": key, "statistics": statistics}
        grads, (_, statistics) = jax.grad(loss_fn, has_aux=True)(params, batch, **kwargs)
        updates, state = tx.update(grads, state, params, batch=batch, **kwargs)
        return optax.apply_updates(params, updates), statistics, state

    statistics = DropoutBatchNormNetwork().init(KEY, OLD_BATCH[0], False)
    params = statistics.pop("params")
    tx = make_optimizer(loss_fn, example_kwargs={"key": KEY, "statistics": statistics})
    state = tx.init(params)
    for batch, key in zip(BATCHES, jax.random.split(KEY, len(BATCHES)), strict=True):
        params, statistics, state = step(params, statistics, state, batch, key)
    assert list(state[0].targets) == ["outputs.0"]
    assert compute_old_accuracy(loss_fn(params, OLD_BATCH, KEY, statistics)[1][0]) > 0.9


def test_nnx_with_dropout():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(6, 32, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(32, 4, rngs=rngs),
    )
    graph, _, rest = nnx.split(model, nnx.Param, ...)

    def loss_fn(params, batch, rest):
        logits = nnx.merge(graph, params, rest, copy=True)(batch[0])
        return cross_entropy(logits, batch[1]).mean(), logits

    @nnx.jit
    def step(model, optimizer, batch):
        grads = nnx.grad(lambda model: cross_entropy(model(batch[0]), batch[1]).mean())(model)
        optimizer.update(model, grads, batch=batch, rest=nnx.split(model, nnx.Param, ...)[2])

    optimizer = nnx.Optimizer(
        model, make_optimizer(loss_fn, example_kwargs={"rest": rest}), wrt=nnx.Param
    )
    with pytest.raises(TypeError, match="assign"):
        sal.remember(optimizer, [OLD_BATCH])
    optimizer.opt_state = sal.remember(optimizer.opt_state, [make_task_batch(998, 0)])
    for batch in BATCHES:
        step(model, optimizer, batch)
    assert sal.report(optimizer)["rehearse/remembered"] == 16
    model.eval()
    assert compute_old_accuracy(model(OLD_BATCH[0])) == 1


def test_equinox_with_per_example_keys():
    layers = eqx.nn.MLP(6, 16, 16, 1, key=KEY), eqx.nn.Dropout(0.1), eqx.nn.Linear(16, 4, key=KEY)
    params, static = eqx.partition(eqx.nn.Sequential(layers), eqx.is_array)

    def loss_fn(params, batch):
        logits = jax.vmap(eqx.combine(params, static))(batch[0], key=batch[2])
        return cross_entropy(logits, batch[1]).mean(), logits

    keys = jax.random.split(KEY, (len(BATCHES), 16))
    batches = [(*batch, key) for batch, key in zip(BATCHES, keys, strict=True)]
    tx = optax.chain(sal.rehearse(loss_fn, batches[0], 32, share=0.25), optax.adam(0.02))
    params, state = make_trainer(tx, loss_fn)(params, tx.init(params), batches)
    assert state[0].examples["batch.2"].dtype == np.uint32
    assert compute_old_accuracy(loss_fn(params, (*OLD_BATCH, keys[0]))[1]) > 0.9


def test_axis_name_averages_replay_gradient():
    def get_last_gradient(batch, axis_name):
        tx = sal.rehearse(
            classification_loss, batch, 8, share=1.0, detect=False, axis_name=axis_name
        )
        return get_replay_gradients(tx, batch, sample_normal(1, 4, 3), sample_normal(2, 4, 3))[0][
            -1
        ]

    batches = jax.tree.map(lambda *parts: np.stack(parts), make_batch(0), make_batch(1))
    local_gradients = jax.vmap(lambda batch: get_last_gradient(batch, None))(batches)
    averaged_gradients = jax.vmap(lambda batch: get_last_gradient(batch, "data"), axis_name="data")(
        batches
    )
    assert not np.allclose(*local_gradients)
    chex.assert_trees_all_close(*averaged_gradients, local_gradients.mean(0), atol=1e-6)
