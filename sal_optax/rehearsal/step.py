"""One step of any replay method: insert the batch, store new targets, replay stored examples."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.numerics import get_ema_step_size, safe_divide
from sal_optax._core.sharding import call_with_output_sharding
from sal_optax.rehearsal import shift
from sal_optax.rehearsal.batches import Columns, expand_rows, find_finite_rows
from sal_optax.rehearsal.loss import Outputs
from sal_optax.rehearsal.model import ReplayModel
from sal_optax.rehearsal.reservoir import (
    add_saturating,
    choose_slots,
    count_true,
    gather_rows,
    scatter_rows,
    select_round_robin,
)
from sal_optax.rehearsal.segments import update_segments
from sal_optax.rehearsal.state import MAX_CONCAVITY, RehearseState
from sal_optax.rehearsal.targets import Target, compress_outputs, decompress_target


class ReplayResult(NamedTuple):
    """What a method computes from a replay batch."""

    output_grads: Outputs  # the gradient of its objective with respect to the outputs
    loss_weights: jax.Array  # the weight of each example's loss in it, for `head_indices`
    excess_losses: jax.Array | None = None  # each example's loss minus its target's
    is_improved: jax.Array | None = None  # which examples' outputs replace their targets
    concavity: jax.Array | None = None  # the fraction of the loss's curvature that is negative
    losses: jax.Array | None = None  # each example's loss


class ReplayContext(NamedTuple):
    """Further inputs for a method with `uses_per_example_loss`."""

    absence: jax.Array  # per example, from 0 to 1: whether its distribution has left the batches
    params_changed: jax.Array  # whether the parameters have changed since the first step
    class_indices: dict[str, jax.Array]  # of the targets that are stored as top-k logits
    stored_losses: jax.Array | None  # see `RehearseState.target_losses`


class ReplayMethod(NamedTuple):
    """The parts in which `rehearse`, `replay` and `der` differ. Hashable."""

    name: str
    state_type: type[RehearseState]
    # Maps the model, the examples, their outputs, their targets and the hyperparameters.
    compute_gradient: Callable[..., ReplayResult]
    stores_targets: bool = True
    top_k: int | None = None
    detects_shift: bool = False  # the gradient is scaled by the distribution-shift score
    uses_per_example_loss: bool = False  # `compute_gradient` also takes a `context`
    clips_gradient: bool = False  # see `clipping`

    def stores_losses(self, model: ReplayModel) -> bool:
        """Whether the outputs alone do not show if an example has been forgotten."""
        return self.uses_per_example_loss and bool(model.head_indices)

    def make_targets(self, model: ReplayModel, outputs: Outputs) -> dict[str, Target]:
        """Converts outputs to their stored form."""
        return {
            name: compress_outputs(outputs[name], self.top_k if spec.is_logits else None)
            for name, spec in model.output_specs.items()
            if self.stores_targets
        }


def run_replay_step(
    method: ReplayMethod,
    model: ReplayModel,
    state: RehearseState,
    batch: Columns,
    key: jax.Array,
    is_finite: jax.Array,
    params_changed: jax.Array,
    hyperparams: dict[str, Any],
) -> tuple[list[Any], RehearseState]:
    """Returns the replay gradient's leaves and the next state, unchanged unless `is_finite`."""
    state, batch = jax.lax.stop_gradient((state, batch))
    observe_batch = functools.partial(_observe_batch, model)
    state = call_with_output_sharding(state, observe_batch, state, batch, is_finite)
    state = call_with_output_sharding(state, _insert_batch, state, batch, key, is_finite)
    state = _store_missing_targets(method, model, state, is_finite)

    slots, is_unique, examples = _read_examples(model, state, state.is_occupied, state.read_index)
    is_valid = is_unique & is_finite
    outputs, vjp_fn = jax.vjp(
        functools.partial(model.compute_outputs, examples=examples, run_effects=True), model.params
    )
    targets, class_indices = _read_targets(state, slots, jax.lax.stop_gradient(outputs))

    metadata = state._replace(examples={}, targets={})
    if method.uses_per_example_loss:
        statistics, absence, stored_losses = call_with_output_sharding(
            (state.input_statistics, slots, slots),
            functools.partial(_read_context, model),
            *(metadata, slots, examples, is_valid),
        )
        state = state._replace(input_statistics=statistics)
        stored_losses = stored_losses if method.stores_losses(model) else None
        context = ReplayContext(absence, params_changed, class_indices, stored_losses)
        hyperparams = hyperparams | {"context": context}
    result = method.compute_gradient(model, examples, outputs, targets, **hyperparams)
    output_grads, loss_weights = call_with_output_sharding(
        (outputs, slots), _apply_scales, (result.output_grads, result.loss_weights), metadata, slots
    )
    grads = jax.tree.leaves(vjp_fn(output_grads))
    if model.head_indices:
        head_grads = model.compute_head_gradient(outputs, examples, jnp.mean(loss_weights))
        grads = [x + head_grads[i] if i in head_grads else x for i, x in enumerate(grads)]
    state = call_with_output_sharding(
        state,
        functools.partial(_store_result, method, model),
        *(state, slots, is_valid, *jax.lax.stop_gradient((outputs, result))),
    )
    return grads, state


def _insert_batch(
    state: RehearseState, batch: Columns, key: jax.Array, is_finite: jax.Array
) -> RehearseState:
    is_finite_row = find_finite_rows(batch)
    is_admitted = is_valid = is_finite_row & is_finite
    key = jax.random.fold_in(key, state.step_count)
    if state.segments is not None:
        draw = jax.random.uniform(jax.random.fold_in(key, 1), dtype=jnp.float32)
        is_admitted &= (draw < state.segments.admission_rate) | ~state.is_occupied.all()
    slots = choose_slots(
        key, state.admitted_count, is_admitted, ~state.is_occupied, ~state.is_pinned
    )
    return state._replace(
        step_count=state.step_count + is_finite.astype(jnp.int32),
        seen_count=add_saturating(state.seen_count, count_true(is_valid)),
        admitted_count=add_saturating(state.admitted_count, count_true(is_admitted)),
        rejected_count=add_saturating(state.rejected_count, count_true(~is_finite_row & is_finite)),
        is_occupied=scatter_rows(state.is_occupied, slots, True),
        has_targets=scatter_rows(state.has_targets, slots, False),
        insertion_steps=scatter_rows(state.insertion_steps, slots, state.step_count),
        examples=scatter_rows(state.examples, slots, batch),
    )


def _observe_batch(
    model: ReplayModel, state: RehearseState, batch: Columns, is_finite: jax.Array
) -> RehearseState:
    """Updates the input statistics and the replay scale, and evicts an excursion that has ended."""
    if state.segments is None:
        return state._replace(replay_scale=jnp.where(is_finite, 1, state.replay_scale))
    features = shift.extract_features(batch, model.input_names)
    is_valid = find_finite_rows(batch) & is_finite
    statistics = shift.update_batch_statistics(
        state.input_statistics, features, is_valid, state.segments.admission_rate
    )
    old = state.segments, statistics, state.admitted_count, jnp.zeros_like(state.is_pinned)
    new = update_segments(*old[:3], state.step_count, state.insertion_steps)
    segments, statistics, admitted_count, is_evicted = optax.tree.where(is_valid.any(), new, old)
    score = shift.compute_shift_score(statistics, statistics)
    scale = jnp.where(state.concavity > MAX_CONCAVITY, 0, score)
    return state._replace(
        input_statistics=statistics,
        segments=segments,
        admitted_count=admitted_count,
        is_occupied=state.is_occupied & (state.is_pinned | ~is_evicted),
        replay_scale=jnp.where(is_finite, scale, state.replay_scale),
    )


def _read_context(
    model: ReplayModel,
    state: RehearseState,
    slots: jax.Array,
    examples: Columns,
    is_valid: jax.Array,
) -> tuple[shift.InputStatistics, jax.Array, jax.Array]:
    """Returns the statistics after this replay batch, its absence scores and its stored losses."""
    stored_losses = gather_rows(state.target_losses, slots)
    if not state.input_statistics:
        return {}, jnp.ones(slots.shape, jnp.float32), stored_losses
    is_pinned = gather_rows(state.is_pinned, slots)
    features = shift.extract_features(examples, model.input_names)
    statistics = shift.update_buffer_statistics(
        state.input_statistics, features, is_valid & ~is_pinned
    )
    return (
        statistics,
        jnp.where(is_pinned, 1, shift.compute_absence_score(statistics)),
        stored_losses,
    )


def _apply_scales(grads: Any, state: RehearseState, slots: jax.Array) -> Any:
    """Scales per-example gradients. Pinned examples get 1: no training batch covers them.

    A task that outlasts all earlier ones fills less of the buffer than of the stream. The ratio of
    their lengths restores its share of the gradient.
    """
    scale = state.replay_scale
    if state.segments is not None:
        scale *= state.segments.earlier_ratio
    scales = jnp.where(gather_rows(state.is_pinned, slots), 1, scale)
    scales = jnp.where(state.is_occupied.any(), scales, 0)
    scales = jnp.where(state.chain_order.after_optimizer, 0, scales)
    scales *= jnp.maximum(state.loss_scale, 1)
    return jax.tree.map(lambda grad: expand_rows(scales, grad) * grad, grads)


def _read_examples(
    model: ReplayModel, state: RehearseState, mask: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array, Columns]:
    """Returns the next slots of `mask`, which of them are not repeats, and their examples."""

    def gather_examples(examples: Columns, mask: jax.Array, start: jax.Array) -> Any:
        slots, is_unique = select_round_robin(mask, start, model.batch_size)
        return slots, is_unique, model.batch_spec.constrain_sharding(gather_rows(examples, slots))

    template = (
        jax.ShapeDtypeStruct((model.batch_size,), jnp.int32),
        jax.ShapeDtypeStruct((model.batch_size,), bool),
        model.batch_spec.make_abstract_columns(model.batch_size),
    )
    return call_with_output_sharding(template, gather_examples, state.examples, mask, start)


def _read_targets(
    state: RehearseState, slots: jax.Array, outputs: Outputs
) -> tuple[Outputs, dict[str, jax.Array]]:
    """Returns the dense targets of `slots`, and the class indices of those stored as top-k."""
    top_k_names = [name for name, target in state.targets.items() if "class_indices" in target]

    def gather_targets(targets: Any, slots: jax.Array, outputs: Outputs) -> Any:
        rows = gather_rows(targets, slots)
        dense = outputs | {name: decompress_target(rows[name], outputs[name]) for name in rows}
        return dense, {name: rows[name]["class_indices"] for name in top_k_names}

    template = outputs, {name: outputs[name] for name in top_k_names}
    return call_with_output_sharding(template, gather_targets, state.targets, slots, outputs)


def _store_missing_targets(
    method: ReplayMethod, model: ReplayModel, state: RehearseState, is_finite: jax.Array
) -> RehearseState:
    """Runs the model on every example without targets, of which most steps have none.

    Waiting for its round-robin replay, an example could be forgotten before it had any target.
    """
    if not method.stores_targets:
        return state

    def write_targets(
        carry: RehearseState, slots: jax.Array, is_unique: jax.Array, *values: Any
    ) -> RehearseState:
        return _write_targets(method, model, carry, slots, is_unique, is_unique, *values)

    def process_batch(carry: RehearseState) -> RehearseState:
        is_missing = carry.is_occupied & ~carry.has_targets
        slots, is_unique, examples = _read_examples(model, state, is_missing, 0 * state.read_index)
        params = jax.lax.stop_gradient(model.params)
        outputs = jax.lax.stop_gradient(model.compute_outputs(params, examples))
        losses = None
        if method.stores_losses(model):
            losses = jax.lax.stop_gradient(model.compute_example_losses(outputs, examples))
        arguments = carry, slots, is_unique, outputs, losses
        return call_with_output_sharding(carry, write_targets, *arguments)

    carry = jax.lax.while_loop(
        lambda carry: is_finite & jnp.any(carry.is_occupied & ~carry.has_targets),
        process_batch,
        state._replace(examples={}),
    )
    return carry._replace(examples=state.examples)


def _write_targets(
    method: ReplayMethod,
    model: ReplayModel,
    state: RehearseState,
    slots: jax.Array,
    is_valid: jax.Array,
    should_write: jax.Array,
    outputs: Outputs,
    losses: jax.Array | None,
) -> RehearseState:
    """Stores `outputs` where `should_write`, and evicts valid examples with non-finite outputs."""
    should_evict = is_valid & ~find_finite_rows((outputs, is_valid))
    should_write = should_write & ~should_evict
    if losses is not None and method.stores_losses(model):
        losses = jnp.where(jnp.isfinite(losses), losses, jnp.finfo(jnp.float32).max)
        target_losses = scatter_rows(state.target_losses, slots, losses, should_write)
        state = state._replace(target_losses=target_losses)
    targets = method.make_targets(model, outputs)
    return state._replace(
        rejected_count=add_saturating(state.rejected_count, count_true(should_evict)),
        is_occupied=scatter_rows(state.is_occupied, slots, False, should_evict),
        is_pinned=scatter_rows(state.is_pinned, slots, False, should_evict),
        has_targets=scatter_rows(state.has_targets, slots, True, should_write),
        targets=scatter_rows(state.targets, slots, targets, should_write),
    )


def _store_result(
    method: ReplayMethod,
    model: ReplayModel,
    state: RehearseState,
    slots: jax.Array,
    is_valid: jax.Array,
    outputs: Outputs,
    result: ReplayResult,
) -> RehearseState:
    """Advances `read_index`, and updates the metrics and the targets that were improved on."""
    stored_count = jnp.maximum(count_true(state.is_occupied), 1)
    read_index = (state.read_index + count_true(is_valid)) % stored_count
    state = state._replace(read_index=jnp.where(is_valid.any(), read_index, state.read_index))
    if result.excess_losses is None or result.is_improved is None or result.concavity is None:
        no_rows = jnp.zeros_like(is_valid)
        return _write_targets(method, model, state, slots, is_valid, no_rows, outputs, None)
    is_scored = is_valid & jnp.isfinite(result.excess_losses)
    total_excess = jnp.sum(jnp.maximum(result.excess_losses, 0), where=is_scored)
    forgetting = safe_divide(total_excess, jnp.sum(is_scored, dtype=jnp.float32))
    step_size = get_ema_step_size(shift.EMA_STEP_SIZE, state.step_count)
    concavity = shift.update_ema(state.concavity, result.concavity, step_size)
    has_concavity = is_valid.any() & jnp.isfinite(result.concavity)
    state = state._replace(
        forgetting=jnp.where(is_valid.any(), forgetting, state.forgetting),
        concavity=jnp.where(has_concavity, concavity, state.concavity),
    )
    should_write = is_scored & result.is_improved
    return _write_targets(
        method, model, state, slots, is_valid, should_write, outputs, result.losses
    )
