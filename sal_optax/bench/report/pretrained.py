"""Terminal tables and the page block of `bench pretrained`."""

from collections.abc import Sequence

import numpy as np

from sal_optax.bench.report.page import Section, make_table_renderer
from sal_optax.bench.report.tables import Row, format_number, group_results, print_table
from sal_optax.bench.runner import Result
from sal_optax.bench.scenarios.pretrained import STREAMS, add_relative_metrics


def _build_row(result: Result) -> Row:
    return {
        "method": result["method"],
        "rate": format_number(result.get("rate"), "g"),
        **{task: format_number(loss, ".3f") for task, loss in result["final"].items()},
        "mean": format_number(result["loss"], ".3f"),
        "KL": format_number(result.get("kl"), ".3g"),
        "new task\naccuracy": format_number(result.get("accuracy"), ".1f"),
        "gain": format_number(result.get("share_of_gain"), ".0%"),
        "forgetting": format_number(result.get("share_of_forgetting"), ".0%"),
        "gap to\njoint": format_number(result.get("shortfall"), ".3f"),
    }


def _build_stream_rows(results: Sequence[Result]) -> list[Row]:
    before = results[0]["before"]
    checkpoint = {"method": "before", "final": before, "loss": np.mean(list(before.values()))}
    return list(map(_build_row, [checkpoint, *add_relative_metrics(results)]))


def print_results(results: Sequence[Result]) -> None:
    """Prints one table per stream, with the checkpoint's own losses first."""
    for name, group in group_results(results, "stream").items():
        title = f"{name}: held-out loss in nats, seeds: {group[0]['seeds']}"
        print_table(title, _build_stream_rows(group), "Gain and forgetting are relative to adam.")


def _build_page_rows(results: list[Result]) -> list[Row]:
    groups = group_results(results, "stream").items()
    return [{"stream": name, **row} for name, group in groups for row in _build_stream_rows(group)]


SECTION = Section(
    "pretrained",
    ("stream", "method"),
    {
        f"pretrained_{modality}": make_table_renderer(
            _build_page_rows,
            ("stream", "method"),
            lambda result, modality=modality: STREAMS[result["stream"]][0] == modality,
        )
        for modality in ("text", "images")
    },
    lambda result: {key: value for key, value in result.items() if key != "runs"},
)
