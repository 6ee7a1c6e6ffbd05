"""Measure time and memory relative to the optimizer alone."""

import argparse
import functools

from sal_optax.bench.cli import options
from sal_optax.bench.cli.checks import check_settings
from sal_optax.bench.cli.execution import check_page, execute_jobs
from sal_optax.bench.cli.options import Range
from sal_optax.bench.errors import UsageError
from sal_optax.bench.report.speed import SECTION, print_results, split_by_part
from sal_optax.bench.scenarios.speed.parts import (
    DEFAULT_PARTS,
    PARTS,
    PROTECT_TRANSFORMS,
    TRANSFORMS,
    SpeedOptions,
    make_jobs,
)
from sal_optax.bench.scenarios.speed.timing import LOOPS
from sal_optax.bench.scenarios.speed.workloads import FRAMEWORKS, WORKLOADS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `sal-optax bench speed`."""
    add = functools.partial(options.add_option, parser)
    add_list = functools.partial(add, nargs="+")
    add_list("--part", "measurements", choices=PARTS, default=DEFAULT_PARTS)
    add_list("--transform", "transformations", choices=TRANSFORMS, default=list(TRANSFORMS))
    add_list("--loop", "how steps are called", choices=LOOPS, default=["jit"])
    add_list("--framework", "Flax APIs", choices=FRAMEWORKS, default=["linen"])
    add_list("--model", "all that suit the device, or some of", choices=WORKLOADS)
    add_list("--depths", "layer counts, for compile time", type=Range(1, 256), default=[12, 48])
    add("--rounds", "timed rounds per optimizer", type=Range(1, 1000), default=5)
    add("--round-steps", "steps per round; the default depends on the model", type=Range(1, 2000))
    add("--cpu-time", "measure process CPU time, for a busy machine", action="store_true")
    add("--quick", "a smoke test, with unreliable timings", action="store_true")
    options.add_settings_option(parser)
    options.add_output_options(parser, "sal-optax-speed.json")
    options.add_page_option(parser)


def run_subcommand(args: argparse.Namespace) -> None:
    """Runs each selected part."""
    if args.settings and not {*PROTECT_TRANSFORMS} & {*args.transform}:
        raise UsageError("--set gives settings of protect(), which --transform excludes.")
    check_page(args, {"--set": args.settings, "--quick": args.quick})
    check_settings(dict(args.settings))
    jobs = make_jobs(args.part, SpeedOptions(**options.select_fields(SpeedOptions, args)))
    execute_jobs(args, jobs, print_results, to_json=split_by_part, section=SECTION)
