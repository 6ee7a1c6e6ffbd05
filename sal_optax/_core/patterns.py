"""Validation and flattening of patterns: pytrees that the field and cascade treat as vectors."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.checks import check_number, is_traced
from sal_optax._core.numerics import safe_divide, safe_sqrt
from sal_optax._core.trees import unflatten_like

# At default precision, TPUs multiply float32 in bf16 and GPUs in tf32.
matmul_highest = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def validate_static_floats(settings: Any, **ranges: tuple[float, float]) -> None:
    """Validates fields of a frozen dataclass and converts them to hashable Python floats."""
    for name, (low, high) in ranges.items():
        value = getattr(settings, name)
        if is_traced(value):
            raise TypeError(f"`{name}` is static, so it cannot be a traced value.")
        if callable(value):
            raise TypeError(f"`{name}` is static, so it cannot be a schedule.")
        check_number(name, value, low, high)
        object.__setattr__(settings, name, float(value))


class PatternShape(NamedTuple):
    """The hashable tree structure and leaf shapes of one pattern."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


def get_pattern_shape(name: str, tree: Any, batch_axes: int = 0) -> PatternShape:
    """Returns the shapes without the first `batch_axes` axes. Raises on a non-real dtype."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    for path, leaf in leaves:
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.dtype(type(leaf))
        if not any(
            jnp.issubdtype(dtype, category) for category in (jnp.floating, jnp.integer, bool)
        ):
            leaf_name = name + jax.tree_util.keystr(path)
            raise TypeError(f"`{leaf_name}` must have a real dtype, got {dtype}.")
    return PatternShape(structure, tuple(np.shape(leaf)[batch_axes:] for _, leaf in leaves))


def check_pattern_shape(name: str, tree: Any, expected: PatternShape, batch_axes: int = 0) -> None:
    """Raises unless `tree` has the `expected` structure and shapes."""
    actual = get_pattern_shape(name, tree, batch_axes)
    if actual.structure != expected.structure:
        raise ValueError(
            f"`{name}` must have the structure {expected.structure}, got {actual.structure}."
        )
    leaves = jax.tree.leaves_with_path(tree)
    for (path, _), shape, expected_shape in zip(
        leaves, actual.shapes, expected.shapes, strict=True
    ):
        if shape != expected_shape:
            leaf_name = name + jax.tree_util.keystr(path)
            raise ValueError(f"`{leaf_name}` must have the shape {expected_shape}, got {shape}.")


def drop_explicit_sharding(leaf: Any) -> jax.Array:
    """Replicates an explicitly sharded array, so that reshapes and `scan` carries accept it."""
    leaf = jnp.asarray(leaf)
    sharding = jax.typeof(leaf).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(leaf, jax.NamedSharding(sharding.mesh, jax.P()))
    return leaf


def flatten_patterns(batch: Any) -> jax.Array:
    """Flattens a batch of patterns to a (batch size, pattern size) float32 or float64 matrix."""
    leaves = [drop_explicit_sharding(leaf) for leaf in jax.tree.leaves(batch)]
    dtypes = [leaf.dtype for leaf in leaves]
    dtype = jnp.float64 if jnp.float64 in dtypes else jnp.float32
    rows = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])).astype(dtype) for leaf in leaves]
    return jnp.concatenate(rows, axis=1)


def unflatten_patterns(rows: jax.Array, batch: Any) -> Any:
    """Inverts `flatten_patterns`, restoring the structure and dtypes of `batch`."""
    leaves = jax.tree.leaves(batch)
    end_indices = np.cumsum([math.prod(leaf.shape[1:]) for leaf in leaves])
    slices_and_leaves = zip(jnp.split(rows, end_indices[:-1], axis=1), leaves, strict=True)
    return unflatten_like(
        batch,
        [columns.reshape(leaf.shape).astype(leaf.dtype) for columns, leaf in slices_and_leaves],
    )


def split_direction_and_norm(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns unit vectors and norms along the last axis, without overflow or underflow.

    The direction of a zero or non-finite vector is zero. The norm of a non-finite vector is -inf,
    because a NaN would trigger `jax.debug_nans`.
    """
    magnitudes = jnp.where(jnp.isnan(vectors), jnp.inf, jnp.abs(vectors))
    max_magnitude = jax.lax.stop_gradient(jnp.max(magnitudes, axis=-1, keepdims=True))
    is_finite = jnp.isfinite(max_magnitude)
    # Unscaled squares can overflow or underflow, and so can 1 / max_magnitude.
    tiny = jnp.finfo(vectors.dtype).tiny
    scale = jnp.clip(max_magnitude, tiny, 1 / tiny)
    scaled = jnp.where(is_finite, vectors, 0) * (1 / scale)
    scaled_norm = safe_sqrt(jnp.sum(jnp.square(scaled), axis=-1, keepdims=True))
    return scaled * safe_divide(1, scaled_norm), jnp.where(
        is_finite, scaled_norm * scale, -jnp.inf
    )[..., 0]
