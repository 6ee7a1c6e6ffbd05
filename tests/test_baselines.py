import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from hypothesis import given
from hypothesis import strategies as st

import sal_optax as sal
from sal_optax import baselines


def make_upgd(*args, **settings):
    return baselines.upgd(optax.sgd(0.1), *args, **settings)


BOUNDARY_METHODS = [
    baselines.l2_anchor,
    baselines.online_ewc,
    baselines.mas,
    baselines.synaptic_intelligence,
]
ALL_METHODS = [*BOUNDARY_METHODS, baselines.streaming_ewc, make_upgd]
IMPORTANCE_METHODS = [*BOUNDARY_METHODS[1:], baselines.streaming_ewc]
STEPS, BOUNDARIES = 12, (4, 9)
seeds = st.integers(0, 2**16)
floors = st.sampled_from([None, 0.0, 0.25])


def make_history(seed):
    """Returns random gradients, weights and per-weight importance, one row per step."""
    grads, weights, importances = np.random.default_rng(seed).normal(size=(3, STEPS, 5))
    return np.float32([grads, weights, np.abs(importances)])


def run_history(tx, seed, extra="sensitivity", with_boundaries=True):
    grads, weights, importances = make_history(seed)
    state, outputs = tx.init(weights[0]), []
    for step in range(STEPS):
        if with_boundaries and step in BOUNDARIES:
            state = sal.consolidate(state)
        output, state = tx.update(grads[step], state, weights[step], **{extra: importances[step]})
        outputs.append(output)
    return np.array(outputs)


def compute_reference_updates(seed, strength, update_importance):
    """NumPy reference. `update_importance(old, start, end)` gives the importance after a task."""
    grads, weights, _ = make_history(seed).astype(float)
    importance, start, outputs = 0, 0, []
    for step in range(STEPS):
        if step in BOUNDARIES:
            importance, start = update_importance(importance, start, step), step
        outputs.append(grads[step] + strength * importance * (weights[step] - weights[start]))
    return outputs


def normalize_importance(importance, floor):
    if floor is None:
        return importance
    return floor + (importance / importance.mean() if importance.any() else 0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-4)


@given(seeds)
def test_l2_anchor_formula(seed):
    assert_close(
        run_history(baselines.l2_anchor(0.3), seed),
        compute_reference_updates(seed, 0.3, lambda *_: 1),
    )


@given(seeds, floors)
def test_online_ewc_formula_with_given_fisher(seed, floor):
    fisher = make_history(seed)[2]
    expected = compute_reference_updates(
        seed, 2, lambda old, start, end: 0.5 * old + normalize_importance(fisher[end], floor)
    )
    assert_close(
        run_history(baselines.online_ewc(2, decay=0.5, floor=floor), seed, "fisher"), expected
    )


@given(seeds, st.sampled_from([0, 1]))
def test_online_ewc_formula_with_running_fisher(seed, rate):
    squares = make_history(seed)[0] ** 2

    def importance(old, start, end):
        return old + (squares[end - 1] if rate else squares[start:end].mean(0))

    expected = compute_reference_updates(seed, 2, importance)
    assert_close(run_history(baselines.online_ewc(2, fisher_rate=rate), seed), expected)


@given(seeds, floors)
def test_mas_formula(seed, floor):
    importances = make_history(seed)[2]
    expected = compute_reference_updates(
        seed, 2, lambda old, start, end: old + normalize_importance(importances[end], floor)
    )
    assert_close(run_history(baselines.mas(2, floor=floor), seed), expected)


@given(seeds, floors)
def test_synaptic_intelligence_formula(seed, floor):
    grads, weights, _ = make_history(seed)

    def importance(old, start, end):
        path = -(grads[start:end] * np.diff(weights[start : end + 1], axis=0)).sum(0)
        return old + normalize_importance(
            path.clip(0) / ((weights[end] - weights[start]) ** 2 + 0.3), floor
        )

    tx = baselines.synaptic_intelligence(2, damping=0.3, floor=floor)
    assert_close(run_history(tx, seed), compute_reference_updates(seed, 2, importance))


@given(seeds, floors)
def test_streaming_ewc_formula(seed, floor):
    mean = fisher = 0
    expected = []
    for step, (g, w, _) in enumerate(make_history(seed).transpose(1, 0, 2), 1):
        mean, fisher = 0.8 * mean + 0.2 * w, 0.6 * fisher + 0.4 * g**2
        expected.append(
            g
            + 2
            * normalize_importance(fisher / (1 - 0.6**step), floor)
            * (w - mean / (1 - 0.8**step))
        )
    tx = baselines.streaming_ewc(2, anchor_decay=0.8, fisher_decay=0.6, floor=floor)
    assert_close(run_history(tx, seed, with_boundaries=False), expected)


@given(seeds, st.sampled_from([0, 1, 3]))
def test_upgd_formula(seed, strength):
    trace, expected = 0, []
    for step, (g, w, _) in enumerate(make_history(seed).transpose(1, 0, 2), 1):
        trace = 0.9 * trace - 0.1 * g * w
        scaled = trace / (1 - 0.9**step) / trace.max() if trace.max() > 0 else 0
        expected.append(-0.1 * g * (1 - np.tanh(strength * scaled / 2)))
    assert_close(
        run_history(make_upgd(strength, decay=0.9, noise=0), seed, with_boundaries=False), expected
    )


@pytest.mark.parametrize(
    ("scale", "expected"), [(1e-20, [3, 1 / 3]), (1e15, [3, 1 / 3]), (0, [0, 0])]
)
def test_floor_normalizes_by_global_mean_at_any_scale(scale, expected):
    tx, zeros = baselines.online_ewc(floor=0.1), [jnp.zeros(1), jnp.zeros(3)]
    fisher = [jnp.full(1, 9.0 * scale), jnp.full(3, 1.0 * scale)]
    _, state = jax.jit(tx.update)(zeros, sal.consolidate(tx.init(zeros)), zeros, fisher=fisher)
    assert_close([leaf[0] - 0.1 for leaf in state.importance], expected)


@pytest.mark.parametrize("factory", IMPORTANCE_METHODS)
def test_floor_is_validated_injectable_and_stateless(factory):
    with pytest.raises(ValueError, match="floor"):
        factory(floor=-0.1)
    inject, weights = optax.inject_hyperparams(factory), jnp.ones(2)
    assert "floor" not in inject().init(weights).hyperparams
    chex.assert_trees_all_equal(factory(floor=0.1).init(weights), factory().init(weights))
    run = functools.partial(run_history, seed=0, with_boundaries=factory in BOUNDARY_METHODS)
    assert_close(run(inject(1.0, floor=0.1)), run(factory(1.0, floor=0.1)))


def test_upgd_noise_is_scaled_and_independent():
    zeros = [jnp.zeros(4000)] * 2
    samples = []
    for seed in (0, 1):
        tx = make_upgd(noise=0.5, seed=seed)
        state = tx.init(zeros)
        for _ in range(2):
            updates, state = tx.update(zeros, state, zeros)
            samples += updates
    np.testing.assert_allclose(np.cov(samples), 0.25 * np.eye(8), atol=0.025)


def test_importances_are_per_example_means():
    rng = np.random.default_rng(0)
    w, x, y = (np.float32(rng.normal(size=shape)) for shape in [(3, 2), (7, 3), (7, 2)])
    fisher = baselines.fisher_diagonal(lambda w, e: jnp.sum((e[0] @ w - e[1]) ** 2) / 2, w, (x, y))
    assert_close(fisher, (x**2).T @ (x @ w - y) ** 2 / 7)
    assert_close(
        baselines.output_sensitivity(lambda w, e: e @ w, w, x), abs(x).T @ abs(2 * x @ w) / 7
    )
    with pytest.raises(ValueError, match="examples"):
        baselines.output_sensitivity(jnp.dot, w, x[:0])


@pytest.mark.parametrize("factory", ALL_METHODS)
def test_nonfinite_gradient_propagates_and_leaves_state_unchanged(factory):
    tx, weights = factory(), jnp.ones(3)
    state = tx.update(weights, tx.init(weights), weights, sensitivity=weights)[1]
    state = sal.consolidate(state) if factory in BOUNDARY_METHODS else state
    for value in (jnp.nan, jnp.inf):
        output, after = tx.update(weights.at[0].set(value), state, weights, sensitivity=weights)
        assert not jnp.isfinite(output[0])
        chex.assert_trees_all_equal(after, state)


@pytest.mark.parametrize(
    ("factory", "name"), [(baselines.mas, "sensitivity"), (baselines.online_ewc, "fisher")]
)
@pytest.mark.parametrize("floor", [None, 0.1])
def test_nonfinite_importance_propagates_and_is_not_stored(factory, name, floor):
    tx, weights = factory(floor=floor), jnp.ones(3)
    state = sal.consolidate(tx.init(weights))
    output, after = tx.update(weights, state, weights, **{name: jnp.nan * weights})
    assert jnp.isnan(output).all()
    chex.assert_trees_all_equal(after, state)


@pytest.mark.parametrize("factory", ALL_METHODS)
def test_irregular_trees_keep_types_through_donation_and_checkpoint(factory):
    params = {"a": (jnp.ones((2, 3), jnp.bfloat16), None), "b": jnp.ones(()), "c": jnp.ones(0)}
    tx = factory()
    state = tx.init(params)
    shapes = jax.eval_shape(lambda: (params, state))

    def step(params, state):
        updates, state = tx.update(params, state, params, sensitivity=params, unknown=1)
        return updates, sal.consolidate(state) if factory in BOUNDARY_METHODS else state

    params, state = jax.jit(step, donate_argnums=(0, 1))(params, state)
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), shapes)
    chex.assert_trees_all_equal(
        serialization.from_bytes(state, serialization.to_bytes(state)), state
    )
    chex.assert_tree_all_finite(dict(sal.report(state)))


@pytest.mark.parametrize("factory", BOUNDARY_METHODS)
def test_nnx_optimizer_consolidates_without_retracing(factory):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(factory(), optax.adam(0.1)), wrt=nnx.Param)
    traces = []

    @nnx.jit
    def step(model, optimizer):
        traces.append(1)
        grads = nnx.grad(lambda m: m(jnp.ones(3)).sum())(model)
        optimizer.update(model, grads, sensitivity=grads)

    step(model, optimizer)
    optimizer.opt_state = sal.consolidate(optimizer.opt_state)
    step(model, optimizer)
    step(model, optimizer)
    assert len(traces) == 1
    assert sal.report(optimizer.opt_state)[f"{factory.__name__}/consolidations"] == 1


@pytest.mark.parametrize("factory", ALL_METHODS[:-1])
def test_inject_hyperparams_gives_equal_updates(factory):
    injected = optax.inject_hyperparams(factory)(strength=0.5)
    assert_close(
        run_history(injected, 0, with_boundaries=factory in BOUNDARY_METHODS),
        run_history(factory(0.5), 0, with_boundaries=factory in BOUNDARY_METHODS),
    )


@pytest.mark.parametrize("factory", ALL_METHODS)
def test_invalid_arguments_raise_with_their_name(factory):
    weights = jnp.ones(2)
    with pytest.raises(ValueError, match="strength"):
        factory(-1.0)
    with pytest.raises(ValueError, match="params"):
        factory().update(weights, factory().init(weights))
    with pytest.raises(ValueError, match="another model"):
        factory().update(weights, factory().init(jnp.ones(3)), weights)
    with pytest.raises(TypeError, match="complex64"):
        factory().init(jnp.ones(2, jnp.complex64))


def test_mas_requires_sensitivity_and_upgd_requires_optimizer():
    weights = jnp.ones(2)
    with pytest.raises(ValueError, match="sensitivity"):
        baselines.mas().update(weights, baselines.mas().init(weights), weights)
    with pytest.raises(TypeError, match="optimizer"):
        baselines.upgd(1.0)


def make_all_methods():
    return optax.chain(*(factory() for factory in ALL_METHODS))


@jax.jit
def run_two_tasks(grads, params, later_params):
    tx = make_all_methods()
    state = sal.consolidate(tx.init(params))
    _, state = tx.update(grads, state, params, sensitivity=grads)
    return tx.update(grads, state, later_params, sensitivity=grads)[0]


def test_integer_parameters_and_lookahead_change_no_update():
    weights, base = {"w": jnp.arange(3.0)}, {"base": jnp.ones(2, jnp.int8)}
    grads, later = {"w": jnp.ones(3)}, {"w": jnp.arange(3.0) + 1}
    expected = run_two_tasks(grads, weights, later)
    zeros = optax.tree.zeros_like(base)
    actual = run_two_tasks(grads | zeros, weights | base, later | base)
    chex.assert_trees_all_close(actual, expected | zeros)
    lookahead = map(optax.LookaheadParams.init_synced, (weights, later))
    chex.assert_trees_all_close(run_two_tasks(grads, *lookahead), expected)
    fisher = baselines.fisher_diagonal(
        lambda p, x: p["w"] @ x * p["base"][0], weights | base, jnp.eye(3)
    )
    chex.assert_trees_all_close(fisher, {"w": np.full(3, 1 / 3), "base": np.zeros(2)})


def test_nnx_ref_variables_initialize_like_array_variables():
    def init_state(use_refs):
        with nnx.var_defaults(ref=use_refs):
            model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, make_all_methods(), wrt=nnx.Param)
        return [leaf[...] for leaf in jax.tree.leaves(optimizer.opt_state)]

    chex.assert_trees_all_equal(init_state(True), init_state(False))
