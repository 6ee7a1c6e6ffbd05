import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sal_optax as sal
from sal_optax.bench.scenarios.forgetting.experiments import Options, load_experiment
from sal_optax.bench.scenarios.forgetting.jobs import (
    add_relative_metrics,
    count_detection_errors,
    summarize_runs,
)
from sal_optax.bench.training import continual
from sal_optax.bench.training.methods import METHODS, ReplayInputs, TrainingConfig, build_optimizer

pytestmark = pytest.mark.slow


def train_method(images, method, trials=((0, 1.0),), name="split-class", **options):
    experiment = load_experiment(
        name, Options(**{"tasks": 2, "steps": (20,), "batch_size": 16} | options), images
    )
    return continual.train_on_stream(
        METHODS[method], experiment.config, experiment.stream, experiment.task_lengths, trials
    )


def test_adam_forgets_and_joint_training_does_not(images):
    (adam,), (joint,) = (
        train_method(images, name, learning_rate=0.01) for name in ("adam", "joint")
    )
    assert adam.task_end_scores.min() > 90
    assert adam.final_scores[0] < 20
    assert joint.final_scores.min() > 90


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].build_replay])
def test_replay_methods_retain_the_first_task(images, method):
    trials = [(0, METHODS[method].strength)]
    (run,) = train_method(images, method, trials, steps=(40,), capacity=32)
    assert run.final_scores.min() > 90


@pytest.mark.parametrize("name", [name for name in METHODS if METHODS[name].other_variants])
def test_variants_of_a_baseline_give_different_updates(name):
    def loss_fn(weights, batch):
        outputs = batch * weights
        return jnp.mean((outputs - 1) ** 2), outputs

    def get_last_update(method):
        batch, weights = jnp.arange(8.0).reshape(4, 2), jnp.array([1.0, 2.0])
        tx = build_optimizer(
            method, TrainingConfig("mlp", 4, 2, "sgd"), 1.0, ReplayInputs(loss_fn, batch, 0)
        )
        extra = {"batch": batch, "sensitivity": weights}
        update, state = jax.jit(tx.update), tx.init(weights)
        for step in range(3):
            state = sal.consolidate(state) if method.needs_boundaries and step == 1 else state
            updates, state = update(weights, state, weights - step, **extra)
        return tuple(updates.tolist())

    variants = METHODS[name].get_variants().values()
    assert len({get_last_update(method) for method in variants}) == len(variants) > 1


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].is_tuned])
def test_baseline_equals_adam_only_at_zero_strength(images, method):
    (adam,) = train_method(images, "adam", name="regression")
    idle, active = (
        train_method(images, method, [(0, s)], "regression")[0]
        for s in (0, METHODS[method].strength)
    )
    if not method.startswith("der"):  # whose strength leaves its replay as it is
        np.testing.assert_allclose(idle.final_scores, adam.final_scores, rtol=5e-3)
    assert not np.allclose(active.final_scores, idle.final_scores, rtol=5e-3)


def test_vmapped_runs_match_single_runs(images):
    trials = [(0, 10.0), (1, 1000.0)]
    together = train_method(images, "online-ewc", trials, "regression")
    alone = [train_method(images, "online-ewc", [trial], "regression")[0] for trial in trials]
    np.testing.assert_allclose(
        [r.final_scores for r in together], [r.final_scores for r in alone], rtol=1e-3
    )


def test_seeds_strengths_tasks_and_streams_share_one_trace(images, monkeypatch):
    monkeypatch.setattr(
        continual, "sample_task_indices", chex.assert_max_traces(continual.sample_task_indices, 1)
    )
    first = train_method(images, "l2", [(0, 1.0)], "rotated", batch_size=7)
    second = train_method(images, "l2", [(1, 2.0)], "split-domain", batch_size=7, validation=True)
    assert not np.allclose(first[0].final_scores, second[0].final_scores)


def test_uneven_tasks_run_for_their_own_lengths(images):
    experiment, steps = load_experiment("rotated", Options(tasks=3, steps=(4, 6)), images), []
    arguments = (
        METHODS["adam"],
        experiment.config,
        experiment.stream,
        experiment.task_lengths,
        [(0, 0)],
    )
    (run,) = continual.train_on_stream(*arguments, record_curves=True, on_steps=steps.append)
    assert experiment.task_lengths == (4, 6, 4)
    assert sum(steps) == run.curve_steps[-1] == 14
    np.testing.assert_allclose([curve[-1] for curve in run.curves.values()], run.final_scores)


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": "sgd"},
        {"optimizer": "adamw"},
        {"learning_rate": 0.01},
        {"schedule": "cosine"},
        {"schedule": "restarts"},
        {"warmup": 5},
        {"clip": 1.5},
    ],
)
def test_each_config_field_changes_the_updates(change):
    def get_second_update(config):
        tx, one = build_optimizer(METHODS["adam"], config, 0), jnp.ones(())
        return tx.update(9 * one, tx.update(one, tx.init(one), one)[1], one)[0]

    assert get_second_update(TrainingConfig("mlp", 1, 10, **change)) != get_second_update(
        TrainingConfig("mlp", 1, 10)
    )


def test_loss_scale_is_equivalent_to_learning_rate_under_sgd(images):
    scaled, faster = (
        train_method(images, "adam", name="regression", optimizer="sgd", **options)[0]
        for options in ({"loss_scale": 8.0, "learning_rate": 0.01}, {"learning_rate": 0.08})
    )
    np.testing.assert_allclose(scaled.final_scores, faster.final_scores, rtol=1e-4)


@pytest.mark.parametrize("model", ["mlp-norm", "cnn", "resnet"])
def test_each_image_model_learns(images, model):
    assert (
        train_method(images, "adam", tasks=1, model=model, learning_rate=0.003)[0].final_scores[0]
        > 90
    )


@pytest.mark.parametrize(
    ("detections", "blur", "errors"),
    [
        ([1003, 2100], 0, (0, 0)),
        ([], 0, (2, 0)),
        ([500, 1000, 1150, 2500], 0, (1, 3)),
        ([800, 2400], 0, (2, 2)),
        ([800, 2400], 0.25, (0, 0)),
    ],
)
def test_detections_are_matched_to_boundaries(detections, blur, errors):
    assert count_detection_errors(detections, [1000] * 3, blur) == errors


@pytest.mark.parametrize(("stream", "sign"), [("rotated", 1), ("regression", -1)])
def test_metrics_have_the_same_sign_for_accuracy_and_loss(images, stream, sign):
    experiment = load_experiment(stream, Options(tasks=2), images)

    def summarize_scores(method, *finals):
        learned = sign * np.array([90, 80])
        runs = [continual.RunResult(sign * np.array(f), learned, [], 1.0, [], {}) for f in finals]
        return summarize_runs(experiment, method, runs)

    results = [summarize_scores("adam", [20, 80]), summarize_scores("joint", [90, 90])]
    ours = add_relative_metrics([*results, summarize_scores("protect", [78, 80], [82, 80])])[2]
    metrics = ["score", "spread", "forgetting", "just_learned", "shortfall", "gap_closed", "missed"]
    expected = [sign * 80, 2**0.5, 10, sign * 85, 10, 75, 1]
    np.testing.assert_allclose([ours[name] for name in metrics], expected)
