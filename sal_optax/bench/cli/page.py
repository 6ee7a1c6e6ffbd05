"""Measure the forgetting section of the benchmarks page, and regenerate the page."""

import argparse
import dataclasses
import functools

from sal_optax.bench.cli import options
from sal_optax.bench.cli.execution import PAGE_SECTIONS, check_page, execute_jobs
from sal_optax.bench.errors import UsageError
from sal_optax.bench.report.forgetting import SECTION, print_results
from sal_optax.bench.report.page import rewrite_page
from sal_optax.bench.runner import clear_cache
from sal_optax.bench.scenarios.forgetting.cases import CASES
from sal_optax.bench.scenarios.forgetting.experiments import load_experiment
from sal_optax.bench.scenarios.forgetting.jobs import add_relative_metrics, make_job
from sal_optax.bench.training.methods import METHODS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `sal-optax bench page`."""
    options.add_page_option(parser, "docs/benchmarks.md")
    options.add_path_option(parser, "--saved", "the result cache", "DIR", "sal-optax-page.runs")
    options.add_option(parser, "--case", "all cases, or some of", nargs="+", choices=CASES)
    options.add_option(parser, "--method", "all methods, or some of", nargs="+", choices=METHODS)
    group = parser.add_mutually_exclusive_group()
    add_flag = functools.partial(options.add_option, group, action="store_true")
    add_flag("--afresh", "first delete the cached runs of these methods on these cases")
    add_flag("--no-training", "only regenerate the page from its result files")
    options.add_data_options(parser)


def run_subcommand(args: argparse.Namespace) -> None:
    """Trains the selected methods on the selected cases, and updates the page."""
    check_page(args)
    if args.no_training:
        rewrite_page(args.page, PAGE_SECTIONS)
        return print(f"Updated {args.page}")
    cases, jobs = {name: CASES[name] for name in args.case or CASES}, []
    if unused := set(args.method or ()).difference(*(case.methods for case in cases.values())):
        raise UsageError(f"--method names {', '.join(sorted(unused))}, which no selected case has.")
    overrides = {"data": args.data, "text": args.text}
    for name, case in cases.items():
        if methods := [m for m in dict.fromkeys(args.method or case.methods) if m in case.methods]:
            case_options = dataclasses.replace(case.options, capacity=case.capacity, **overrides)
            experiment = load_experiment(case.stream, case_options)._replace(name=name)
            jobs += [make_job(experiment, method) for method in methods]
    if args.afresh:
        clear_cache(jobs, args.saved)
        print("To resume after an interruption, omit --afresh.")
    execute_jobs(args, jobs, lambda r: print_results(add_relative_metrics(r)), section=SECTION)
