"""The benchmarks page is generated from result files, which each subcommand can update."""

import shutil
from pathlib import Path

import jax
import pytest

from sal_optax.bench.cli import main
from sal_optax.bench.report import page as page_module
from sal_optax.bench.scenarios.harmless import SCENARIOS
from sal_optax.bench.scenarios.harmless.scenario import Scenario
from sal_optax.bench.scenarios.speed.parts import PARTS, Part
from sal_optax.bench.training.transforms import IDENTITY, Outcome

pytestmark = pytest.mark.usefixtures("image_directory")
DOCS = Path(__file__).parents[2] / "docs"
PAGE = "bench page --data images --page page.md --saved runs --case split-domain"


@pytest.fixture
def page():
    names = ("overview", "rivals", "told", "plots", "harmless", "compile")
    blocks = (f"On {name}.\n<!-- measured: {name} -->\nstale\n<!-- end -->\n" for name in names)
    Path("page.md").write_text("".join(blocks))
    return Path("page.md")


def test_interrupted_command_updates_the_page_and_resumes(trainer, page):
    line = f"{PAGE} --method adam protect l2 mas protect-told"
    trainer.interrupt_index = 4
    with pytest.raises(SystemExit, match="130"):
        main(line.split())
    assert f"|split-domain|51.0 ± 1.0|\n\nMeasured with jax {jax.__version__}" in page.read_text()
    main(line.split())
    text = page.read_text()
    assert "|split-domain|51.0 ± 1.0|71.0 ± 1.0, mas|81.0 ± 1.0|4, 0|" in text
    assert "|mas|71.0 ± 1.0|normalised|10|paper 57.0, normalised 77.0|" in text
    assert "|split-domain|51.0 ± 1.0|81.0 ± 1.0|" in text
    assert "stale" not in text
    assert "On rivals." in text


def test_afresh_retrains_only_the_selected_rows(trainer, page):
    main(f"{PAGE} rotated-clip rotated --method adam protect".split())
    expected, trainer.trials = page.read_text(), []
    assert "rotated `--clip 1.0`" in expected
    assert "(images/rotated.png)" in expected
    assert Path("images/rotated.png").read_bytes().startswith(b"\x89PNG")
    main(f"{PAGE} --method protect --afresh".split())
    assert trainer.trials == [("", seed, 1) for seed in range(3)]
    assert page.read_text() == expected


def test_new_rows_replace_old_ones_and_each_states_its_hardware(page, monkeypatch):
    def measure(names, score, hardware):
        scenario = Scenario("", lambda spec, *_: Outcome(80 if spec == IDENTITY else score, ()))
        for name in names:
            monkeypatch.setitem(SCENARIOS, name, scenario)
        monkeypatch.setattr(page_module, "get_hardware_name", lambda: hardware)
        main(["bench", "harmless", "--page", "page.md", "--kind", *names])

    measure(["steady", "sgd", "lion"], 80, "old CPU")
    measure(["sgd"], 79, "new CPU")
    text = page.read_text()
    assert "|`steady`|80|+0.0|\n|`sgd`|80|**-1.0**|\n|`lion`|80|+0.0|" in text
    assert f"on old CPU. For `sgd`: jax {jax.__version__} on new CPU." in text


def test_speed_rows_reach_the_page(page, monkeypatch):
    rows = [{"transform": name, "layers": 12, "compile_s": 2.0} for name in ("adamw", "protect")]
    monkeypatch.setitem(PARTS, "compile", Part("Compile", lambda options: rows))
    main(["bench", "speed", "--part", "compile", "--page", "page.md"])
    assert "|layers|`adamw`|`protect`|\n|---|---|---|\n|12|2 s|2 s|" in page.read_text()


@pytest.mark.parametrize(
    ("edit", "line", "message"),
    [
        (str, f"{PAGE} --no-training", "no results"),
        (str, f"{PAGE} --method der", "--method names der"),
        (str, f"{PAGE} --page elsewhere.md", "not a file"),
        (str, "bench speed --quick --page page.md", "excludes --quick"),
        (str, "bench harmless --set rank=2 --page page.md", "excludes --set"),
        (lambda text: text.replace("<!-- end -->", "", 1), PAGE, "must contain blocks"),
        (lambda text: text.replace("told", "unknown"), PAGE, "must contain blocks"),
    ],
)
def test_invalid_request_leaves_the_page_unchanged(page, edit, line, message):
    page.write_text(expected := edit(page.read_text()))
    with pytest.raises(SystemExit, match=message):
        main(line.split())
    assert page.read_text() == expected


def test_corrupt_result_file_is_named_before_training(trainer, page):
    Path("results").mkdir()
    Path("results/speed.jsonl").write_text("{")
    with pytest.raises(SystemExit, match=r"speed\.jsonl is corrupt"):
        main(PAGE.split())
    assert not trainer.trials


def test_manual_page_matches_its_result_files():
    shutil.copytree(DOCS, "docs", ignore=shutil.ignore_patterns("_build"))
    main(["bench", "page", "--no-training"])
    assert Path("docs/benchmarks.md").read_bytes() == (DOCS / "benchmarks.md").read_bytes()
