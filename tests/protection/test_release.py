"""Detected tasks are released when their data returns or they block a longer task."""

import chex
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import sal_optax as sal
from sal_optax import plots

WIDTH, CHUNK, BATCH_SIZE = 16, 100, 64
TEACHER = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype("f4") / 4
# Each domain scales the inputs and adds to the teacher. Domain 0 is the clean one.
SCALES = np.exp(np.random.default_rng(1).uniform(-1.5, 0.5, (4, WIDTH))).astype("f4")
OFFSETS = np.random.default_rng(2).normal(size=(4, WIDTH, WIDTH)).astype("f4") / 4
OFFSETS[0] = 0
TX = optax.chain(sal.protect(), optax.adam(3e-3))


def make_params():
    rng = np.random.default_rng(3)
    kernels = rng.normal(size=(2, WIDTH, WIDTH)).astype("f4") / 4
    return {"body": {"kernel": jnp.array(kernels[0])}, "head": {"kernel": jnp.array(kernels[1])}}


def compute_loss(params, key, domain, size=BATCH_SIZE):
    inputs, noise = jax.random.normal(key, (2, size, WIDTH))
    inputs *= jnp.asarray(SCALES)[domain]
    targets = inputs @ (TEACHER + jnp.asarray(OFFSETS)[domain]) + 0.1 * noise
    return jnp.mean((inputs @ params["body"]["kernel"] @ params["head"]["kernel"] - targets) ** 2)


@jax.jit
def train_chunk(params, opt_state, key, domain, body_scale):
    def train_step(carry, key):
        grads = jax.grad(compute_loss)(carry[0], key, domain)
        grads["body"] = optax.tree.scale(body_scale, grads["body"])
        updates, opt_state = TX.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), opt_state), sal.report(opt_state)

    return jax.lax.scan(train_step, (params, opt_state), jax.random.split(key, CHUNK))


def train_phases(phases, carry=None, body_scale=1.0):
    """Each phase is a domain and its number of steps. Returns the carry and all reports."""
    carry, reports = carry or (make_params(), TX.init(make_params())), []
    for domain, step_count in phases:
        for _ in range(step_count // CHUNK):
            key = jax.random.key(int(sal.report(carry[1])["protect/regime_steps"]) + len(reports))
            carry, report = train_chunk(*carry, key, domain, body_scale)
            reports.append(report)
    return carry, jax.tree.map(lambda *x: np.concatenate(x), *reports)


def count_tasks(carry):
    """Each task adds 1 to the mean of H's diagonal."""
    return float(carry[1][0].consolidated.input_diagonal["body/kernel"].mean())


def get_excess_loss(carry, domain):
    return float(compute_loss(carry[0], jax.random.key(9), domain, 4096)) / 0.01 - 1


@pytest.mark.parametrize(
    "phases",
    [
        [(0, 1500), (1, 300), (0, 1500)],
        [(0, 300), (1, 300), (0, 2500)],
        [(0, 1500), (1, 200), (2, 200), (0, 1500)],
        [(0, 1000), (1, 200), (0, 400), (2, 200), (0, 1500)],
        [(1, 400), (0, 4000)],
    ],
    ids=["late", "early", "two in a row", "repeated", "at the start"],
)
def test_burst_leaves_no_protection(phases):
    carry, reports = train_phases(phases)
    assert reports["protect/detections"][-1] > 0
    assert reports["protect/releases"][-1] > 0
    assert count_tasks(carry) == 0
    assert reports["protect/capacity"][-1] == pytest.approx(1)
    assert get_excess_loss(carry, 0) < 0.1


def test_return_after_an_equally_long_task_keeps_only_that_task():
    carry, _ = train_phases([(0, 1000), (1, 1000), (0, 1000)])
    diagonal = carry[1][0].consolidated.input_diagonal["body/kernel"].ravel()
    assert count_tasks(carry) == pytest.approx(1)
    errors = np.abs(np.log(diagonal / (SCALES**2 / np.mean(SCALES**2, 1, keepdims=True)))).mean(1)
    assert errors[1] < errors[0] / 2


def test_equally_long_tasks_are_never_released():
    _, reports = train_phases([(domain, 1000) for domain in range(4)])
    assert (reports["protect/detections"][-1], reports["protect/releases"][-1]) == (3, 0)


@pytest.mark.parametrize(
    "phases", [[(0, 3000)], [(0, 1000), (2, 200), (0, 1000)], [(2, 400), (0, 4000)]]
)
def test_given_boundary_is_never_released(phases):
    (params, opt_state), _ = train_phases([(1, 400)])
    carry, _ = train_phases([(phases[0][0], CHUNK)], (params, sal.consolidate(opt_state)))
    given = carry[1][0].consolidated
    carry, _ = train_phases(phases, carry)
    final = carry[1][0].consolidated
    for name, factor in given.input_factor.items():
        assert (final.input_diagonal[name] >= 0.97 * given.input_diagonal[name]).all()
        if count_tasks(carry) < 1.001:
            old, new = factor[:, 0], final.input_factor[name][:, 0]
            np.testing.assert_allclose(new @ new.T, old @ old.T, atol=1e-3)


def test_release_survives_carry_over():
    (params, opt_state), _ = train_phases([(2, 600), (0, 1500), (1, 300)])
    migrated = sal.carry_over(TX, params, opt_state)
    chex.assert_trees_all_equal(migrated[0].history, opt_state[0].history)
    carry, _ = train_phases([(0, 300)], (params, migrated))
    expected, _ = train_phases([(0, 300)], (params, opt_state))
    assert count_tasks(carry) == count_tasks(expected) <= 1.001


def test_unfreezing_is_no_boundary():
    carry, _ = train_phases([(0, 500)], body_scale=0.0)
    carry, reports = train_phases([(0, 1000), (1, 300)], carry)
    assert np.flatnonzero(np.diff(reports["protect/detections"])).min() > 1000


def test_reported_effects_match_their_definitions():
    tx, params = sal.protect(detect=False), {"kernel": jnp.asarray(TEACHER)}
    grads = {"kernel": jnp.asarray(SCALES[0, :, None] * OFFSETS[1])}
    update = jax.jit(tx.update)
    state = sal.consolidate(update(grads, tx.init(params), params)[1])
    assert sal.report(state)["protect/removed_fraction"] == 0
    damped, state = update(grads, state, params)
    moved = {"kernel": params["kernel"] + OFFSETS[2]}
    for _ in range(64):
        penalized, state = update(grads, state, moved)
    penalty = optax.tree.sub(penalized, damped)
    coefficient = state.cache.projections[0].penalty_coefficient[0]
    norm, report = optax.tree.norm, sal.report(state)
    expected = {
        "drift": norm(penalty) / coefficient / norm(params),
        "removed_fraction": 1 - norm(damped) / norm(grads),
        "penalty_ratio": norm(penalty) / norm(damped),
    }
    chex.assert_trees_all_close({x: report[f"protect/{x}"] for x in expected}, expected, rtol=1e-3)


def test_protection_trace_marks_each_boundary_and_release():
    _, reports = train_phases([(0, 1500), (1, 300), (0, 300)])
    ax = plots.protection_trace(reports)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), reports["protect/drift"])
    boundaries, releases = ([x[0, 0] for x in lines.get_segments()] for lines in ax.collections)
    assert len(boundaries) == len(releases) == 1
    assert 1500 < boundaries[0] < 1800 < releases[0]
    plt.close(ax.figure)
