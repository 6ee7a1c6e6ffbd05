"""`remember` and `forget_examples`: editing stored examples outside the training step."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax._core.checks import check_size, is_traced
from sal_optax._core.sharding import call_with_output_sharding
from sal_optax._core.states import StoringExamples, find_states, is_nnx_optimizer, map_states
from sal_optax._core.trees import unbox_tree, unflatten_like
from sal_optax._core.versions import check_version
from sal_optax.rehearsal.batches import Columns, convert_to_columns, find_finite_rows
from sal_optax.rehearsal.reservoir import add_saturating, choose_slots, count_true, scatter_rows
from sal_optax.rehearsal.state import RehearseState


def remember[T](opt_state: T, batches: Iterable[Any], *, slots: int | None = None) -> T:
    """Pins examples in the replay buffer, so that training never evicts them.

    Use it for data that a pretrained checkpoint should retain, and for a task too short to stay
    represented in a uniform sample. The next update stores the model's outputs for these
    examples, before any parameter changes.

    Args:
        opt_state: An optimizer state that contains a replay buffer, at any depth.
        batches: An iterable of batches like ``example_batch``, each of any size.
        slots: How many buffer slots pinned examples may occupy. ``None`` means half the capacity.
            The slots hold a uniform sample of the examples from all calls. If they occupy the
            whole capacity, no training batch is ever stored.

    Returns:
        ``opt_state`` with the examples added.

    Examples:
        >>> import jax.numpy as jnp, optax, sal_optax as sal
        >>> def loss_fn(weight, batch):
        ...     predictions = weight * batch["x"]
        ...     return optax.l2_loss(predictions, batch["y"]).mean(), predictions
        >>> batch = {"x": jnp.ones(8), "y": jnp.ones(8)}
        >>> opt_state = sal.rehearse(loss_fn, batch).init(jnp.ones(()))
        >>> int(sal.report(sal.remember(opt_state, [batch]))["rehearse/remembered"])
        8
    """
    _require_examples("remember", opt_state, RehearseState)
    if slots is not None:
        check_size("slots", slots)
    if isinstance(batches, Mapping) or hasattr(batches, "shape"):
        raise TypeError("remember() takes an iterable of `batches`. For one batch, pass [batch].")

    def add_batch(batch: Any, state: RehearseState) -> RehearseState:
        capacity = len(state.is_occupied)
        if slots is not None and slots > capacity:
            raise ValueError(f"`slots` must be at most the capacity, {capacity}, got {slots}.")
        columns = convert_to_columns("remember", "batches[i]", batch, state.examples)
        return _pin_examples(slots or max(capacity // 2, 1), state, columns)

    is_empty = True
    for batch in batches:
        opt_state = _edit_states(functools.partial(add_batch, batch), opt_state, RehearseState)
        is_empty = False
    if is_empty:
        raise ValueError("remember() got no `batches`. Was the iterator already exhausted?")
    return opt_state


def forget_examples[T](opt_state: T) -> T:
    """Zeroes every stored example, and the outputs and statistics derived from it.

    Save the result to keep training data out of a checkpoint: it restores into the same template,
    and training refills the replay buffer. Also call it after the labels have changed, so that
    the old labels are no longer replayed.

    Args:
        opt_state: An optimizer state that stores examples, at any depth.

    Returns:
        ``opt_state`` without the examples.
    """
    _require_examples("forget_examples", opt_state, StoringExamples)
    return _edit_states(lambda state: state.without_examples(), opt_state, StoringExamples)


def _require_examples(caller: str, opt_state: Any, state_type: type) -> None:
    if is_nnx_optimizer(opt_state):
        raise TypeError(
            f"{caller}() does not modify an nnx.Optimizer in place. Pass its state and assign the "
            f"result, as in `optimizer.opt_state = sal.{caller}(optimizer.opt_state, ...)`."
        )
    states = find_states(opt_state, state_type)
    if not states:
        raise ValueError(
            f"{caller}() found no stored examples in `opt_state`. Pass the state of a chain that "
            "includes a transformation that stores them, such as sal.rehearse()."
        )
    for state in states:
        check_version(caller, state)


def _edit_states[T](edit_fn: Callable[[Any], Any], opt_state: T, state_type: type) -> T:
    """Applies `edit_fn` to each unboxed state, preserving variable wrappers and shardings."""

    def restore_sharding(old: jax.Array, new: jax.Array) -> jax.Array:
        is_concrete = not is_traced(new) and not is_traced(old)
        is_committed = is_concrete and getattr(old, "committed", False)
        return jax.device_put(new, old.sharding) if is_committed else new

    def edit_state(state: Any) -> Any:
        unboxed = unbox_tree(state)
        edited = jax.tree.map(restore_sharding, unboxed, edit_fn(unboxed))
        return unflatten_like(state, jax.tree.leaves(edited))

    return map_states(edit_state, opt_state, state_type)


@functools.partial(jax.jit, static_argnums=0)
def _pin_examples(slot_count: int, state: RehearseState, columns: Columns) -> RehearseState:
    def write_examples(state: RehearseState, columns: Columns) -> RehearseState:
        is_valid = find_finite_rows(columns)
        is_writable = jnp.arange(len(state.is_occupied)) < slot_count
        key = jax.random.fold_in(jax.random.key(1), state.pinned_seen_count)
        is_vacant = is_writable & ~state.is_pinned
        slots = choose_slots(key, state.pinned_seen_count, is_valid, is_vacant, is_writable)
        return state._replace(
            pinned_seen_count=add_saturating(state.pinned_seen_count, count_true(is_valid)),
            rejected_count=add_saturating(state.rejected_count, count_true(~is_valid)),
            is_occupied=scatter_rows(state.is_occupied, slots, True),
            has_targets=scatter_rows(state.has_targets, slots, False),
            is_pinned=scatter_rows(state.is_pinned, slots, True),
            examples=scatter_rows(state.examples, slots, columns),
        )

    return call_with_output_sharding(state, write_examples, state, columns)
