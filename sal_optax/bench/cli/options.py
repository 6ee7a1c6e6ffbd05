"""Option types, and the options that several subcommands share."""

import argparse
import ast
import dataclasses
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Range:
    """Parses a number, and states its limits in errors and in `--help`."""

    low: float
    high: float
    number_type: type = int

    def __str__(self) -> str:
        spec = "," if self.number_type is int else "g"
        return f"from {self.low:{spec}} to {self.high:{spec}}"

    def __call__(self, text: str) -> Any:
        try:
            if self.low <= (number := self.number_type(text)) <= self.high:
                return number
        except ValueError:
            pass
        noun = "an integer" if self.number_type is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} {self}, got {text}")


# Tasks times steps must fit a 32-bit step counter.
TASKS, STEPS, BATCH_SIZE = Range(1, 1000), Range(1, 1_000_000), Range(1, 4096)
SEEDS, FIRST_SEED, CAPACITY = Range(1, 1000), Range(0, 2**30 - 1), Range(1, 100_000)
POSITIVE, STRENGTH = Range(1e-30, 1e30, float), Range(0, 1e30, float)


class _ExtendAction(argparse.Action):
    """Like `extend`, but the first occurrence replaces the default."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*([] if earlier is self.default else earlier), *values])


def parse_path(text: str) -> Path:
    """Expands a tilde, which a shell leaves unexpanded in `--out=~/x.json`."""
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from error


def parse_setting(text: str) -> tuple[str, Any]:
    """Parses KEY=VALUE. A value that is not a hashable Python literal is a string."""
    key, _, value = text.partition("=")
    if not (key and value):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text}")
    try:
        literal = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
        hash(literal)
    except ValueError, SyntaxError, TypeError:
        return key, value
    return key, literal


def add_option(group: Any, flag: str, text: str, **kwargs: Any) -> None:
    """Adds an option whose help also gives its limits or choices, and its default."""
    if isinstance(kwargs.get("type"), Range):
        text += f"; {kwargs['type']}"
        kwargs.setdefault("metavar", "N")
    if "choices" in kwargs:
        text += f": {', '.join(kwargs['choices'])}"
        kwargs |= {"choices": list(kwargs["choices"]), "metavar": "NAME"}
    if (default := kwargs.get("default")) not in (None, []):
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        text += f" (default: {shown})"
    if kwargs.get("nargs"):
        kwargs["action"] = _ExtendAction
    group.add_argument(flag, help=text, **kwargs)


def add_path_option(group: Any, flag: str, text: str, metavar: str, default: Any = None) -> None:
    """Adds an option that names a file or a directory."""
    add_option(group, flag, text, type=parse_path, metavar=metavar, default=default)


def add_output_options(parser: argparse.ArgumentParser, default: str) -> None:
    """Adds `--out` and `--saved`."""
    add_path_option(parser, "--out", "the output file", f"FILE{Path(default).suffix}", default)
    add_path_option(parser, "--saved", "a result cache that is kept after the command", "DIR")


def add_page_option(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Adds `--page`."""
    add_path_option(parser, "--page", "update the results on this page", "FILE.md", default)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Adds `--data` and `--text`."""
    add_path_option(parser, "--data", "Fashion-MNIST's IDX files, gzipped or not", "DIR")
    add_path_option(parser, "--text", "english.txt, python.txt, german.txt and c.txt", "DIR")


def add_settings_option(parser: argparse.ArgumentParser) -> None:
    """Adds `--set`, stored as `settings`."""
    kwargs = {"type": parse_setting, "metavar": "KEY=VALUE", "nargs": "+", "default": []}
    add_option(parser, "--set", "settings of protect(), as in rank=256", dest="settings", **kwargs)


def select_fields(dataclass: Any, args: argparse.Namespace) -> dict[str, Any]:
    """Returns the options that are named after the fields of `dataclass`."""
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(dataclass)}
