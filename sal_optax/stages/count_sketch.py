"""Count sketch of a parameter tree, so that a stage reads each parameter only once.

The stages need norms and inner products of tensors, never single elements. A large tensor is
multiplied by fixed random signs and summed over its shortest axes, which gives unbiased inner
products. Vectors of equal length are then stacked, so that the operation count of a deep model
does not grow with the number of its vectors. Non-floating parameters are not tracked.
"""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import cast_to_float32, safe_sqrt
from sal_optax._core.patterns import drop_explicit_sharding
from sal_optax._core.sharding import replicate_arrays
from sal_optax._core.trees import (
    check_real_floating,
    get_parameter_names,
    is_floating,
    is_placeholder,
    make_zeros_like_params,
    mask_leaves,
    materialize_shapes,
    unbox_tree,
    unflatten_like,
)

MAX_EXACT_SIZE = 2**16  # A sketch then has over 256 sums: a norm's standard error is at most 4%.
MIN_STACK_SIZE = 12


class StackedMarker(NamedTuple):
    """Placeholder for a parameter that is stored as a row of `SketchBuffer.stacks`."""


class IgnoredMarker(NamedTuple):
    """Placeholder for a non-floating parameter, such as an int8 weight, which is not tracked."""


class SketchBuffer(NamedTuple):
    """A sketched tree in a state. Its leaves are the blocks of `TreeSketcher.compute_blocks`."""

    unstacked: Any  # Structured like the parameters. Only unsketched leaves keep their wrappers.
    stacks: tuple[jax.Array, ...]

    def get_parameter_names(self) -> list[str]:
        """Returns the name of every tracked parameter, including the stacked ones."""
        leaves = jax.tree.map(
            lambda _: 0, self.unstacked, is_leaf=lambda node: isinstance(node, StackedMarker)
        )
        return get_parameter_names(leaves)


class TreeSketcher:
    """Sketches trees of one structure. It depends only on types, so no state stores it.

    Args:
        stage_name: The transformation that error messages name.
        tree: The parameters or the updates.
        exact: Whether to keep every tensor unsketched and unstacked.
        buffer: A buffer from `init_buffer`, which then determines the tracked leaves. The dtypes
            of updates cannot: Adam turns those of an integer parameter into float32.
    """

    def __init__(
        self, stage_name: str, tree: Any, exact: bool, buffer: SketchBuffer | None = None
    ) -> None:
        self._stage_name, self._exact = stage_name, exact
        if buffer is None:
            self.is_tracked = [is_floating(x, allow_complex=True) for x in jax.tree.leaves(tree)]
        else:
            nodes = jax.tree.leaves(buffer.unstacked, is_leaf=_is_marker)
            self.is_tracked = [not isinstance(node, IgnoredMarker) for node in nodes]
            if len(nodes) != len(jax.tree.leaves(tree)):
                raise self._make_mismatch_error()
        tracked_tree = mask_leaves(tree, self.is_tracked)
        check_real_floating(stage_name, tracked_tree)
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(tracked_tree)]
        self.leaf_sizes = [math.prod(shape) for shape in shapes]
        self._reduced_axes = [() if exact else _select_reduced_axes(shape) for shape in shapes]
        indices_by_length = collections.defaultdict(list)
        for index, (shape, axes) in enumerate(zip(shapes, self._reduced_axes, strict=True)):
            sketch_shape = [size for axis, size in enumerate(shape) if axis not in axes]
            if len(sketch_shape) == 1 and sketch_shape[0] > 0 and not exact:
                indices_by_length[sketch_shape[0]].append(index)
        self._stacks = [
            indices for indices in indices_by_length.values() if len(indices) >= MIN_STACK_SIZE
        ]
        stacked_indices = [index for indices in self._stacks for index in indices]
        self._unstacked_indices = sorted(set(range(len(shapes))) - set(stacked_indices))
        self._leaf_order = np.argsort(self._unstacked_indices + stacked_indices)

    def compute_blocks(self, tree: Any) -> list[jax.Array]:
        """Sketches `tree` into float32 blocks. A non-finite element makes its block non-finite."""
        tracked_leaves = itertools.compress(jax.tree.leaves(tree), self.is_tracked)
        leaves = [
            _sketch_tensor(leaf, axes) if axes else cast_to_float32(leaf)
            for leaf, axes in zip(tracked_leaves, self._reduced_axes, strict=True)
        ]
        stacks = [_stack_vectors([leaves[index] for index in indices]) for indices in self._stacks]
        return [leaves[index] for index in self._unstacked_indices] + stacks

    def init_buffer(self, params: Any) -> Any:
        """Returns a zero `SketchBuffer`, sharded like the blocks of `params`."""
        if is_placeholder(params):
            # `optax.tree.map_params` must map only exact buffers, which have the parameters'
            # shapes. The structure of a sketched buffer depends on shapes that the placeholder
            # lacks, so a single leaf serves as its tree prefix.
            return SketchBuffer(params, ()) if self._exact else self.make_zero_vector()
        blocks = make_zeros_like_params(self.compute_blocks(materialize_shapes(params)))
        block_by_index = dict(zip(self._unstacked_indices, blocks, strict=False))

        def make_node(index: int, parameter: Any) -> Any:
            if index < 0:
                return IgnoredMarker()
            if index not in block_by_index:
                return StackedMarker()
            block = block_by_index[index]
            return block if self._reduced_axes[index] else unflatten_like(parameter, [block])

        tracked_indices = np.where(self.is_tracked, np.cumsum(self.is_tracked) - 1, -1)
        indices = unflatten_like(unbox_tree(params), tracked_indices.tolist())
        stacks = tuple(blocks[len(block_by_index) :])
        return SketchBuffer(jax.tree.map(make_node, indices, params), stacks)

    def get_stored_blocks(
        self, buffer: SketchBuffer, blocks: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """Returns the blocks of `buffer`. Raises unless they have the shapes of `blocks`."""
        stored_blocks = jax.tree.leaves(buffer)
        if [jnp.shape(block) for block in stored_blocks] != [block.shape for block in blocks]:
            raise self._make_mismatch_error()
        return stored_blocks

    def _make_mismatch_error(self) -> ValueError:
        return ValueError(
            f"The state of {self._stage_name}() does not match the shapes of `updates`. It was "
            "initialized for, or restored from, another model or another value of `exact`."
        )

    def compute_inner_products(
        self, left: Sequence[jax.Array], right: Sequence[jax.Array]
    ) -> jax.Array:
        """Returns one inner product per tracked parameter, in leaf order."""
        if not self.leaf_sizes:
            return jnp.zeros(1, jnp.float32)  # Orbax cannot save an empty array.
        products = [a * b for a, b in zip(left, right, strict=True)]
        unstacked_count = len(self._unstacked_indices)
        sums = [jnp.sum(product)[None] for product in products[:unstacked_count]]
        sums += [jnp.sum(product, axis=1) for product in products[unstacked_count:]]
        inner_products = jnp.concatenate(sums)
        return inner_products[self._leaf_order] if self._stacks else inner_products

    def compute_norms(self, blocks: Sequence[jax.Array]) -> jax.Array:
        """Returns one norm per tracked parameter, in leaf order."""
        return safe_sqrt(self.compute_inner_products(blocks, blocks))

    def make_zero_vector(self, dtype: Any = jnp.float32) -> jax.Array:
        """Returns zeros with the output shape of `compute_inner_products`."""
        return jnp.zeros(max(len(self.leaf_sizes), 1), dtype)


def _is_marker(node: Any) -> bool:
    return isinstance(node, StackedMarker | IgnoredMarker)


def _select_reduced_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Selects the shortest axes, until at most `MAX_EXACT_SIZE` elements or one axis remain."""
    kept_axes = sorted(range(len(shape)), key=lambda axis: shape[axis])
    reduced_axes = []
    while len(kept_axes) > 1 and math.prod(shape[axis] for axis in kept_axes) > MAX_EXACT_SIZE:
        reduced_axes.append(kept_axes.pop(0))
    return tuple(reduced_axes)


@functools.partial(jax.jit, static_argnums=1)
def _sketch_tensor(tensor: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    # An element's sign is the top bit of a product of random odd integers, one per index, so the
    # signs need no storage. Checkpoints depend on them: NumPy never changes RandomState's stream.
    rng = np.random.RandomState(0)
    hashes = jnp.ones_like(tensor, jnp.uint32)
    for axis, size in enumerate(tensor.shape):
        multipliers = rng.randint(2**32, size=size, dtype=np.uint32) | np.uint32(1)
        hashes *= multipliers.reshape([size if i == axis else 1 for i in range(tensor.ndim)])
    tensor = cast_to_float32(tensor)
    sums = jnp.sum(jnp.where(hashes >= np.uint32(2**31), tensor, -tensor), axis=axes)
    return replicate_arrays(drop_explicit_sharding(sums))  # Flax replicates unannotated arrays.


def _stack_vectors(vectors: Sequence[jax.Array]) -> jax.Array:
    # Replicate each vector first, or one row's sharding propagates to the other parameters.
    return replicate_arrays(
        jnp.stack(replicate_arrays([drop_explicit_sharding(vector) for vector in vectors]))
    )
