import dataclasses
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
from sal_optax import PulseFate
from sal_optax.bench.scenarios.speed.numpy_baselines import (
    LoopPulse,
    normalize_vector,
    step_cascade,
)

CASCADE = sal.PulseCascade(max_pulses=12, max_generations=4)
NON_DEFAULT = sal.PulseCascade(12, 4, 0.5, 0.85, 0.4, survivors=3, step_size=0.1, adapt=False)
SEEDS = range(20)
KEY = jax.random.key(0)
ROOT, TARGET = np.random.default_rng(0).standard_normal((2, 16), np.float32)


def measure_similarity(x, target=TARGET):
    return (1 + optax.cosine_similarity(x, target)) / 2, 1.0, 1.0


def add_noise(key, x):
    return x + 0.3 * jax.random.normal(key, x.shape)


def measure_multimodal(x):
    """Returns a fitness from 0 to 1, or NaN for about 10% of the pulses."""
    return jnp.where(jnp.sin(50 * x[1]) > 0.95, jnp.nan, (1 + jnp.sin(5 * x[0])) / 2), 1.0, 1.0


@functools.partial(jax.jit, static_argnums=(2, 3))
def run_search(cascade, key, evolve_fn=add_noise, measure_fn=measure_multimodal):
    return cascade.run(cascade.initiate(ROOT), key, evolve_fn, measure_fn, 8)


@pytest.mark.parametrize(
    "cascade",
    [
        CASCADE,
        sal.PulseCascade(1),
        sal.PulseCascade(5, 0, survivors=9),
        sal.PulseCascade(7, 3, 0.1, 1.0, 0.0, survivors=4, adapt=False),
    ],
)
@given(seed=st.integers(0, 2**31 - 1))
def test_invariants(cascade, seed):
    state, info = jax.device_get(run_search(cascade, jax.random.key(seed)))
    assert info.alive.max() <= cascade.max_pulses
    assert max(info.generations.max(), state.generations.max()) <= cascade.max_generations
    assert (info.best_fitness == np.maximum.accumulate(info.fitness.max(axis=1))).all()
    assert (info.measured[1:] == info.alive[:-1]).all()
    removed_count = info.merges + info.expiries + info.pruned + info.deaths
    assert (info.alive == info.measured - removed_count + info.births).all()

    best = cascade.emerge(state)
    assert best.measured == (info.deaths < info.measured).any()
    if best.measured:
        np.testing.assert_allclose(measure_multimodal(best.embedding)[0], best.fitness, atol=1e-5)
        assert ((info.ids == best.id) & (info.fitness == best.fitness)).any()

    for step in range(1, 8):
        ids = info.ids[step][info.ids[step] >= 0]
        assert len(set(ids)) == len(ids) == info.measured[step]
        is_child = info.ids[step] > info.ids[:step].max()
        split = info.ids[step - 1][info.fates[step - 1] == PulseFate.SPLIT]
        assert set(info.parents[step][is_child]) == set(split)
        leaders = np.isin(info.fates[step], [PulseFate.SPLIT, PulseFate.SURVIVED])
        merged = info.fates[step] == PulseFate.MERGED
        assert (merged == np.isin(info.merged_into[step], info.ids[step][leaders])).all()


def sample_population(seed):
    """Returns 12 embeddings in three clusters, and their generations."""
    rng = np.random.default_rng(seed)
    centers = rng.standard_normal((3, 16))[rng.integers(3, size=12)]
    embeddings = (centers + 0.4 * rng.standard_normal((12, 16))) * rng.uniform(1, 9, (12, 1))
    return np.float32(embeddings), rng.integers(5, size=12, dtype=np.int32)


def run_reference_step(cascade, seed):
    pulses = [LoopPulse(*pulse) for pulse in zip(*sample_population(seed), strict=True)]
    return step_cascade(cascade, pulses, np.random.default_rng(seed), measure_similarity)


@pytest.mark.parametrize("name", [name for name in vars(NON_DEFAULT) if name != "adapt"])
def test_reference_step_depends_on_each_setting(name):
    """Ensures that the next test detects a setting that the cascade ignores."""

    def get_embeddings(cascade, seed):
        return [pulse.embedding.tolist() for pulse in run_reference_step(cascade, seed)]

    changed = dataclasses.replace(NON_DEFAULT, **{name: getattr(sal.PulseCascade(), name)})
    assert any(get_embeddings(changed, i) != get_embeddings(NON_DEFAULT, i) for i in SEEDS)


@pytest.mark.parametrize("seed", SEEDS)
def test_step_without_adaptation_matches_numpy(seed):
    embeddings, generations = sample_population(seed)
    state = NON_DEFAULT.initiate(ROOT)._replace(
        embeddings=embeddings, alive=np.ones(12, bool), generations=generations
    )
    state, _ = NON_DEFAULT.step(state, KEY, None, measure_similarity)
    expected = run_reference_step(NON_DEFAULT, seed)

    state = jax.device_get(state)
    assert sorted(state.generations[state.alive]) == sorted(p.generation for p in expected)
    for slot in np.flatnonzero(state.alive):
        pulse, parent = state.embeddings[[slot, state.families[slot]]]
        if state.families[slot] == slot:
            np.testing.assert_allclose(pulse, expected[slot].embedding, atol=1e-4)
        else:
            np.testing.assert_allclose(np.linalg.norm(pulse), np.linalg.norm(parent), 1e-5)
            np.testing.assert_allclose(
                normalize_vector(pulse) @ normalize_vector(parent), 1 / np.hypot(1, 0.1), 1e-5
            )


def test_newton_step_matches_numpy():
    target = ROOT + 0.5 * TARGET
    measure = functools.partial(measure_similarity, target=target)
    family, _ = CASCADE.step(CASCADE.initiate(ROOT), KEY, None, measure)
    stepped, info = CASCADE.step(family, KEY, None, measure)
    parent, *children = map(normalize_vector, np.asarray(family.embeddings, float))
    gains, distances = (
        np.asarray(info.fitness[1:] - info.fitness[0]),
        1 - np.array(children) @ parent,
    )
    tangents = children - np.outer(1 - distances, parent)
    curvature = -gains.sum() / distances.sum()
    ascent_direction = normalize_vector((gains + curvature * distances) @ tangents)
    slope = np.linalg.lstsq(tangents @ ascent_direction[:, None], gains + curvature * distances)[0][
        0
    ]
    expected = normalize_vector(curvature * parent + slope * ascent_direction) * np.linalg.norm(
        ROOT
    )
    np.testing.assert_allclose(stepped.embeddings[0], expected, atol=1e-4)
    assert measure(expected)[0] > info.fitness.max()


def test_outperforms_random_search_and_hill_climbing():
    cascade = sal.PulseCascade()

    def compare_methods(key):
        directions = jax.random.normal(key, (297, 100))
        directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)
        targets, root, perturbations = directions[:8], directions[8], directions[9:]

        def value(x):
            return jnp.max(targets @ x) / jnp.linalg.norm(x)

        def hill_climbing_step(x, perturbation):
            moved = x + 0.2 * jnp.linalg.norm(x) * perturbation
            return jnp.where(value(moved) > value(x), moved, x), None

        _, info = cascade.run(cascade.initiate(root), key, None, lambda x: (value(x), 1, 1), 10)
        hill_climbing_value = value(jax.lax.scan(hill_climbing_step, root, perturbations)[0])
        return (
            info.best_fitness[-1],
            jnp.max(targets @ perturbations.T),
            hill_climbing_value,
            info.measured.sum(),
        )

    cascade_values, random_values, hill_climbing_value, measured = jax.jit(
        jax.vmap(compare_methods)
    )(jax.random.split(KEY, 20))
    assert (measured == 289).all()
    assert (cascade_values > random_values).all()
    assert (cascade_values > hill_climbing_value).mean() >= 0.9


def test_emerge_returns_root_until_first_split():
    state = CASCADE.initiate(ROOT)
    assert not CASCADE.emerge(state).measured
    np.testing.assert_array_equal(CASCADE.emerge(state).embedding, ROOT)
    state, _ = CASCADE.step(state, KEY, None, lambda x: (-1.0, 0.5, 0.3))
    np.testing.assert_array_equal(state.embeddings[0], ROOT)
    np.testing.assert_allclose(CASCADE.emerge(state)[1:], [-1, 0.5, 0.3, -0.4, 0, 0, True], 1e-6)


def test_ties_prefer_lower_slot():
    state = CASCADE.initiate(ROOT)
    for key in jax.random.split(KEY, 4):
        state, _ = CASCADE.step(state, key, None, lambda x: (1.0, 1.0, 1.0))
        assert state.ids[0] == state.best.id == 0
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_pulse_dies(value):
    state, _ = CASCADE.step(CASCADE.initiate(ROOT), KEY, None, measure_similarity)
    is_nonfinite = state.embeddings[:, 0] > ROOT[0]
    for evolve, measure in [
        (lambda x: x.at[3].add(jnp.where(x[0] > ROOT[0], value, 0)), lambda x: (1, 1, 1)),
        (None, lambda x: (0, jnp.where(x[0] > ROOT[0], value, 1), 1)),
    ]:
        new_state, info = CASCADE.step(state, KEY, evolve, measure)
        assert is_nonfinite.any()
        np.testing.assert_array_equal(info.fates == PulseFate.DIED, is_nonfinite)
        chex.assert_tree_all_finite((new_state, info))

    new_state, info = CASCADE.step(state, KEY, lambda x: x * value, measure_similarity)
    assert info.alive == 0
    chex.assert_trees_all_equal(new_state.best, state.best)
    chex.assert_tree_all_finite((new_state, info))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_search_is_scale_invariant(scale):
    def measure(x):
        return measure_similarity(x / (scale or 1) + 1e-9)

    state = CASCADE.initiate(ROOT * scale)
    for key in jax.random.split(KEY, 6):
        state, _ = CASCADE.step(state, key, None, measure)
    assert state.best.fitness > 0.9


def test_new_step_size_applies_to_existing_state():
    state, _ = NON_DEFAULT.step(CASCADE.initiate(ROOT), KEY, None, measure_similarity)
    np.testing.assert_allclose(
        normalize_vector(state.embeddings[1]) @ normalize_vector(ROOT), 1 / np.hypot(1, 0.1), 1e-5
    )


def test_run_matches_loop_of_steps():
    state = CASCADE.initiate(ROOT)
    for key in jax.random.split(KEY, 8):
        state, _ = CASCADE.step(state, key, add_noise, measure_similarity)
    chex.assert_trees_all_close(
        run_search(CASCADE, KEY, add_noise, measure_similarity)[0], state, atol=1e-3
    )


def test_evolve_fn_receives_one_key_per_pulse():
    state = CASCADE.initiate(ROOT)._replace(alive=np.ones(12, bool))
    evolve_fns = add_noise, lambda x, key: add_noise(key, x), lambda x, *, key: add_noise(key, x)
    first, *others = (
        CASCADE.step(state, KEY, evolve_fn, measure_similarity)[1].fitness
        for evolve_fn in evolve_fns
    )
    chex.assert_trees_all_equal(first, *others)
    assert len(np.unique(first)) == 12


def test_callback_closure_is_not_cached():
    def measure(x):
        return score, 1, 1

    for score in (0.25, 0.75):
        assert CASCADE.step(CASCADE.initiate(ROOT), KEY, None, measure)[1].best_fitness == score


def test_pytree_embedding_with_field_as_measure_fn():
    root = {"a": jnp.asarray(ROOT, jnp.bfloat16).reshape(4, 4), "b": (None, 2, np.zeros(0))}
    field = sal.EmergenceField.like(root)
    measure = functools.partial(field.measure, field.init())
    state, info = CASCADE.run(CASCADE.initiate(root), KEY, None, measure, 4)
    best = CASCADE.emerge(state)
    chex.assert_trees_all_equal_structs(best.embedding, root)
    assert (best.embedding["a"].dtype, best.embedding["b"][1].dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_allclose(best[1:4], measure(best.embedding)[:3], atol=1e-5)
    assert best.fitness > info.best_fitness[0]


@pytest.mark.parametrize(
    ("evolve", "measure", "message"),
    [
        (lambda x: x[:3], measure_similarity, r"evolve_fn.* shape \(16,\), got \(3,\)"),
        (lambda x: {"x": x}, measure_similarity, "evolve_fn.* structure"),
        (lambda x: None, measure_similarity, "evolve_fn.* structure"),
        (lambda rng, x: x, measure_similarity, "evolve_fn.* named `key`"),
        (3, measure_similarity, "evolve_fn.* function"),
        (None, None, "measure_fn.* function"),
        (None, lambda x: x[0], "measure_fn.* must return"),
        (None, lambda x: (1, 1), "measure_fn.* must return"),
        (None, lambda x: (1, x, 1), r"measure_fn.*novelty.* got \(16,\)"),
        (None, lambda x: (1, 1, 1j), "measure_fn.*resonance.* real"),
    ],
)
def test_invalid_callback_raises_at_trace_time(evolve, measure, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: CASCADE.step(CASCADE.initiate(ROOT), KEY, evolve, measure))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_pulses", 0),
        ("max_generations", -1),
        ("split_threshold", np.nan),
        ("merge_threshold", 1.2),
        ("expire_threshold", "low"),
        ("survivors", 1.5),
        ("step_size", 0),
        ("adapt", "yes"),
    ],
)
def test_invalid_setting_raises(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        sal.PulseCascade(**{name: value})


def test_invalid_root_or_state_raises():
    for root in (1.0, {}, "text"):
        with pytest.raises((TypeError, ValueError), match="`embedding`"):
            CASCADE.initiate(root)
    with pytest.raises(ValueError, match="max_pulses=32"):
        sal.PulseCascade().step(CASCADE.initiate(ROOT), KEY, None, measure_similarity)
    with pytest.raises(TypeError, match="`state`"):
        CASCADE.emerge(run_search(CASCADE, KEY))
