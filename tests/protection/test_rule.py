"""The update rule of `protect` and its arguments."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sal_optax as sal
from sal_optax.curvature import lowrank
from sal_optax.protection import Settings
from sal_optax.protection.state import Phase

ROWS, COLUMNS = 12, 5
SETTINGS = Settings()
INPUTS_FIRST = optax.contrib.MuonDimensionNumbers(0, 1)
TOLERANCE = 0.04  # The Nyström core's diagonal shift changes λ by a few percent.


def make_tree(seed, used=ROWS, rows=ROWS, columns=COLUMNS):
    """Returns a dense layer's tree, whose inputs span the first `used` vectors of a basis."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(rows, rows)))[0][:, :used]
    kernel = directions @ rng.normal(size=(used, columns))
    return {"bias": jnp.float32(rng.normal(size=columns)), "kernel": jnp.float32(kernel)}


PARAMS, NEW_PARAMS, GRAD = make_tree(1), make_tree(2), make_tree(3)
OLD_GRADS = [make_tree(seed, used=3) for seed in range(10, 16)]


# The detector would double each compilation, and only test_detection.py needs it.
make_protect = functools.partial(sal.protect, detect=False)
TX = make_protect()


@functools.cache
def get_calibrated_state():
    return sal.calibrate(TX, TX.init(PARAMS), PARAMS, OLD_GRADS)


def get_update(strength=1.0, params=NEW_PARAMS):
    return make_protect(strength).update(GRAD, get_calibrated_state(), params)[0]


def compute_update(tx, old=OLD_GRADS, grad=GRAD, params=PARAMS, new_params=NEW_PARAMS):
    """Treats `old` as one task. Eager updates share one compilation for every strength."""
    state = tx.init(params)._replace(phase=jnp.int32(Phase.CALIBRATE))
    for old_grad in old:
        _, state = tx.update(old_grad, state, params)
    return tx.update(grad, sal.consolidate(state), new_params)[0]


def compute_rms(x):
    return np.sqrt(np.mean(np.square(x)))


def compute_expected_update(strength, new_params=NEW_PARAMS):
    def as_matrix(x):
        return np.atleast_2d(np.asarray(x, np.float64))

    covariances, coefficients, sensitivities, log_flatness = {}, {}, {}, {}
    for name in PARAMS:
        grads = [as_matrix(grad[name]) for grad in OLD_GRADS]
        total = sum(g @ g.T / np.sum(g * g) for g in grads)
        covariances[name] = len(total) * total / np.trace(total)
        size, weight = (
            np.mean([compute_rms(g) for g in grads]),
            np.hypot(compute_rms(PARAMS[name]), 0.01),
        )
        coefficients[name], sensitivities[name] = SETTINGS.pull * size / weight, size * weight
        log_flatness[name] = np.mean(np.log(np.linalg.eigvalsh(covariances[name]) + 0.001))
    entries = [PARAMS[name].size for name in PARAMS]
    mean_sensitivity = np.sqrt(np.average(np.square(list(sensitivities.values())), weights=entries))
    model_flatness = np.exp(np.average(list(log_flatness.values()), weights=entries))
    expected = {}
    for name, h in covariances.items():
        flatness = np.clip(model_flatness, SETTINGS.least_flatness, SETTINGS.most_flatness)
        if name == "kernel":
            flatness *= np.clip(np.exp(log_flatness[name]) / model_flatness, *SETTINGS.own_flatness)
        regularization = (
            strength * SETTINGS.stiffness * (0.02 / flatness) ** SETTINGS.flatness_power
        )
        regularization *= (sensitivities[name] / mean_sensitivity) ** SETTINGS.sensitivity_power
        regularization *= SETTINGS.crowded_stiffness if name == "bias" else 1
        p = np.eye(len(h)) - np.linalg.inv(np.eye(len(h)) + regularization * h)
        g, drift = as_matrix(GRAD[name]), as_matrix(new_params[name] - PARAMS[name])
        expected[name] = (g - p @ (g - strength * coefficients[name] * drift)).reshape(
            PARAMS[name].shape
        )
    return expected


@pytest.mark.parametrize("strength", [0.01, 1.0, 10.0])
def test_update_matches_the_formula(strength):
    # The penalty grows with `strength`, so a smaller drift keeps it comparable to the gradient.
    new_params = optax.incremental_update(NEW_PARAMS, PARAMS, min(1 / strength, 1))
    actual = compute_update(make_protect(strength), new_params=new_params)
    chex.assert_trees_all_close(
        actual, compute_expected_update(strength, new_params), atol=TOLERANCE
    )


def test_low_rank_sketch_matches_the_full_rank_result():
    chex.assert_trees_all_close(
        compute_update(make_protect(rank=6)), compute_expected_update(1.0), atol=0.05
    )


def test_only_used_input_directions_are_damped():
    update = get_update(params=PARAMS)["kernel"]
    used = np.linalg.svd(np.hstack([grad["kernel"] for grad in OLD_GRADS]))[0][:, :3]
    assert compute_rms(used.T @ update) < 0.02 * compute_rms(used.T @ GRAD["kernel"])
    free = np.eye(ROWS) - used @ used.T
    np.testing.assert_allclose(free @ update, free @ GRAD["kernel"], atol=0.02)


def test_matrix_with_unused_directions_is_regularized_more():
    def make_pair(seed):
        grads = {
            "low_rank": make_tree(seed, used=3)["kernel"],
            "full_rank": make_tree(seed)["kernel"],
        }
        return jax.tree.map(lambda g: g / compute_rms(g), grads)

    params, old = make_pair(1), [make_pair(seed) for seed in range(10, 30)]
    update = compute_update(
        make_protect(0.1, dimension_numbers=INPUTS_FIRST), old, old[0], params, params
    )
    assert compute_rms(update["low_rank"]) < 0.1 * compute_rms(update["full_rank"])


def test_bf16_matmuls_are_close_to_float64():
    def get_kernel_update(dtype):
        params, grad, *old = jax.tree.map(dtype, [make_tree(s, 40, 256, 2048) for s in range(4)])
        return compute_update(make_protect(0.01), old, grad, params, params)["kernel"]

    with jax.enable_x64():
        exact = np.asarray(get_kernel_update(jnp.float64))
    assert 0 < compute_rms(get_kernel_update(jnp.float32) - exact) < 0.02 * compute_rms(exact)


def test_updates_pass_through_before_consolidation_and_at_strength_zero():
    tx = TX
    chex.assert_trees_all_equal(tx.update(GRAD, tx.init(PARAMS), NEW_PARAMS)[0], GRAD)
    chex.assert_trees_all_equal(compute_update(make_protect(0.0)), GRAD)


def get_update_at_scale(scale):
    tx = TX
    state = tx.init(PARAMS)
    for grad in OLD_GRADS[:2]:
        _, state = tx.update(optax.tree.scale(scale, grad), state, PARAMS)
    update, _ = tx.update(optax.tree.scale(scale, GRAD), sal.consolidate(state), NEW_PARAMS)
    return optax.tree.scale(1 / scale, update)


@given(st.integers(-10, 10))
def test_update_is_invariant_to_the_loss_scale(decades):
    chex.assert_trees_all_close(
        get_update_at_scale(10.0**decades), get_update_at_scale(1.0), atol=2e-3
    )


@pytest.mark.parametrize("setting", [{"rank": 1}, {"anchor_dtype": "bfloat16"}])
def test_argument_changes_the_update(setting):
    assert (
        compute_rms(compute_update(make_protect(**setting))["kernel"] - get_update()["kernel"]) > 0
    )


def test_masked_parameter_passes_through_and_has_no_state():
    tx = make_protect(mask={"bias": False, "kernel": True})
    chex.assert_trees_all_equal(compute_update(tx)["bias"], GRAD["bias"])
    assert not any("bias" in key for key in sal.report(tx.init(PARAMS)))


def test_changed_strength_applies_at_the_next_update():
    chex.assert_trees_all_close(get_update(0.01), compute_expected_update(0.01), atol=TOLERANCE)


def test_parameter_without_gradient_in_a_task_stays_protected():
    tx, state = TX, get_calibrated_state()
    state = sal.calibrate(tx, state, PARAMS, [GRAD | {"kernel": 0 * GRAD["kernel"]}])
    update, _ = tx.update(OLD_GRADS[0], state, PARAMS)
    assert compute_rms(update["kernel"]) < 0.02 * compute_rms(OLD_GRADS[0]["kernel"])


def test_penalty_scale_increases_only_after_consecutive_large_gradients():
    def get_penalty_after(*scales):
        tx, state = TX, get_calibrated_state()
        for scale in scales:
            _, state = tx.update(optax.tree.scale(scale, OLD_GRADS[0]), state, PARAMS)
        return compute_rms(tx.update(optax.tree.zeros_like(GRAD), state, NEW_PARAMS)[0]["kernel"])

    assert get_penalty_after(1, 80, 1) == get_penalty_after(1, 1, 1)
    assert get_penalty_after(80, 80, 1) > 10 * get_penalty_after(1, 1, 1)


def test_failed_factorization_keeps_the_previous_projection(monkeypatch):
    tx, state = TX, get_calibrated_state()
    before, state = tx.update(GRAD, state, PARAMS)
    monkeypatch.setattr(lowrank, "compute_inverse_root", lambda square: square * jnp.nan)
    after, state = jax.jit(make_protect().update)(GRAD, sal.consolidate(state), PARAMS)
    chex.assert_tree_all_finite(state)
    chex.assert_trees_all_close(after["kernel"], before["kernel"], atol=1e-5)


def test_state_is_bounded_after_a_million_steps_and_a_thousand_consolidations():
    tx = optax.chain(sal.protect(rank=2, dimension_numbers=INPUTS_FIRST), optax.adam(0.01))
    inputs = jax.random.normal(jax.random.key(0), (1000, 2, 4))

    def train_task(carry, key):
        target, input_scale = jax.random.normal(key, (4, 2)), jax.random.uniform(key, (4,))

        def train_step(carry, x):
            weight, state = carry
            grad = (x * input_scale).T @ (x * input_scale) @ (weight - target)
            update, state = tx.update(grad, state, weight)
            return (weight + update, state), None

        (weight, state), _ = jax.lax.scan(train_step, carry, inputs)
        return (weight, sal.consolidate(state)), None

    start, keys = jnp.zeros((4, 2)), jax.random.split(jax.random.key(1), 1001)
    compiler_options = {
        "xla_backend_optimization_level": 2
    }  # Here execution dominates compilation.
    run = jax.jit(
        lambda carry: jax.lax.scan(train_task, carry, keys)[0], compiler_options=compiler_options
    )
    weight, state = run((start, tx.init(start)))
    assert sal.report(state)["protect/consolidations"] >= 1000
    chex.assert_tree_all_finite(state)
    assert compute_rms(weight) < 3
    assert np.mean(optax.tree.get(state, "input_diagonal")["params"]) < 51
    assert sal.report(state)["protect/capacity"] > 0.05


def test_vmap_over_strength_matches_single_runs():
    def run_two_tasks(strength):
        tx = make_protect(strength)
        _, state = tx.update(OLD_GRADS[0], tx.init(PARAMS), PARAMS)
        return tx.update(GRAD, sal.consolidate(state), NEW_PARAMS)[0]["kernel"]

    swept = jax.jit(jax.vmap(run_two_tasks))(jnp.array([0.01, 1.0]))
    np.testing.assert_allclose(swept, [run_two_tasks(0.01), run_two_tasks(1.0)], atol=2e-3)


def test_embedding_state_is_linear_in_its_size():
    params = {"embedding": jax.ShapeDtypeStruct((250_000, 64), jnp.float32)}
    state = jax.eval_shape(sal.protect().init, params)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 2.2 * 250_000 * 64


def test_report_includes_axes_bytes_and_capacity():
    state = get_calibrated_state()
    report = sal.report(state)
    assert report["protect/kernel/capacity"] == pytest.approx(9 / ROWS, abs=0.01)
    assert report["protect/kernel/rank"] == ROWS
    assert report["protect/state_bytes"] == pytest.approx(4 * optax.tree.size(state), rel=0.1)
    assert str(report).splitlines()[-1].split()[:2] == ["kernel", "0"]


def test_boundary_before_the_first_step_is_ignored():
    tx = TX
    update, state = tx.update(GRAD, sal.consolidate(tx.init(PARAMS)), NEW_PARAMS)
    chex.assert_trees_all_equal(update, GRAD)
    assert sal.report(state)["protect/consolidations"] == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("strength", value) for value in (-1.0, float("nan"), "high")),
        *(("rank", value) for value in (0, -3, 2.5, 10**6)),
        ("detect", "no"),
        ("settings", {"pull": 0}),
        ("anchor_dtype", "float16"),
    ],
)
def test_invalid_argument_raises(name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        sal.protect(**{name: value})


def test_invalid_call_raises():
    tx = TX
    with pytest.raises(ValueError, match="`params`"):
        tx.update(GRAD, tx.init(PARAMS))
    with pytest.raises(ValueError, match="`opt_state`"):
        sal.consolidate(optax.adam(1e-3).init(PARAMS))
    for grads in ([], GRAD, [optax.tree.scale(jnp.nan, GRAD)]):
        with pytest.raises(ValueError, match="`grads`"):
            sal.calibrate(tx, tx.init(PARAMS), PARAMS, grads)


def test_convolution_is_regularized_ten_times_as_much_as_a_matrix():
    def get_kernel_update(shape, strength):
        params, grad, *old = (
            {"kernel": t["kernel"].reshape(shape)} for t in (PARAMS, GRAD, *OLD_GRADS)
        )
        return compute_update(make_protect(strength), old, grad, params, params)["kernel"].ravel()

    np.testing.assert_allclose(
        get_kernel_update((2, 2, 3, 5), 0.001), get_kernel_update((12, 5), 0.01), atol=1e-3
    )


def get_copy_dtypes(tx, params):
    state = jax.eval_shape(tx.init, params)
    return [x.dtype for x in jax.tree.leaves(state) if x.shape == params["kernel"].shape]


@pytest.mark.parametrize(
    ("dtype", "settings", "expected"),
    [
        ("float32", {"detect": False}, ["float32"] * 2),
        ("float16", {}, ["float32"] * 2),
        ("bfloat16", {}, ["bfloat16"] * 2),
        ("bfloat16", {"detect": False}, ["bfloat16"]),
        ("bfloat16", {"detect": False, "anchor_dtype": "float32"}, ["float32"] * 2),
    ],
)
def test_anchor_dtype_defaults_to_bf16_for_bf16_parameters(dtype, settings, expected):
    params = optax.tree.cast(PARAMS, dtype)
    assert get_copy_dtypes(sal.protect(**settings), params) == expected


def test_anchor_without_ema_is_the_parameter_at_the_boundary():
    tx, (params, new_params) = (
        sal.protect(detect=False),
        optax.tree.cast((PARAMS, NEW_PARAMS), "bfloat16"),
    )
    _, state = tx.update(OLD_GRADS[0], tx.init(params), params)
    _, state = tx.update(GRAD, sal.consolidate(state), new_params)
    chex.assert_trees_all_equal(state.consolidated.anchor, new_params)
    with pytest.raises(ValueError, match=r"`detect=False`.*carry_over"):
        sal.protect().update(GRAD, state, new_params)
    carried = sal.carry_over(sal.protect(), new_params, state)
    chex.assert_trees_all_equal(carried.consolidated, state.consolidated)
    chex.assert_trees_all_equal(
        sal.carry_over(tx, new_params, carried).consolidated, state.consolidated
    )
