"""Identifies the stored states in a checkpoint and validates their field names.

The schema of a state's current format is the annotations of its class. Those of earlier formats
are in its `legacy_formats`; see `sal_optax._core.stored.Migratable`.
"""

import typing
from collections.abc import Collection, Iterator, Mapping
from types import NoneType
from typing import Any

import jax
import numpy as np

from sal_optax import baselines, stages
from sal_optax._core.stored import ArraysByPath, flatten_by_path, select_by_parameter
from sal_optax._core.versions import FORMAT_VERSION
from sal_optax.cascade import CascadeState
from sal_optax.field import FieldState
from sal_optax.outputs import ProtectOutputsState
from sal_optax.protection import ProtectState
from sal_optax.rehearsal import RehearseState

type Schema = Mapping[str, Any]  # From field name to annotation or nested schema.


def is_state_class(value: Any) -> bool:
    """Whether `value` is the class of a versioned state."""
    return isinstance(value, type) and "format_version" in getattr(value, "_fields", ())


# A stored state of one of these is valid even if the new optimizer has no use for it.
STATE_CLASSES: tuple[type, ...] = (
    ProtectState,
    ProtectOutputsState,
    RehearseState,
    FieldState,
    CascadeState,
    *filter(is_state_class, (vars(stages) | vars(baselines)).values()),
)


def get_schemas(state_class: type) -> dict[int, Schema]:
    """Returns the schema of each format that the class can read."""
    newest = getattr(state_class, "newest_format", FORMAT_VERSION)
    return {**getattr(state_class, "legacy_formats", {}), newest: _get_record_schema(state_class)}


def check_same_parameters(arrays: ArraysByPath, fields: Collection[str]) -> None:
    """Requires the parameter-shaped `fields` of a stored state to contain the same names."""
    names = {field: select_by_parameter(arrays, field).keys() for field in sorted(fields)}
    all_names = set().union(*names.values())
    for field in names:
        if missing := sorted(all_names - names[field]):
            raise ValueError(f"Cannot read `old`: the field `{field}/{missing[0]}` is missing.")


class StoredTree:
    """The structure of a stored pytree. A node is identified by its path."""

    def __init__(self, tree: Any) -> None:
        self._leaves = flatten_by_path(tree, keep_empty=True)
        self._children: dict[str, set[str]] = {}
        for parts in (path.split("/") for path in self._leaves):
            for depth, part in enumerate(parts):
                self._children.setdefault("/".join(parts[:depth]), set()).add(part)

    def get_nonempty_fields(self) -> dict[str, set[str]]:
        """Returns the children of each inner node that contain an array."""
        return {
            node: {child for child in children if not self._is_empty(_join_path(node, child))}
            for node, children in self._children.items()
        }

    def get_version(self, node: str) -> int | None:
        """Returns a node's `format_version`. `pmap` and `vmap` store one for each element."""
        version = self._leaves.get(_join_path(node, "format_version"))
        if not np.issubdtype(getattr(version, "dtype", type(version)), np.integer):
            return None
        return int(np.max(jax.device_get(version), initial=0))

    def identify_states(self, used_classes: Collection[type]) -> dict[str, list[type]]:
        """Returns, for each stored state, the classes that can read it.

        Args:
            used_classes: The state classes of the new optimizer.

        Raises:
            ValueError: If a node resembles a state but is valid for no class.
        """
        schemas = {cls: get_schemas(cls) for cls in (*used_classes, *STATE_CLASSES)}
        states = {}
        for node, fields in self._children.items():
            closest_schemas = {
                cls: self._select_schema(node, by_version) for cls, by_version in schemas.items()
            }
            closest = min(schemas, key=lambda cls: len(fields ^ closest_schemas[cls].keys()))
            # A user's own `format_version` is a Python integer, and ours is an array.
            has_version = hasattr(self._leaves.get(_join_path(node, "format_version")), "dtype")
            overlap = len(fields & closest_schemas[closest].keys())
            if not has_version and 2 * overlap <= len(closest_schemas[closest]):
                continue
            errors = {cls: self._find_state_errors(node, schemas[cls]) for cls in schemas}
            states[node] = [cls for cls in schemas if not errors[cls]]
            if not states[node]:
                _raise_unreadable(node, closest, errors[closest])
            # Without `importance`, a stored `MASState` would pass for an unused `L2AnchorState`.
            if not set(states[node]) & set(used_classes):
                for cls in used_classes:
                    if len(errors[cls]) == 1 and fields < closest_schemas[cls].keys():
                        _raise_unreadable(node, cls, errors[cls])
        return states

    def _select_schema(self, node: str, schemas: Mapping[int, Schema]) -> Schema:
        """Returns the schema of the node's version, or else the most similar one."""
        if (version := self.get_version(node)) is not None and version in schemas:
            return schemas[version]
        return min(schemas.values(), key=lambda schema: len(self._children[node] ^ schema.keys()))

    def _find_state_errors(self, node: str, schemas: Mapping[int, Schema]) -> list[str]:
        version = self.get_version(node)
        if version is None:
            return ["the field `format_version` is missing"]
        if version not in schemas:
            advice = ". Upgrade sal-optax" if version > max(schemas) else ""
            return [f"`format_version` is {version}, and this release reads {max(schemas)}{advice}"]
        # msgpack and Orbax store empty fields, but `nnx.state` omits all of them.
        parent = node.rpartition("/")[0]
        omits_empty = not any(
            leaf is None and (not parent or path.startswith(f"{parent}/"))
            for path, leaf in self._leaves.items()
        )
        return list(self._find_errors(node, schemas[version], omits_empty))

    def _find_errors(self, node: str, annotation: Any, omits_empty: bool) -> Iterator[str]:
        if self._is_empty(node):
            is_stored = omits_empty or node in self._leaves
            if not (is_stored and _may_be_empty(annotation)):
                yield f"the field `{node}` is missing"
            return
        annotation = _resolve_annotation(annotation)
        children = self._children.get(node, set())
        if isinstance(annotation, Mapping):
            for field in sorted(children - annotation.keys()):
                yield f"the field `{_join_path(node, field)}` is unknown"
            for field, inner in annotation.items():
                yield from self._find_errors(_join_path(node, field), inner, omits_empty)
        elif isinstance(annotation, typing.Union):
            options = (option for option in typing.get_args(annotation) if option is not NoneType)
            yield from min(
                (list(self._find_errors(node, x, omits_empty)) for x in options), key=len
            )
        elif isinstance(annotation, list):
            for index in sorted(children):
                yield from self._find_errors(_join_path(node, index), annotation[0], omits_empty)

    def _is_empty(self, node: str) -> bool:
        return node not in self._children and self._leaves.get(node) is None


def _join_path(node: str, child: str) -> str:
    return f"{node}/{child}" if node else child


def _raise_unreadable(node: str, state_class: type, errors: list[str]) -> typing.NoReturn:
    raise ValueError(
        f"Cannot read the {state_class.__name__} at `{_join_path('old', node).rstrip('/')}`: "
        f"{'; '.join(errors[:4])}. To discard that state, remove it from `old`."
    )


def _get_record_schema(record_class: type) -> Schema:
    annotations = typing.get_type_hints(record_class)
    return {field: annotations.get(field, Any) for field in record_class._fields}


def _resolve_annotation(annotation: Any) -> Any:
    """Expands a type alias, a `NamedTuple` class to its schema, and `tuple[X, ...]` to `[X]`."""
    if isinstance(annotation, typing.TypeAliasType):
        return _resolve_annotation(annotation.__value__)
    if typing.get_origin(annotation) is tuple and typing.get_args(annotation)[-1] is ...:
        return [typing.get_args(annotation)[0]]
    is_record = isinstance(annotation, type) and hasattr(annotation, "_fields")
    return _get_record_schema(annotation) if is_record else annotation


def _may_be_empty(annotation: Any) -> bool:
    annotation = _resolve_annotation(annotation)
    if isinstance(annotation, Mapping):
        return all(map(_may_be_empty, annotation.values()))
    if isinstance(annotation, typing.Union):
        return any(map(_may_be_empty, typing.get_args(annotation)))
    return annotation is not jax.Array
