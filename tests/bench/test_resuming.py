"""An interrupted command shows its finished results, and resumes from the cache."""

import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from sal_optax.bench.cli import main
from sal_optax.bench.scenarios.forgetting import jobs
from sal_optax.bench.scenarios.harmless import SCENARIOS
from sal_optax.bench.scenarios.harmless.scenario import Scenario
from sal_optax.bench.scenarios.speed.parts import PARTS, Part
from sal_optax.bench.training.transforms import Outcome

pytestmark = pytest.mark.usefixtures("image_directory")
BENCH = "bench --data images --tasks 2"


def run_until_interrupt(line):
    with pytest.raises(SystemExit) as error:
        main(line.split())
    assert error.value.code == 130


def read_results(name="bench"):
    return json.loads(Path(f"sal-optax-{name}.json").read_text())["results"]


def test_bench_shows_finished_strengths_and_resumes(trainer, capsys):
    line = f"{BENCH} --method l2 --strength l2=1,10 l2=100 --seeds 2"
    trainer.interrupt_index = 5
    run_until_interrupt(line)
    assert [result["strength"] for result in read_results()] == [1, 10]
    assert "50.5 ± 0.7" in capsys.readouterr().out
    assert Path("sal-optax-bench.png").exists()
    main(line.split())
    assert [result["score"] for result in read_results()] == [45.5, 50.5, 45.5]
    assert len(trainer.trials) == 6


def test_tuning_resumes_and_reports_the_best_variant(trainer):
    trainer.interrupt_index = 4
    run_until_interrupt(f"{BENCH} --method si")
    main(f"{BENCH} --method si".split())
    (result,) = read_results()
    assert (result["form"], result["strength"], result["score"]) == ("normalised", 10, 71)
    assert len(set(trainer.trials)) == len(trainer.trials)


def test_given_strength_uses_the_first_variant_unless_one_is_named(trainer):
    main(f"{BENCH} --method mas --seeds 1 --strength mas=2 mas:normalised=3".split())
    assert trainer.trials == [("paper", 0, 2), ("normalised", 0, 3)]


@pytest.mark.parametrize(
    "change", ["--steps 7", "--standardise", "--validation", "--set rank=8", "--first-seed 1"]
)
def test_changed_option_is_a_cache_miss(trainer, change):
    line = f"{BENCH} --method protect --seeds 1 --saved runs"
    for words, trained in [(line, 1), (line, 1), (f"{line} {change}", 2)]:
        main(words.split())
        assert len(trainer.trials) == trained


def test_corrupt_cache_entry_is_recomputed(trainer):
    line = f"{BENCH} --method adam --seeds 2 --saved runs".split()
    main(line)
    next(Path("runs").rglob("output.pkl")).write_text("truncated")
    main(line)
    assert len(trainer.trials) == 3


def test_sigint_stops_every_thread(monkeypatch):
    completed = []

    def train_slowly(method, *_, on_steps, **__):
        if method.is_joint:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
        for _ in range(1000):
            on_steps(1)
            time.sleep(0.01)
        completed.append(method)

    monkeypatch.setattr(jobs, "train_on_stream", train_slowly)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        run_until_interrupt(f"{BENCH} --method adam joint --jobs 2")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not completed


def make_interrupted_function(value):
    """Returns a mock whose second call is interrupted."""
    return mock.Mock(side_effect=[value, KeyboardInterrupt, *[value] * 9])


def test_harmless_resumes(monkeypatch, capsys):
    train = mock.Mock(side_effect=[Outcome(91.25, ())] * 3 + [KeyboardInterrupt, Outcome(1, ())])
    for name in ("steady", "dqn"):
        monkeypatch.setitem(SCENARIOS, name, Scenario("", train, seed_count=1))
    run_until_interrupt(line := "bench harmless --kind steady dqn")
    assert "91.25" in capsys.readouterr().out
    main(line.split())
    assert [result["protect"] for result in read_results("harmless")] == [91.25, 1]


def test_speed_resumes_and_measures_again_after_success(monkeypatch, capsys):
    measure = make_interrupted_function([{"transform": "finished"}])
    for name in ("state", "sweep"):
        monkeypatch.setitem(PARTS, name, Part(name, measure))
    run_until_interrupt(line := "bench speed --part state sweep")
    assert "finished" in capsys.readouterr().out
    assert read_results("speed") == {"state": [{"transform": "finished"}]}
    for expected_count in (3, 5):
        main(line.split())
        assert measure.call_count == expected_count


def test_demo_resumes(trainer, capsys, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)  # so that jobs run in order
    trainer.interrupt_index = 1
    run_until_interrupt("demo")
    assert "50.0" in capsys.readouterr().out
    main(["demo"])
    printed = capsys.readouterr().out
    assert all(f"\n {name}" in printed for name in ("adam", "online-ewc", "protect", "rehearse"))
    assert trainer.trials.count(("", 0, 0)) == 1
    assert Path("sal-optax-demo.png").read_bytes().startswith(b"\x89PNG")
