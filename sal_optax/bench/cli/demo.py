"""Run a short comparison that needs no download."""

import argparse
import os

from sal_optax.bench.cli.checks import check_output_file
from sal_optax.bench.cli.execution import execute_jobs
from sal_optax.bench.cli.forgetting import show_results
from sal_optax.bench.cli.options import STEPS, TASKS, add_option, add_output_options
from sal_optax.bench.runner import Result
from sal_optax.bench.scenarios.forgetting.demo import TASK_COUNT, TASK_LENGTH, make_demo_jobs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `sal-optax demo`."""
    add_option(parser, "--tasks", "number of permutations", type=TASKS, default=TASK_COUNT)
    add_option(parser, "--steps", "steps per task", type=STEPS, default=TASK_LENGTH)
    add_output_options(parser, "sal-optax-demo.png")


def run_subcommand(args: argparse.Namespace) -> None:
    """Trains four methods, prints their table and saves their curves."""
    check_output_file("--out", args.out, ".png")
    print(f"Learning {args.tasks} pixel permutations of 8 x 8 digits in sequence.")
    jobs = make_demo_jobs(args.tasks, args.steps)

    def show_scores(results: list[Result]) -> None:  # concurrent jobs distort each other's timings
        show_results([result | {"step_ms": None} for result in results], args.out)

    execute_jobs(args, jobs, show_scores, thread_count=os.process_cpu_count() or 1)
