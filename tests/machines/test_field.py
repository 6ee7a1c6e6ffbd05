import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import sal_optax as sal
from sal_optax.bench.scenarios.speed.numpy_baselines import LoopField

FIELD = sal.EmergenceField(64, history_length=20)
DIGITS, LABELS = load_digits(return_X_y=True)
seeds = st.integers(0, 2**31)


def sample_noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def fill_history(patterns=DIGITS[:30], field=FIELD):
    return field.observe_batch(field.init(), patterns)[0]


def measure_batch(field, state, patterns):
    return jax.vmap(field.measure, (None, 0))(state, patterns)


def stack_scores(reading):
    return np.stack(reading[:3], axis=-1)


@pytest.mark.parametrize(
    ("dimensions", "length", "min_coherence", "min_novelty"),
    [(3, 3, 0.6, 0.4), (21, 7, 0.85, 0.4), (64, 20, 0.6, 0.4), (203, 40, 0.6, 0.1)],
)
def test_readings_match_numpy(dimensions, length, min_coherence, min_novelty):
    field = sal.EmergenceField(dimensions, length, min_coherence, min_novelty)
    white_noise = sample_noise(0, 90, dimensions)
    patterns = np.where(
        np.arange(90)[:, None] % 3 == 0, white_noise.cumsum(axis=1), white_noise + white_noise[1]
    )
    patterns[50:56] = patterns[44:50]
    _, readings = field.observe_batch(field.init(), patterns)
    reference = LoopField(field)
    expected = np.array([reference.observe(pattern) for pattern in patterns.astype(float)])
    np.testing.assert_allclose(
        stack_scores(readings), expected, atol=0.02 if dimensions == 3 else 2e-4
    )
    coherence, novelty, resonance = stack_scores(readings).T
    np.testing.assert_allclose(readings.intensity, coherence * novelty * (1 + resonance) / 2, 1e-5)
    is_emergent = (coherence >= min_coherence) & (novelty >= min_novelty) & (resonance >= 0.5)
    np.testing.assert_array_equal(readings.emergent, is_emergent)
    with_defaults = FIELD.detect_emergence(coherence, novelty, resonance)
    assert (with_defaults == is_emergent).all() == ((min_coherence, min_novelty) == (0.6, 0.4))


def test_low_variance_history_matches_numpy():
    patterns = 100 + sample_noise(1, 30, 64) * 0.1
    reference = LoopField(FIELD)
    expected = [reference.observe(pattern) for pattern in patterns.astype(float)]
    readings = FIELD.observe_batch(FIELD.init(), patterns)[1]
    np.testing.assert_allclose(stack_scores(readings), expected, atol=2e-3)


def test_measure_observe_and_observe_batch_agree():
    state, history = FIELD.init(), []
    for pattern in DIGITS[:30]:
        measured = FIELD.measure(state, pattern)
        state, reading = FIELD.observe(state, pattern)
        chex.assert_trees_all_close(measured, reading, atol=1e-6)
        history.append(reading)
    stacked = jax.tree.map(lambda *column: np.stack(column), *history)
    batch = FIELD.observe_batch(FIELD.init(), DIGITS[:30])
    chex.assert_trees_all_close(batch, (state, stacked), atol=1e-5)


def test_scores_separate_digit_classes():
    field = sal.EmergenceField(64)
    state = fill_history(DIGITS[LABELS == 0][:100], field)
    same, other, random = (
        measure_batch(field, state, patterns[-70:])
        for patterns in (DIGITS[LABELS == 0], DIGITS[LABELS != 0], sample_noise(2, 70, 64))
    )
    is_positive = np.arange(140) < 70
    assert roc_auc_score(is_positive, np.r_[same.coherence, random.coherence]) > 0.99
    assert roc_auc_score(is_positive, np.r_[other.novelty, same.novelty]) > 0.95
    assert roc_auc_score(is_positive, np.r_[same.resonance, other.resonance]) > 0.95
    assert same.emergent.any()


@pytest.mark.parametrize("dimensions", [64, 512, 4096])
def test_noise_is_rarely_emergent(dimensions):
    field, rng = sal.EmergenceField(dimensions), np.random.default_rng(3)
    for patterns in (rng.normal(size=(500, dimensions)), rng.uniform(size=(500, dimensions))):
        assert field.observe_batch(field.init(), patterns)[1].emergent.mean() < 0.01


@given(st.integers(0, 19), st.integers(-30, 30))
def test_duplicate_is_never_emergent(age, exponent):
    field = dataclasses.replace(FIELD, coherence_threshold=0, novelty_threshold=0)
    readings = field.measure(fill_history(), DIGITS[29 - age] * 1.7 * 10.0**exponent)
    assert readings.novelty == 0
    assert not readings.emergent


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 0.3, 1e20, 2e37])
def test_readings_are_scale_invariant(scale):
    scaled = FIELD.observe_batch(FIELD.init(), DIGITS[:30] * scale)
    chex.assert_trees_all_close(scaled, FIELD.observe_batch(FIELD.init(), DIGITS[:30]), atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0.0])
@pytest.mark.parametrize("empty", [True, False])
def test_zero_or_nonfinite_pattern_is_ignored(value, empty):
    state = FIELD.init() if empty else fill_history()
    pattern = np.where(np.arange(64) == 5, value, DIGITS[40] * (value != 0))
    new_state, readings = FIELD.observe(state, pattern)
    chex.assert_trees_all_equal(new_state, state)
    assert not any(readings)


def test_constant_pattern_contributes_no_coherence():
    state, readings = FIELD.observe(FIELD.init(), np.full(64, 0.1))
    assert readings.valid
    assert readings.coherence == 0
    pattern = 3 + sample_noise(4, 64)
    assert FIELD.measure(state, pattern).coherence == FIELD.measure(FIELD.init(), pattern).coherence


@pytest.mark.parametrize("jitter", [0, 1e-3])
@pytest.mark.parametrize("distinct", [1, 10])
def test_duplicates_do_not_inflate_novelty(distinct, jitter):
    zeros = DIGITS[LABELS == 0]
    history = zeros[np.arange(30) % distinct] + jitter * sample_noise(5, 30, 64) * (distinct > 1)
    assert np.median(measure_batch(FIELD, fill_history(history), zeros[-70:]).novelty) < 0.6


def test_short_history_has_no_emergent_pattern():
    readings = FIELD.observe_batch(FIELD.init(), sample_noise(6, 30, 64).cumsum(axis=1))[1]
    assert readings.novelty[0] == 1
    assert not readings.resonance[:3].any()
    assert not readings.emergent[:3].any()
    assert readings.emergent[3:].any()


@given(seeds, st.floats(0, 1))
def test_scores_are_in_unit_interval(seed, density):
    patterns = np.round(sample_noise(seed, 30, 64)) * (
        np.abs(sample_noise(seed + 1, 30, 64)) < density**3
    )
    state, readings = FIELD.observe_batch(FIELD.init(), patterns)
    chex.assert_tree_all_finite(state)
    assert ((np.stack(readings) >= 0) & (np.stack(readings) <= 1)).all()


def test_gradients_are_finite():
    gradient = jax.jit(jax.grad(lambda x, state: FIELD.measure(state, x).intensity))
    for pattern in (np.zeros(64), np.ones(64), DIGITS[29], DIGITS[40]):
        chex.assert_tree_all_finite([gradient(pattern, s) for s in (FIELD.init(), fill_history())])
    assert gradient(DIGITS[40], fill_history()).any()


def test_pytree_matches_concatenated_leaves():
    tree = {
        "a": DIGITS[:30, :48].reshape(30, 6, 8).astype(jnp.bfloat16),
        "b": (None, DIGITS[:30, 48].astype(np.uint8), np.zeros((30, 0)), DIGITS[:30, 49:]),
    }
    chex.assert_trees_all_close(fill_history(tree), fill_history(), atol=1e-6)


def test_detect_emergence():
    assert FIELD.detect_emergence(0.72, 0.45)
    assert FIELD.detect_emergence(0.6, 0.4, 0.5)
    for scores in [(0.5, 0.45), (0.72, 0.3), (0.72, 0.45, 0.4), (np.nan, 0.5)]:
        assert not FIELD.detect_emergence(*scores)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dimensions", 2),
        ("dimensions", 64.0),
        ("history_length", 2),
        ("history_length", 10**6),
        ("coherence_threshold", 1.5),
        ("novelty_threshold", np.nan),
    ],
)
def test_invalid_setting_raises(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        sal.EmergenceField(**{name: value})


STRUCTURED_FIELD = sal.EmergenceField.like(
    {"a": np.ones((4, 8)), "b": np.ones(32)}, history_length=20
)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        (FIELD.observe, np.ones(63), "dimensions=64 .* got 63"),
        (FIELD.measure, np.ones((2, 64)), "observe_batch"),
        (FIELD.observe, {"a": np.ones(64, complex)}, r"pattern\['a'\]. must have a real"),
        (FIELD.observe_batch, {"a": np.ones((2, 32)), "b": np.ones((3, 32))}, r"\['b'\]: \(3,\)"),
        (FIELD.observe_batch, 1.0, "equal first axis"),
        (
            STRUCTURED_FIELD.observe,
            {"a": np.ones((4, 8)), "c": np.ones(32)},
            "`pattern` .* structure",
        ),
        (
            STRUCTURED_FIELD.observe,
            {"a": np.ones((8, 4)), "b": np.ones(32)},
            r"pattern\['a'\].* \(4, 8\)",
        ),
        (sal.EmergenceField(64).observe, np.ones(64), "`state` .* history_length=100"),
    ],
)
def test_invalid_pattern_raises_at_trace_time(method, argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(method, FIELD.init(), argument)


def test_like_accepts_matching_shapes():
    tree = {"a": DIGITS[:30, :32].reshape(30, 4, 8), "b": DIGITS[:30, 32:]}
    chex.assert_trees_all_close(fill_history(tree, STRUCTURED_FIELD), fill_history(), atol=1e-6)
