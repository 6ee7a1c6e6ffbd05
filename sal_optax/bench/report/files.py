"""Atomic writes of text and JSON."""

import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from sal_optax.bench.cache import get_hardware_name


def write_atomically(path: Path, text: str) -> None:
    """Replaces `path` in one rename, so that an interruption leaves the previous content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(path.name + ".partial")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def encode_json(content: Any) -> str:
    """Encodes `content` as strict JSON, with null for non-finite numbers."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda name: None))


def write_results(path: Path, arguments: Sequence[str], results: Any) -> None:
    """Writes `results` as JSON, with the command line, the hardware and the jax version."""
    content = {
        "command": ["sal-optax", *arguments],
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "hardware": get_hardware_name(),
        "jax": jax.__version__,
        "results": results,
    }
    write_atomically(path, encode_json(content) + "\n")
