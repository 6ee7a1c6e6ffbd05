"""A stored state as arrays keyed by path, identical for a live pytree, msgpack and Orbax."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.sharding import call_with_output_sharding
from sal_optax._core.trees import format_path

type ArraysByPath = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class StoredState:
    """One stored state whose field names `carry_over` has validated.

    Attributes:
        version: Its `format_version`.
        arrays: Its arrays, keyed by paths such as `order/votes`. `None` and empty fields are
            absent.
        parameter_names: The names of the new parameters, in the order of `jax.tree.leaves`.
        dropped: The argument of `carry_over`.
    """

    version: int
    arrays: ArraysByPath
    parameter_names: tuple[str, ...]
    dropped: Collection[str]

    @property
    def fields(self) -> dict[str, Any]:
        """The arrays as nested dicts. A tuple's keys are "0", "1" and so on."""
        root: dict[str, Any] = {}
        for path, array in self.arrays.items():
            *parents, key = path.split("/")
            node = root
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = array
        return root

    def is_dropped(self, name: str) -> bool:
        """Whether the user allows the state of the parameter `name` to be discarded."""
        return is_dropped(name, self.dropped)


@runtime_checkable
class Migratable(Protocol):
    """A state that `carry_over` lets initialize itself from a stored state.

    `carry_over` validates the stored field names against the annotations of the state's class,
    recursing into `NamedTuple` fields. To change a stored format, give the class two more
    attributes, without annotations so that they are not fields:

        newest_format = 2
        legacy_formats = {1: {"format_version": jax.Array, "order": ChainOrderState, ...}}

    Each legacy format maps its field names to annotations, or to such a mapping for a nested
    record, or to `[mapping]` for a tuple of records. A field annotated `jax.Array` is required.
    One annotated `X | None`, `dict`, `tuple` or `Any` may be empty.
    """

    def migrate_from(self, stored: StoredState) -> Self:
        """Returns this newly initialized, possibly boxed state, filled from any known format."""
        ...


def normalize_path(path: str) -> str:
    """Strips a variable wrapper's `value`, which a checkpoint cannot distinguish from a key."""
    return re.sub(r"(/value)+$", "", path)


def flatten_by_path(tree: Any, *, keep_empty: bool = False) -> ArraysByPath:
    """Returns every leaf, and with `keep_empty` also `None` for each subtree without leaves.

    A tuple, a list and a dict with the keys "0", "1", ... give the same paths.
    """
    is_empty = (lambda node: not jax.tree.leaves(node)) if keep_empty else None
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_empty):
        key = normalize_path(f"/{format_path(path)}" if path else "")[1:]
        leaves[key] = leaf if jax.tree.leaves(leaf) else None
    return {path: leaves[path] for path in sorted(leaves, key=get_path_sort_key)}


def get_path_sort_key(path: str) -> list[tuple[int, str]]:
    """Orders paths as JAX orders dict keys and list indices."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in path.split("/")]


def select_subtree(arrays: Mapping[str, Any], prefix: str) -> ArraysByPath:
    """Returns the arrays below `prefix`, keyed by their relative paths."""
    if not prefix:
        return dict(arrays)
    start = len(prefix) + 1
    return {path[start:]: x for path, x in arrays.items() if f"{path}/".startswith(f"{prefix}/")}


def select_by_parameter(arrays: Mapping[str, Any], prefix: str) -> ArraysByPath:
    """Returns the arrays of a parameter-shaped subtree, keyed by parameter name."""
    return {name or "params": x for name, x in select_subtree(arrays, prefix).items()}


def is_dropped(name: str, dropped: Collection[str]) -> bool:
    """Whether `dropped` lists the parameter or a module that contains it."""
    return any(f"{name}/".startswith(f"{normalize_path(entry)}/") for entry in dropped)


def check_not_shrunk(name: str, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> None:
    """Requires the same rank, and no axis shorter than before."""
    if len(old_shape) != len(new_shape) or np.any(np.greater(old_shape, new_shape)):
        raise ValueError(
            f"`{name}` has shape {new_shape}, which cannot contain its shape {old_shape} in "
            f"`old`. To reinitialize its state, pass dropped=[{name!r}]."
        )


def copy_into(template: jax.Array, stored: Any) -> jax.Array:
    """Returns a copy of `template`, with its dtype and sharding, whose first entries are stored."""
    if jnp.issubdtype(template.dtype, jax.dtypes.prng_key):
        is_key = jnp.issubdtype(stored.dtype, jax.dtypes.prng_key)
        key_data = jax.random.key_data(stored) if is_key else stored
        return jax.random.wrap_key_data(jnp.array(key_data))
    if not isinstance(stored, jax.Array) or stored.is_fully_addressable:
        stored = np.asarray(stored)  # It may be committed to other devices.
    stored = stored.astype(template.dtype)
    if stored.shape != template.shape:
        stored = _overwrite_prefix(template, stored)
    if template.committed:
        return jax.device_put(stored, template.sharding, may_alias=False)
    return jnp.array(stored)


@jax.jit
def _overwrite_prefix(array: jax.Array, prefix: jax.Array) -> jax.Array:
    def overwrite(array: jax.Array, prefix: jax.Array) -> jax.Array:
        return array.at[tuple(map(slice, prefix.shape))].set(prefix)

    return call_with_output_sharding(array, overwrite, array, prefix)
