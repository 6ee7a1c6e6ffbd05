"""The terminal table and the page block of `bench harmless`."""

from collections.abc import Sequence

from sal_optax.bench.report.page import Section, make_table_renderer
from sal_optax.bench.report.tables import Row, format_number, group_results, print_table
from sal_optax.bench.runner import Result


def _format_difference(result: Result, digits: int) -> str:
    unit = "%" * result["metric"]["relative"]
    return format_number(result["difference"], f"+z.{digits}f", unit) or "diverged"


def _build_terminal_row(result: Result) -> Row:
    metric = result["metric"]
    spec = f".{metric['digits']}f"
    return {
        "kind": result["kind"] + "*" * result["calibrated"],
        "held\nout": "yes" if result["held_out"] else "no",
        "score": metric["name"],
        "alone": format_number(result["alone"], spec),
        f"with\n{result['method']}": format_number(result[result["method"]], spec),
        "difference": _format_difference(result, 2),
        "limit": f"-{metric['limit']:g}{'%' * metric['relative']}",
        "harmed": "YES" if result["harmed"] else "no",
        "detections": format_number(result["detections"], ".1f"),
        "withdrawals": format_number(result["withdrawals"], ".1f"),
    }


def print_results(results: Sequence[Result]) -> None:
    """Prints one row per scenario, and how many exceed their limit."""
    harmed_count = sum(result["harmed"] for result in results)
    caption = f"{harmed_count} of {len(results)} kinds harmed. A negative difference is worse."
    if any(result["calibrated"] for result in results):
        caption += "\n* calibrated, and compared with protect(detect=False)"
    title = f"Ordinary runs, alone and with {results[0]['method']}()"
    print_table(title, list(map(_build_terminal_row, results)), caption)


def _build_page_row(results: list[Result]) -> Row:
    first, metric_name = results[0], results[0]["metric"]["name"]
    suffix = "" if metric_name.startswith("accuracy") else f" {metric_name}"
    row = {
        "Kind": f"`{first['kind']}`" + "†" * first["held_out"],
        "Alone": format_number(first["alone"], ".3g", suffix),
        "Detections": format_number(first.get("detections"), ".2g"),
    }
    for result in results:
        cell = _format_difference(result, 1)
        row[f"`{result['method']}()`"] = f"**{cell}**" if result["harmed"] else cell
    return row


def _build_page_rows(results: list[Result]) -> list[Row]:
    groups = group_results(results, "kind").values()
    return [_build_page_row(sorted(group, key=lambda r: r["method"])) for group in groups]


SECTION = Section(
    "harmless",
    ("kind", "method"),
    {"harmless": make_table_renderer(_build_page_rows, ("method", "kind"))},
)
