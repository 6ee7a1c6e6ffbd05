"""Builds the argument parser and dispatches to a subcommand."""

import argparse
import itertools
import sys
from collections.abc import Sequence

import jax

from sal_optax.bench.cli import demo, forgetting, harmless, page, pretrained, speed
from sal_optax.bench.errors import DataError, UsageError

# Each module has `add_arguments(parser)` and `run_subcommand(args)`. Its docstring is the help.
SUBCOMMANDS = {"pretrained": pretrained, "speed": speed, "harmless": harmless, "page": page}


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of `sal-optax` and its subcommands."""
    root = argparse.ArgumentParser(prog="sal-optax", description="Continual learning benchmarks.")
    commands = root.add_subparsers(dest="command", required=True)
    subcommands = None
    for name, module in {"demo": demo, "bench": forgetting, **SUBCOMMANDS}.items():
        parser = (subcommands or commands).add_parser(
            name, help=module.__doc__, description=module.__doc__
        )
        parser.set_defaults(run_subcommand=module.run_subcommand)
        module.add_arguments(parser)
        if name == "bench":
            metavar = f"[{' | '.join(SUBCOMMANDS)}]"
            subcommands = parser.add_subparsers(dest="subcommand", metavar=metavar)
    return root


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Returns the options, or exits with a usage message."""
    root = build_parser()

    def reject_late_subcommand(name: str) -> None:
        root.error(f"options go after `bench {name}`, but {words[1]} came before `{name}`")

    # argparse would consume a late subcommand as a value of a multi-valued option, or else
    # parse the options before it as those of `bench` and discard them.
    if len(words) > 1 and words[0] == "bench" and words[1] not in SUBCOMMANDS:
        for previous, word in itertools.pairwise(words[1:]):
            if word in SUBCOMMANDS and not previous.startswith("--"):
                reject_late_subcommand(word)
    args = root.parse_args(words, argparse.Namespace(command_line=list(words)))
    if (name := getattr(args, "subcommand", None)) and words[1] != name:
        reject_late_subcommand(name)
    return args


def run_command(words: Sequence[str]) -> None:
    """Parses the command line and runs it."""
    args = parse_arguments(words)
    try:
        args.run_subcommand(args)
    except (DataError, OSError, UsageError) as error:
        sys.exit(f"sal-optax: {error}")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        sys.exit(f"sal-optax: out of memory. Use a smaller model or batch. ({error})")
