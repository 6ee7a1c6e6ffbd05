"""`test_devices.py` runs this file on four host devices, in one process or in two."""

import functools
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.experimental import multihost_utils
from jax.sharding import AxisType

import sal_optax as sal

from .catalog import record_compilations

CLASSES, TOKENS = 40, 3


def run_training(shard_batch, shard_params, logits_sharding, strength=1.0):
    def loss_fn(params, batch):
        logits = jnp.dot(batch["x"], params, out_sharding=logits_sharding)
        return optax.softmax_cross_entropy(logits, batch["y"]).mean(), logits

    def make_batch(seed):
        rng = np.random.default_rng(seed)
        labels = np.eye(CLASSES, dtype="f4")[rng.integers(CLASSES, size=(8, TOKENS))]
        inputs = rng.normal(seed // 6, size=(8, TOKENS, 4)).astype("f4")
        return shard_batch({"x": inputs, "y": labels})

    @jax.jit
    def step(params, state, batch):
        grads, _ = jax.grad(loss_fn, has_aux=True)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    def train(params, state, batches):
        for batch in batches:
            params, state = jax.block_until_ready(step(params, state, batch))
        return params, state

    params = shard_params(np.random.default_rng(0).normal(size=(4, CLASSES)).astype("f4"))
    tx = optax.chain(
        sal.rehearse(loss_fn, make_batch(0), 28, share=0.25, strength=strength), optax.sgd(1.0)
    )
    with record_compilations() as compiled:
        params, state = train(params, jax.jit(tx.init)(params), map(make_batch, range(6)))
        params, state = train(
            params, sal.remember(state, [make_batch(1)]), map(make_batch, range(6, 20))
        )
        train(params, sal.forget_examples(state), [make_batch(0)])
    assert compiled.count("jit(step)") == 1, compiled
    return params, state[0]


def check_manual_axes():
    """`pmap` and `shard_map`, around the step or inside the loss, match `vmap` on one device."""
    rng = np.random.default_rng(0)
    inputs, weights = np.float32(rng.normal(size=(4, 4, 5))), np.float32(rng.normal(size=(2, 5, 3)))
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def local_loss(params, x):
        logits = x @ params
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, x[:, :3].argmax(-1)
        ).mean(), logits

    def averaged_loss(params, x):
        loss, logits = local_loss(params, x)
        return jax.lax.pmean(loss, "data"), logits

    def get_gradient(x, loss_fn=local_loss, scale=1, **settings):
        tx = sal.rehearse(loss_fn, x, len(x), share=1.0, detect=False, **settings)

        def run_step(state, params):
            gradient, state = tx.update(0 * params, state, params, batch=x)
            return state, gradient

        state = tx.init(scale * weights[0])
        return run_step(run_step(state, scale * weights[0])[0], scale * weights[1])[1]

    def map_devices(function, out_specs, **settings):
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=P("data"), out_specs=out_specs, **settings
        )
        return jax.jit(mapped)(inputs.reshape(16, 5))

    local = jax.jit(jax.vmap(get_gradient))(inputs)
    assert_close = functools.partial(chex.assert_trees_all_close, atol=1e-5)
    with pytest.raises(ValueError, match="axis_name='data'"):
        jax.pmap(get_gradient, "data")(inputs)
    with pytest.raises(ValueError, match="axis_name='data'"):
        map_devices(get_gradient, P(), check_vma=False)
    averaged = jax.pmap(functools.partial(get_gradient, axis_name="data"), "data")(inputs)
    assert_close(*np.asarray(averaged), local.mean(0))
    assert_close(np.asarray(jax.pmap(get_gradient)(inputs)), local)
    assert_close(
        np.asarray(jax.pmap(functools.partial(get_gradient, axis_name=()), "data")(inputs)), local
    )
    assert_close(map_devices(get_gradient, P()), local.mean(0))
    own_model = map_devices(lambda x: get_gradient(x, scale=1 + 0 * x[0, 0])[None], P("data"))
    assert_close(own_model, local)
    # With only plain replay, it does not matter that `averaged_loss` ranks targets jointly.
    replay = functools.partial(get_gradient, divergence_weight=0, logit_weight=0, label_weight=0)
    expected = jax.jit(jax.vmap(replay))(inputs).mean(0)
    assert_close(map_devices(functools.partial(replay, loss_fn=averaged_loss), P()), expected)

    sharded_loss = jax.shard_map(
        averaged_loss, mesh=mesh, in_specs=(P(), P("data")), out_specs=(P(), P("data"))
    )
    actual, expected = (
        jax.jit(functools.partial(get_gradient, loss_fn=loss_fn))(inputs.reshape(16, 5))
        for loss_fn in (sharded_loss, local_loss)
    )
    assert_close(actual, expected)


def main(port=None, rank=None):
    if port is not None:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            2,
            int(rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    else:
        check_manual_axes()
    expected = jax.device_get(run_training(lambda x: x, jnp.asarray, None))
    assert abs(expected[0] - run_training(lambda x: x, jnp.asarray, None, 0.0)[0]).max() > 0.01
    for axis_type in (AxisType.Explicit,) if port else (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type, axis_type))

        def make_shard_fn(spec, mesh=mesh):
            return lambda tree: jax.device_put(tree, jax.NamedSharding(mesh, spec))

        logits_sharding = P("data", None, "model") if axis_type == AxisType.Explicit else None
        with jax.set_mesh(mesh):
            params, state = run_training(
                make_shard_fn(P("data")), make_shard_fn(P(None, "model")), logits_sharding
            )
        for leaf in jax.tree.leaves((state.examples, state.targets)):
            assert leaf.addressable_shards[0].data.shape[0] == 14
        actual = multihost_utils.process_allgather((params, state), tiled=True)
        chex.assert_trees_all_close(actual, expected, atol=1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
