"""Verifies the results that the manual quotes from the examples."""

import pathlib
import runpy

import jax.numpy as jnp
import optax
import pytest

import sal_optax as sal

pytestmark = pytest.mark.slow

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
strain, controller, digits = (
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    for name in ("protective_strain", "s_controller", "stages_on_digits")
)


def test_published_strain_results_reproduce():
    measure_fn = strain["make_measure_fn"]()
    for setting, (ratio, dilation) in strain["PUBLISHED"].items():
        with_bonus, without_bonus, actual_dilation = measure_fn(setting)
        assert with_bonus == pytest.approx(ratio, abs=0.01)
        assert actual_dilation == dilation
        assert without_bonus < 1


def compare_with_constant_rate(problem, score_name):
    compute_medians = controller["compute_medians"]
    return [
        compute_medians(
            problem, rule, optax.sgd, problem.rate, jnp.arange(20), controller[score_name]
        )
        for rule in ("fixed", "default")
    ]


@pytest.mark.parametrize("name", controller["LANDSCAPES"])
def test_controller_against_constant_rate(name):
    problem = controller["LANDSCAPES"][name]
    fixed, default = compare_with_constant_rate(problem, "get_final_loss")
    assert default <= (1 / 3 if problem.noise else 1.1) * fixed


def test_controller_recovers_faster_after_shift():
    fixed, default = compare_with_constant_rate(controller["BELIEF"], "count_recovery_steps")
    assert default <= 0.6 * fixed


@pytest.mark.parametrize(
    "make_chain",
    [
        lambda stage: optax.chain(stage, optax.sgd(0.1)),
        lambda stage: optax.chain(optax.adam(1e-3), stage),
    ],
    ids=["sgd", "adam"],
)
def test_default_stages_preserve_accuracy(make_chain):
    def compute_accuracy(stage):
        return digits["compute_mean_accuracy"](make_chain(stage), [0], 500, 64)

    baseline_accuracy = compute_accuracy(optax.identity())
    for name, stage in digits["DEFAULTS"].items():
        assert compute_accuracy(stage) > baseline_accuracy - 3, name
    assert compute_accuracy(sal.soft_protect(score="raw")) < baseline_accuracy - 20
