"""The field and the cascade under JAX's strict modes and transformations, and version checks."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import sal_optax as sal

pytestmark = pytest.mark.slow

FIELD, CASCADE = sal.EmergenceField(8, 3), sal.PulseCascade(8)
PATTERNS = np.random.default_rng(0).standard_normal((5, 8), np.float32)


def measure_fn(x):
    return 0.7 + 0.1 * jnp.tanh(x[0]), 1.0, 1.0


def run_field(patterns):
    return FIELD.observe_batch(FIELD.init(), patterns)[1].novelty


def run_cascade(patterns):
    state, _ = CASCADE.run(
        CASCADE.initiate(patterns.ravel()), jax.random.key(0), None, measure_fn, 3
    )
    return CASCADE.emerge(state).embedding


@pytest.fixture(params=[run_field, run_cascade])
def run(request):
    return request.param


@functools.cache
def get_reference_result(run):
    return np.asarray(jax.jit(run)(PATTERNS))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, float])
@pytest.mark.parametrize("row_count", [5, 20])  # Gaussian and Rademacher noise.
def test_no_implicit_promotion_or_tracer_leak(run, dtype, x64, row_count):
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.check_tracer_leaks(),
    ):
        jax.eval_shape(run, jnp.zeros((row_count, 8), dtype))


def test_jvp_matches_vjp_and_is_finite(run):
    def compute_objective(patterns):
        return jnp.sum(run(patterns) ** 3)

    gradient_fn = jax.jit(jax.grad(jax.checkpoint(compute_objective)))
    direction = PATTERNS[::-1]
    derivative = jax.jit(lambda x: jax.jvp(compute_objective, (x,), (direction,))[1])(PATTERNS)
    assert derivative != 0
    np.testing.assert_allclose(np.vdot(gradient_fn(PATTERNS), direction), derivative, rtol=1e-3)
    for degenerate in (np.zeros_like(PATTERNS), np.ones_like(PATTERNS)):
        chex.assert_tree_all_finite(gradient_fn(degenerate))


def test_checkify_reports_no_error(run):
    jax.jit(checkify.checkify(run, checkify.all_checks))(PATTERNS)[0].throw()


def test_pmap_matches_jit(run):
    np.testing.assert_allclose(
        jax.pmap(run)(PATTERNS[None])[0], get_reference_result(run), atol=1e-5
    )


def test_no_nan_with_jit_disabled(run):
    with jax.disable_jit(), jax.debug_nans():
        result = run(jnp.asarray(PATTERNS))
    np.testing.assert_allclose(result, get_reference_result(run), atol=1e-4)


def test_field_version_check_makes_no_implicit_transfer():
    state, pattern = FIELD.init(), jnp.asarray(PATTERNS[0])
    with jax.transfer_guard("disallow"):
        FIELD.observe(state, pattern)


@pytest.mark.parametrize("method", [FIELD.measure, FIELD.observe, FIELD.observe_batch])
def test_field_rejects_newer_format(method):
    with pytest.raises(ValueError, match=r"EmergenceField.*`format_version` 2.*Upgrade"):
        method(FIELD.init()._replace(format_version=jnp.int32(2)), PATTERNS)


@pytest.mark.parametrize(
    "call",
    [
        CASCADE.emerge,
        lambda state: CASCADE.step(state, jax.random.key(0), None, measure_fn),
        lambda state: CASCADE.run(state, jax.random.key(0), None, measure_fn, 2),
    ],
    ids=["emerge", "step", "run"],
)
def test_cascade_rejects_newer_format(call):
    with pytest.raises(ValueError, match=r"PulseCascade.*`format_version` 2.*Upgrade"):
        call(CASCADE.initiate(PATTERNS)._replace(format_version=np.int32(2)))
