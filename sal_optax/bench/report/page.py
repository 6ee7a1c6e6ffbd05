"""Regenerates the marked blocks of the benchmarks page from the result files beside it.

A block runs from a line `<!-- measured: NAME -->` to `<!-- end -->`. Results are stored in
`results/SECTION.jsonl`, one per line, each with the environment that measured it.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from sal_optax.bench.cache import get_hardware_name
from sal_optax.bench.errors import DataError, UsageError
from sal_optax.bench.report.files import encode_json, write_atomically
from sal_optax.bench.report.tables import Row, format_markdown_table, group_results
from sal_optax.bench.runner import Result

_BLOCK_PATTERN = re.compile(r"(<!-- measured: (\w+) --> *\n).*?(<!-- end -->)", re.DOTALL)
type Renderer = Callable[[list[Result], Path], str]  # takes the page's directory


class Section(NamedTuple):
    """One result file, and the blocks that are rendered from it."""

    name: str
    key_fields: tuple[str, ...]  # a new result replaces the stored one that agrees on these
    blocks: Mapping[str, Renderer]
    compact: Callable[[Result], Result] = lambda result: result  # drops fields before storing


def describe_environments(results: Sequence[Result], fields: Sequence[str]) -> str:
    """States the environment of most results, then the others with their values of `fields`."""
    groups = sorted(group_results(results, "environment").items(), key=lambda item: -len(item[1]))
    sentences = [f"Measured with {groups[0][0]}."]
    for environment, group in groups[1:]:
        others = [result for result in results if result["environment"] != environment]
        # Prefer a single field whose values identify the group.
        unique = [f for f in fields if not {r.get(f) for r in group} & {r.get(f) for r in others}]
        labels = (" ".join(str(r[f]) for f in unique[:1] or fields if f in r) for r in group)
        sentences.append(f"For `{'`, `'.join(dict.fromkeys(labels))}`: {environment}.")
    return " ".join(sentences)


def make_table_renderer(
    build_rows: Callable[[list[Result]], Sequence[Row]],
    label_fields: Sequence[str],
    select: Callable[[Result], object] = lambda result: True,
) -> Renderer:
    """Returns a renderer of the selected results, as a table followed by its environments."""

    def render(results: list[Result], directory: Path) -> str:
        results = list(filter(select, results))
        if not (rows := build_rows(results) if results else []):
            return ""
        return f"{format_markdown_table(rows)}\n\n{describe_environments(results, label_fields)}"

    return render


def _get_results_path(page: Path, section: Section) -> Path:
    return page.parent / "results" / f"{section.name}.jsonl"


def read_results(page: Path, section: Section) -> list[Result]:
    """Returns the stored results of `section`."""
    path = _get_results_path(page, section)
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        results = [json.loads(line) for line in lines if line.strip()]
        group_results(results, "environment")
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is corrupt ({error!r}). Restore or delete it.") from error
    return results


def store_results(page: Path, section: Section, results: Iterable[Result]) -> None:
    """Merges `results` into the section's file, and records the current environment in them."""
    merged = {}
    environment = f"jax {jax.__version__} on {get_hardware_name()}"
    stamped = [section.compact(result) | {"environment": environment} for result in results]
    for result in [*read_results(page, section), *stamped]:
        merged[tuple(result.get(field) for field in section.key_fields)] = result
    lines = "".join(f"{encode_json(result)}\n" for result in merged.values())
    write_atomically(_get_results_path(page, section), lines)


def read_page(page: Path, sections: Iterable[Section]) -> str:
    """Returns the page's text, which must have at least one block and no unknown one."""
    if not page.is_file():
        raise UsageError(f"--page {page} is not a file. Run in the repository root, or name it.")
    try:
        text = page.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise UsageError(f"--page {page} is not UTF-8: {error}") from error
    names = [match[2] for match in _BLOCK_PATTERN.finditer(text)]
    known = [name for section in sections for name in section.blocks]
    # A block without its end marker would otherwise overwrite the prose up to the next one's.
    if not names or set(names) - set(known) or len(names) != text.count("<!-- measured:"):
        raise UsageError(
            f"--page {page} must contain blocks from a line `<!-- measured: NAME -->` to "
            f"`<!-- end -->`, where NAME is one of {', '.join(known)}."
        )
    return text


def rewrite_page(page: Path, sections: Sequence[Section]) -> None:
    """Renders every block from the stored results, and leaves the prose unchanged."""
    results = {section.name: read_results(page, section) for section in sections}
    if not any(results.values()):
        raise UsageError(f"{page.parent / 'results'} has no results, so {page} is unchanged.")

    def render_block(match: re.Match) -> str:
        section = next(section for section in sections if match[2] in section.blocks)
        content = section.blocks[match[2]](results[section.name], page.parent)
        return f"{match[1]}\n{content or 'Not measured.'}\n\n{match[3]}"

    write_atomically(page, _BLOCK_PATTERN.sub(render_block, read_page(page, sections)))
