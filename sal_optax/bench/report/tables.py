"""Tables for the terminal and for Markdown. A row maps column headings to formatted cells."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sal_optax.bench.runner import Result

type Row = Mapping[str, str]


def format_number(value: Any, spec: str, suffix: str = "") -> str:
    """Formats `value`, or returns an empty string for `None`."""
    return "" if value is None else format(value, spec) + suffix


def format_cell(value: Any) -> str:
    """Formats any value, with at least three significant digits for a float."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def group_results(results: Iterable[Result], key: str) -> dict[Any, list[Result]]:
    """Groups `results` by their value for `key`, in order of first appearance."""
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(result[key], []).append(result)
    return groups


def _get_nonempty_columns(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if any(row.get(name) for row in rows)]


def print_table(title: str, rows: Sequence[Row], caption: str = "") -> None:
    """Prints the non-empty columns of `rows`, without truncating any cell."""
    columns = _get_nonempty_columns(rows)
    table = Table(title=Text(title), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        table.add_column(Text(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(Text(row.get(name, "")) for name in columns))
    console = Console(width=400, markup=False, highlight=False)
    console.print(table)
    if caption:
        console.print(caption)


def format_markdown_table(rows: Sequence[Row]) -> str:
    """Returns the non-empty columns of `rows` as a Markdown table."""
    columns = _get_nonempty_columns(rows)
    header = [name.replace("\n", " ") for name in columns]
    lines = [header, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"|{'|'.join(cells)}|" for cells in lines)
