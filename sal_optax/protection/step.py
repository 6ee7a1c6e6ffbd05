"""One update: detect a boundary, consolidate, accumulate statistics, and project the gradient."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax._core.numerics import cast_to_float32, compute_tree_norm
from sal_optax._core.trees import unflatten_like
from sal_optax._core.xla_workarounds import apply_if, apply_if_or_select
from sal_optax.detection.interface import Detector, DetectorState, Verdict, update_detector
from sal_optax.protection import sketch
from sal_optax.protection.consolidated import ConsolidatedState
from sal_optax.protection.cost import MEASUREMENT_INTERVAL, weigh_detected_tasks
from sal_optax.protection.groups import ParameterGroups
from sal_optax.protection.history import History, Revision, pack_history, revise_covariances
from sal_optax.protection.projection import measure_effects, project_gradients, rebuild_projections
from sal_optax.protection.regularization import compute_penalty_scale
from sal_optax.protection.settings import Settings
from sal_optax.protection.sketch import TaskStatistics
from sal_optax.protection.state import Accumulators, BoundaryStatus, Counters, Phase, ProtectState

type ByName = Mapping[str, jax.Array]


class _Boundary(NamedTuple):
    """What this step has done with the current task."""

    ends_task: Any  # It is consolidated, or dropped as an excursion.
    has_candidate: Any  # It ends while a boundary was provisional.
    promotes_candidate: Any  # The candidate task becomes the current task.
    spike_norm: Any  # Of the promoted task.


_NO_BOUNDARY = _Boundary(np.False_, np.False_, np.False_, np.float32(0))


def apply_step(
    groups: ParameterGroups,
    settings: Settings,
    detector: Detector | None,
    strength: jax.Array,
    grads: ByName,
    state: ProtectState,
    params: ByName,
) -> tuple[ByName, ProtectState]:
    """Returns the projected gradients and the next state."""
    _, phase, counters, consolidated, accumulators, detector_state, cache, _ = state
    ends_calibration = phase == int(Phase.END_CALIBRATION)
    is_calibrating = phase == int(Phase.CALIBRATE)
    is_boundary_given = ends_calibration | (phase == int(Phase.CONSOLIDATE))
    detached_grads = jax.lax.stop_gradient(grads)  # The statistics are not differentiated.
    norm = compute_tree_norm(detached_grads)
    is_usable = jnp.isfinite(norm) & (norm > 0) & ~ends_calibration
    is_training = is_usable & ~is_calibrating

    verdict, detector_state = _run_detector(
        groups, detector, detector_state, detached_grads, norm, is_boundary_given, is_training
    )
    consolidates = (is_boundary_given | verdict.confirmed) & (accumulators.task.step_count > 0)
    counts_step = jnp.isfinite(norm) & ~is_calibrating & ~ends_calibration
    history, retained = _update_cost(settings, state, verdict, norm, is_training)
    revision = Revision(consolidates, is_boundary_given, verdict.revoked, retained)
    counters = _update_counters(counters, verdict, revision, is_training, counts_step)
    has_penalty = counters.consolidation_count > 0
    is_cache_stale = has_penalty & (strength != cache.cached_strength)
    # Each large array is written by one branch only, or a GPU would copy it on every step.
    consolidated, history, boundary = apply_if(
        revision.is_needed,
        functools.partial(_apply_revision, groups, settings),
        (consolidated, history, _NO_BOUNDARY),
        *(accumulators, revision, params),
    )
    rebuild = functools.partial(rebuild_projections, groups, settings)
    cache = apply_if(revision.is_needed | is_cache_stale, rebuild, cache, consolidated, strength)

    accumulators = _reset_step_counts(accumulators, boundary)
    spike_norm = accumulators.task.spike_norm
    penalty_scale = compute_penalty_scale(settings, spike_norm, cache.reference_norm)
    flags = is_usable, is_calibrating, verdict.provisional & ~verdict.confirmed
    accumulators = _accumulate_statistics(
        groups, settings, accumulators, boundary, detached_grads, params, norm, *flags
    )

    output_scale = jnp.where(strength > 0, verdict.throttle, 1)
    # A non-finite gradient reaches the user's own guard unchanged. Reading the updated
    # `chain_order` lets XLA overwrite the gradients, which it would otherwise copy.
    is_active = ((cache.reference_norm > 0) | (output_scale != 1)) & jnp.isfinite(norm)
    penalty = cache, penalty_scale, params, groups.key_by_name(consolidated.anchor)
    effects = apply_if(
        is_training & has_penalty & (counters.steps_seen % MEASUREMENT_INTERVAL == 0),
        lambda _, *arrays: measure_effects(groups, *arrays),
        counters.effects,
        *jax.lax.stop_gradient((grads, *penalty)),
    )
    projected = apply_if_or_select(
        is_active & ~accumulators.chain_order.after_optimizer,
        functools.partial(project_gradients, groups),
        dict(grads),
        *(*penalty, output_scale),
    )
    phase = jnp.where(is_boundary_given, int(Phase.TRAIN), phase)
    fields = counters._replace(effects=effects), consolidated, accumulators, detector_state, cache
    packed_history = state.history if history is None else pack_history(history)
    return projected, ProtectState(state.format_version, phase, *fields, packed_history)


def _sort_by_name(by_name: Mapping[str, Any]) -> list[Any]:
    """Returns the values in an order that a checkpoint preserves."""
    return [by_name[name] for name in sorted(by_name)]


def _run_detector(
    groups: ParameterGroups,
    detector: Detector | None,
    state: DetectorState,
    grads: ByName,
    norm: jax.Array,
    is_boundary_given: jax.Array,
    is_training: jax.Array,
) -> tuple[Any, DetectorState]:
    zeros = jax.tree.map(jnp.zeros_like, state)
    if detector is None:
        return Verdict().as_arrays(), zeros  # An earlier detector's state would become stale.
    state = optax.tree.where(is_boundary_given, zeros, jax.lax.stop_gradient(state))
    views = _sort_by_name(groups.view_by_name)
    result = update_detector(detector, views, _sort_by_name(grads), norm, state)
    return optax.tree.where(is_training, result, (Verdict().as_arrays(), state))


def _update_cost(
    settings: Settings, state: ProtectState, verdict: Any, norm: jax.Array, is_training: jax.Array
) -> tuple[History | None, jax.Array]:
    """Returns the history after this step, and the factor on the protection of detected tasks."""
    history, counters, one = state.history.unpack(), state.counters, jnp.ones((), jnp.float32)
    if history is None:
        return None, one
    detected_steps = history.detected_steps[0]
    # The margin keeps the timing of detections from weakening one of two equally long tasks.
    steps = cast_to_float32(state.accumulators.task.step_count) - 4 * MEASUREMENT_INTERVAL
    is_outlasted = (detected_steps > 0) & (steps > detected_steps)
    is_measured = (counters.steps_seen % MEASUREMENT_INTERVAL == 0) & ~verdict.provisional
    norm = jnp.where(is_training, norm, 1)  # Its logarithm must be finite.
    arguments = norm, counters.effects[2], verdict.peak_signal_to_noise, is_outlasted, is_measured
    updated = jax.lax.stop_gradient(weigh_detected_tasks(settings, history.cost, *arguments))
    cost, retained = optax.tree.where(is_training, updated, (history.cost, one))
    return history._replace(cost=cost), retained


def _apply_revision(
    groups: ParameterGroups,
    settings: Settings,
    carry: tuple[ConsolidatedState, History | None, _Boundary],
    accumulators: Accumulators,
    revision: Revision,
    params: ByName,
) -> tuple[ConsolidatedState, History | None, _Boundary]:
    """Applies `revision` to H and to the anchor.

    A candidate task becomes the next task, unless a given boundary ends both.
    """
    consolidated, history, _ = carry
    task, candidate = jax.lax.stop_gradient((accumulators.task, accumulators.candidate_task))
    has_candidate = candidate.step_count > 0
    candidate_weight = cast_to_float32(has_candidate & revision.is_given)
    is_resumed = has_candidate & (revision.revoked > 0) & ~revision.consolidates
    spike_norm = candidate.spike_norm
    if history is not None:
        spike_norm = jnp.where(is_resumed, history.get_spike_norm(revision), spike_norm)

    candidate_sketches = optax.tree.scale(candidate_weight, candidate.sketches)
    sketches = tuple(map(sketch.merge_sketches, task.sketches, candidate_sketches, strict=True))
    covariances = jax.lax.stop_gradient(consolidated.get_covariances(groups))
    covariances, history = revise_covariances(
        settings, covariances, history, task._replace(sketches=sketches), revision
    )
    if accumulators.params_ema is None:
        anchor = _update_params_ema(groups, consolidated.anchor, params, jnp.float32(1))
    else:  # The EMA has been frozen since the provisional boundary.
        anchor = _update_params_ema(groups, accumulators.params_ema, params, candidate_weight)
    anchor = optax.tree.where(revision.consolidates, anchor, consolidated.anchor)
    consolidated = consolidated.replace_covariances(groups, covariances)._replace(anchor=anchor)
    ends_task = revision.consolidates | is_resumed
    has_candidate &= ends_task
    boundary = _Boundary(ends_task, has_candidate, has_candidate & ~revision.is_given, spike_norm)
    return consolidated, history, boundary


def _reset_step_counts(accumulators: Accumulators, boundary: _Boundary) -> Accumulators:
    task, candidate = accumulators.task, accumulators.candidate_task
    zeros = optax.tree.zeros_like(task._replace(sketches=()))
    task = _select_scalars(boundary.ends_task, zeros, task)
    candidate_steps = jnp.where(boundary.ends_task, 0, candidate.step_count)
    return accumulators._replace(
        task=_select_scalars(
            boundary.promotes_candidate, candidate._replace(spike_norm=boundary.spike_norm), task
        ),
        candidate_task=candidate._replace(step_count=candidate_steps),
    )


def _update_params_ema(
    groups: ParameterGroups, params_ema: Any, params: ByName, step_size: jax.Array
) -> Any:
    def update_leaf(mean: jax.Array, param: jax.Array) -> jax.Array:
        updated = optax.incremental_update(cast_to_float32(param), cast_to_float32(mean), step_size)
        return jnp.where(jnp.isfinite(param), jnp.asarray(updated, mean.dtype), mean)

    if params_ema is None:
        return None
    means = groups.key_by_name(params_ema)
    return unflatten_like(params_ema, [update_leaf(x, params[name]) for name, x in means.items()])


def _accumulate_statistics(
    groups: ParameterGroups,
    settings: Settings,
    accumulators: Accumulators,
    boundary: _Boundary,
    grads: ByName,
    params: ByName,
    norm: jax.Array,
    is_usable: jax.Array,
    is_calibrating: jax.Array,
    is_provisional: jax.Array,
) -> Accumulators:
    """Records a step. A provisional step goes to the candidate task, and not into the EMA."""
    params_ema, task, candidate, last_norm, chain_order = accumulators
    step = jnp.where(is_provisional, candidate.step_count, task.step_count)
    weight = jnp.where(is_calibrating, 1, sketch.get_sample_weight(settings, step))
    is_sampled = is_usable & (weight > 0)
    step_size = jnp.where(is_provisional, 0, sketch.get_params_ema_step_size(settings, step))
    step_size = jnp.where(is_calibrating, 1, step_size)
    step_size = jnp.where(boundary.has_candidate, 1, jnp.where(is_sampled, step_size, 0))

    def record_sample(carry: tuple) -> tuple:
        params_ema, sketches, candidate_sketches, chain_order = carry
        # A consolidated task's sketches are replaced here, where they are written anyway.
        zeros = optax.tree.zeros_like(sketches)
        sketches = optax.tree.where(boundary.ends_task, zeros, sketches)
        sketches = optax.tree.where(boundary.promotes_candidate, candidate_sketches, sketches)
        sample = sketch.sketch_gradient(groups, grads)
        task_weight = jnp.where(is_provisional, 0, weight)
        candidate_weight = jnp.where(is_provisional, weight, 0)
        updated = (
            sketch.add_sample(settings, task._replace(sketches=sketches), sample, task_weight),
            sketch.add_sample(
                settings, candidate._replace(sketches=candidate_sketches), sample, candidate_weight
            ),
            jax.lax.stop_gradient(chain_order.observe(_sort_by_name(grads), _sort_by_name(params))),
        )
        updated = optax.tree.where(is_sampled, updated, (sketches, candidate_sketches, chain_order))
        return _update_params_ema(groups, params_ema, params, step_size), *updated

    params_ema, sketches, candidate_sketches, chain_order = apply_if(
        is_sampled | boundary.ends_task,
        record_sample,
        (params_ema, task.sketches, candidate.sketches, chain_order),
    )

    next_task, next_candidate = (x.count_step(norm, last_norm) for x in (task, candidate))
    candidate_steps = jnp.where(is_provisional, next_candidate.step_count, 0)
    return Accumulators(
        params_ema=params_ema,
        task=_select_scalars(is_usable, next_task, task._replace(sketches=sketches)),
        candidate_task=_select_scalars(
            is_usable & ~is_calibrating,
            next_candidate._replace(step_count=candidate_steps),
            candidate._replace(sketches=candidate_sketches),
        ),
        last_gradient_norm=jnp.where(is_usable, norm, last_norm),
        chain_order=chain_order,
    )


def _select_scalars(
    condition: jax.Array, new: TaskStatistics, old: TaskStatistics
) -> TaskStatistics:
    """Returns `old`, with the `step_count` and `spike_norm` of `new` if `condition` is true."""
    step_count, spike_norm = optax.tree.where(condition, new[:2], old[:2])
    return TaskStatistics(step_count, spike_norm, old.sketches)


def _update_counters(
    counters: Counters,
    verdict: Any,
    revision: Revision,
    is_training: jax.Array,
    counts_step: jax.Array,
) -> Counters:
    def increment_if(count: jax.Array, condition: jax.Array) -> jax.Array:
        return jnp.where(condition, optax.safe_increment(count), count)

    consolidates = revision.consolidates
    was_provisional = counters.boundary_status == int(BoundaryStatus.PROVISIONAL)
    is_withdrawn = was_provisional & is_training & ~verdict.provisional & ~consolidates
    status = jnp.where(is_withdrawn, int(BoundaryStatus.WITHDRAWN), counters.boundary_status)
    status = jnp.where(verdict.provisional, int(BoundaryStatus.PROVISIONAL), status)
    return Counters(
        steps_seen=increment_if(counters.steps_seen, counts_step),
        consolidation_count=increment_if(counters.consolidation_count, consolidates),
        detection_count=increment_if(counters.detection_count, consolidates & verdict.confirmed),
        withdrawal_count=increment_if(counters.withdrawal_count, is_withdrawn),
        release_count=increment_if(counters.release_count, revision.releases),
        boundary_status=jnp.where(consolidates, int(BoundaryStatus.CONFIRMED), status),
        detector_metrics=jnp.where(is_training, jnp.stack(verdict[3:6]), counters.detector_metrics),
        effects=counters.effects,
    )
