"""The text stream: English, Python, German and C, read as bytes."""

import codecs
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from sal_optax.bench.data.objectives import TEXT_LOSS, Objective
from sal_optax.bench.errors import DataError

# The directory, file pattern and package of each corpus.
SOURCES = {
    "english": (Path("/usr/share/games/fortunes"), "*.u8", "Debian's fortunes"),
    "python": (Path(sysconfig.get_path("stdlib")), "*.py", "Python's standard library"),
    "german": (Path("/usr/share/games/fortunes/de"), "*.u8", "Debian's fortunes-de"),
    "c": (Path("/usr/include/linux"), "*.h", "Debian's linux-libc-dev"),
}
BLOCK_SIZE = 4096  # whole blocks are held out, spread evenly over a corpus
HELD_OUT_PERIOD = 20
MAX_FILE_SIZE = 2**28  # bytes; offsets into all four corpora must fit 32 bits
EVALUATION_SHAPE = (16, 32)  # batches, windows


def load_corpora(directory: str | os.PathLike[str] | None = None) -> dict[str, bytes]:
    """Reads english.txt, python.txt, german.txt and c.txt, or by default the system's texts."""
    corpora = {}
    for name, (root, pattern, package) in SOURCES.items():
        if directory is not None:
            root, pattern = Path(directory).expanduser(), f"{name}.txt"
        corpora[name] = b"".join(map(_read_text_file, sorted(root.glob(pattern))))
        if len(corpora[name]) < BLOCK_SIZE * HELD_OUT_PERIOD:
            raise DataError(
                f"{root / pattern} contains {len(corpora[name]):,} bytes, and the stream needs "
                f"{BLOCK_SIZE * HELD_OUT_PERIOD:,}. Install {package}, or pass --text with a "
                f"directory that contains {', '.join(f'{name}.txt' for name in SOURCES)}."
            )
    return corpora


def _read_text_file(path: Path) -> bytes:
    if not path.is_file():
        raise DataError(f"{path} must be a text file, and is a directory or a broken link.")
    if (size := path.stat().st_size) > MAX_FILE_SIZE:
        raise DataError(
            f"{path} contains {size:,} bytes. Truncate it to at most {MAX_FILE_SIZE:,}."
        )
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} is unreadable ({error.strerror}).") from error
    if b"\0" in content:
        raise DataError(f"{path} contains NUL bytes, like UTF-16 or an archive. Save it as UTF-8.")
    # Files saved on Windows must produce the same stream.
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


class TextStream(struct.PyTreeNode):
    """Each task is to predict the next byte of one corpus."""

    text: jax.Array  # every corpus's training bytes, concatenated
    spans: jax.Array
    held_out: jax.Array  # (batches, tasks, windows, context + 1)
    blur: float = struct.field(pytree_node=False, default=0.0)
    objective: Objective = struct.field(pytree_node=False, default=TEXT_LOSS)

    def get_examples(self, rows: jax.Array, tasks: jax.Array) -> tuple[jax.Array, jax.Array]:
        windows = self.text[rows[:, None] + jnp.arange(self.held_out.shape[-1])].astype(jnp.int32)
        return windows[:, :-1], windows[:, 1:]

    def get_evaluation_batch(self, index: Any, task: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        windows = self.held_out[index, task].astype(jnp.int32)
        return windows[:, :-1], windows[:, 1:], jnp.ones(len(windows), bool)


def build_text_stream(
    corpora: Sequence[bytes], context: int, *, validation: bool = False
) -> TextStream:
    """Builds a stream. A twentieth of each corpus is for testing and another for validation."""
    rng = np.random.default_rng(0)
    train, held_out = [], []
    for corpus in corpora:
        blocks = np.frombuffer(corpus, np.uint8, len(corpus) // BLOCK_SIZE * BLOCK_SIZE).reshape(
            -1, BLOCK_SIZE
        )
        split_index = np.arange(len(blocks)) % HELD_OUT_PERIOD
        train.append(blocks[split_index > 1].ravel())
        held_out_blocks = blocks[split_index == int(validation)]
        block = rng.integers(len(held_out_blocks), size=(*EVALUATION_SHAPE, 1))
        start = rng.integers(BLOCK_SIZE - context, size=(*EVALUATION_SHAPE, 1))
        held_out.append(held_out_blocks[block, start + np.arange(context + 1)])
    offsets = np.cumsum([0, *map(len, train)])
    return TextStream(
        text=jnp.asarray(np.concatenate(train)),
        spans=jnp.asarray(np.stack([offsets[:-1], offsets[1:] - context], 1)),
        held_out=jnp.asarray(np.stack(held_out, 1)),
    )
