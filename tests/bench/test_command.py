import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

import sal_optax as sal
from sal_optax.bench.cli import main
from sal_optax.bench.cli.options import Range
from sal_optax.bench.cli.parser import build_parser, parse_arguments
from sal_optax.bench.data import text
from sal_optax.bench.report.files import write_results
from sal_optax.bench.report.tables import print_table
from sal_optax.bench.scenarios.forgetting import jobs
from sal_optax.bench.scenarios.speed.instructions import count_instructions
from sal_optax.bench.training.methods import METHODS, build_optimizer

SHORT = "--tasks 2 --steps 20 --batch-size 16"  # as in test_training.py, to share its compilations


def run_command(line, out="sal-optax-bench.json"):
    main(line.split())
    return json.loads(Path(out).read_text())["results"]


def is_png(name):
    return Path(name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("image_directory")
def test_bench_tunes_on_a_separate_seed_and_split(capsys, monkeypatch):
    calls, train = [], jobs.train_on_stream

    def record_call(method, config, stream, lengths, trials, **options):
        calls.append((trials[0][0] == jobs.TUNING_SEED, int(stream.spans.max())))
        return train(method, config, stream, lengths, trials, **options)

    monkeypatch.setattr(jobs, "train_on_stream", record_call)
    adam, joint, baseline = run_command(
        f"bench --data images {SHORT} --seeds 2 --method adam joint l2"
    )
    assert set(calls) == {(True, 500), (False, 600)}
    grid = dict(baseline["grid"][baseline["form"]])
    assert max(grid.values()) == grid[baseline["strength"]]
    assert adam["shortfall"] == joint["score"] - adam["score"]
    assert f"{baseline['score']:.1f} ± {baseline['spread']:.1f}" in capsys.readouterr().out
    assert is_png("sal-optax-bench.png")
    assert not Path("sal-optax-bench.runs").exists()


@pytest.mark.usefixtures("image_directory")
def test_strengths_reach_protect_and_detections_are_counted():
    options = "--stream permuted --tasks 2 --steps 200 --batch-size 32 --seeds 1 --data images"
    weak, strong = run_command(f"bench {options} --method protect --strength protect=0,1e5")
    assert strong["missed"] == 0
    assert weak["curves"] != strong["curves"]


@pytest.mark.usefixtures("image_directory")
def test_settings_reach_protect(trainer, monkeypatch):
    (result,) = run_command(
        "bench --data images --method protect --set detect=False rank=3 strength=2"
    )
    monkeypatch.setattr(sal, "protect", mock.Mock(wraps=sal.protect))
    build_optimizer(METHODS["protect"], trainer.config, result["strength"])
    sal.protect.assert_called_once_with(2, detect=False, rank=3)


@pytest.mark.usefixtures("image_directory")
def test_threads_and_vmap_preserve_order_and_scores():
    line = f"bench --data images {SHORT} --method l2 adam --strength l2=1 --stream rotated blurred"
    plain, parallel = run_command(line), run_command(f"{line} --jobs 2 --lanes 2")
    assert [r["method"] for r in parallel] == ["l2", "adam"] * 2
    assert [r["score"] for r in parallel] == pytest.approx([r["score"] for r in plain], abs=0.5)
    assert parallel[0]["step_ms"] is None


def test_text_stream_reads_plain_files():
    for index, name in enumerate(text.SOURCES):
        Path(f"{name}.txt").write_bytes(b"ab%d" % index * 30_000)
    line = f"bench --stream text-small --text . {SHORT} --warmup 0 --seeds 1 --method online-ewc"
    (result,) = run_command(f"{line} --strength online-ewc=1")
    assert result["just_learned"] < 4  # chance is 5.5


@pytest.mark.usefixtures("image_directory")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--data nowhere", "dataset-fashion-mnist"),
        ("--stream split-class --tasks 6", "at most 5"),
        ("--model transformer", "mlp"),
        ("--tasks 1 --steps 5 5", "more lengths"),
        ("--stream text --standardise", "images"),
        ("--set colour=3", "colour"),
        ("--set strength=-1", "strength"),
        ("--strength si=1", "--method"),
        ("--strength adam=1", "METHOD="),
        ("--seeds 0", "--seeds"),
        ("--learning-rate nan", "--learning-rate"),
        ("--out figures.png", ".json"),
    ],
)
def test_invalid_option_is_rejected_before_training(capsys, line, message):
    with pytest.raises(SystemExit) as error:
        main(f"bench --data images {line}".split())
    assert message in f"{error.value} {capsys.readouterr().err.splitlines()[-1:]}"


@pytest.mark.usefixtures("image_directory")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --out cost.json --set rank=8 speed", "options go after `bench speed`"),
        ("bench --set rank=8 --out cost.json speed", "options go after `bench speed`"),
        ("bench --stream rotated harmless", "options go after `bench harmless`"),
        ("bench --validation page", "options go after `bench page`"),
        ("bench --set mask=False", "--set mask=False"),
        ("bench speed --set mask=False", "--set mask=False"),
        ("bench harmless --set mask=everything", "--set mask=everything"),
        ("bench --set dimension_numbers=3", "--set dimension_numbers=3"),
        ("bench --set anchor_dtype=half-ish", "anchor_dtype"),
        ("bench harmless --method rehearse --set axis_name=x", "--set axis_name=x"),
        ("bench harmless --method rehearse --set capacity=1000000", "from 1 to 100,000"),
        ("bench --method adam --set rank=8", "no --method"),
        ("bench speed --transform rehearse --set rank=8", "--transform"),
        ("bench --set strength=2 --strength protect=3", "ambiguous"),
        ("bench --method protect-rehearse --set strength=2", "ambiguous"),
        ("bench --method si --strength si:floored=1", "paper, normalised"),
        ("bench --method l2 --strength l2=1,much", "got much"),
        ("bench --out images/t10k-images-idx3-ubyte.gz/x.json", "--out: cannot write"),
        ("bench --data images --saved images/t10k-images-idx3-ubyte.gz", "--saved: cannot write"),
        ("bench --out taken.json", "taken.png/"),
        ("demo --out taken.png", "taken.png/"),
    ],
)
def test_misplaced_or_conflicting_option_is_rejected(capsys, line, message):
    Path("taken.png").mkdir()
    with pytest.raises(SystemExit) as error:
        main(line.split())
    assert message in f"{error.value} {capsys.readouterr().err.splitlines()[-1:]}"
    assert not list(Path().glob("*.json"))


def iterate_options(parser, words=()):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from iterate_options(subparser, (*words, name))
        else:
            yield [*words, action.option_strings[0]], action


def test_every_option_has_help_and_every_number_has_limits(capsys):
    options = list(iterate_options(build_parser()))
    assert all(action.help and action.type not in (int, float) for _, action in options)
    numbers = [(words, action) for words, action in options if isinstance(action.type, Range)]
    limited = {words[-1] for words, _ in numbers}
    assert {"--batch-size", "--seeds", "--tasks", "--depths", "--rank"} <= limited
    for words, action in numbers:
        with pytest.raises(SystemExit):
            main([*words, "9" * 40])
        error = capsys.readouterr().err.splitlines()[-1]
        assert words[-1] in error
        assert str(action.type) in error
        assert str(action.type) in action.help


def test_repeated_option_extends_itself_and_replaces_the_default():
    args = parse_arguments(["bench", "--stream", "still", "--stream", "blurred", "--data", "speed"])
    assert (args.stream, args.data) == (["still", "blurred"], Path("speed"))


@pytest.mark.usefixtures("image_directory")
def test_out_of_memory_error_is_explained(monkeypatch):
    monkeypatch.setattr(
        jobs, "train_on_stream", lambda *_, **__: jnp.zeros(2**48).block_until_ready()
    )
    with pytest.raises(SystemExit, match="out of memory"):
        main(["bench", "--data", "images"])


def test_speed_runs_without_optional_packages_and_pretrained_names_its_extra():
    blocked = ["huggingface_hub", "pooch", "safetensors", "tokenizers"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}));"
        "from sal_optax.bench.cli import main;"
        "main('bench speed --quick --part steps --transform nothing'.split());"
        "main(['bench', 'pretrained'])"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Saved sal-optax-speed.json" in process.stdout
    assert "sal-optax[pretrained]" in process.stderr


def test_speed_times_steps_after_a_consolidation():
    line = "bench speed --quick --part steps state --transform protect --framework nnx"
    results = run_command(line, "sal-optax-speed.json")
    plain, protected = results["steps"]
    assert protected["consolidations"] == 2
    assert protected["peak_mb"] > plain["peak_mb"]
    assert {"overhead_percent", "pause_steps", "compile_s"} <= protected.keys()
    assert 1 <= results["state"][0]["extra_state"] < 10


def test_speed_runs_scans_sweeps_and_compilations():
    line = "bench speed --quick --part steps sweep compile --transform continuity_tax --loop scan"
    results = run_command(line, "sal-optax-speed.json")
    assert [rows[1]["transform"] for rows in results.values()] == ["continuity_tax"] * 3
    assert results["sweep"][0]["peak_mb"] > 4 * results["steps"][0]["peak_mb"]


def test_h100_counts_name_the_missing_plugin(monkeypatch):
    monkeypatch.setattr(topologies, "get_topology_desc", mock.Mock(side_effect=RuntimeError))
    with pytest.raises(SystemExit, match=r"jax\[cuda13\]"):
        main(["bench", "speed", "--quick", "--part", "h100"])


def test_instruction_count_includes_operands_and_results():
    arguments = jnp.ones((8, 4), jnp.bfloat16), jnp.ones((8, 4), bool)
    select = jax.jit(lambda values, mask: jnp.where(mask, values, 0).astype(jnp.float32))
    counts = count_instructions(select.lower(*arguments).compile().as_text())
    assert counts == {"kernels": 1, "branches": 0, "loops": 0, "moved_gb": 32 * (2 + 1 + 4) / 1e9}


@pytest.mark.slow
def test_speed_times_protect_outputs_through_nnx():
    line = "bench speed --quick --part steps --transform protect_outputs --framework nnx"
    _, row = run_command(line, "sal-optax-speed.json")["steps"]
    assert row["extra_state"] > 1


@pytest.mark.slow
def test_speed_times_calls_outside_the_step_through_nnx():
    rows = run_command("bench speed --quick --part calls --framework nnx", "sal-optax-speed.json")
    assert {"calibrate", "remember", "add_reference"} <= {row["call"] for row in rows["calls"]}


def test_speed_supports_gradient_accumulation_and_a_noise_control():
    line = "bench speed --quick --part steps --transform nothing --loop accumulate multisteps"
    rows = run_command(f"{line} --framework nnx", "sal-optax-speed.json")["steps"]
    assert [row["transform"] for row in rows] == ["adamw", "nothing"] * 2
    assert rows[1]["extra_state"] == 0


def test_speed_measures_the_state_of_large_models():
    whole, undetected, split, _ = run_command(
        "bench speed --quick --part large", "sal-optax-speed.json"
    )["large"]
    assert whole["extra_state"] > 2 > undetected["extra_state"] > 1
    assert split["directions_percent"] < 1 < whole["directions_percent"]


def test_output_is_plain_text_and_valid_json(capsys):
    print_table("[bold]title", [{"[red]name": "[/oops]"}])
    assert "[/oops]" in capsys.readouterr().out
    write_results(Path("out.json"), [], [float("nan"), 1.5])
    assert json.loads(Path("out.json").read_text())["results"] == [None, 1.5]
