"""Runs a subcommand's jobs. However they end, the results so far are printed and saved."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

from sal_optax.bench.cli.checks import check_directory, check_output_file
from sal_optax.bench.errors import UsageError
from sal_optax.bench.report import curves, forgetting, harmless, page, pretrained, speed
from sal_optax.bench.report.files import write_results
from sal_optax.bench.runner import Job, Result, clear_cache, run_jobs

PAGE_SECTIONS = [
    curves.SECTION,
    forgetting.SECTION,
    harmless.SECTION,
    pretrained.SECTION,
    speed.SECTION,
]


def check_page(args: argparse.Namespace, overrides: dict[str, Any] | None = None) -> None:
    """Validates `--page`. The page shows defaults, so a truthy value in `overrides` raises."""
    if args.page is None:
        return
    if flags := [flag for flag, value in (overrides or {}).items() if value]:
        raise UsageError(f"--page records default settings only, so it excludes {flags[0]}.")
    page.read_page(args.page, PAGE_SECTIONS)
    check_output_file("--page", args.page, ".md")
    for section in PAGE_SECTIONS:
        page.read_results(args.page, section)


def execute_jobs(
    args: argparse.Namespace,
    jobs: Sequence[Job],
    show: Callable[[list[Result]], None],
    *,
    to_json: Callable[[list[Result]], Any] | None = None,
    section: page.Section | None = None,
    keep_cache: bool = False,
    thread_count: int = 1,
) -> None:
    """Runs `jobs` with the cache in `--saved`, or else in a `.runs` directory beside `--out`.

    Args:
        args: The parsed options.
        jobs: The jobs to run.
        show: Prints or plots the results, at the end or after an interruption.
        to_json: Converts the results for `--out`, which is rewritten after each one.
        section: The section of `--page` that receives the results, if that option is given.
        keep_cache: Whether to keep the cache after success, which `--saved` implies.
        thread_count: How many jobs run concurrently.
    """
    if to_json:
        check_output_file("--out", args.out, ".json")
    cache_directory = args.saved or args.out.with_suffix(".runs")
    check_directory("--saved" if args.saved else "--out", cache_directory)
    results: list[Result] = []

    def save_results(finished: list[Result]) -> None:
        new_results, results[:] = finished[len(results) :], finished
        if to_json:
            write_results(args.out, args.command_line, to_json(results))
        if section and args.page:
            page.store_results(args.page, section, new_results if thread_count == 1 else results)

    try:
        run_jobs(jobs, cache_directory, save_results, thread_count)
    except KeyboardInterrupt:
        print(f"Finished runs are in {cache_directory}. Rerun to resume.", file=sys.stderr)
        raise
    finally:
        if results:
            show(results)
        if results and to_json:
            print(f"Saved {args.out}")
        if results and section and args.page:
            page.rewrite_page(args.page, PAGE_SECTIONS)
            print(f"Updated {args.page}")
    if not (args.saved or keep_cache):
        clear_cache(jobs, cache_directory)
