"""Terminal tables and page blocks of `bench speed`."""

from collections.abc import Callable, Sequence

import jax

from sal_optax.bench.cache import get_hardware_name
from sal_optax.bench.report.page import Renderer, Section, make_table_renderer
from sal_optax.bench.report.tables import Row, format_cell, group_results, print_table
from sal_optax.bench.runner import Result
from sal_optax.bench.scenarios.speed.parts import PARTS

_HEADINGS = {
    "step_ms": "step,\nms",
    "overhead_percent": "overhead,\n%",
    "overhead_error": "±",
    "extra_state": "extra state\n/ weights",
    "peak_mb": "peak,\nMB",
    "compile_s": "compile,\ns",
    "compile_ratio": "relative\nto adamw",
    "moved_gb": "memory traffic,\nGB",
    "pause_steps": "consolidation,\nsteps",
    "directions_percent": "factors per device,\n% of weights",
    "first_s": "first,\ns",
    "again_s": "repeated,\ns",
    "million_weights": "weights,\nmillions",
}
_STATIC_PARTS = ("state", "large", "h100")
_LABEL_FIELDS = ("model", "loop", "layers", "million_weights", "devices", "detect", "transform")


def split_by_part(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Groups the rows by part, without their `part` field."""
    return {
        part: [{key: value for key, value in row.items() if key != "part"} for row in rows]
        for part, rows in group_results(results, "part").items()
    }


def _build_rows(results: Sequence[Result]) -> list[Row]:
    hidden = ("part", "environment", "accelerator")
    return [
        {_HEADINGS.get(k, k): format_cell(value) for k, value in result.items() if k not in hidden}
        for result in results
    ]


def print_results(results: Sequence[Result]) -> None:
    """Prints one table per part."""
    for part, rows in group_results(results, "part").items():
        print_table(PARTS[part].title, _build_rows(rows))


def _format_timing(result: Result) -> str:
    if result["transform"] == "adamw":
        return f"{format_cell(result['step_ms'])} ms"
    error = "" if result["overhead_error"] is None else f" ± {result['overhead_error']:.0f}"
    return f"{result['overhead_percent']:+z.0f}{error}%"


def _make_pivot_renderer(
    parts: Sequence[str], row_fields: Sequence[str], format_value: Callable[[Result], str]
) -> Renderer:
    """Renders one column per transformation, and one row per value of `row_fields`."""

    def build_rows(results: list[Result]) -> list[Row]:
        rows: dict[tuple, dict[str, str]] = {}
        for result in results:
            labels = {_HEADINGS.get(f, f): format_cell(result.get(f)) for f in row_fields}
            row = rows.setdefault(tuple(labels.values()), labels)
            row[f"`{result['transform']}`"] = format_value(result)
        return list(rows.values())

    fields = (*row_fields, "transform")
    return make_table_renderer(build_rows, fields, lambda result: result["part"] in parts)


def _build_call_rows(results: list[Result]) -> list[Row]:
    rows: dict[str, dict[str, str]] = {}
    for result in results:
        row = rows.setdefault(result["call"], {"call": f"`{result['call']}`"})
        column = f"{result['model']}, {result['framework']}"
        row[column] = f"{result['first_s']:.2f} / {result['again_s']:.2f}"
    return list(rows.values())


def _add_accelerator(result: Result) -> Result:
    """Keeps an accelerator's timings apart from a CPU's. Counts do not depend on it."""
    is_separate = jax.default_backend() != "cpu" and result["part"] not in _STATIC_PARTS
    return result | {"accelerator": get_hardware_name()} if is_separate else result


SECTION = Section(
    "speed",
    ("part", "accelerator", *_LABEL_FIELDS, "framework", "call", "machine", "size", "method"),
    {
        "steps": _make_pivot_renderer(
            ("steps", "sweep"), ("model", "loop", "accelerator"), _format_timing
        ),
        "compile": _make_pivot_renderer(
            ("compile",), ("layers", "accelerator"), lambda r: f"{format_cell(r['compile_s'])} s"
        ),
        "state": _make_pivot_renderer(
            ("state",), ("million_weights",), lambda r: f"{r['extra_state']:.3f}".rstrip("0")
        ),
        "h100": make_table_renderer(_build_rows, ("transform",), lambda r: r["part"] == "h100"),
        "large": make_table_renderer(_build_rows, ("devices",), lambda r: r["part"] == "large"),
        "calls": make_table_renderer(
            _build_call_rows, ("model", "framework"), lambda r: r["part"] == "calls"
        ),
    },
    _add_accelerator,
)
