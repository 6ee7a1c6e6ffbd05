"""The options of `sal-optax bench pretrained` that draw learning-against-forgetting curves."""

import argparse
import functools

from sal_optax.bench.cli import options
from sal_optax.bench.cli.execution import check_page, execute_jobs
from sal_optax.bench.finetuning.curves import METHODS, make_curve_job, make_maze_job
from sal_optax.bench.finetuning.scenarios import SCENARIOS
from sal_optax.bench.report.curves import SECTION, print_results, save_curves
from sal_optax.bench.runner import Result

_METHOD_NAMES = [*METHODS, "online-ewc", "mas", "protect-told"]
OPTION_NAMES = ("scenario", "compare", "full_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = functools.partial(options.add_option, parser)
    add(
        "--scenario",
        "curves to draw, by default pythia-14m",
        nargs="+",
        choices=[*SCENARIOS, "mazes"],
    )
    add("--compare", "all methods of each scenario, or some of", nargs="+", choices=_METHOD_NAMES)
    add("--full-size", "longer runs with whole vocabularies, for a GPU", action="store_true")


def draw_curves(args: argparse.Namespace) -> None:
    """Runs the scenarios, and saves the chart beside `--out`."""
    check_page(args, {"--full-size": args.full_size, "--text": args.text})
    methods, jobs = args.compare or _METHOD_NAMES, []
    for name in dict.fromkeys(args.scenario or ["pythia-14m"]):
        if name == "mazes":
            jobs.append(make_maze_job(methods, args.seeds))
        else:
            directory = args.data if name == "resnet18" else args.text
            jobs.append(make_curve_job(name, methods, args.seeds, args.full_size, directory))

    def show_results(results: list[Result]) -> None:
        print_results(results)
        if save_curves(path := args.out.with_suffix(".png"), results):
            print(f"Saved {path}")

    execute_jobs(
        args,
        jobs,
        show_results,
        to_json=lambda results: {"results": results},
        section=SECTION,
        keep_cache=True,
    )
