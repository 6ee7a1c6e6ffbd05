"""Optax's conventions: state trees, dtypes, convergence and injected hyperparameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sal_optax import baselines

from . import catalog
from .catalog import (
    ENTRIES,
    make_extra_args,
    make_injected,
    make_params,
    make_shape_structs,
    make_transformation,
)

pytestmark = pytest.mark.slow

# The stages sketch a tensor of this size, and stack this many vectors.
LARGE_SHAPES = {"kernel": (300, 250), "out": {"kernel": (250, 2)}, "scales": [(5,)] * 12}
SHAPE_INIT_NAMES = [name for name, entry in ENTRIES.items() if not entry.needs_values]


def make_mesh():
    return jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))


def test_map_params_finds_parameter_shaped_buffers(name):
    tx, params = make_transformation(name), make_params(LARGE_SHAPES)
    state = jax.eval_shape(tx.init, params)
    mapped_buffers = []

    def record_buffer(buffer, parameter):
        assert buffer.shape == parameter.shape
        mapped_buffers.append(buffer)
        return True

    labels = optax.tree.map_params(
        tx, record_buffer, state, params, transform_non_params=lambda _: False
    )
    labels = jax.tree.leaves(jax.tree.broadcast(labels, state))
    for leaf, is_mapped in zip(jax.tree.leaves(state), labels, strict=True):
        assert is_mapped or leaf.shape != params["kernel"].shape
    if ENTRIES[name].buffer_count is None:
        assert mapped_buffers
    else:
        assert len(mapped_buffers) == ENTRIES[name].buffer_count * len(jax.tree.leaves(params))
    assert optax.tree.map_params(tx, lambda buffer: buffer, state) == state


def test_map_params_gives_valid_out_shardings(family):
    tx = optax.chain(catalog.make_optimizer(family, make_injected), optax.adam(0.1))
    params, mesh = make_shape_structs(make_params(LARGE_SHAPES)), make_mesh()
    param_shardings = jax.tree.map(
        lambda x: jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "model")), params
    )
    state_shardings = optax.tree.map_params(
        tx,
        lambda _, sharding: sharding,
        jax.eval_shape(tx.init, params),
        param_shardings,
        transform_non_params=lambda _: jax.NamedSharding(mesh, jax.P()),
    )
    jax.jit(tx.init, out_shardings=state_shardings).lower(params)


@pytest.mark.parametrize("name", SHAPE_INIT_NAMES)
def test_init_on_shapes_gives_same_types(name):
    tx = make_transformation(name)
    params = make_shape_structs(make_params(LARGE_SHAPES), jnp.bfloat16)
    assert jax.eval_shape(lambda: tx.init(params)) == jax.eval_shape(tx.init, params)


@pytest.mark.parametrize("name", SHAPE_INIT_NAMES)
def test_init_on_shapes_gives_same_shardings(name):
    sharding = jax.NamedSharding(make_mesh(), jax.P("model"))
    tx, params = make_transformation(name), make_params()
    state = tx.init(make_shape_structs(params, sharding=sharding))
    expected_state = tx.init(jax.device_put(params, sharding))
    assert jax.tree.map(lambda x: x.sharding, state) == jax.tree.map(
        lambda x: x.sharding, expected_state
    )
    buffers = []
    optax.tree.map_params(tx, buffers.append, state)
    assert bool(buffers) == (ENTRIES[name].buffer_count != 0)
    assert [buffer.sharding.spec[:1] for buffer in buffers] == [("model",)] * len(buffers)


@pytest.mark.parametrize("name", SHAPE_INIT_NAMES)
def test_state_initialized_from_shapes_matches_reference(name):
    params = make_params()
    state = catalog.make_optimizer(name).init(make_shape_structs(params))
    step, gradients = catalog.make_reference_step(name), catalog.make_gradients(params)
    actual = catalog.run_steps(step, params, state, gradients)
    catalog.assert_runs_close(actual, catalog.run_reference(name))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_types_are_stable_without_implicit_promotion(name, dtype):
    """Updates have the gradients' types and the state keeps its types, as `lax.cond` requires."""
    tx, params = make_injected(name), make_shape_structs(make_params(LARGE_SHAPES), dtype)

    def step(params):
        state = tx.init(params)
        extra_args = make_extra_args(params) | {"value": jnp.float16(0.5)}
        return (params, state), tx.update(params, state, params, **extra_args)

    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.enable_x64(dtype == jnp.float64),
    ):
        inputs, outputs = jax.eval_shape(step, params)
    assert outputs == inputs


def test_multi_steps_accumulates_in_bf16(family):
    tx = optax.MultiSteps(catalog.make_optimizer(family), 4)
    params = make_shape_structs(make_params(), jnp.bfloat16)
    state = jax.eval_shape(tx.init, params)
    outputs = jax.eval_shape(tx.update, params, state, params, **make_extra_args(params))
    assert outputs == (params, state)


def compute_distance(params, target):
    differences = jax.tree.map(lambda x, y: np.ravel(x - y), params, target)
    return np.linalg.norm(np.concatenate(jax.tree.leaves(differences)))


def minimize_quadratic(name, params, state, target, max_steps):
    """Runs SGD on ‖params - target‖² / 2 until the distance falls below 1% of its start value."""
    update, tolerance = catalog.make_jitted(name).update, 0.01 * compute_distance(params, target)
    for _ in range(max_steps):
        grads = jax.tree.map(np.subtract, params, target)
        updates, state = update(grads, state, params, **make_extra_args(grads))
        params = jax.tree.map(lambda x, u: x - np.float32(0.1) * np.asarray(u), params, updates)
        if compute_distance(params, target) < tolerance:
            break
    return params, state


def test_converges_on_quadratic_and_boundary_adds_penalty(name):
    start, first_target, second_target = (catalog.sample_like(make_params(), i) for i in range(3))
    if ENTRIES[name].needs_values:  # It protects `start`, whose outputs depend only on its sum.
        offset = (optax.tree.sum(start) - optax.tree.sum(first_target)) / optax.tree.size(start)
        first_target = jax.tree.map(lambda x: x + np.float32(offset), first_target)
    state = catalog.make_jitted(name).init(start)
    params, state = minimize_quadratic(name, start, state, first_target, 10_000)
    assert compute_distance(params, first_target) < 0.01 * compute_distance(start, first_target)

    marked_state = catalog.mark_boundary(state)
    if marked_state is not state:
        penalized, unpenalized = (
            minimize_quadratic(name, params, each, second_target, 30)[0]
            for each in (marked_state, state)
        )
        drift = compute_distance(penalized, first_target)
        assert drift < 0.999 * compute_distance(unpenalized, first_target)
        assert compute_distance(penalized, second_target) < compute_distance(params, second_target)


@pytest.mark.parametrize(
    "name", [name for name, entry in ENTRIES.items() if not entry.accepts_schedule]
)
def test_unsupported_schedule_error_suggests_inject_hyperparams(name):
    with pytest.raises(TypeError, match=r"inject_hyperparams.*strength=schedule"):
        make_transformation(name, strength=optax.constant_schedule(1.0))


@pytest.mark.parametrize(("name", "field"), [("streaming_ewc", "importance"), ("upgd", "utility")])
def test_decay_that_rounds_to_one_still_decays(name, field):
    def compute_average(tx):
        def step(state, gradient):
            return tx.update(gradient, state, params)[1], None

        params = jnp.ones((), jnp.bfloat16)
        gradients = jnp.repeat(jnp.array([2, 1], jnp.bfloat16), 2000)
        return optax.tree.get(jax.lax.scan(step, tx.init(params), gradients)[0], field)

    expected = compute_average(make_transformation(name))
    np.testing.assert_allclose(compute_average(make_injected(name)), expected, rtol=0.02)


def test_fp16_overflow_of_setting_raises_or_saturates():
    tx = optax.inject_hyperparams(baselines.online_ewc)(strength=1e6)
    params = jnp.ones((), jnp.float16)
    with np.errstate(over="ignore"):
        with pytest.raises(ValueError, match=r"`strength`.*hyperparam_dtype"):
            tx.init(params)
        assert jax.jit(lambda x: tx.update(x, tx.init(x), x)[0])(params) == 1
