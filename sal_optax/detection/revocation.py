"""Revokes a boundary when the data from before it returns."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import cast_to_float32
from sal_optax.detection import distances
from sal_optax.detection.decision import Decision
from sal_optax.detection.interface import MAX_REVOKED, Verdict
from sal_optax.detection.settings import WatchSettings
from sal_optax.detection.state import SEGMENT_COUNT, LayerState, ModelState, Segments

_INDICES = np.arange(SEGMENT_COUNT, dtype=np.int32)


def revise_decision(
    settings: WatchSettings,
    kinds: np.ndarray,
    model: ModelState,
    layers: LayerState,
    decision: Decision,
    coordinates: jax.Array,
    layer_scales: jax.Array,
) -> tuple[ModelState, jax.Array, Verdict]:
    """Compares a window with the latest segments, each of which had a reference of its own.

    A match ends an *excursion*, and releases the segment that it interrupted, whose data now
    maintains it. The excursion is released too once it is less than half as long as that data.

    Args:
        settings: The thresholds.
        kinds: The kind of each layer.
        model: The state at the end of the window.
        layers: The states of the layers, with the old reference.
        decision: What the comparison with that reference has decided.
        coordinates: Those of the window's statistics.
        layer_scales: The unit of each layer's normalized distance.

    Returns:
        The model's state, the coordinates of the segments, and what to confirm or revoke.
    """
    segments, is_replaced = model.segments, decision.replaces_reference
    reference = layers.transformed_reference.coordinates

    def measure_segment(other: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        distance = distances.compute_coordinate_distances(coordinates, other)
        # The coordinates of frequencies are twice their roots.
        frequencies = jnp.square(other / 2), jnp.square(coordinates / 2)
        return (
            distances.compute_input_layer_distance(
                kinds, distance, layer_scales, is_relative=False
            ),
            distances.compute_mean_distance(kinds, distance, layer_scales),
            distances.compute_missing_class_fraction(kinds, *frequencies),
        )

    others = jnp.concatenate([reference[:, None], layers.segment_coordinates], axis=1)
    input_distance, distance, missing = jax.vmap(measure_segment, 1)(others)
    # One layer may be blind to a change, as 3 x 3 patches are to a quarter turn. So both the input
    # layers and the mean over layers must come back half of the way.
    radius = _halve_distance(jnp.maximum(segments.departure, distance[0]))
    input_radius = _halve_distance(jnp.maximum(segments.input_departure, input_distance[0]))
    is_match = (distance[1:] < radius) & (missing[1:] < settings.class_share)
    is_match &= input_distance[1:] < jnp.minimum(input_radius, settings.changed)
    is_match &= (segments.windows > 0) & decision.is_resolved

    # The windows of a candidate belong to the segment that it starts.
    started = jnp.maximum(model.candidate_windows, 1)
    present = jnp.where(is_replaced, started, model.segment_windows + 1)
    ended = jnp.maximum(model.segment_windows + 1 - present, cast_to_float32(is_replaced))
    since = ended + jnp.cumsum(segments.windows) - segments.windows
    # A return is remembered, because training moves the statistics away from the stored ones.
    has_returned = (segments.excursion > 0) & decision.is_resolved & ~decision.is_confirmed
    excursions = jnp.where(has_returned, segments.excursion, since)
    around = segments.windows + present + since - excursions
    # Equally long tasks A, B, A keep B, even if a boundary is detected `memory` windows late.
    is_resumed = (is_match | has_returned) & (2 * excursions + settings.memory <= around)
    pop_count = jnp.max(jnp.where(is_resumed, _INDICES + 1, 0))
    is_pushed = is_replaced & (pop_count == 0)
    is_released = (pop_count > _INDICES) | is_pushed & is_match & (_INDICES == 0)
    revoked = jnp.sum(is_released & (segments.is_protected > 0), dtype=jnp.int32)
    # If the start of an excursion was missed, its task includes the data that has returned. A
    # gradient that falls without a spike shows the same: the model knows the new data better.
    fall = model.reference_log_norm - jnp.maximum(model.window_log_norm, model.peak_log_norm)
    is_familiar = is_match[0] | (fall > math.log(settings.changed))
    is_confirmed = decision.is_confirmed & is_pushed & (~is_familiar | (revoked > 0))

    def shift_stack(new: jax.Array, old: jax.Array) -> jax.Array:
        indices = _INDICES + pop_count + (~is_pushed).astype(jnp.int32)
        return jnp.take(jnp.concatenate([new[None], old]), indices, axis=0, fill_value=0)

    segments = segments._replace(
        is_protected=jnp.where(is_released, 0, segments.is_protected),
        excursion=jnp.where(
            is_match, excursions, jnp.where(decision.is_confirmed, 0, segments.excursion)
        ),
    )
    segments = jax.tree.map(
        shift_stack,
        Segments(ended, cast_to_float32(is_confirmed), distance[0], input_distance[0], 0 * ended),
        segments,
    )
    is_revocable = jnp.cumsum(segments.is_protected) <= MAX_REVOKED
    model = model._replace(
        segments=jax.tree.map(lambda x: jnp.where(is_revocable, x, 0), segments),
        segment_windows=present + jnp.sum(model.segments.windows, where=pop_count == _INDICES + 1),
    )
    coordinates = jax.vmap(shift_stack)(reference, layers.segment_coordinates)
    return model, coordinates, Verdict(confirmed=is_confirmed, revoked=revoked)


def _halve_distance(distance: jax.Array) -> jax.Array:
    """Halves the part of a normalized distance that is not noise, which adds 1 to its square."""
    return jnp.sqrt(1 + (jnp.square(distance) - 1) / 4)
