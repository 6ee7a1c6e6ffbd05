"""What `protect_outputs` does to a training run."""

import chex
import jax
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import sal_optax as sal
from sal_optax import plots

from . import problems
from .problems import ADAM, PARAMS, STAGE, compute_gain, compute_kl, get_initial_state, make_stage


def run(**settings):
    arguments = {"strength": 1.0, "loss_scale": 1.0} | settings
    return problems.train_with_adam(get_initial_state(), **arguments)


def test_default_keeps_outputs_and_learns_the_new_task():
    plain, protected = run(strength=0.0)[0], run()[0]
    assert compute_kl(protected) < compute_kl(plain) / 10
    assert compute_gain(protected) > 0.9 * compute_gain(plain)


def test_zero_strength_equals_the_optimizer_alone():
    expected, _ = problems.train(ADAM, PARAMS, ADAM.init(PARAMS))
    chex.assert_trees_all_close(run(strength=0.0)[0], expected, atol=1e-4)


def test_divergence_falls_with_strength():
    divergences = [compute_kl(run(strength=x)[0]) for x in (0.1, 1.0, 10.0)]
    assert divergences[0] > 2 * divergences[1] > 4 * divergences[2]


@pytest.mark.parametrize("loss_scale", [2.0**-14, 2.0**15])
def test_result_is_invariant_to_the_loss_scale(loss_scale):
    chex.assert_trees_all_close(run(loss_scale=loss_scale)[0], run()[0], atol=1e-4)


def test_report_estimates_the_divergence_on_fresh_inputs():
    params, state = run(strength=0.1)
    reported = sal.report(state)["protect_outputs/divergence"]
    assert reported == pytest.approx(compute_kl(params), rel=0.3)


def test_plot_shows_the_reported_divergence():
    history = [sal.report(state) for state in (get_initial_state(), run()[1])]
    (line,) = plots.divergence_trace(history, ax=Figure().add_subplot()).lines
    np.testing.assert_array_equal(line.get_ydata(), [0, history[1]["protect_outputs/divergence"]])


def test_budget_bounds_the_divergence_on_fresh_inputs():
    @jax.jit
    def train(max_divergence):
        tx = optax.chain(make_stage(max_divergence=max_divergence), ADAM)
        return problems.train(tx, PARAMS, (get_initial_state(), ADAM.init(PARAMS)))[0]

    default = compute_kl(run()[0])
    tight, loose = train(default / 4), train(default * 4)
    assert compute_kl(tight) < 1.25 * default / 4
    assert compute_kl(loose) < 1.25 * default * 4
    assert compute_gain(loose) > compute_gain(run()[0]) > compute_gain(tight) > 0


def test_sgd_is_stable_at_any_strength():
    @jax.jit
    def train(strength):
        tx = optax.chain(make_stage(strength=strength), sgd := optax.sgd(0.05, momentum=0.9))
        return problems.train(tx, PARAMS, (get_initial_state(), sgd.init(PARAMS)))[0]

    plain, default, extreme = map(train, (0.0, 1.0, 1e6))
    assert compute_kl(default) < compute_kl(plain) / 5
    assert compute_gain(default) > 0.85 * compute_gain(plain)
    assert compute_kl(extreme) < compute_kl(plain) / 5


def test_stage_after_the_optimizer_still_protects():
    tx = optax.chain(ADAM, STAGE)
    params, _ = problems.train(tx, PARAMS, (ADAM.init(PARAMS), get_initial_state()))
    assert compute_kl(params) < compute_kl(run(strength=0.0)[0]) / 5
    assert compute_gain(params) > 0


def test_penalty_remains_after_forget_examples():
    params, state = run()
    erased = sal.forget_examples(state)
    assert sal.report(erased)["protect_outputs/stored"] == 0
    assert not any(np.any(x) for x in jax.tree.leaves((erased.replay.rows, erased.held_out.rows)))
    later, _ = problems.train_with_adam(erased, 1.0, 1.0, params)
    assert compute_kl(later) < compute_kl(run(strength=0.0)[0]) / 5


def test_add_reference_keeps_both_earlier_tasks():
    first, state = run()
    state = sal.add_reference(STAGE, state, first, problems.draw_inputs(1, 7, 16, 16))
    assert sal.report(state)["protect_outputs/references"] == 2
    chex.assert_trees_all_equal_shapes_and_dtypes(state, get_initial_state())
    is_first_task = np.abs(state.replay.rows.inputs[0][:, 4:8]).max(-1) < 0.4
    assert is_first_task.mean() == pytest.approx(0.5, abs=0.03)

    tx = optax.chain(STAGE, ADAM)
    protected, _ = problems.train(tx, first, (state, ADAM.init(first)), task=2)
    plain, _ = problems.train(ADAM, first, ADAM.init(first), task=2)
    assert compute_kl(protected) < compute_kl(plain) / 10
    inputs = problems.draw_inputs(1, 8, 1024)
    assert compute_kl(protected, inputs, first) < compute_kl(plain, inputs, first) / 10


def test_nonfinite_gradient_passes_through_and_leaves_the_state():
    params, state = run()
    grads = jax.tree.map(np.ones_like, PARAMS)
    grads["head"]["kernel"][0, 0] = np.nan
    updates, after = STAGE.update(grads, state, params)
    jax.tree.map(np.testing.assert_array_equal, updates, grads)
    chex.assert_trees_all_equal(after, state)


def test_weight_without_a_gradient_stays_frozen():
    grads = optax.tree.zeros_like(PARAMS) | {"head": PARAMS["head"]}
    updates, _ = STAGE.update(grads, get_initial_state(), run()[0])
    assert not np.any(updates["hidden"]["kernel"])
    assert np.any(updates["head"]["kernel"])


def test_abstract_reference_passes_gradients_through():
    tx = make_stage(jax.ShapeDtypeStruct(problems.REFERENCE.shape, "f4"))
    state = tx.init(PARAMS)
    chex.assert_trees_all_equal(tx.update(PARAMS, state, PARAMS)[0], PARAMS)
    filled = sal.add_reference(tx, state, PARAMS, problems.REFERENCE)
    chex.assert_trees_all_equal(filled, get_initial_state())


def test_whole_experiment_runs_under_jit_and_vmap():
    def run_experiment(reference):
        tx = optax.chain(make_stage(reference), ADAM)
        return problems.train(tx, PARAMS, tx.init(PARAMS))[0]

    references = np.stack([problems.REFERENCE, problems.draw_inputs(2, 3, 16, 16)])
    results = jax.jit(jax.vmap(run_experiment))(references)
    first, second = (jax.tree.map(lambda x, i=i: x[i], results) for i in range(2))
    assert compute_kl(first) == pytest.approx(compute_kl(run()[0]), rel=0.1)
    assert compute_kl(second) > 3 * compute_kl(first)


def test_multi_steps_equals_the_large_batch():
    params, state = run()
    halves = [
        jax.grad(problems.compute_loss)(params, problems.draw_inputs(1, i, 8)) for i in (0, 1)
    ]
    expected, _ = STAGE.update(jax.tree.map(lambda a, b: (a + b) / 2, *halves), state, params)
    tx = optax.MultiSteps(STAGE, 2)
    opt_state = tx.init(PARAMS)._replace(inner_opt_state=state)
    update = jax.jit(tx.update)
    for grads in halves:
        updates, opt_state = update(grads, opt_state, params)
    chex.assert_trees_all_close(updates, expected, atol=1e-5)
