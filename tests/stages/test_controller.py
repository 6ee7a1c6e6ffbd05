"""Compares s_controlled_lr with a NumPy reference implementation."""

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

import sal_optax as sal

NOISE = np.diff(np.random.default_rng(2).normal(size=(401, 8)), axis=0)  # No net displacement.
STEP = np.arange(400)[:, None]
UPDATES = np.float32(NOISE + 12 * ((STEP >= 170) & (STEP < 200)) + 0.8 * (STEP >= 330))


def compute_reference_rates(updates, window=20, min_rate=0.01, crash_threshold=-2.0):
    late = early = norm(updates[0])
    r, z, k, halfway, trace = 1.0, 0.0, 0, 1.0, []
    for t, u in enumerate(np.float64(updates), 1):
        n = norm(u)
        late = (late + n) / 2
        score = max(1 - late / early, -10)
        early += max(0.05, 1 / t) * (n - early)
        z, k = z + u / n, k + 1
        q = 1 + z @ z
        if k == window:
            halfway = q
        if k == 2 * window:
            r = np.clip(r * np.clip(q / (1.7 * halfway), 0.5, 4), min_rate, 1)
            z, k = 0.0, 0
        if score < crash_threshold:
            r, z, k = 1.0, 0.0, 0
        trace.append((score, r))
    return np.array(trace).T


def get_multipliers(run_stage, updates, **options):
    _, history, _ = run_stage(sal.s_controlled_lr, updates, **options)
    return history["s_controlled_lr/rate_multiplier"]


@pytest.mark.parametrize(
    "options", [{}, {"window": 7}, {"min_rate": 0.4}, {"crash_threshold": -8.0}], ids=str
)
def test_annealing_matches_numpy(run_stage, options):
    outputs, history, _ = run_stage(sal.s_controlled_lr, UPDATES, boost=1.0, **options)
    score, rate = compute_reference_rates(UPDATES, **options)
    assert_allclose(history["s_controlled_lr/convergence"], score, atol=1e-4)
    assert_allclose(outputs, UPDATES * rate[:, None], rtol=1e-3)
    assert not options or not np.allclose(rate, compute_reference_rates(UPDATES)[1])


def test_published_rule_matches_numpy(run_stage):
    sizes, expected = [], []
    for u in np.float64(UPDATES[:200]):
        score = 1 - np.mean(sizes[-10:]) / np.mean(sizes[-20:-10]) if len(sizes) >= 20 else 1
        expected.append(max(score, 0.01))
        sizes.append(expected[-1] * norm(u))
    assert_allclose(
        get_multipliers(run_stage, UPDATES[:200], rule="published"), expected, atol=1e-3
    )


@pytest.mark.parametrize("boost", [2.0, 3.0])
def test_boost_lasts_one_window_after_crash(run_stage, boost):
    score, rate = compute_reference_rates(UPDATES)
    crashes = np.flatnonzero(score < -2)
    rate[crashes[0] + 1 : crashes[-1] + 21] *= boost
    assert_allclose(get_multipliers(run_stage, UPDATES, boost=boost), rate, rtol=1e-3)


def test_outlier_is_clipped_and_not_boosted(run_stage):
    updates = np.float32(NOISE * np.where(STEP == 100, 1e6, 1))
    _, history, _ = run_stage(sal.s_controlled_lr, updates)
    assert history["s_controlled_lr/convergence"].min() == -10
    assert history["s_controlled_lr/rate_multiplier"].max() == 1


def test_diverging_oscillation_is_not_boosted(run_stage):
    updates = np.float32(
        np.ones(8) * (-1.0) ** STEP * 2.0 ** np.clip(STEP - 50, 0, 29) * (STEP < 80)
    )
    assert get_multipliers(run_stage, updates).max() == 1


def test_zero_updates_are_skipped(run_stage):
    interleaved = np.stack([np.zeros_like(UPDATES), UPDATES], axis=1).reshape(800, 8)
    expected = get_multipliers(run_stage, UPDATES)
    assert_array_equal(get_multipliers(run_stage, interleaved)[1::2], expected)
