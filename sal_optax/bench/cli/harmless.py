"""Check that ordinary training runs do not get worse."""

import argparse
import functools

from sal_optax.bench.cli import options
from sal_optax.bench.cli.checks import check_output_file, check_settings
from sal_optax.bench.cli.execution import check_page, execute_jobs
from sal_optax.bench.data.samplers import DataSources
from sal_optax.bench.errors import UsageError
from sal_optax.bench.report.harmless import SECTION, print_results
from sal_optax.bench.report.tables import print_table
from sal_optax.bench.scenarios.harmless import SCENARIOS
from sal_optax.bench.scenarios.harmless.scenario import Scenario, make_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `sal-optax bench harmless`."""
    add, methods = functools.partial(options.add_option, parser), ["protect", "rehearse"]
    add("--kind", "all scenarios, or some of", nargs="+", choices=SCENARIOS)
    add("--method", "the transformation, which --set modifies", choices=methods, default="protect")
    add("--only", "one subset of the scenarios", choices=["tuning", "held-out"])
    add("--list", "describe the scenarios and exit", action="store_true")
    add("--seeds", "number of seeds; by default 3, or 8 for DQN and PPO", type=options.SEEDS)
    add("--first-seed", "the first seed", type=options.FIRST_SEED, default=0)
    options.add_settings_option(parser)
    options.add_data_options(parser)
    options.add_output_options(parser, "sal-optax-harmless.json")
    options.add_page_option(parser)


def _describe_scenario(name: str, scenario: Scenario) -> dict[str, str]:
    return {
        "kind": name,
        "held out": "yes" * scenario.held_out,
        "steps": str(getattr(scenario.train, "step_count", "")),
        "score": scenario.metric.name,
        "description": scenario.description,
    }


def run_subcommand(args: argparse.Namespace) -> None:
    """Trains each selected scenario with and without the transformation."""
    excluded = {"tuning": True, "held-out": False, None: None}[args.only]
    allowed = [name for name, scenario in SCENARIOS.items() if scenario.held_out is not excluded]
    if conflicts := [name for name in args.kind or () if name not in allowed]:
        raise UsageError(f"--kind names {', '.join(conflicts)}, which --only {args.only} excludes.")
    scenarios = {name: SCENARIOS[name] for name in args.kind or allowed}
    if args.list:
        return print_table("Scenarios", [_describe_scenario(*item) for item in scenarios.items()])
    check_output_file("--out", args.out, ".json")
    check_page(args, {"--set": args.settings, "--first-seed": args.first_seed})
    check_settings(settings := dict(args.settings), args.method)
    sources, jobs = DataSources(args.data, args.text), []
    for name, scenario in scenarios.items():
        seeds = range(args.first_seed, args.first_seed + (args.seeds or scenario.seed_count))
        jobs.append(make_job(name, scenario, seeds, sources, args.method, settings))
    execute_jobs(args, jobs, print_results, to_json=list, section=SECTION)
