"""The fine-tuning curves of `sal-optax bench pretrained`."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from sal_optax.bench.cli import main
from sal_optax.bench.finetuning import comparison, curves, transformers
from sal_optax.bench.finetuning.problem import Problem, Size
from sal_optax.bench.finetuning.scenarios import SCENARIOS, Scenario
from sal_optax.bench.models import checkpoints
from sal_optax.bench.report import curves as report


def make_point(method, rate, gain, forgetting, strength=1, seed=0):
    metrics = {"gain": gain, "forgetting": forgetting, "old_loss_rise": 0, "sample_divergence": 0}
    splits = ("test",) if seed else ("validation", "test")
    point = {"scenario": "toy", "method": method, "rate": rate, "strength": strength, "seed": seed}
    return point | dict.fromkeys(splits, metrics)


def test_baselines_are_compared_at_the_gain_of_the_default():
    results = [
        make_point("adamw", 1, 1.0, 2.0),
        make_point("protect-outputs", 1, 0.8, 0.01),  # under 90% of AdamW's gain
        make_point("protect-outputs", 3, 0.95, 0.1),
        make_point("protect-outputs", 9, 0.99, 0.3),
        make_point("replay", 1, 0.9, 0.2),
        make_point("replay", 2, 0.94, 0.9),  # not on the frontier
        make_point("replay", 3, 1.0, 0.8),
        make_point("l2", 1, 0.3, 0.02),  # forgets little only because it learns little
        make_point("protect-outputs", 3, 0.95, 0.2, seed=1),
    ]
    leading = [(x["method"], x["rate"]) for x in comparison.get_leading_points(results)]
    assert leading == [("protect-outputs", 3), ("adamw", 1), ("replay", 1), ("replay", 3)]
    rows = {row["Method"]: (row["Gain"], row["KL"]) for row in report.build_language_rows(results)}
    assert rows == {
        "protect-outputs": ("0.950", "0.150"),
        "adamw": ("1.000", "2.000"),
        "replay": ("0.950", "0.400"),
        "l2": ("0.300", "0.020"),
    }


def test_tables_accept_the_results_of_every_kind_of_scenario(capsys):
    maze = {
        "scenario": "mazes",
        "method": "mas",
        "strength": 0.1,
        "final": [70, 72],
        "lost": [5, 7],
    }
    fixed = make_point("protect-outputs", 3, 0.75, 0.1, strength=3)
    report.print_results([fixed, make_point("budget", 3, 0.5, 0.1, strength=0.1), maze])
    printed = capsys.readouterr().out
    assert "71.0 ± 1.0" in printed
    assert "0.750" in printed


def make_toy_problem(self, size, directory):
    """A linear classifier, whose old and new inputs overlap in a few features."""
    rng = np.random.default_rng(0)
    weights, teacher = (
        {"kernel": rng.normal(size=(12, 10)).astype("f4")},
        rng.normal(size=(12, 10)).astype("f4"),
    )
    old, new = (
        rng.normal(size=(40, 8, 12)).astype("f4") * mask
        for mask in (np.arange(12) < 6, np.arange(12) > 3)
    )

    def apply_fn(params, inputs):
        return inputs @ params["kernel"]

    def loss_fn(params, inputs):
        return optax.losses.softmax_cross_entropy(
            apply_fn(params, inputs), jax.nn.softmax(inputs @ teacher)
        ).mean()

    def evaluate(params, split):
        log_probabilities = [jax.nn.log_softmax(apply_fn(x, old)) for x in (params, weights)]
        kl = float(optax.losses.kl_divergence_with_log_targets(*log_probabilities).mean())
        gain = float(loss_fn(weights, new) - loss_fn(params, new))
        return {"gain": gain, "forgetting": kl, "old_loss_rise": kl, "sample_divergence": kl}

    return Problem(
        weights,
        apply_fn,
        "kl",
        [old],
        loss_fn,
        lambda seed, _: np.roll(new, seed, 0),
        evaluate,
        ("kernel",),
    )


@pytest.mark.slow
def test_command_runs_every_method_and_resumes(monkeypatch, capsys):
    monkeypatch.setattr(Scenario, "make_problem", make_toy_problem)
    monkeypatch.setitem(
        SCENARIOS, "pythia-14m", SCENARIOS["pythia-14m"]._replace(learning_rate=0.05)
    )
    main(["bench", "pretrained", "--seeds", "2"])
    results = json.loads(Path("sal-optax-pretrained.json").read_text())["results"]["results"]
    assert {x["method"] for x in results} == {*curves.METHODS, "average"}
    ours, adamw = comparison.get_default_point(results), comparison.get_best_adamw_point(results)
    assert ours["test"]["forgetting"] < adamw["test"]["forgetting"] / 2
    assert comparison.get_test_metrics(results, ours)[1] == 2
    assert Path("sal-optax-pretrained.png").stat().st_size
    printed = capsys.readouterr().out
    monkeypatch.setattr(curves, "train_weights", lambda *_: pytest.fail("trained again"))
    main(["bench", "pretrained", "--seeds", "2"])
    assert capsys.readouterr().out == printed


def test_options_of_curves_and_streams_exclude_each_other():
    with pytest.raises(SystemExit, match="--scenario selects the curves, and excludes --steps"):
        main(["bench", "pretrained", "--scenario", "minilm", "--steps", "3"])


@pytest.mark.examples
@pytest.mark.parametrize("name", ["pythia-14m", "smollm2"])
def test_language_model_predicts_a_common_phrase(name):
    checkpoint = SCENARIOS[name].checkpoint
    model, weights = transformers.load_transformer(checkpoint)
    *prompt, expected = (
        checkpoints.read_tokenizer(checkpoint).encode("The President of the United States").ids
    )
    logits = jax.jit(transformers.compute_logits, static_argnums=0)(
        model, weights, np.array([prompt])
    )
    assert jax.nn.softmax(logits[0, -1])[expected] > 0.7


@pytest.mark.examples
@pytest.mark.parametrize(
    ("name", "size", "metric", "minimum"),
    [
        ("three-domains", Size(2, 2, 8, 4, 1, 512), "gain", 0),
        ("minilm", Size(2, 2, 12, 4, 1), "old_score", 40),
        ("resnet18", Size(2, 2, 32, 4, 1), "old_score", 100),
    ],
)
def test_unchanged_checkpoint_has_no_gain_or_forgetting(name, size, metric, minimum):
    problem = SCENARIOS[name].make_problem(size, None)
    metrics = problem.evaluate(problem.weights, "test")
    assert metrics["forgetting"] == pytest.approx(0, abs=1e-5)
    assert metrics[metric] >= minimum
    assert len(problem.references) == len(SCENARIOS[name].tasks)


@pytest.mark.examples
def test_ppo_keeps_earlier_mazes():
    from sal_optax.bench.finetuning.mazes import train_on_mazes

    scores = np.asarray(train_on_mazes("protect-outputs", 1.0, 100))
    assert np.diag(scores).mean() > 70
    assert scores[-1].mean() > np.diag(scores).mean() - 5
