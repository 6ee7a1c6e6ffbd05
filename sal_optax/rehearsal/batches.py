"""Conversion between a user's batch pytree and the named columns of a replay buffer."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from sal_optax._core.checks import is_traced

type Columns = dict[str, jax.Array]


def format_column_name(root: str, path: KeyPath) -> str:
    """Returns a name such as `batch.tokens`, which cannot collide with a state's field name."""
    keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return ".".join([root, *keys]).replace("/", ".")  # checkpoints use "/" as path separator


def _is_prng_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _get_named_leaves(caller: str, argument: str, batch: Any) -> dict[str, Any]:
    """Flattens `batch`, whose leaves must be numeric arrays with a common leading axis."""
    named_leaves = [
        (format_column_name("batch", path), leaf) for path, leaf in jax.tree.leaves_with_path(batch)
    ]
    if not named_leaves:
        raise ValueError(f"{caller}(): `{argument}` contains no array.")
    supported_dtypes = (jnp.number, jnp.bool_, jax.dtypes.prng_key)
    for name, leaf in named_leaves:
        dtype = getattr(leaf, "dtype", object)
        if not any(jnp.issubdtype(dtype, parent) for parent in supported_dtypes) or not leaf.shape:
            raise ValueError(
                f"{caller}(): `{name}` in `{argument}` must be a numeric array with one row per "
                f"example, got {leaf!r:.60}. Pass per-batch values in `example_kwargs`."
            )
    row_counts = {name: leaf.shape[0] for name, leaf in named_leaves}
    if len(row_counts) < len(named_leaves):
        ((name, _),) = collections.Counter(name for name, _ in named_leaves).most_common(1)
        raise ValueError(f"{caller}(): two arrays of `{argument}` have the name `{name}`.")
    if len(set(row_counts.values())) > 1 or 0 in row_counts.values():
        raise ValueError(
            f"{caller}(): the arrays of `{argument}` must have the same number of rows, and at "
            f"least one, got {row_counts}. Pass per-batch values in `example_kwargs`."
        )
    return dict(named_leaves)


def _make_serializable(leaf: Any) -> jax.Array:
    """Unwraps typed PRNG keys, which checkpoint libraries reject."""
    return jax.random.key_data(leaf) if _is_prng_key(leaf) else jnp.asarray(leaf)


def convert_to_columns(
    caller: str, argument: str, batch: Any, template: Mapping[str, Any]
) -> Columns:
    """Flattens a batch of any size, whose examples must match the columns of `template`."""
    leaves = _get_named_leaves(caller, argument, batch)
    if leaves.keys() != template.keys():
        raise ValueError(
            f"{caller}(): `{argument}` must have the arrays of `example_batch`, "
            f"{sorted(template)}, but it has {sorted(leaves)}."
        )
    columns = {name: _make_serializable(leaf) for name, leaf in leaves.items()}
    for name, column in columns.items():
        actual, expected = format_array_types((column, template[name]), first_axis=1)
        if actual != expected:
            raise ValueError(
                f"{caller}(): each example of `{name}` must be {expected}, as in `example_batch`, "
                f"but in `{argument}` it is {actual}. Pad or cast it."
            )
    return columns


def format_array_types(tree: Any, first_axis: int = 0) -> Any:
    """Replaces each array by a string such as `float32[8, 4]`, from `first_axis` on."""
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[first_axis:])}", tree)


def find_finite_rows(tree: Any) -> jax.Array:
    """Returns a mask of the rows that are finite in every array of `tree`."""
    masks = [jnp.isfinite(x).all(tuple(range(1, x.ndim))) for x in jax.tree.leaves(tree)]
    return jnp.stack(masks).all(0)


def expand_rows(values: jax.Array, array: jax.Array) -> jax.Array:
    """Reshapes one value per row so that it broadcasts against `array`."""
    return jnp.expand_dims(values, range(1, array.ndim))


class BatchSpec(NamedTuple):
    """The tree structure, shapes, dtypes and sharding of `example_batch`. Hashable."""

    treedef: Any
    names: tuple[str, ...]
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def from_batch(cls, caller: str, example_batch: Any) -> BatchSpec:
        """Validates `example_batch` and discards its values."""

        def get_leaf_spec(leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = getattr(jax.typeof(leaf) if is_traced(leaf) else leaf, "sharding", None)
            is_sharded = isinstance(sharding, jax.NamedSharding) and any(sharding.spec)
            dtype = leaf.dtype if _is_prng_key(leaf) else jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jax.ShapeDtypeStruct(
                leaf.shape, dtype, sharding=sharding if is_sharded else None
            )

        leaves = _get_named_leaves(caller, "example_batch", example_batch)
        treedef = jax.tree.structure(example_batch)
        return cls(treedef, tuple(leaves), tuple(map(get_leaf_spec, leaves.values())))

    @property
    def batch_size(self) -> int:
        """The number of examples in `example_batch`."""
        return self.leaves[0].shape[0]

    @property
    def prng_key_names(self) -> list[str]:
        """The names of the columns that contain PRNG keys."""
        named_leaves = zip(self.names, self.leaves, strict=True)
        return [name for name, leaf in named_leaves if _is_prng_key(leaf)]

    @property
    def row_sharding(self) -> jax.NamedSharding | None:
        """The sharding of the batch axis, or `None` if it is not sharded."""
        for leaf in self.leaves:
            if isinstance(leaf.sharding, jax.NamedSharding) and leaf.sharding.spec[0]:
                return jax.NamedSharding(leaf.sharding.mesh, jax.P(leaf.sharding.spec[0]))
        return None

    @property
    def shard_count(self) -> int:
        """The number of shards of the batch axis, which is also the minimum batch size."""
        if (sharding := self.row_sharding) is None:
            return 1
        return int(np.prod([sharding.mesh.shape[axis] for axis in np.ravel(sharding.spec[0])]))

    def make_abstract_batch(self, batch_size: int) -> Any:
        """Returns a batch of `jax.ShapeDtypeStruct` leaves."""
        leaves = [leaf.update(shape=(batch_size, *leaf.shape[1:])) for leaf in self.leaves]
        return jax.tree.unflatten(self.treedef, leaves)

    def make_abstract_columns(self, row_count: int) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of the columns that store `row_count` examples."""

        def get_column_spec(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            data = jax.eval_shape(_make_serializable, leaf) if _is_prng_key(leaf) else leaf
            shape = (row_count, *data.shape[1:])
            return jax.ShapeDtypeStruct(shape, data.dtype, sharding=leaf.sharding)

        return dict(zip(self.names, map(get_column_spec, self.leaves), strict=True))

    def convert_to_batch(self, columns: Columns) -> Any:
        """The inverse of `convert_to_columns`."""
        leaves = [
            jax.random.wrap_key_data(columns[name], dtype=leaf.dtype)
            if _is_prng_key(leaf)
            else columns[name]
            for name, leaf in zip(self.names, self.leaves, strict=True)
        ]
        return jax.tree.unflatten(self.treedef, leaves)

    def constrain_sharding(self, tree: Any) -> Any:
        """Shards the leading axis of each array like the batch axis, on automatic mesh axes."""
        sharding = self.row_sharding
        if sharding is None or not sharding.mesh.auto_axes:
            return tree
        return jax.lax.with_sharding_constraint(tree, sharding)
