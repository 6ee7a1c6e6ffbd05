"""A parameter tree as nested scopes of named shapes."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from sal_optax._core.jaxprs import Shape
from sal_optax._core.trees import format_path

type Axes = tuple[int, ...]
type PathParts = tuple[str, ...]


@dataclass(eq=False)
class Scope:
    """A module, list or dict. It exists even if `optax.masked` has removed all its weights."""

    name: str = ""
    parent: Scope | None = None
    children: dict[str, Scope] = field(default_factory=dict)
    direct_weights: dict[str, Weight] = field(default_factory=dict)
    weights: list[Weight] = field(default_factory=list)  # including those of all descendants

    def get_or_create(self, parts: PathParts) -> Scope:
        """The descendant at the relative path `parts`."""
        scope = self
        for part in parts:
            if part not in scope.children:
                scope.children[part] = Scope(part, scope)
            scope = scope.children[part]
        return scope


@dataclass(eq=False)
class Weight:
    """A non-empty floating-point leaf."""

    index: int  # in jax.tree.leaves
    path: KeyPath
    parts: PathParts
    shape: Shape
    parent_node: Any  # in Equinox, the layer
    scope: Scope

    @property
    def key(self) -> str:
        return self.parts[-1] if self.parts else ""

    def get_layer_shape(self, stack_axes: Axes) -> Shape:
        """The shape without `stack_axes`."""
        return tuple(size for axis, size in enumerate(self.shape) if axis not in stack_axes)


class ScopeTree(NamedTuple):
    """The scopes of a parameter tree."""

    root: Scope
    skipped_paths: list[PathParts]  # of placeholders and of leaves that are not weights
    leaf_count: int


def split_path(path: KeyPath) -> PathParts:
    """Also splits flattened keys, such as Haiku's `mlp/~/linear`, `h.0.mlp` or a tuple of names."""
    return tuple(re.findall(r"[^/.,()' ]+", format_path(path))) if path else ()


@functools.lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """The lower-case words and numbers of a name: `ScanDense_0` gives scan, dense, 0."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name))


def _is_weight(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", float if isinstance(leaf, float) else bool)
    return jnp.issubdtype(dtype, jnp.floating) and 0 not in getattr(leaf, "shape", ())


def build_scope_tree(params: Any) -> ScopeTree:
    """Indexes `params`, which must contain no variable wrappers."""
    root, skipped_paths, leaves = Scope(), [], []

    def visit_node(node: Any, path: KeyPath, parent_node: Any) -> None:
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if children and children[0][0]:
            for child_path, child in children:
                visit_node(child, (*path, *child_path), node)
            return
        parts = split_path(path)
        scope = root.get_or_create(parts[:-1])
        if children and _is_weight(node):
            shape = tuple(getattr(node, "shape", ()))
            weight = Weight(len(leaves), path, parts, shape, parent_node, scope)
            scope.direct_weights[weight.key] = weight
            while scope is not None:
                scope.weights.append(weight)
                scope = scope.parent
        else:
            skipped_paths.append(parts)
        leaves.extend(children)

    visit_node(params, (), None)
    return ScopeTree(root, skipped_paths, len(leaves))
