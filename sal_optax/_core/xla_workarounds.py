"""Workarounds for XLA. `sal-optax bench speed` measures their effect."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.custom_batching import custom_vmap

from sal_optax._core.checks import is_traced
from sal_optax._core.sharding import cast_to_varying


def apply_if[T](condition: jax.Array, change: Callable[..., T], value: T, *operands: Any) -> T:
    """Returns `change(value, *operands)` if `condition` is true, and otherwise `value`.

    Under `vmap`, `change` is still skipped if the condition is false for every element. A GPU
    branches without the host, unless `change` contains a loop or a solver. It updates in place
    only arrays that pass from a donated argument to a result through no other branch.
    """

    def select_leaf(new: Any, old: Any) -> Any:  # It also preserves the memory layout of `old`.
        return old if new is old else jnp.where(condition, new, old)

    def true_branch(old: T) -> T:
        return jax.tree.map(select_leaf, change(old, *operands), old)

    value = cast_to_varying(value, (condition, operands))
    return jax.lax.cond(_reduce_over_vmap(condition), true_branch, lambda x: x, value)


def apply_if_or_select[T](
    condition: jax.Array, change: Callable[..., T], value: T, *operands: Any
) -> T:
    """Like `apply_if`, for a large temporary that most steps change. Only a CPU skips the work.

    On a GPU, a branch would keep a second copy of `value`, and could not fuse with what follows.
    """
    change = jax.jit(change)  # It is traced once for both platforms.
    value = cast_to_varying(value, (condition, operands))

    def select_result() -> T:
        return optax.tree.where(condition, change(value, *operands), value)

    branch_on_condition = functools.partial(apply_if, condition, change, value, *operands)
    return jax.lax.platform_dependent(cpu=branch_on_condition, default=select_result)


@custom_vmap
def _reduce_over_vmap(condition: jax.Array) -> jax.Array:
    return condition


@_reduce_over_vmap.def_vmap
def _batch_condition(size: int, batched: Any, conditions: jax.Array) -> tuple[jax.Array, bool]:
    return _reduce_over_vmap(jnp.any(conditions)), False


@custom_vmap
def broadcast_under_vmap(constant: jax.Array, reference: jax.Array) -> jax.Array:
    """Returns `constant`, broadcast along each `vmap` axis of `reference`.

    To multiply a batch by one shared matrix, XLA would first transpose the batch into one matrix.
    """
    return constant


@broadcast_under_vmap.def_vmap
def _batch_constant(
    size: int, batched: Any, constant: jax.Array, reference: jax.Array
) -> tuple[jax.Array, bool]:
    repeated = constant if batched[0] else jnp.broadcast_to(constant, (size, *constant.shape))
    return broadcast_under_vmap(repeated, reference), True


def prevent_fusion[T](values: T, used_with: Any = None) -> T:
    """Returns small arrays unchanged, but keeps XLA on a CPU from fusing their producers.

    XLA compiles identical kernels once. A constant offset makes each layer's kernels differ, and a
    scalar's producers are duplicated into each kernel that reads it. On a CPU, barriers are removed
    before fusion, so the barrier here only guards a branch that is never taken.
    Constants are treated this way only if `used_with` contains a tracer.
    """

    def pass_through_branch(values: T) -> T:
        is_taken = jax.lax.optimization_barrier(jnp.array(False))
        return apply_if(is_taken, functools.partial(jax.tree.map, jnp.zeros_like), values)

    if not any(map(is_traced, jax.tree.leaves((values, used_with)))):
        return values  # Outside `jit`, the branch would be compiled on every call.
    return jax.lax.platform_dependent(values, cpu=pass_through_branch, default=lambda x: x)


def split_without_specializing(tree: Any, sizes: Sequence[int], axis: int = 0) -> list[Any]:
    """Splits each array like `jax.lax.split`, at offsets that a CPU's kernels read at run time."""
    starts = list(itertools.accumulate(sizes[:-1], initial=0))
    offsets = prevent_fusion(list(map(np.uint32, starts)), tree)

    def slice_array(start: Any, size: int, array: Any) -> Any:
        if is_traced(start):
            return jax.lax.dynamic_slice_in_dim(array, start, size, axis)
        return array[(*[slice(None)] * axis, slice(int(start), int(start) + size))]

    pairs = zip(offsets, sizes, strict=True)
    return [jax.tree.map(functools.partial(slice_array, *pair), tree) for pair in pairs]


def prevent_recomputation[T](values: T) -> T:
    """Without the barrier, XLA reads a weight again for each sum over these values."""
    return jax.lax.optimization_barrier(values)


def make_scheduling_dependency(array: jax.Array) -> jax.Array:
    """Returns a float32 zero that depends on `array` on a CPU, to serialize its consumers.

    The CPU scheduler starts every ready operation, so all parameters' temporaries would be live at
    once. Their memory is remapped on each step, which costs more than the arithmetic.
    """

    def compute_zero(array: jax.Array) -> jax.Array:
        return 0 * jnp.isnan(array[(0,) * array.ndim]).astype(jnp.float32)

    if jax.typeof(array).sharding.mesh.size > 1:  # Reading an element would need communication.
        return jnp.zeros((), jnp.float32)
    return jax.lax.platform_dependent(array, cpu=compute_zero, default=lambda _: jnp.float32(0))


def multiply_add(a: jax.Array, b: jax.Array, grad: jax.Array) -> jax.Array:
    """Returns `a * b + grad`. As first operand, a gradient's layout disables CPU bf16 matmuls."""
    return a * b + grad
