"""Pairs each part of a model's outputs with the divergence that the user declared for it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax.outputs.divergences import DIVERGENCES, Arrays, Divergence, expand_mask


@dataclasses.dataclass(frozen=True)
class Term:
    """One summand of the total divergence."""

    name: str  # such as `outputs['logits']`
    divergence: Divergence
    leaf_indices: tuple[int, ...]  # into the leaves of the outputs

    def select_outputs(self, leaves: Any) -> Arrays:
        return tuple(leaves[index] for index in self.leaf_indices)

    def mask_outputs(self, leaves: Any, mask: jax.Array) -> Arrays:
        """Returns this term's outputs in float32, with a constant at every masked position."""

        def replace_masked(leaf: jax.Array) -> jax.Array:
            leaf, is_covered = leaf.astype(jnp.float32), leaf.shape[: mask.ndim] == mask.shape
            return jnp.where(expand_mask(mask, leaf.ndim), leaf, 1) if is_covered else leaf

        return tuple(map(replace_masked, self.select_outputs(leaves)))

    def get_position_shape(self, leaves: Any) -> tuple[int, ...]:
        """Returns the leading axes that a mask covers."""
        shape = leaves[self.leaf_indices[0]].shape
        return shape[: max(len(shape) - self.divergence.feature_ndim, 1)]


def check_divergence(divergence: Any) -> None:
    """Raises unless each leaf of `divergence` is a known name or a function."""
    leaves = jax.tree.leaves(divergence)
    if not leaves or not all(
        callable(x) or (isinstance(x, str) and x in DIVERGENCES) for x in leaves
    ):
        raise ValueError(
            f"`divergence` must be one of {tuple(DIVERGENCES)}, a function, or a tree of these "
            f"like the outputs, got {divergence!r}."
        )


def make_terms(divergence: Any, outputs: Any, row_count: int) -> tuple[Term, ...]:
    """Matches `divergence` against the abstract `outputs` of `row_count` rows."""
    declared, treedef = jax.tree.flatten_with_path(divergence, is_leaf=lambda x: x is None)
    try:
        subtrees = treedef.flatten_up_to(outputs)
    except ValueError as error:
        raise ValueError(
            f"`divergence` is no prefix of the outputs of `apply_fn`: {error}"
        ) from None
    terms, start = [], 0
    for (path, entry), subtree in zip(declared, subtrees, strict=True):
        leaves = jax.tree.leaves_with_path(subtree)
        names = [f"outputs{jax.tree_util.keystr(path + inner)}" for inner, _ in leaves]
        indices = range(start, start := start + len(leaves))
        if entry is None or not leaves:
            continue
        for name, (_, leaf) in zip(names, leaves, strict=True):
            _check_output(name, leaf, entry, row_count)
        if callable(entry):
            name = f"outputs{jax.tree_util.keystr(path)}"
            terms.append(Term(name, _wrap_function(name, entry, subtree), tuple(indices)))
        else:
            pairs = zip(names, indices, strict=True)
            terms += [Term(name, DIVERGENCES[entry], (index,)) for name, index in pairs]
    if not terms:
        raise ValueError(f"`apply_fn` returns no array that `divergence` covers: {outputs!r:.80}.")
    return tuple(terms)


def _check_output(name: str, leaf: Any, entry: Any, row_count: int) -> None:
    description = f"`{name}` of `apply_fn` is {leaf.dtype}{list(leaf.shape)}"
    if not jnp.issubdtype(leaf.dtype, jnp.floating) or leaf.shape[:1] != (row_count,):
        raise ValueError(
            f"{description}, but a `divergence` requires a floating array with the batch's "
            f"{row_count} rows on its first axis. To ignore it, set its `divergence` to None."
        )
    minimum = 1 if callable(entry) else DIVERGENCES[entry].min_feature_count
    if minimum > 1 and (leaf.ndim < 2 or leaf.shape[-1] < minimum):
        raise ValueError(
            f"{description}, but `divergence={entry!r}` requires a last axis of at least {minimum} "
            "classes or features after the rows. For a scalar output, use 'squared_error'."
        )


def _wrap_function(name: str, function: Callable[..., Any], subtree: Any) -> Divergence:
    treedef = jax.tree.structure(subtree)

    def compute_values(outputs: Arrays, targets: Arrays) -> jax.Array:
        values = function(treedef.unflatten(outputs), treedef.unflatten(targets))
        if not (isinstance(values, jax.Array) and jnp.issubdtype(values.dtype, jnp.floating)):
            raise TypeError(
                f"The `divergence` of `{name}` must return a floating array, got {values!r:.60}."
            )
        return values

    return Divergence(compute_values)
