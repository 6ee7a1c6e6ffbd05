"""The contract of every transformation on one device."""

import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import sal_optax as sal
from sal_optax import baselines

from . import catalog
from .catalog import (
    BOUNDARY_INDEX,
    ENTRIES,
    assert_runs_close,
    get_types,
    make_extra_args,
    make_gradients,
    make_optimizer,
    make_params,
    make_step,
    run_reference,
    run_steps,
)

pytestmark = pytest.mark.slow


def test_catalog_contains_every_transformation():
    exports = [getattr(module, name) for module in (sal, baselines) for name in module.__all__]
    factories = {
        function
        for function in filter(inspect.isfunction, exports)
        if inspect.signature(function).return_annotation is optax.GradientTransformationExtraArgs
    }
    assert factories == {
        getattr(entry.factory, "func", entry.factory) for entry in ENTRIES.values()
    }


def test_reference_run_differs_from_sgd(name):
    """The comparisons with the reference run would not detect a no-op otherwise."""
    params = make_params()
    sgd_params = jax.tree.map(
        lambda w, *grads: w - 0.1 * sum(grads), params, *make_gradients(params)
    )
    distance = optax.tree.norm(optax.tree.sub(run_reference(name)[0], sgd_params))
    assert (distance > 1e-5) == ENTRIES[name].changes_updates


def test_mixed_dtypes_and_empty_leaves_compile_once_with_donation(family):
    template = {
        "bf16": {"kernel": np.zeros((6, 3), jnp.bfloat16)},
        "fp16": {"kernel": np.zeros((6, 2), np.float16)},
        "frozen": {"kernel": np.zeros((6, 2), "f4")},
        "tuple": (np.zeros((), "f4"), None, np.zeros((0, 3), "f4"), ()),
    }
    initial_params = catalog.sample_like(template, seed=1000)
    gradients = [grads | {"frozen": template["frozen"]} for grads in make_gradients(template)]
    for grads in gradients:
        grads["fp16"]["kernel"] *= 200  # Its square overflows in fp16.
    tx = make_optimizer(
        family, lambda name: optax.chain(catalog.make_transformation(name), optax.clip(1.0))
    )
    params = jax.tree.map(jnp.array, initial_params)
    step, state = make_step(tx), tx.init(params)
    expected_types = get_types((params, state))
    params, state = run_steps(step, params, state, gradients)
    assert step._cache_size() == 1
    assert get_types((params, state)) == expected_types
    chex.assert_tree_all_finite(jax.device_get((params, state, dict(sal.report(state)))))
    atol = 1e-5 if family == ENTRIES["upgd"].family else 0  # UPGD adds noise.
    chex.assert_trees_all_close(params["frozen"], initial_params["frozen"], rtol=0, atol=atol)


def test_float64_matches_reference(family):
    expected = run_reference(family)
    with jax.enable_x64():
        params, *gradients = jax.tree.map(
            np.float64, [make_params(), *make_gradients(make_params())]
        )
        tx = make_optimizer(family)
        state = jax.jit(tx.init)(params)
        expected_types = get_types((params, state))
        actual = run_steps(make_step(tx), params, state, gradients)
        assert get_types(actual) == expected_types
        assert_runs_close(actual, expected)


def test_complex_parameter_raises(name):
    with pytest.raises(TypeError, match=r"phase.*complex64"):
        make_optimizer(name).init(make_params() | {"phase": np.ones(3, np.complex64)})


def test_state_follows_optax_conventions(name):
    state = optax.chain(catalog.make_jitted(name), optax.adam(1e-3)).init(make_params())
    assert optax.tree.get(state, "count") == 0  # Raises if a second field has this name.
    assert optax.tree.get(state, "mu").keys() == make_params().keys()
    assert optax.tree.get(state, "format_version") == getattr(state[0], "newest_format", 1)
    for leaf in jax.tree.leaves(state):
        assert leaf.size
        assert leaf.dtype in (np.float32, np.int32, bool)


def test_nested_optax_wrappers_match_reference(family):
    tx = make_optimizer(family, catalog.make_injected)
    tx = optax.masked(tx, {"masked": False, "model": True, "other": False})
    labels = {"masked": "train", "model": "train", "other": "freeze"}
    tx = optax.partition({"train": tx, "freeze": optax.set_to_zero()}, labels)
    multi_steps = optax.MultiSteps(tx, 2)
    tx = optax.GradientTransformationExtraArgs(multi_steps.init, multi_steps.update)
    tx = optax.apply_if_finite(tx, 5)
    params = {"masked": np.ones(3, "f4"), "model": make_params(), "other": np.ones(3, "f4")}
    gradients = [
        params | {"model": grads} for grads in make_gradients(make_params()) for _ in range(2)
    ]
    index = 2 * BOUNDARY_INDEX
    # The boundary must remain pending across this skipped step.
    gradients.insert(index, jax.tree.map(lambda x: x * np.nan, params))
    state = jax.jit(tx.init)(params)
    params, state = run_steps(
        make_step(tx), params, state, gradients, boundary_index=index, shift_index=index
    )
    assert_runs_close((params["model"], state), run_reference(family))
    np.testing.assert_array_equal(params["other"], 1)
    assert state.total_notfinite == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_gradient_propagates_and_preserves_state(name, value):
    params, state = run_reference(name)
    grads = make_gradients(params)[0]
    grads["out"]["kernel"][0, 0] = value
    new_params, new_state = catalog.make_reference_step(name)(params, state, grads)
    assert not np.isfinite(np.asarray(new_params["out"]["kernel"])[0, 0])
    chex.assert_trees_all_equal(jax.device_get(new_state), state)


def test_train_state_works_or_names_missing_argument(name):
    """`TrainState.apply_gradients` cannot pass extra arguments."""

    def apply_gradients(params):
        state = TrainState.create(apply_fn=None, params=params, tx=make_optimizer(name))
        return state, catalog.mark_boundary(state).apply_gradients(grads=params)

    if argument := ENTRIES[name].required_argument:
        with pytest.raises(ValueError, match=f"`{argument}`"):
            jax.eval_shape(apply_gradients, make_params())
    else:
        chex.assert_trees_all_equal_shapes_and_dtypes(
            *jax.eval_shape(apply_gradients, make_params())
        )


def test_nnx_optimizer_matches_reference(family):
    @nnx.jit
    @chex.assert_max_traces(n=1)
    def update(model, optimizer, grads, batch):
        optimizer.update(model, grads, **make_extra_args(grads, batch))

    def step(_, opt_state, grads, batch):
        optimizer.opt_state = opt_state
        update(model, optimizer, grads, batch)
        return nnx.state(model), optimizer.opt_state

    chex.clear_trace_counter()
    rngs = nnx.Rngs(0)
    model = nnx.Dict(hidden=nnx.Linear(6, 6, rngs=rngs), out=nnx.Linear(6, 2, rngs=rngs))
    nnx.update(model, jax.tree.map(jnp.array, make_params()))
    optimizer = nnx.Optimizer(model, make_optimizer(family), wrt=nnx.Param)
    params, _ = run_steps(step, None, optimizer.opt_state, make_gradients(nnx.state(model)))
    assert_runs_close((params, optimizer), run_reference(family))
    assert sal.report(optimizer).keys() == sal.report(run_reference(family)[1]).keys()


def test_eager_steps_do_not_recompile(family):
    tx, params = make_optimizer(family), jax.tree.map(jnp.array, make_params())
    step, gradients = catalog.make_eager_step(tx), make_gradients(params)
    carry = run_steps(step, params, tx.init(params), gradients[:8])
    with catalog.record_compilations() as compiled:
        carry = run_steps(step, *carry, gradients[8:], start_index=8)
    assert compiled == []
    assert_runs_close(carry, run_reference(family))


def test_lowers_for_tpu_and_cuda_without_host_callback(family):
    step = jax.jit(catalog.make_reference_step(family))
    arguments = (make_params(), catalog.init_reference_state(family), make_params())
    exported = jax.export.export(step, platforms=["tpu", "cuda"])(*arguments)
    assert exported.platforms == ("tpu", "cuda")
    assert not exported.ordered_effects + exported.unordered_effects
    assert "callback" not in exported.mlir_module()


def compile_to_text(tx, params):
    return make_step(tx).lower(params, jax.eval_shape(tx.init, params), params).compile().as_text()


@pytest.mark.parametrize("factory", [sal.protect, sal.soft_protect])
def test_equal_layers_share_kernels(factory):
    """XLA compiles each distinct kernel once, so their number determines the compile time."""

    def count_distinct_kernels(layer_count):
        params = [{"bias": np.ones(8, "f4"), "kernel": np.ones((8, 8), "f4")}] * layer_count
        program = compile_to_text(optax.chain(factory(), optax.adam(0.01)), params)
        bodies = re.findall(r"^%fused_computation.*?\n(.*?)^}", program, re.S | re.M)
        return len({re.sub(r"%[\w.-]+|, metadata=.*", "", body) for body in bodies})

    assert 0 < count_distinct_kernels(24) < count_distinct_kernels(12) + 12


@pytest.mark.parametrize("name", ["continuity_tax", "s_controlled_lr", "streaming_ewc", "upgd"])
def test_program_size_is_linear_in_depth(name):
    """It is quadratic if XLA duplicates a sum over all parameters into each one's kernel."""

    def count_instructions(layer_count):
        params = [np.ones((8, 8), "f4")] * layer_count
        return compile_to_text(make_optimizer(name), params).count(" = ")

    assert count_instructions(24) < 3.5 * count_instructions(8)
