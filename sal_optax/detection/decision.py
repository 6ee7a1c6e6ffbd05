"""Confirms, withdraws or prolongs a provisional boundary at the end of a window."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sal_optax.detection.settings import WatchSettings
from sal_optax.detection.state import ModelState

SHORT_CANDIDATE_WINDOWS = 3  # One for the gradient spike to decay, and two that must agree.
_MAX_LOG_SPIKE = math.log(100)  # A larger ratio only shows that the old gradient had vanished.


class Decision(NamedTuple):
    """The outcome of one window."""

    novelty: jax.Array  # It confirms the boundary at 1.
    is_confirmed: jax.Array
    replaces_reference: jax.Array  # Confirmed, or the data has changed but includes the old.
    is_resolved: jax.Array  # No boundary is provisional after this window.


def is_stationary(settings: WatchSettings, model: ModelState) -> jax.Array:
    """Whether training was stationary long before any provisional boundary, and ever since."""
    return model.stationary_windows >= model.candidate_windows + settings.memory / 2


def has_large_spike(model: ModelState) -> jax.Array:
    """Whether new data made the gradient norm peak at ten times its old and its present level."""
    spike = model.peak_log_norm - jnp.maximum(model.window_log_norm, model.reference_log_norm)
    return (spike > _MAX_LOG_SPIKE / 2) & ~_is_peak_outlier(model)


def _is_peak_outlier(model: ModelState) -> jax.Array:
    """Whether one batch caused the spike. Its update enlarges the next gradients as well."""
    return model.peak_prominence > _MAX_LOG_SPIKE / 2


def decide_boundary(
    settings: WatchSettings,
    model: ModelState,
    distance: jax.Array,
    spread: jax.Array,
    missing_fraction: jax.Array,
    is_superset: jax.Array,
    is_unfrozen: jax.Array,
) -> Decision:
    """Evaluates one window.

    Args:
        settings: The thresholds.
        model: The state at the end of the window.
        distance: The normalized distance of the window from the reference.
        spread: The largest distance of a layer over the smallest.
        missing_fraction: The fraction of the reference's classes that the window lacks.
        is_superset: Whether classes or tokens were added and none removed.
        is_unfrozen: Whether more layers train than in the reference, which voids `distance`.
    """
    # A gradient that stays closer to its peak than to its old norm indicates more or harder data
    # of the same task: the model had memorized its examples, and has nothing to unlearn.
    spike = jnp.clip(model.peak_log_norm - model.reference_log_norm, 0, _MAX_LOG_SPIKE)
    recovery = spike - 2 * jnp.maximum(model.window_log_norm - model.reference_log_norm, 0)
    since_shift = model.windows_since_shift
    is_abrupt = (since_shift > 0) & (since_shift <= 1 + SHORT_CANDIDATE_WINDOWS)
    credit = jnp.where(is_abrupt & ~_is_peak_outlier(model), jnp.maximum(recovery, 0), 0)
    bonus = 1 + settings.shock_credit * credit
    weighted_distance = distance * bonus / (1 + jnp.maximum(-recovery, 0))

    # During a warm-up, or under a changing policy, the inputs drift within one task.
    is_excluded = is_superset | is_unfrozen | ~is_abrupt & ~is_stationary(settings, model)
    # Repeated false alarms, as in reinforcement learning, raise the threshold.
    threshold = settings.changed * settings.same ** jnp.maximum(model.false_alarms - 1, 0)
    # Training moves the inputs of late layers most. Only the data moves all of them alike.
    is_uniform = is_stationary(settings, model) & (spread < settings.same**2)
    threshold /= jnp.where(is_uniform, jnp.float32(settings.same), 1)
    input_novelty = jnp.where(is_excluded, 0, weighted_distance / threshold)
    novelty = jnp.maximum(input_novelty, missing_fraction / (1 - settings.class_share))

    windows, is_near = model.candidate_windows, distance < settings.same
    is_confirmed = (windows > 1) & (novelty >= 1)
    is_explained = ~is_near & (is_excluded | (weighted_distance < settings.same))
    is_mature = windows >= SHORT_CANDIDATE_WINDOWS
    is_same_task = (windows > 1) & is_superset | is_mature & is_explained
    # A missed boundary leaves the last anchor in force, and its penalty then erases the task that
    # has ended. So once a task is protected, a decaying spike confirms a shift above `same`.
    has_anchor = jnp.any(model.segments.is_protected > 0)
    is_confirmed |= is_same_task & ~is_near & has_anchor & (credit > math.log(settings.changed))
    replaces_reference = is_confirmed | is_same_task | (windows >= settings.memory)
    replaces_reference |= is_unfrozen & is_mature
    is_unchanged = ~is_unfrozen & jnp.where(
        windows > 0, is_near & is_mature, is_near | (model.reference_windows < 2)
    )
    return Decision(novelty, is_confirmed, replaces_reference, replaces_reference | is_unchanged)
