"""Validates options before training, so that errors do not appear minutes later."""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import sal_optax as sal
from sal_optax.bench.cli.options import CAPACITY
from sal_optax.bench.errors import UsageError
from sal_optax.bench.training.transforms import TransformSpec


def check_directory(flag: str, directory: Path) -> None:
    """Creates `directory`, and raises unless it is writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UsageError(f"{flag}: cannot write in {directory} ({error.strerror}).") from error


def check_output_file(flag: str, path: Path, suffix: str) -> None:
    """Raises unless `path` has `suffix` and can be written."""
    if path.suffix != suffix or path.is_dir():
        raise UsageError(f"{flag} must name a {suffix} file, got {path}{'/' * path.is_dir()}.")
    check_directory(flag, path.parent)


def check_settings(settings: Mapping[str, Any], method: str = "protect") -> None:
    """Traces one step of a tiny model, since some settings fail only in `init` or `update`."""
    if not settings:
        return

    def loss_fn(params: Any, batch: Any) -> tuple[Any, Any]:
        outputs = batch @ params["kernel"]
        return (outputs**2).mean(), outputs

    def train_step(params: Any, batch: Any) -> Any:
        tx: Any = TransformSpec(getattr(sal, method), tuple(settings.items())).build(loss_fn, batch)
        return tx.update(params, tx.init(params), params, batch=batch)

    try:
        jax.eval_shape(train_step, {"kernel": np.ones((4, 2), "f4")}, np.ones((8, 4), "f4"))
        if "capacity" in settings:
            CAPACITY(settings["capacity"])
    except (argparse.ArgumentTypeError, NameError, OverflowError, TypeError, ValueError) as error:
        given = " ".join(f"{key}={value}" for key, value in settings.items())
        raise UsageError(f"--set {given}: {error}") from error
