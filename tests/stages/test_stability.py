"""Compares stability_score and soft_protect with NumPy reference implementations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

import sal_optax as sal

DEFAULT_SETTINGS = {
    "score": "relative",
    "history_length": 50,
    "protected_threshold": 0.7,
    "volatile_threshold": 0.3,
}


def compute_moving_average(values, length):
    means = [0.0]
    for t, value in enumerate(values, 1):
        means.append(means[-1] + max(1 / length, 1 / t) * (value - means[-1]))
    return np.array(means[1:])


def compute_change_norms(weights):
    return np.r_[0, norm(np.diff(np.float64(weights), axis=0), axis=1)]


def compute_raw_score(g, w):
    return 1 / (1 + compute_change_norms(w) * norm(g, axis=1))


def compute_relative_score(g, change, length):
    product = (change * norm(g, axis=1))[1:]
    return np.r_[1, 1 / (1 + product / np.exp(compute_moving_average(np.log(product), length)))]


def compute_analyzer_signals(g, w, length):
    sizes, directions = norm(np.float64(w), axis=1), g / norm(g, axis=1, keepdims=True)
    mean = compute_moving_average(sizes, length)
    std = np.sqrt(np.maximum(compute_moving_average(sizes**2, length) - mean**2, 0))
    cosine = np.r_[
        0, compute_moving_average(np.sum(directions[1:] * directions[:-1], axis=1), length)
    ]
    change = np.r_[0, compute_moving_average(compute_change_norms(w)[1:], length)]
    return {
        "low_variance": 1 / (1 + (std / (0.01 * mean)) ** 2),
        "consistency": (1 + cosine) / 2,
        "small_change": 1 / (1 + (change / (0.002 * mean)) ** 2),
    }


def compute_threshold(grads, base, adaptation, length):
    norms = np.array([norm(np.float64(g), axis=1) for g in grads.values()])
    mean, square = (compute_moving_average(np.mean(norms**k, axis=0), length) for k in (1, 2))
    return np.clip(base + adaptation * np.sqrt(square - mean**2) / mean, 0.1, 0.9)


@pytest.mark.parametrize(
    ("score", "length", "high", "low"), [("relative", 50, 0.7, 0.3), ("raw", 7, 0.99, 0.05)]
)
def test_stability_score_matches_numpy(run_stage, trajectory, score, length, high, low):
    grads, params = trajectory
    settings = dict(zip(DEFAULT_SETTINGS, (score, length, high, low), strict=True))
    updates, history, _ = run_stage(sal.stability_score, grads, params, **settings)
    spectrum = np.zeros((3, 60))
    for name, g in grads.items():
        w = params[name]
        signals = compute_analyzer_signals(g, w, length)
        analyzer_score = np.mean(list(signals.values()), axis=0)
        s = (
            compute_raw_score(g, w)
            if score == "raw"
            else compute_relative_score(g, compute_change_norms(w), length)
        )
        for metric, values in (
            signals | {"analyzer_score": analyzer_score, "stability": s}
        ).items():
            assert_allclose(history[f"stability_score/{name}/{metric}"], values, atol=1e-4)
        assert_array_equal(updates[name], g)
        masks = np.array(
            [
                analyzer_score > high,
                (low <= analyzer_score) & (analyzer_score <= high),
                analyzer_score < low,
            ]
        )
        masks[:, 0] = False, True, False
        spectrum += 100 * g.shape[1] / 20 * masks
    assert spectrum[:, 1:].max(axis=1).all(), "the trajectory must cover all three categories"
    for category, percentage in zip(("protected", "neutral", "volatile"), spectrum, strict=True):
        assert_allclose(history[f"stability_score/{category}_percent"], percentage, atol=1e-4)


@pytest.mark.parametrize(("base", "adaptation", "length"), [(0.5, 0.1, 100), (0.2, 1.0, 5)])
def test_published_soft_protect_matches_numpy(run_stage, trajectory, base, adaptation, length):
    grads, params = trajectory
    settings = {"threshold": base, "threshold_adaptation": adaptation, "history_length": length}
    updates, history, _ = run_stage(sal.soft_protect, grads, params, score="raw", **settings)
    threshold = compute_threshold(grads, base, adaptation, length)
    assert_allclose(history["soft_protect/threshold"], threshold, atol=1e-5)
    for name, g in grads.items():
        s = compute_raw_score(g, params[name])
        mask = (s > threshold) & (np.arange(60) > 0)
        assert_array_equal(history[f"soft_protect/{name}/protected"], mask)
        assert_allclose(updates[name], g * (1 - mask * s)[:, None], atol=1e-5)
        rate = history[f"soft_protect/{name}/protection_rate"]
        assert_allclose(rate, compute_moving_average(mask * s, length), atol=1e-5)


@pytest.mark.parametrize("soft", [True, False])
def test_relative_score_matches_numpy_in_closed_loop(run_stage, trajectory, soft):
    g = np.float64(trajectory[0]["b"])
    sizes, threshold = norm(g, axis=1), compute_threshold({"b": g}, 0.5, 0.1, 100)
    factors, unscaled_changes = [1.0], [0.0]
    for t in range(1, 60):  # With SGD at learning rate 1, the unscaled change is the gradient.
        unscaled_changes.append(sizes[t - 1] if factors[-1] else sizes[t])
        s = compute_relative_score(g[: t + 1], np.array(unscaled_changes), 100)[-1]
        factors.append(soft * (1 - s) if s > threshold[t] else 1.0)
    expected = g * np.array(factors)[:, None]
    weights = expected - np.cumsum(expected, axis=0)
    updates, _, _ = run_stage(sal.soft_protect, g, weights, soft_protection=soft)
    assert 10 < np.sum(np.array(factors) < 1) < 50
    assert_allclose(updates, expected, atol=1e-3)


@pytest.mark.parametrize(("high", "low"), [(0.7, 0.3), (0.995, 0.01)])
def test_analyzer_scales_updates_by_category(run_stage, trajectory, high, low):
    settings = {"score": "analyzer", "protected_threshold": high, "volatile_threshold": low}
    _, history, _ = run_stage(sal.soft_protect, *trajectory, **settings)
    s, factor = (
        np.concatenate([history[f"soft_protect/{name}/{metric}"][1:] for name in "ab"])
        for metric in ("stability", "factor")
    )
    assert_allclose(factor, np.select([s > high, s >= low], [1 - s, 1 - s / 2], 1), atol=1e-6)
    assert np.any(s > 0.7) and np.any(s < 0.3) and np.any((s > 0.3) & (s < 0.7))


@functools.partial(jax.jit, static_argnames=("score", "soft"))
def train_with_sgd(gradients, learning_rate, momentum, warmup_steps, *, score, soft):
    optimizer = optax.sgd(lambda step: learning_rate * (step >= warmup_steps), momentum)
    tx = optax.chain(sal.soft_protect(soft_protection=soft, score=score), optimizer)

    def step(carry, gradient):
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (carry[0] + updates, state), sal.report(state)["soft_protect/params/factor"]

    return jax.lax.scan(step, (jnp.ones(4), tx.init(jnp.ones(4))), gradients)[1]


def get_factors(gradients, learning_rate, momentum=0.0, warmup_steps=0, **settings):
    return np.asarray(train_with_sgd(gradients, learning_rate, momentum, warmup_steps, **settings))


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("score", ["relative", "raw", "analyzer"])
def test_frozen_tensor_unfreezes_when_gradient_grows(score, momentum):
    scales = np.r_[np.geomspace(1e-3, 1e-5, 40), np.full(10, 100.0)]
    factors = get_factors(np.outer(scales, np.ones(4)), 0.01, momentum, score=score, soft=False)
    assert not factors[20:40].any()
    assert factors[-5:].all()


@pytest.mark.parametrize("score", ["relative", "raw", "analyzer"])
def test_warmup_from_zero_freezes_nothing(score):
    assert get_factors(np.ones((50, 4)), 0.1, warmup_steps=5, score=score, soft=False)[:6].all()


def test_single_outlier_does_not_increase_protection():
    gradients = np.random.default_rng(0).normal(size=(300, 4))
    with_outlier = gradients * np.where(np.arange(300) == 150, 1e4, 1)[:, None]
    expected, actual = (
        get_factors(each, 1e-3, score="relative", soft=True)[152:].mean()
        for each in (gradients, with_outlier)
    )
    assert actual > expected - 0.1


@given(exponent=st.floats(-12, 12))
def test_scores_are_invariant_to_loss_scale(run_stage, trajectory, exponent):
    def compute_scores(scale):
        grads, params = trajectory
        grads = {name: gradient * np.float32(scale) for name, gradient in grads.items()}
        _, history, _ = run_stage(sal.stability_score, grads, params, **DEFAULT_SETTINGS)
        return [history[f"stability_score/b/{key}"] for key in ("stability", "analyzer_score")]

    assert_allclose(compute_scores(10.0**exponent), compute_scores(1.0), atol=1e-4)
