"""Training runs inside `scan`, under JAX's transformations and debugging modes."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import sal_optax as sal

from . import catalog
from .catalog import BATCH, ENTRIES, SHIFTED_BATCH, get_members, make_optimizer, make_transformation

pytestmark = pytest.mark.slow

SHAPES = {"bias": (3,), "kernel": (8, 3)}
STEP_COUNT, BOUNDARY_INDEX, STRENGTH = 12, 6, 0.5
# Long enough to calibrate the detectors before the shift, and to confirm the shift after it.
LONG_STEP_COUNT, LONG_SHIFT_INDEX = 600, 350


def make_inputs(dtype="f4", step_count=STEP_COUNT, shift_index=BOUNDARY_INDEX):
    """Returns parameters, stacked gradients and stacked batches."""
    params = catalog.make_params(SHAPES)
    stacked = jax.tree.map(lambda x: np.zeros((step_count, *x.shape), "f4"), params)
    params, gradients = jax.tree.map(
        lambda x: x.astype(dtype), (params, catalog.sample_like(stacked, seed=0))
    )
    is_shifted = np.arange(step_count)[:, None, None] >= shift_index
    return params, gradients, np.where(is_shifted, SHIFTED_BATCH, BATCH)


def apply_step(tx, carry, index, grads, batch):
    params, state = carry
    state = optax.tree.where(index == BOUNDARY_INDEX, catalog.mark_boundary(state), state)
    return catalog.make_eager_step(tx)(params, state, grads, batch)


def scan_steps(get_optimizer, params, gradients, batches, wrap_step=lambda step: step):
    """Trains with `get_optimizer(index)`. Returns the last (params, state) and each earlier one."""

    def step(carry, inputs):
        return apply_step(get_optimizer(inputs[0]), carry, *inputs), carry

    carry = params, get_optimizer(0).init(params)
    return jax.lax.scan(wrap_step(step), carry, (jnp.arange(len(batches)), gradients, batches))


def train_with_optimizer(tx, *inputs):
    return scan_steps(lambda _: tx, *inputs)[0]


def make_strengths(family):
    """Returns one strength per step, for each member that has that argument."""
    names = [name for name in get_members(family) if ENTRIES[name].has_strength]
    return {name: np.full(STEP_COUNT, STRENGTH, "f4") for name in names}


def train_family(family, strengths, *inputs, **options):
    def get_optimizer(index):
        def make_member(name):
            settings = {"strength": strengths[name][index]} if name in strengths else {}
            return make_transformation(name, **settings)

        return make_optimizer(family, make_member)

    return scan_steps(get_optimizer, *inputs, **options)[0]


jitted_train_family = jax.jit(train_family, static_argnums=0)


@functools.cache
def run_reference(family):
    """Traces, compiles and runs with implicit transfers disallowed."""
    inputs = jax.device_put((make_strengths(family), *make_inputs()))
    with jax.transfer_guard("disallow"):
        return jax.device_get(jitted_train_family(family, *inputs))


def test_compiled_run_makes_no_implicit_transfer(family):
    chex.assert_tree_all_finite(run_reference(family))


def test_no_tracer_leaks(family):
    with jax.check_tracer_leaks():
        jax.eval_shape(
            functools.partial(train_with_optimizer, make_optimizer(family)), *make_inputs()
        )


@pytest.mark.parametrize(
    "family",
    sorted(
        {each.family for each in ENTRIES.values() if each.has_strength and each.accepts_schedule}
    ),
)
def test_strength_follows_schedule(family):
    schedule = optax.piecewise_constant_schedule(STRENGTH, {STEP_COUNT - 1: 8.0})
    strengths = make_strengths(family)
    scheduled_names = [name for name in strengths if ENTRIES[name].accepts_schedule]

    def make_member(name):
        strength = schedule if name in scheduled_names else STRENGTH
        return make_transformation(name, **{"strength": strength} if name in strengths else {})

    tx = make_optimizer(family, make_member)
    params, _ = jax.jit(functools.partial(train_with_optimizer, tx))(*make_inputs())
    scheduled_values = np.float32([schedule(index) for index in range(STEP_COUNT)])
    scheduled = strengths | dict.fromkeys(scheduled_names, scheduled_values)
    expected, _ = jitted_train_family(family, scheduled, *make_inputs())
    chex.assert_trees_all_close(params, expected, atol=1e-6, rtol=0)
    for name in scheduled_names:
        other, _ = jitted_train_family(family, scheduled | {name: strengths[name]}, *make_inputs())
        assert not np.allclose(params["kernel"], other["kernel"], atol=1e-6, rtol=0), name


def train_with_edge_settings(names, make_member, dtype):
    params, gradients, batches = make_inputs(dtype, BOUNDARY_INDEX + 3)
    gradients = jax.tree.map(lambda x: x + np.ones_like(x), gradients)  # A consistent direction.
    params["bias"][0] = gradients["bias"][:, 0] = 0  # An element that never changes.
    members = [make_member(name, **ENTRIES[name].edge_settings) for name in names]
    tx = optax.chain(catalog.average_transformations(members), optax.sgd(0.1))
    tx.init(params)  # Outside `jit`, `init` validates the rounded settings.
    return jax.jit(functools.partial(train_with_optimizer, tx))(params, gradients, batches)


def test_settings_injected_in_bf16_give_finite_run(family):
    names = get_members(family)
    chex.assert_tree_all_finite(
        train_with_edge_settings(names, catalog.make_injected, jnp.bfloat16)
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "family", sorted({entry.family for entry in ENTRIES.values() if entry.edge_settings})
)
def test_rounded_edge_settings_match_exact_settings(family, dtype):
    names = [name for name in get_members(family) if ENTRIES[name].edge_settings]
    params, state = train_with_edge_settings(names, catalog.make_injected, dtype)
    expected, _ = train_with_edge_settings(names, make_transformation, dtype)
    chex.assert_tree_all_finite((params, state))
    chex.assert_trees_all_close(*optax.tree.cast((params, expected), jnp.float32), atol=0.02)


def test_run_is_differentiable_in_both_modes(family):
    params, gradients, batches = make_inputs()
    strengths = make_strengths(family)

    def compute_objective(point, **options):
        strengths, params, gradients = point
        params, _ = train_family(family, strengths, params, gradients, batches, **options)
        return optax.tree.norm(params, squared=True)

    value_and_grad = jax.jit(
        jax.value_and_grad(functools.partial(compute_objective, wrap_step=jax.checkpoint))
    )
    point = strengths, params, gradients
    tangent = catalog.sample_like(point, seed=7)
    derivative = jax.jit(lambda point: jax.jvp(compute_objective, (point,), (tangent,))[1])(point)
    _, gradient = value_and_grad(point)
    assert derivative != 0
    np.testing.assert_allclose(optax.tree.vdot(gradient, tangent), derivative, rtol=1e-3)

    # The objective of `protect_outputs` is strongly curved, so its secant needs a shorter step.
    step_size = 0.01 if family == "outputs" else 0.05
    for name, strength in strengths.items():
        upper, lower = (
            np.float32(value_and_grad((strengths | {name: strength + offset}, *point[1:]))[0])
            for offset in (step_size, -step_size)
        )
        assert upper != lower, name
        expected, rounding_error = (
            float(upper - lower) / (2 * step_size),
            float(np.spacing(upper)) / (2 * step_size),
        )
        actual = float(gradient[0][name].sum())
        assert actual == pytest.approx(expected, rel=0.05, abs=float(rounding_error)), name

    # The derivatives of norms, quotients and roots are most likely to be NaN at zero.
    zero_params, zero_gradients = jax.tree.map(np.zeros_like, (params, gradients))
    chex.assert_tree_all_finite(value_and_grad((strengths, zero_params, zero_gradients)))
    chex.assert_tree_all_finite(value_and_grad((strengths, params, zero_gradients)))


def stack_trees(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def test_vmap_matches_separate_runs(family):
    strengths, (params, gradients, batches) = make_strengths(family), make_inputs()
    runs = [(strengths, params, catalog.sample_like(gradients, seed), batches) for seed in (0, 1)]
    actual = jax.jit(jax.vmap(functools.partial(train_family, family)))(*stack_trees(*runs))
    expected_params, states = zip(*(jitted_train_family(family, *run) for run in runs), strict=True)
    chex.assert_trees_all_close(actual[0], stack_trees(*expected_params), atol=1e-4)

    report = sal.report(actual[1])
    expected_report = stack_trees(*(dict(sal.report(state)) for state in states))
    chex.assert_trees_all_equal_shapes(dict(report), expected_report)
    chex.assert_trees_all_close(dict(report), expected_report, atol=1e-3, rtol=1e-4)
    assert str(report)
    chex.assert_trees_all_equal(
        jax.device_get(catalog.mark_boundary(stack_trees(*states))),
        stack_trees(*map(catalog.mark_boundary, states)),
    )


def test_pmap_lowers_with_replicated_state(family):
    inputs = stack_trees((make_strengths(family), *make_inputs()))
    lowered = jax.pmap(functools.partial(train_family, family)).lower(*inputs)
    expected = stack_trees(run_reference(family))
    chex.assert_trees_all_equal_shapes_and_dtypes(lowered.out_info, expected)


def make_long_inputs():
    """Returns the gradients of a dense layer whose inputs move to other features at the shift."""
    params, gradients, batches = make_inputs("f4", LONG_STEP_COUNT, LONG_SHIFT_INDEX)
    is_shifted = np.arange(LONG_STEP_COUNT)[:, None] >= LONG_SHIFT_INDEX
    noise = np.random.default_rng(0).normal(size=(LONG_STEP_COUNT, 8))
    features = np.float32(((np.arange(8) < 4) == is_shifted) * (1 + 0.1 * noise))
    gradients["kernel"] = features[:, :, None] * gradients["bias"][:, None, :]
    return params, gradients, batches


@functools.cache
def make_checked_trainer(family):
    tx = make_optimizer(family)
    train_fn = functools.partial(scan_steps, lambda _: tx)
    return jax.jit(checkify.checkify(train_fn, checkify.all_checks))


def get_detection_indices(family, states):
    """Returns the index of the step in which each detector of `family` detects the shift."""
    report, indices = sal.report(states), []
    for name in get_members(family):
        if metric := ENTRIES[name].detection_metric:
            (positive_indices,) = np.nonzero(np.asarray(report[metric]))
            assert positive_indices.size, f"{name} did not detect the shift"
            assert positive_indices[0] > LONG_SHIFT_INDEX
            indices.append(positive_indices[0] - 1)  # `states` precede their steps.
    return indices


def test_checkify_reports_no_error_through_detection(family):
    params, gradients, batches = make_long_inputs()
    train_fn = make_checked_trainer(family)
    error, (_, (_, states)) = train_fn(params, gradients, batches)
    error.throw()
    get_detection_indices(family, states)
    train_fn(params, jax.tree.map(np.zeros_like, gradients), batches)[0].throw()


def test_no_nan_with_jit_disabled_through_detection(family):
    """Repeats the first steps, the end of the first window and each detection, op by op."""
    params, gradients, batches = make_long_inputs()
    carries = jax.device_get(make_checked_trainer(family)(params, gradients, batches)[1][1])
    detection_indices = get_detection_indices(family, carries[1])
    indices = [*range(BOUNDARY_INDEX + 2), 49, 50, *detection_indices]
    tx = make_optimizer(family)
    for index in indices + [index + 1 for index in detection_indices]:
        inputs = jax.tree.map(lambda x, i=index: jnp.asarray(x[i]), (carries, gradients, batches))
        with jax.disable_jit(), jax.debug_nans():
            params, _ = apply_step(tx, inputs[0], index, *inputs[1:])
        expected = jax.tree.map(lambda x, i=index: x[i + 1], carries[0])
        chex.assert_trees_all_close(params, expected, atol=1e-4)
