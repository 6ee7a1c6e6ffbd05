"""Fine-tune a checkpoint: curves of learning against forgetting, or a `--stream` of tasks."""

import argparse
import functools
from typing import Any

import sal_optax as sal
from sal_optax.bench.cli import curves, options
from sal_optax.bench.cli.execution import check_page, execute_jobs
from sal_optax.bench.cli.options import POSITIVE, Range
from sal_optax.bench.errors import UsageError
from sal_optax.bench.report.pretrained import SECTION, print_results
from sal_optax.bench.report.tables import group_results
from sal_optax.bench.runner import Job, Result
from sal_optax.bench.scenarios import pretrained
from sal_optax.bench.scenarios.pretrained import CHECKPOINTS, METHODS, SIZES, STREAMS, StreamSource

_INPUT_SIZE = 32
_SIZE_OPTIONS = {
    "steps": ("steps per task", options.STEPS),
    "batch_size": ("rows per step", options.BATCH_SIZE),
    "scored": ("held-out rows per task", Range(1, 100_000)),
    "calibration": ("batches of the checkpoint's own samples", Range(1, 10_000)),
}


def _parse_rates(text: str) -> tuple[str, list[float]]:
    method, _, numbers = text.partition("=")
    if method not in METHODS or not numbers:
        raise argparse.ArgumentTypeError(f"expected METHOD=X[,Y...], got {text}")
    return method, list(map(POSITIVE, numbers.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `sal-optax bench pretrained`."""
    add = functools.partial(options.add_option, parser)
    add_list = functools.partial(add, nargs="+")
    curves.add_arguments(parser)
    add_list("--stream", "run protect() on these streams instead of the curves", choices=STREAMS)
    add_list("--method", "methods", choices=[*METHODS, "all"], default=["adam", "joint", "protect"])
    add("--seeds", "number of seeds, by default 3 for most runs", type=options.SEEDS)
    add("--language-model", "a GPT-2, by Hub name or directory", default=CHECKPOINTS["text"])
    add("--image-model", "a timm ResNet-18, likewise", default=CHECKPOINTS["images"])
    for field, (text, limits) in _SIZE_OPTIONS.items():
        defaults = " and ".join(f"{getattr(x, field)} on {name}" for name, x in SIZES.items())
        add(f"--{field.replace('_', '-')}", f"{text}, by default {defaults}", type=limits)
    add("--tokens", "tokens per row", type=Range(1, 8192), default=_INPUT_SIZE)
    add("--pixels", "pixels per side", type=Range(1, 1024), default=_INPUT_SIZE)
    kwargs = {"type": _parse_rates, "metavar": "METHOD=X[,Y...]", "default": []}
    add_list("--rate", "a method's learning rate, or several to select from", **kwargs)
    add("--strength", "the strength of protect()", type=POSITIVE)
    add("--rank", "the rank of protect()", type=Range(1, 4096))
    options.add_data_options(parser)
    options.add_output_options(parser, "sal-optax-pretrained.json")
    options.add_page_option(parser)


def _get_given_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _make_jobs(args: argparse.Namespace) -> list[Job]:
    """Returns a job for each applicable stream and method. An option without effect raises."""
    requested = list(METHODS if "all" in args.method else dict.fromkeys(args.method))
    streams, rates = list(dict.fromkeys(args.stream or ["text"])), dict(args.rate)
    pairs = [(s, m) for s in streams for m in requested if pretrained.is_applicable(m, s)]
    methods, settings = {m for _, m in pairs}, _get_given_options(args, "strength", "rank")
    if "all" not in args.method and (unused := [m for m in requested if m not in methods]):
        raise UsageError(f"--method {unused[0]} does not apply to {' or '.join(streams)}.")
    if unused := sorted(rates.keys() - methods):
        raise UsageError(f"--rate names {', '.join(unused)}, which will not run.")
    if settings and not any(METHODS[method].protect for method in methods):
        raise UsageError("--strength and --rank are settings of protect, which will not run.")
    try:
        sal.protect(**settings)
    except ValueError as error:
        raise UsageError(error) from error

    sources = {
        "text": StreamSource("text", args.language_model, args.text, args.tokens),
        "images": StreamSource("images", args.image_model, args.data, args.pixels),
    }
    load_stream, jobs = functools.lru_cache(maxsize=1)(StreamSource.load_stream), []
    for stream, method in pairs:
        modality = STREAMS[stream][0]
        get_stream = functools.partial(load_stream, sources[modality])
        sizes = SIZES[modality]._replace(**_get_given_options(args, *_SIZE_OPTIONS))
        arguments = get_stream, sizes, range(args.seeds or 3), rates.get(method, ()), settings
        jobs.append(pretrained.make_job(stream, method, *arguments))
    return jobs


def _convert_to_json(results: list[Result]) -> dict[str, Any]:
    return {"summaries": group_results(pretrained.add_relative_metrics(results), "stream")}


def run_subcommand(args: argparse.Namespace) -> None:
    """Draws the curves, unless an option of the streams is given."""
    defaults = vars(_get_default_options())
    names = [*_SIZE_OPTIONS, "language_model", "image_model", "tokens", "pixels"]
    names += ["rate", "strength", "rank"]

    def get_changed_flags(*names: str) -> list[str]:
        return [f"--{x.replace('_', '-')}" for x in names if getattr(args, x) != defaults[x]]

    if not (stream_flags := get_changed_flags("stream", "method", *names)):
        return curves.draw_curves(args)
    if curve_flags := get_changed_flags(*curves.OPTION_NAMES):
        raise UsageError(f"{curve_flags[0]} selects the curves, and excludes {stream_flags[0]}.")
    check_page(args, dict.fromkeys(get_changed_flags(*names), True))
    jobs = _make_jobs(args)
    execute_jobs(
        args, jobs, print_results, to_json=_convert_to_json, section=SECTION, keep_cache=True
    )


def _get_default_options() -> argparse.Namespace:
    add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args([])
