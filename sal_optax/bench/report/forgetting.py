"""Terminal tables and page blocks for the forgetting benchmarks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sal_optax.bench.report.charts import save_chart
from sal_optax.bench.report.page import Renderer, Section, make_table_renderer
from sal_optax.bench.report.tables import Row, format_number, group_results, print_table
from sal_optax.bench.runner import Result
from sal_optax.bench.scenarios.forgetting.cases import CAPACITY, CASES
from sal_optax.bench.scenarios.forgetting.experiments import Options
from sal_optax.bench.training.methods import METHODS

type ResultsByMethod = Mapping[str, Result]


def _format_score(result: Result | None) -> str:
    if result is None:
        return ""
    cells = (format_number(result[key], f".{result['digits']}f") for key in ("score", "spread"))
    return " ± ".join(filter(None, cells)) or "diverged"


def _format_strength(result: Result) -> str:
    return format_number(result["strength"], ".3g") + "!" * result.get("at_edge", False)


def _format_detection_errors(result: Result) -> str:
    return ", ".join(f"{round(result[key], 2):g}" for key in ("missed", "false") if key in result)


def _build_terminal_row(result: Result) -> Row:
    spec, vmap_size = f".{result['digits']}f", result["lanes"]
    return {
        "method": result["method"] + "*" * result["told"],
        "form": result["form"],
        "strength": _format_strength(result),
        "final": _format_score(result),
        "forgetting": format_number(result["forgetting"], spec),
        "at task\nend": format_number(result["just_learned"], spec),
        "gap to\njoint": format_number(result["shortfall"], spec),
        "gap\nclosed": format_number(result["gap_closed"], ".0f", "%"),
        "missed,\nfalse": _format_detection_errors(result),
        "step,\nms": format_number(result["step_ms"], ".2f", f" for {vmap_size}" * (vmap_size > 1)),
    }


def print_results(results: Sequence[Result]) -> None:
    """Prints one table per stream."""
    notes = {"told": "* given task boundaries", "at_edge": "! at the edge of the tuning range"}
    for name, group in group_results(results, "stream").items():
        caption = "  ".join(note for key, note in notes.items() if any(r.get(key) for r in group))
        title = f"{name}, {group[0]['recipe']['model']}: {group[0]['metric']}"
        print_table(title, list(map(_build_terminal_row, group)), caption)


def _format_case_label(result: Result) -> str:
    """Returns the case's stream and command line options, and its metric unless accuracy."""
    case, words = CASES[result["stream"]], []
    for key, value in dataclasses.asdict(case.options).items():
        if value == getattr(Options, key):
            continue
        if key == "settings":
            key, value = "set", tuple("=".join(map(str, setting)) for setting in value)
        values = () if value is True else value if isinstance(value, tuple) else (value,)
        words += [f"--{key.replace('_', '-')}", *map(str, values)]
    if case.capacity != CAPACITY:
        words += ["--capacity", str(case.capacity)]
    options = f" `{' '.join(words)}`" if words else ""
    return case.stream + options + (f" ({result['metric']})" if result["sign"] < 0 else "")


def _index_by_case(results: Sequence[Result]) -> dict[str, ResultsByMethod]:
    groups = group_results(results, "stream")
    return {name: {r["method"]: r for r in groups[name]} for name in CASES if name in groups}


def _rank_baselines(results: ResultsByMethod, uses_replay: bool | None = None) -> list[Result]:
    baselines = [
        result
        for name, result in results.items()
        if METHODS[name].is_tuned and result["score"] is not None
        if uses_replay in (None, METHODS[name].build_replay is not None)
    ]
    return sorted(baselines, key=lambda result: -result["sign"] * result["score"])


def _build_overview_rows(results: ResultsByMethod) -> list[Row]:
    def format_best(uses_replay: bool) -> str:
        best = _rank_baselines(results, uses_replay)[:1]
        return "".join(f"{_format_score(result)}, {result['method']}" for result in best)

    row = {
        "Adam": _format_score(results.get("adam")),
        "Best regularizer": format_best(False),
        "`protect()`": _format_score(results.get("protect")),
        "Best replay": format_best(True),
        "`rehearse()`": _format_score(results.get("rehearse")),
        "Both": _format_score(results.get("protect-rehearse")),
        "`protect_outputs()`": _format_score(results.get("protect-outputs")),
        "Joint": _format_score(results.get("joint")),
        "Missed, false": _format_detection_errors(results.get("protect", {})),
    }
    return [row]


def _build_baseline_rows(results: ResultsByMethod) -> list[Row]:
    def format_validation_scores(result: Result) -> str:
        select, spec = max if result["sign"] > 0 else min, f".{result['digits']}f"
        scores = {k: [y for _, y in grid if y is not None] for k, grid in result["grid"].items()}
        return ", ".join(f"{k} {select(y):{spec}}".strip() for k, y in scores.items() if y)

    return [
        {
            "Baseline": result["method"],
            "Test": _format_score(result),
            "Form": result["form"],
            "Strength": _format_strength(result),
            "Validation, by form": format_validation_scores(result),
        }
        for result in _rank_baselines(results)
    ]


def _build_boundary_rows(results: ResultsByMethod) -> list[Row]:
    if "protect-told" not in results:
        return []
    given, detected = results["protect-told"], results.get("protect")
    return [{"Given": _format_score(given), "Detected": _format_score(detected)}]


def _make_case_renderer(
    build_rows: Callable[[ResultsByMethod], list[Row]], shows_method: Callable[[str], bool]
) -> Renderer:
    def build_all_rows(results: list[Result]) -> list[Row]:
        return [
            {"Stream": _format_case_label(next(iter(by_method.values()))), **row}
            for by_method in _index_by_case(results).values()
            for row in build_rows(by_method)
        ]

    fields = ("stream", "method")
    return make_table_renderer(build_all_rows, fields, lambda r: shows_method(r["method"]))


def _render_plots(results: list[Result], directory: Path) -> str:
    """Redraws a case's plot if Adam and `protect()` have stored curves, and links existing ones."""
    links = []
    for name, by_method in _index_by_case(results).items():
        image = f"images/{name.replace('-', '_')}.png"
        drawable = {key: r for key, r in by_method.items() if "curves" in r and r["score"]}
        if {"adam", "protect"} <= drawable.keys():
            shown = [drawable["adam"], *_rank_baselines(drawable, False)[:1], drawable["protect"]]
            (directory / image).parent.mkdir(exist_ok=True)
            save_chart(directory / image, shown)
        if CASES[name].is_plotted and (directory / image).exists():
            links.append(f"![Task scores over time on {name}]({image})")
    return "\n\n".join(links)


def _compact_result(result: Result) -> Result:
    curves = {task: [round(y, 3) for y in scores] for task, scores in result["curves"].items()}
    compact = {key: value for key, value in result.items() if key != "curves"}
    return compact | {"curves": curves} if CASES[result["stream"]].is_plotted else compact


SECTION = Section(
    "forgetting",
    ("stream", "method"),
    {
        "overview": _make_case_renderer(_build_overview_rows, lambda m: m != "protect-told"),
        "rivals": _make_case_renderer(_build_baseline_rows, lambda m: METHODS[m].is_tuned),
        "told": _make_case_renderer(_build_boundary_rows, {"protect", "protect-told"}.__contains__),
        "plots": _render_plots,
    },
    _compact_result,
)
