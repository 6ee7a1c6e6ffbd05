import json
import math
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import sal_optax as sal
from sal_optax.bench.cli import main
from sal_optax.bench.data import cartpole, samplers, text
from sal_optax.bench.data.samplers import DataSources, ImageTask
from sal_optax.bench.models.mlp import make_he_mlp
from sal_optax.bench.scenarios.harmless import SCENARIOS, scenario
from sal_optax.bench.scenarios.harmless.data_order import sample_prefix
from sal_optax.bench.scenarios.harmless.scenario import Scenario
from sal_optax.bench.training.dqn import DQNRun
from sal_optax.bench.training.ppo import PPORun
from sal_optax.bench.training.supervised import Hyperparameters, SupervisedRun, Trainer
from sal_optax.bench.training.transforms import IDENTITY, Outcome, TransformSpec, get_report

LINEAR = Trainer(make_he_mlp((10,)))


@pytest.fixture
def sources(image_directory, tmp_path):
    for name in text.SOURCES:
        (tmp_path / f"{name}.txt").write_bytes(b"abc" * 30_000)
    return DataSources(image_directory, tmp_path)


def build_sampler(factory, sources):
    return factory(sources, np.random.default_rng(0))


def run_harmless(line):
    main(f"bench harmless {line}".split())
    return json.loads(Path("sal-optax-harmless.json").read_text())["results"]


def test_list_describes_every_scenario(capsys):
    main(["bench", "harmless", "--list"])
    printed = capsys.readouterr().out
    assert all(f" {name} " in printed and x.description in printed for name, x in SCENARIOS.items())


@pytest.mark.parametrize(
    ("metric", "reference", "within", "beyond"),
    [
        (scenario.ACCURACY, 80, 79.6, 79.4),
        (scenario.LOSS, 2, 2.05, 2.07),
        (scenario.RETURN, 200, 171, 169),
        (scenario.ONLINE_ERROR, 10, 11.9, 12.1),
    ],
)
def test_harm_is_a_degradation_beyond_the_limit(metric, reference, within, beyond):
    assert not metric.exceeds_limit(reference, within)
    assert not metric.exceeds_limit(beyond, reference)
    assert metric.exceeds_limit(reference, beyond)
    assert metric.exceeds_limit(reference, math.nan)


def test_every_scenario_has_a_rate_per_step_and_constant_batch_shapes(sources):
    for entry in SCENARIOS.values():
        if isinstance(entry.train, SupervisedRun):
            assert entry.train.learning_rates.shape == (entry.train.step_count,)
            get_batch, _ = build_sampler(entry.train.sampler, sources)
            batches = map(get_batch, range(0, entry.train.step_count, 50))
            assert len({(x.shape, x.dtype, y.shape, y.dtype) for x, y in batches}) == 1


def test_only_the_selected_batches_are_corrupted(sources):
    clean = build_sampler(samplers.sample_images(), sources)
    bad = build_sampler(
        samplers.corrupt_batches(
            samplers.sample_images(),
            range(2, 4),
            lambda batch, rng: batch._replace(targets=batch.targets + 1),
        ),
        sources,
    )
    wrong = [
        (clean.get_batch(step).targets != bad.get_batch(step).targets).mean() for step in range(5)
    ]
    assert wrong == [0, 0, 1, 1, 0]


def test_replay_fills_a_quarter_of_each_batch_from_the_buffer(sources):
    get_batch, test = build_sampler(
        samplers.sample_task_sequence(
            [ImageTask(range(5)), ImageTask(range(5, 10))], 1, buffer_size=3
        ),
        sources,
    )
    before, after = get_batch(0), get_batch(1)
    assert (before.targets < 5).all()
    assert (after.targets < 5).mean() == 0.25
    assert len(np.unique(after.inputs[after.targets < 5], axis=0)) == 3
    assert set(test.targets) == set(range(10))


def test_runs_that_differ_in_data_and_rates_share_a_compilation(sources):
    traces = []
    spec = TransformSpec(lambda: traces.append(None) or optax.identity())
    learning = SupervisedRun(samplers.sample_images(), 100, 0.1, LINEAR)
    frozen = SupervisedRun(sample_prefix(lambda step: 99), 150, lambda i: 0 * i, LINEAR, clip=1)
    score, trace_count = learning(spec, 0, sources).score, len(traces)
    assert frozen(spec, 1, sources).score < 40 < 80 < score
    assert learning(spec, 0, sources).score == score
    assert len(traces) == trace_count


def test_data_digest_covers_only_the_data_that_a_sampler_reads(sources, image_directory):
    shutil.copytree(image_directory, "other")
    shutil.copy(next(Path("other").glob("t10k-images*")), next(Path("other").glob("train-images*")))
    shutil.copy(next(Path("other").glob("t10k-labels*")), next(Path("other").glob("train-labels*")))
    other = DataSources(Path("other").resolve(), sources.text_directory)
    images, english = samplers.sample_images(), samplers.sample_text()
    assert sources.hash_data(images) != other.hash_data(images)
    assert sources.hash_data(english) == other.hash_data(english)


def test_wrong_order_chains_the_transformation_after_the_optimizer():
    def get_first_update(wrong_order):
        trainer = Trainer(optimizer="sgd", wrong_order=wrong_order)
        tx, one = (
            trainer.build_chain(TransformSpec(lambda: optax.clip(0.5)), Hyperparameters(0.1)),
            np.ones(1, np.float32),
        )
        return tx.update(one, tx.init(one), one)[0].item()

    assert (get_first_update(False), get_first_update(True)) == pytest.approx((-0.05, -0.1))


def test_cartpole_rewards_a_balancing_policy():
    assert cartpole.evaluate_policy(lambda key, states: states[:, 2:].sum(1) > 0) > 400
    assert cartpole.evaluate_policy(lambda key, states: states[:, 2:].sum(1) < 0) < 15


@pytest.mark.parametrize("agent", [DQNRun(1000, target_update_period=50), PPORun(8, 1e-3)])
def test_agent_learns_cartpole(agent):
    assert agent(IDENTITY, 0).score > 50  # chance is 22


def test_calibrated_run_passes_settings_to_protect(sources, monkeypatch):
    earlier = SupervisedRun(samplers.sample_images(ImageTask(range(5))), 50, 0.1, LINEAR)
    later = SupervisedRun(
        samplers.sample_images(ImageTask(range(5, 10))), 50, 0.1, LINEAR, pretraining=earlier
    )
    monkeypatch.setitem(SCENARIOS, "steady", Scenario("", later))
    (result,) = run_harmless("--kind steady --seeds 1 --data images --set detect=False rank=2")
    assert (result["difference"], result["detections"]) == (0, 0)
    spec = TransformSpec(sal.protect, (("detect", False), ("rank", 2)))
    _, opt_state = later(spec, 0, DataSources(Path("images")))
    assert get_report(opt_state)["protect/consolidations"] == 1


def test_command_reports_harm_and_saves_after_every_scenario(monkeypatch, capsys):
    def lose_one_point(spec, seed, sources):
        return Outcome(seed + (80 if spec == IDENTITY else 79), ())

    def count_saved(spec, seed, sources):
        return Outcome(len(json.loads(Path("sal-optax-harmless.json").read_text())["results"]), ())

    for name in list(SCENARIOS):
        monkeypatch.setitem(SCENARIOS, name, Scenario("", None))
    monkeypatch.setitem(SCENARIOS, "steady", Scenario("", lose_one_point, held_out=True))
    monkeypatch.setitem(
        SCENARIOS, "dqn", Scenario("", count_saved, scenario.RETURN, seed_count=8, held_out=True)
    )
    first, second = run_harmless("--only held-out --first-seed 10")
    assert (first["alone"], first["difference"], first["harmed"]) == (91, -1, True)
    assert (second["scores_alone"], second["harmed"]) == ([1] * 8, False)
    printed = " ".join(capsys.readouterr().out.split())
    assert "steady yes accuracy, % 91.00 90.00 -1.00 -0.5 YES" in printed
    assert "1 of 2 kinds harmed" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("harmless --kind stedy", "steady"),
        ("harmless --kind steady --only held-out", "excludes"),
        ("harmless --seeds 0", "--seeds"),
        ("harmless --set colour=3", "colour"),
        ("harmless --out figures.png", ".json"),
        ("harmless --kind dqn steady --data nowhere", "dataset-fashion-mnist"),
        ("harmless --kind transformer --text nowhere", "english.txt"),
    ],
)
def test_invalid_option_is_rejected_before_training(capsys, line, message):
    with pytest.raises(SystemExit) as error:
        main(f"bench {line}".split())
    assert message in f"{error.value} {capsys.readouterr().err.splitlines()[-1:]}"
    assert not list(Path().glob("*.json"))
