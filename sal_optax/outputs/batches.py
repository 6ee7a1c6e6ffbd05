"""Validates the user's reference batches and joins them into arrays of rows."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from sal_optax._core.checks import is_traced
from sal_optax._core.sharding import gather_to_host

MIN_ROW_COUNT = 8  # one row in eight is held out
MAX_BATCH_COUNT = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class ReferenceBatches:
    """Batches of one tree structure, whose arrays have their rows on the first axis."""

    argument: str  # the name to use in error messages
    treedef: Any
    batches: tuple[tuple[Any, ...], ...]  # the leaves of each batch

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.batches[0][0], jax.ShapeDtypeStruct)

    @property
    def row_counts(self) -> list[int]:
        return [leaves[0].shape[0] for leaves in self.batches]

    @property
    def row_shapes(self) -> list[tuple[tuple[int, ...], ...]]:
        """For each batch, the shape of one row of each leaf."""
        return [tuple(leaf.shape[1:] for leaf in leaves) for leaves in self.batches]

    @property
    def row_types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The type of one row of each leaf, after padding to the longest batch."""
        shapes = (np.max(shapes, axis=0) for shapes in zip(*self.row_shapes, strict=True))
        dtypes = (jnp.result_type(*column) for column in zip(*self.batches, strict=True))
        return tuple(
            jax.ShapeDtypeStruct(tuple(map(int, shape)), dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        )

    def get_leaf_name(self, index: int) -> str:
        paths = jax.tree.leaves_with_path(self.treedef.unflatten(self.batches[0]))
        return jax.tree_util.keystr(paths[index][0])

    def join_rows(self, row_types: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[Any, ...]:
        """Concatenates the batches, padding the end of each axis with zeros to `row_types`."""
        traced = any(map(is_traced, jax.tree.leaves(self.batches)))
        namespace: Any = jnp if traced else np  # NumPy compiles nothing
        batches = self.batches if traced else gather_to_host(self.batches)

        def pad_leaf(batch_index: int, leaf_index: int) -> Any:
            leaf, expected = batches[batch_index][leaf_index], row_types[leaf_index]
            name = f"`{self.argument}[{batch_index}]{self.get_leaf_name(leaf_index)}`"
            widths = [a - b for a, b in zip(expected.shape, leaf.shape[1:], strict=False)]
            same_kind = jnp.issubdtype(expected.dtype, jnp.inexact) or not _is_inexact(leaf)
            if leaf.ndim != expected.ndim + 1 or min(widths, default=0) < 0 or not same_kind:
                raise ValueError(
                    f"{name} has rows of {leaf.dtype}{list(leaf.shape[1:])}, which do not fit the "
                    f"{expected.dtype}{list(expected.shape)} of `reference_batches`."
                )
            leaf = leaf.astype(expected.dtype)
            if not traced and _is_inexact(leaf) and not np.all(np.isfinite(leaf)):
                raise ValueError(f"{name} contains a value that is not finite.")
            return namespace.pad(leaf, [(0, 0), *((0, width) for width in widths)])

        return tuple(
            namespace.concatenate([pad_leaf(batch, leaf) for batch in range(len(batches))])
            for leaf in range(len(row_types))
        )


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def check_same_in_all_processes(argument: str, inputs: tuple[Any, ...], params: Any) -> None:
    """JAX treats NumPy inputs as replicated, and would not notice that processes differ."""
    leaves = jax.tree.leaves(params)
    if any(map(is_traced, (*inputs, *leaves))) or all(
        getattr(x, "is_fully_addressable", True) for x in leaves
    ):
        return
    checksums = np.array([zlib.crc32(x.tobytes()) for x in inputs], np.uint32)
    if np.any(multihost_utils.process_allgather(checksums) != checksums):
        raise ValueError(
            f"`{argument}` differs between processes. Pass the same batches in each, or global "
            "arrays from jax.make_array_from_process_local_data."
        )


def read_batches(argument: str, batches: Iterable[Any]) -> ReferenceBatches:
    """Consumes an iterable of batches, and raises if they cannot serve as a reference."""
    if isinstance(batches, jax.ShapeDtypeStruct) and batches.ndim > 1:
        batches = [jax.ShapeDtypeStruct(batches.shape[1:], batches.dtype)] * batches.shape[0]
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"`{argument}` must be an iterable of batches, got {type(batches).__name__}. "
            "For one batch, pass [batch]."
        )
    batches = list(itertools.islice(batches, MAX_BATCH_COUNT + 1))
    if not batches:
        raise ValueError(f"`{argument}` is empty. Was an iterator already consumed?")
    if len(batches) > MAX_BATCH_COUNT:
        raise ValueError(f"`{argument}` yields more than {MAX_BATCH_COUNT} batches.")
    for index, batch in enumerate(batches):
        _check_batch(f"{argument}[{index}]", batch, batches[0])
    leaves = tuple(tuple(jax.tree.leaves(batch)) for batch in batches)
    reference = ReferenceBatches(argument, jax.tree.structure(batches[0]), leaves)
    if (row_count := sum(reference.row_counts)) < MIN_ROW_COUNT:
        raise ValueError(
            f"`{argument}` is too small: it has {row_count} rows, and at least {MIN_ROW_COUNT} "
            "are required. Use a few hundred."
        )
    return reference


def _check_batch(name: str, batch: Any, first_batch: Any) -> None:
    leaves, treedef = jax.tree.flatten_with_path(batch)
    if treedef != jax.tree.structure(first_batch) or not leaves:
        raise ValueError(
            f"`{name}` must contain arrays in the structure of the first batch, "
            f"{jax.tree.structure(first_batch)}, got {treedef}."
        )
    for (path, leaf), first in zip(leaves, jax.tree.leaves(first_batch), strict=True):
        leaf_name = f"`{name}{jax.tree_util.keystr(path)}`"
        is_array = isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
        if not (is_array and leaf.ndim and jnp.isdtype(leaf.dtype, ("bool", "numeric"))):
            raise TypeError(
                f"{leaf_name} must be a numeric NumPy or JAX array with its rows on the first "
                f"axis, got {leaf!r:.60}."
            )
        if isinstance(leaf, jax.ShapeDtypeStruct) != isinstance(first, jax.ShapeDtypeStruct):
            raise TypeError(f"{leaf_name} mixes arrays and jax.ShapeDtypeStruct with batch 0.")
        if leaf.ndim != first.ndim or leaf.shape[0] != leaves[0][1].shape[0]:
            raise ValueError(
                f"{leaf_name} has shape {leaf.shape}, but must have {first.ndim} axes and, like "
                f"the other arrays of its batch, {leaves[0][1].shape[0]} rows."
            )
