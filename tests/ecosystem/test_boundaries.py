"""`calibrate` and `consolidate` find the state of protect() inside Optax's wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import sal_optax as sal

from .catalog import make_gradients, make_params

pytestmark = pytest.mark.slow

PARAMS = {"hidden": make_params()["hidden"]}
GRADS = make_gradients(PARAMS)[:4]


def make_optimizer(*preprocessing):
    return optax.chain(*preprocessing, sal.protect(rank=4), optax.adam(0.01))


def is_kernel(params):
    return jax.tree.map(lambda weight: weight.ndim == 2, params)


def get_capacity(state):
    return sal.report(state)["protect/hidden/kernel/capacity"]


def calibrate_new_state(tx, params=PARAMS, grads=GRADS):
    return sal.calibrate(tx, tx.init(params), params, iter(grads))


@pytest.fixture(scope="module")
def kernel_capacity():
    state = calibrate_new_state(optax.masked(make_optimizer(), is_kernel))
    assert get_capacity(state) < 0.9
    return get_capacity(state)


def test_calibrate_inside_partition_and_apply_if_finite(kernel_capacity):
    labels = {"hidden": {"kernel": "protected", "bias": "other"}}
    tx = optax.apply_if_finite(
        optax.partition({"protected": make_optimizer(), "other": optax.sgd(1)}, labels), 3
    )
    state = calibrate_new_state(tx, grads=[jax.tree.map(lambda x: x * np.nan, PARAMS), *GRADS])
    np.testing.assert_allclose(get_capacity(state), kernel_capacity, rtol=1e-4)
    assert state.total_notfinite == 0


def test_calibrate_preserves_multi_steps_accumulator(kernel_capacity):
    tx = optax.MultiSteps(optax.masked(make_optimizer(), is_kernel), 2)
    state = tx.init(PARAMS)._replace(mini_step=jnp.int32(1), acc_grads=PARAMS)
    new_state = sal.calibrate(tx, state, PARAMS, [grad for grad in GRADS for _ in range(2)])
    np.testing.assert_allclose(get_capacity(new_state), kernel_capacity, rtol=1e-4)
    chex.assert_trees_all_equal((new_state.mini_step, new_state.acc_grads), (1, PARAMS))


def test_calibrate_applies_gradient_clipping():
    clip = optax.clip_by_global_norm(0.1)
    clipped = [clip.update(grad, ())[0] for grad in GRADS]
    states = (
        calibrate_new_state(make_optimizer(clip))[1],
        calibrate_new_state(make_optimizer(), grads=clipped)[0],
    )
    chex.assert_trees_all_close(*states, atol=1e-3)


def test_calibrate_with_partitioned_params_and_mask(kernel_capacity):
    def wrap_partitioned(tree):
        return jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), tree)

    tx = optax.masked(make_optimizer(), is_kernel(wrap_partitioned(PARAMS)))
    state = calibrate_new_state(tx, wrap_partitioned(PARAMS), map(wrap_partitioned, GRADS))
    np.testing.assert_allclose(get_capacity(state), kernel_capacity, rtol=1e-4)
    chex.assert_trees_all_equal_structs(state, tx.init(wrap_partitioned(PARAMS)))


def test_calibrate_and_consolidate_with_masked_nnx_optimizer(kernel_capacity):
    model = nnx.Dict(hidden=nnx.Linear(6, 6, rngs=nnx.Rngs(0)))
    nnx.update(model, jax.tree.map(jnp.array, PARAMS))
    tx, params = optax.masked(make_optimizer(), is_kernel), nnx.state(model, nnx.Param)
    optimizer, grads = nnx.Optimizer(model, tx, wrt=nnx.Param), make_gradients(params)[:4]
    optimizer.opt_state = sal.calibrate(tx, optimizer.opt_state, params, grads)
    np.testing.assert_allclose(get_capacity(optimizer), kernel_capacity, rtol=1e-4)

    @nnx.jit
    def step(model, optimizer, grads):
        optimizer.update(model, grads)
        optimizer.opt_state = sal.consolidate(optimizer.opt_state)

    for grad in grads[:2]:
        step(model, optimizer, grad)
    assert sal.report(optimizer)["protect/consolidations"] == 2


def test_passing_nnx_optimizer_raises():
    """A caller would expect an in-place update, and discard the result."""
    model, tx = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), make_optimizer()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"optimizer\.opt_state = "):
        sal.consolidate(optimizer)
    with pytest.raises(TypeError, match=r"optimizer\.opt_state = "):
        sal.calibrate(tx, optimizer, nnx.state(model), [nnx.state(model)])


def test_calibrate_skips_few_invalid_gradients_and_raises_on_many():
    invalid_grads = [optax.tree.scale(np.nan, PARAMS), optax.tree.zeros_like(PARAMS)]
    tx = optax.MultiSteps(make_optimizer(), 2)
    state = calibrate_new_state(tx, grads=[GRADS[0], *invalid_grads, *GRADS[1:]])
    assert sal.report(state)["protect/consolidations"] == 1
    assert get_capacity(state) < 0.9
    with pytest.raises(ValueError, match="6 of the 10 gradients in `grads`"):
        calibrate_new_state(tx, grads=[*GRADS, *invalid_grads * 3])


@pytest.mark.parametrize("replicated_grads", [True, False])
def test_calibrate_state_replicated_by_pmap(replicated_grads, kernel_capacity):
    def replicate_tree(tree):
        return jax.tree.map(lambda x: x[None], tree)

    tx, params = optax.masked(make_optimizer(), is_kernel(PARAMS)), replicate_tree(PARAMS)
    grads = map(replicate_tree, GRADS) if replicated_grads else GRADS
    state = sal.calibrate(tx, jax.pmap(tx.init)(params), params, grads)
    _, state = jax.pmap(tx.update)(params, state, params)
    np.testing.assert_allclose(get_capacity(state), [kernel_capacity], rtol=1e-4)
