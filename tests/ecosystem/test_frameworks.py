"""Results are independent of how a framework lays out the parameters."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import sal_optax as sal

from . import catalog

pytestmark = pytest.mark.slow

INPUTS, HIDDEN, STEPS = 16, 16, 150  # Square, so that shapes do not reveal a transposition.


def make_regression_task(seed):
    """Returns a task whose inputs lie in a random 4-dimensional subspace."""
    rng = np.random.RandomState(seed)
    codes = rng.normal(size=(32, 4)).astype("f4")
    inputs, targets = (rng.normal(size=(4, n)).astype("f4") / 2 for n in (INPUTS, 2))
    return codes @ inputs, codes @ targets


def train_two_tasks(tx, apply, params):
    """Returns the final outputs and the final loss on each task."""
    tasks = jax.tree.map(
        lambda *each: np.stack(each), make_regression_task(0), make_regression_task(1)
    )

    def train_task(carry, task):
        def step(carry, _):
            params, state = carry
            grads = jax.grad(lambda p: jnp.mean((apply(p, task[0]) - task[1]) ** 2))(params)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        return catalog.mark_boundary(jax.lax.scan(step, carry, length=STEPS)[0]), None

    @jax.jit
    def run(params):
        (params, _), _ = jax.lax.scan(train_task, (params, tx.init(params)), tasks)
        outputs = jax.vmap(lambda x: apply(params, x))(tasks[0])
        return outputs, jnp.mean((outputs - tasks[1]) ** 2, axis=(1, 2))

    return run(params)


def make_protected_optimizer():
    return optax.chain(sal.protect(rank=8, detect=False), optax.sgd(0.02, momentum=0.8))


def test_mlp_matches_across_linen_nnx_and_equinox():
    linen = nn.Sequential([nn.Dense(HIDDEN), jnp.tanh, nn.Dense(2)])
    params = linen.init(jax.random.key(0), jnp.ones(INPUTS))
    first, last = params["params"].values()
    outputs, losses = train_two_tasks(make_protected_optimizer(), linen.apply, params)
    _, unprotected = train_two_tasks(optax.sgd(0.02, momentum=0.8), linen.apply, params)
    assert losses[0] < unprotected[0] / 3
    assert losses[1] < np.var(make_regression_task(1)[1]) / 3

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(INPUTS, HIDDEN, rngs=rngs), jnp.tanh, nnx.Linear(HIDDEN, 2, rngs=rngs)
    )
    nnx.update(model, {"layers": {0: first, 2: last}})
    graph, state = nnx.split(model)
    nnx_outputs, _ = train_two_tasks(
        make_protected_optimizer(), lambda s, x: nnx.merge(graph, s)(x), state
    )
    np.testing.assert_allclose(nnx_outputs, outputs, atol=2e-3)

    model = eqx.nn.MLP(INPUTS, 2, HIDDEN, 1, jnp.tanh, key=jax.random.key(0))
    arrays, static = eqx.partition(model, eqx.is_array)
    leaves = [first["kernel"].T, first["bias"], last["kernel"].T, last["bias"]]
    arrays = jax.tree.unflatten(jax.tree.structure(arrays), leaves)
    equinox_outputs, _ = train_two_tasks(
        make_protected_optimizer(), lambda a, x: jax.vmap(eqx.combine(a, static))(x), arrays
    )
    np.testing.assert_allclose(equinox_outputs, outputs, atol=2e-3)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(INPUTS)(nn.LayerNorm()(x))), None


def test_scanned_stack_matches_unrolled_layers():
    scanned = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    stack = scanned.init(jax.random.key(0), jnp.ones(INPUTS), None)
    layers = [jax.tree.map(lambda x, index=index: x[index], stack) for index in range(3)]

    def apply_layers(layers, x):
        for layer in layers:
            x, _ = Block().apply(layer, x, None)
        return x[:, :2]

    stacked = train_two_tasks(
        make_protected_optimizer(), lambda p, x: scanned.apply(p, x, None)[0][:, :2], stack
    )
    chex.assert_trees_all_close(
        stacked, train_two_tasks(make_protected_optimizer(), apply_layers, layers), atol=2e-3
    )
