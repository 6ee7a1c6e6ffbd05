"""Measure catastrophic forgetting on task streams, or run one of the subcommands."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

from sal_optax.bench.cli import options
from sal_optax.bench.cli.checks import check_output_file, check_settings
from sal_optax.bench.cli.execution import execute_jobs
from sal_optax.bench.cli.options import POSITIVE, STEPS, STRENGTH, Range, add_option
from sal_optax.bench.errors import UsageError
from sal_optax.bench.models import MODELS
from sal_optax.bench.report.charts import save_chart
from sal_optax.bench.report.forgetting import print_results
from sal_optax.bench.runner import Result
from sal_optax.bench.scenarios.forgetting.experiments import PROTOCOLS, Options, load_experiment
from sal_optax.bench.scenarios.forgetting.jobs import add_relative_metrics, make_job
from sal_optax.bench.training.methods import METHODS, OPTIMIZERS, SCHEDULES


def _parse_strengths(text: str) -> tuple[str, list[tuple[str, float]]]:
    target, _, numbers = text.partition("=")
    name, _, variant = target.partition(":")
    names = [name for name, method in METHODS.items() if method.strength]
    if name not in names or not numbers:
        raise argparse.ArgumentTypeError(f"expected METHOD=X[,Y...] for {', '.join(names)}")
    variants = METHODS[name].get_variants()
    if variant and variant not in variants:
        known = f"the forms {', '.join(variants)}" if len(variants) > 1 else "only one form"
        raise argparse.ArgumentTypeError(f"{name} has {known}, got {variant}")
    return name, [(variant or METHODS[name].variant, STRENGTH(x)) for x in numbers.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `sal-optax bench`."""
    add, default_methods = functools.partial(add_option, parser), ["adam", "joint", "protect"]
    add("--stream", "streams", nargs="+", choices=PROTOCOLS, default=["rotated"])
    add("--method", "methods", nargs="+", choices=[*METHODS, "all"], default=default_methods)
    add("--capacity", "replay buffer size", type=options.CAPACITY, default=Options.capacity)
    add("--seeds", "number of seeds", type=options.SEEDS, default=3)
    add("--first-seed", "the first seed", type=options.FIRST_SEED, default=0)
    options.add_settings_option(parser)
    options.add_data_options(parser)
    options.add_output_options(parser, "sal-optax-bench.json")

    add = functools.partial(add_option, parser.add_argument_group("overrides of the protocol"))
    add("--model", "the network", choices=MODELS)
    add("--tasks", "number of tasks", type=options.TASKS)
    add("--steps", "task lengths, repeated as needed", type=STEPS, nargs="+")
    add("--batch-size", "examples per step", type=options.BATCH_SIZE)
    add("--standardise", "scale pixels to mean 0 and variance 1", action="store_true")
    add("--optimizer", "the base optimizer of every method", choices=OPTIMIZERS, default="adam")
    add("--learning-rate", "0.001 by default, or 0.02 for sgd", type=POSITIVE)
    add("--schedule", "learning rate schedule", choices=SCHEDULES, default="constant")
    add("--warmup", "warm-up steps", type=Range(0, STEPS.high))
    add("--clip", "maximum gradient norm", type=POSITIVE)
    add("--loss-scale", "a factor on the loss", type=POSITIVE, default=1.0)
    add("--validation", "evaluate on the validation split", action="store_true")

    add = functools.partial(add_option, parser.add_argument_group("tuning and parallelism"))
    kwargs = {"type": _parse_strengths, "metavar": "METHOD[:FORM]=X[,Y...]", "default": []}
    add("--strength", f"run these, each {STRENGTH}, instead of tuning", nargs="+", **kwargs)
    add("--grid", "decades in the initial tuning grid", type=Range(3, 15), default=3)
    add("--lanes", "runs of a baseline in one vmap; 1 on a CPU by default", type=Range(1, 16))
    add("--jobs", "methods that compile and run concurrently", type=Range(1, 64), default=1)


def _collect_strengths(args: argparse.Namespace, methods: Sequence[str]) -> dict[str, list]:
    strengths: dict[str, list] = {}
    for name, pairs in args.strength:
        strengths[name] = list(dict.fromkeys([*strengths.get(name, []), *pairs]))
    if unused := strengths.keys() - methods:
        raise UsageError(f"--strength names {', '.join(sorted(unused))}, but --method does not.")
    protecting = [name for name in methods if name.startswith("protect")]
    if args.settings and not protecting:
        raise UsageError("--set gives settings of protect(), which no --method here runs.")
    if (strength := dict(args.settings).get("strength")) is not None:
        if "protect-rehearse" in methods or strengths.keys() & protecting:
            raise UsageError("--set strength is ambiguous here. Use --strength METHOD=X.")
        strengths |= {name: [("", strength)] for name in protecting}
    return strengths


def show_results(results: Sequence[Result], chart_path: Path) -> None:
    """Prints the tables and saves the chart."""
    print_results(add_relative_metrics(results))
    save_chart(chart_path, results)
    print(f"Saved {chart_path}")


def run_subcommand(args: argparse.Namespace) -> None:
    """Runs every method on every stream."""
    check_output_file("--out", args.out, ".json")
    check_output_file("--out", chart_path := args.out.with_suffix(".png"), ".png")
    methods = list(METHODS if "all" in args.method else dict.fromkeys(args.method))
    strengths, settings = _collect_strengths(args, methods), dict(args.settings)
    check_settings(settings)
    settings.pop("strength", None)
    converted = {"settings": tuple(settings.items()), "steps": args.steps and tuple(args.steps)}
    overrides = Options(**options.select_fields(Options, args) | converted)
    experiments = [load_experiment(name, overrides) for name in dict.fromkeys(args.stream)]
    for experiment in experiments if any(METHODS[name].is_tuned for name in methods) else ():
        experiment.get_validation_stream()  # raises now if the split is too small
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    build_job = functools.partial(make_job, seeds=seeds, grid_size=args.grid, vmap_size=args.lanes)
    jobs = [build_job(e, m, strengths=strengths.get(m, ())) for e in experiments for m in methods]

    def drop_shared_timings(results: list[Result]) -> list[Result]:
        return results if args.jobs == 1 else [result | {"step_ms": None} for result in results]

    execute_jobs(
        args,
        jobs,
        lambda results: show_results(drop_shared_timings(results), chart_path),
        to_json=lambda results: add_relative_metrics(drop_shared_timings(results)),
        thread_count=args.jobs,
    )
