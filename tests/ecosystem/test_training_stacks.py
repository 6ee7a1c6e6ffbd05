"""Setups of production training stacks in which plain Adam works."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sal_optax as sal

from . import catalog
from .catalog import (
    BATCH,
    BOUNDARY_INDEX,
    SHIFTED_BATCH,
    STEP_COUNT,
    assert_runs_close,
    make_extra_args,
    make_gradients,
    make_optimizer,
    make_params,
    mark_boundary,
    run_reference,
    run_steps,
)

pytestmark = pytest.mark.slow


def get_metrics(state):
    return jax.device_get(dict(sal.report(state)))


# A state in pinned host memory


def offload_state(state):
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    return jax.device_put(state, sharding)


def get_memory_kinds(state):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state)}


def test_offloaded_state_report(family):
    _, state = run_reference(family)
    chex.assert_trees_all_close(get_metrics(offload_state(state)), get_metrics(state), atol=1e-6)
    assert str(sal.report(offload_state(state)))


def test_offloaded_state_report_under_jit(family):
    _, state = run_reference(family)
    report = jax.jit(sal.report)(offload_state(state))
    chex.assert_trees_all_close(jax.device_get(dict(report)), get_metrics(state), atol=1e-6)


def test_offloaded_state_consolidate(family):
    _, state = run_reference(family)
    marked_state = mark_boundary(offload_state(state))
    assert get_memory_kinds(marked_state) == {"pinned_host"}
    chex.assert_trees_all_equal(*jax.device_get((marked_state, mark_boundary(state))))


def test_state_offloaded_by_out_shardings_stays_on_the_host():
    params, tx = make_params(), sal.protect(detect=False)
    sharding = jax.tree.leaves(offload_state(params))[0].sharding
    state = jax.jit(tx.init, out_shardings=sharding)(params)
    assert get_memory_kinds(sal.consolidate(state)) == {"pinned_host"}


def test_offloaded_state_carry_over(family):
    tx, (params, state) = make_optimizer(family), run_reference(family)
    actual, expected = (sal.carry_over(tx, params, old) for old in (offload_state(state), state))
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)))


def test_offloaded_state_training_step(family):
    step, params = catalog.make_reference_step(family), make_params()

    def offloading_step(params, state, grads):
        state = jax.device_put(mark_boundary(state), jax.memory.Space.Device)
        params, state = step(params, state, grads)
        return params, jax.device_put(state, jax.memory.Space.Host)

    state = offload_state(catalog.init_reference_state(family))
    outputs = jax.make_jaxpr(offloading_step)(params, state, params).out_avals
    for output, leaf in zip(outputs, jax.tree.leaves((params, state)), strict=True):
        assert (output.shape, output.dtype) == (leaf.shape, leaf.dtype)
        assert output.memory_space == jax.typeof(leaf).memory_space


# Integer parameters

QUANTIZED = np.arange(-18, 18, dtype=np.int8).reshape(6, 6)


def add_frozen_leaf(tree, leaf):
    return tree | {"frozen": {"kernel": leaf}}


def test_int8_parameter_does_not_affect_training(family):
    tx, params = make_optimizer(family), add_frozen_leaf(make_params(), QUANTIZED)
    gradients = [
        add_frozen_leaf(grads, np.zeros_like(QUANTIZED)) for grads in make_gradients(make_params())
    ]
    params, state = run_steps(catalog.make_step(tx), params, jax.jit(tx.init)(params), gradients)
    migrated_state = sal.carry_over(tx, params, state)
    chex.assert_trees_all_equal_structs(migrated_state, state)
    chex.assert_trees_all_equal(jax.device_get(params.pop("frozen")), {"kernel": QUANTIZED})
    assert_runs_close((params, state), run_reference(family))


@pytest.mark.parametrize(
    "dtype", [np.int8, jax.dtypes.float0, np.float32], ids=["zeros_like", "allow_int", "after_adam"]
)
def test_int8_parameter_accepts_each_gradient_dtype(name, dtype):
    tx, params = catalog.make_transformation(name), add_frozen_leaf(make_params(), QUANTIZED)
    grads = add_frozen_leaf(make_params(), np.zeros(QUANTIZED.shape, dtype))
    state = jax.eval_shape(tx.init, params)
    outputs = jax.eval_shape(tx.update, grads, state, params, **make_extra_args(grads))
    chex.assert_trees_all_equal_shapes_and_dtypes(outputs, (grads, state))


# NNX variables backed by `jax.Ref`


def read_refs(tree):
    return [np.asarray(leaf[...]) for leaf in jax.tree.leaves(tree)]


def create_nnx_run(tx):
    model = nnx.Linear(6, 2, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def test_nnx_ref_variables(family):
    tx = make_optimizer(family)
    expected_model, expected_optimizer = create_nnx_run(tx)
    grads = nnx.state(expected_model)

    def step(model, optimizer):
        optimizer.update(model, grads, **make_extra_args(grads))

    with nnx.var_defaults(ref=True):
        model, optimizer = create_nnx_run(tx)
        assert all(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves((model, optimizer)))
        chex.assert_trees_all_equal(read_refs(optimizer), read_refs(expected_optimizer))
        chex.assert_trees_all_equal(get_metrics(optimizer), get_metrics(expected_optimizer))
        migrated_state = sal.carry_over(tx, nnx.state(model), optimizer.opt_state)
        chex.assert_trees_all_equal(get_metrics(migrated_state), get_metrics(expected_optimizer))
        optimizer.opt_state = mark_boundary(optimizer.opt_state)
        expected_state = mark_boundary(expected_optimizer.opt_state)
        chex.assert_trees_all_equal(read_refs(optimizer.opt_state), read_refs(expected_state))
        assert all(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(optimizer))
        jax.jit(step).lower(model, optimizer)  # Writing a ref checks the shape and dtype.


# One model per device


def train_in_shard_map(tx, batch_spec):
    """Returns a function that initializes and trains one model per index of the leading axis."""
    mesh = jax.make_mesh((1,), ("seed",), (jax.sharding.AxisType.Auto,))
    in_specs = jax.P("seed"), jax.P("seed"), batch_spec

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=jax.P("seed"))
    def train(params, gradients, batches):
        def step(carry, inputs):
            (params, state), (index, *arguments) = carry, inputs
            state = optax.tree.where(index == BOUNDARY_INDEX, mark_boundary(state), state)
            return catalog.make_eager_step(tx)(params, state, *arguments), None

        params, gradients = jax.tree.map(lambda x: x[0], (params, gradients))
        inputs = jnp.arange(STEP_COUNT), gradients, batches[0]
        assert jax.typeof(params["out"]["bias"]).manual_axis_type.varying == {"seed"}
        carry, _ = jax.lax.scan(step, (params, tx.init(params)), inputs)
        return jax.tree.map(lambda x: x[None], carry)

    return jax.jit(train)


def test_init_and_scan_inside_shard_map(family):
    tx, params = make_optimizer(family), make_params()
    gradients = jax.tree.map(lambda *leaves: np.stack(leaves), *make_gradients(params))
    batches = np.stack([BATCH] * BOUNDARY_INDEX + [SHIFTED_BATCH] * (STEP_COUNT - BOUNDARY_INDEX))
    inputs = jax.tree.map(lambda x: x[None], (params, gradients, batches))
    outputs = jax.device_get(train_in_shard_map(tx, jax.P("seed"))(*inputs))
    assert_runs_close(jax.tree.map(lambda x: x[0], outputs), run_reference(family))
    shared_batch_outputs = train_in_shard_map(tx, jax.P()).eval_shape(*inputs)
    chex.assert_trees_all_equal_shapes_and_dtypes(shared_batch_outputs, outputs)


# Wrappers that pass other parameters to the inner transformation


def bind_extra_args(tx):
    """`optax.lookahead` does not forward extra arguments, nor does `optax.flatten` flatten them."""

    def update_fn(grads, state, params=None, **_):
        return tx.update(grads, state, params, **make_extra_args(grads))

    return optax.GradientTransformationExtraArgs(tx.init, update_fn)


def run_wrapped(tx, params):
    """Trains, and checks that `carry_over` finds the inner state and the inner parameters."""
    step = catalog.make_eager_step(optax.with_extra_args_support(tx))
    gradients = make_gradients(make_params())
    params, state = run_steps(step, params, tx.init(params), gradients)
    migrated_state = sal.carry_over(tx, params, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(migrated_state, state)
    assert get_metrics(migrated_state).keys() == get_metrics(state).keys()
    return params, state


def test_lookahead_fast_parameters_match_reference(family):
    inner = bind_extra_args(make_optimizer(family, catalog.make_jitted))
    tx = optax.lookahead(inner, sync_period=STEP_COUNT + 1, slow_step_size=0.5)
    params, state = run_wrapped(tx, optax.LookaheadParams.init_synced(make_params()))
    assert_runs_close((params.fast, state), run_reference(family, shift_index=STEP_COUNT))


def test_schedule_free_without_averaging_matches_reference(family):
    """As `b1` approaches 0, the parameters approach the inner optimizer's iterate."""
    inner = bind_extra_args(make_optimizer(family, catalog.make_jitted))
    tx = optax.contrib.schedule_free(inner, learning_rate=0.1, b1=1e-4)
    params, state = run_wrapped(tx, jax.tree.map(jnp.asarray, make_params()))
    expected_params, _ = run_reference(family, shift_index=STEP_COUNT)
    chex.assert_trees_all_close(params, expected_params, atol=1e-2)
    chex.assert_tree_all_finite(get_metrics(state))


def test_flatten_preserves_types(name):
    tx, params = optax.flatten(bind_extra_args(make_optimizer(name))), make_params()
    state = jax.eval_shape(tx.init, params)
    step = functools.partial(catalog.make_eager_step(tx), params)
    outputs = jax.eval_shape(lambda state: step(mark_boundary(state), params), state)
    chex.assert_trees_all_equal_shapes_and_dtypes(outputs, (params, state))
    assert jax.eval_shape(sal.report, state)
