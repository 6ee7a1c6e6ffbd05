"""A model that states its own shardings. `test_devices.py` runs this with four CPU devices."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import sal_optax as sal

from .catalog import record_compilations


def draw_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


PARAMS = {"first": draw_normal(0, 4096, 8) / 64, "second": draw_normal(1, 8, 100)}
SPECS = {"first": P("model"), "second": P(None, "model")}
REFERENCE = draw_normal(2, 10, 8, 8, 4096)


def train(apply_fn, params, batches):
    tx = optax.chain(sal.protect_outputs(apply_fn, batches, divergence="kl"), optax.sgd(0.01))
    opt_state = tx.init(params)

    @jax.jit
    def step(params, opt_state):
        updates, opt_state = tx.update(params, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    with record_compilations() as compiled:
        for index in range(8):
            if index == 3:
                opt_state = sal.add_reference(tx, opt_state, params, batches)
            params, opt_state = jax.block_until_ready(step(params, opt_state))
    assert compiled.count("jit(step)") == 1
    return params, opt_state


@pytest.fixture(scope="module")
def expected():
    return train(
        lambda p, x: jnp.tanh(x @ p["first"]) @ p["second"], jax.device_put(PARAMS), REFERENCE
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_run_matches_one_device(expected, axis_type):
    def apply_fn(params, inputs):
        sharding = P("data") if axis_type == AxisType.Explicit else None
        return jnp.tanh(jnp.dot(inputs, params["first"], out_sharding=sharding)) @ params["second"]

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        batches = [jax.device_put(x, P("data")) for x in REFERENCE]
        params, opt_state = train(apply_fn, jax.device_put(PARAMS, SPECS), batches)
    chex.assert_trees_all_close(jax.device_get(params), jax.device_get(expected[0]), atol=2e-3)
    for array in (
        opt_state[0].curvature["first"].left.eigenvectors,
        *opt_state[0].replay.rows.inputs,
    ):
        assert 4 * math.prod(array.sharding.shard_shape(array.shape)) == array.size
    assert not opt_state[0].anchor["first"].is_fully_replicated
    assert np.isfinite(sal.report(opt_state)["protect_outputs/divergence"])
