"""The end of a window: compares it with the reference, decides, and updates the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax._core.numerics import cast_to_float32, incremental_update, safe_divide
from sal_optax.detection import distances, revocation
from sal_optax.detection.cusum import CusumState
from sal_optax.detection.decision import (
    SHORT_CANDIDATE_WINDOWS,
    decide_boundary,
    has_large_spike,
    is_stationary,
)
from sal_optax.detection.interface import Verdict
from sal_optax.detection.settings import WatchSettings
from sal_optax.detection.state import LayerState, ModelState

_FALSE_ALARM_DECAY = 0.25  # False alarms decay four times as slowly as the reference.


def end_window(
    settings: WatchSettings, kinds: np.ndarray, model: ModelState, layers: LayerState
) -> tuple[ModelState, LayerState, Verdict]:
    """Returns the next states, and what to confirm or release."""
    # The gradient of a hidden layer's bias occasionally sums to 0, like that of a softmax.
    is_frequent = distances.count_steps(kinds, layers.window_sum) > settings.block / 2
    is_valid = (kinds != "vector")[:, None] | is_frequent
    window = jnp.where(is_valid, distances.normalize_statistics(kinds, layers.window_sum), 0)
    step_size = jnp.maximum(1 / settings.memory, 2 / (model.reference_windows + 2))
    blended = layers.reference + step_size * (window - layers.reference)
    blended = distances.normalize_statistics(kinds, blended)
    both = distances.transform_statistics(np.tile(kinds, 2), jnp.concatenate([window, blended]))
    transformed_window, transformed_blend = map(
        distances.TransformedStatistics, *(jnp.split(x, 2) for x in both), strict=True
    )

    model, distance, spread, window_distances = _measure_window(
        settings, kinds, model, layers, window, transformed_window.coordinates
    )
    is_gradual = (model.windows_since_shift == 0) & is_stationary(settings, model)
    min_distance = settings.least_usual / jnp.where(is_gradual, cast_to_float32(settings.same), 1)
    normalized_distance = safe_divide(distance, jnp.maximum(model.mean_distance, min_distance))
    missing = distances.compute_missing_class_fraction(kinds, layers.reference, window)
    added = distances.compute_missing_class_fraction(kinds, window, layers.max_statistics)
    is_superset = (added > settings.class_share) & (missing < added / 4)
    is_superset |= distances.has_only_added_tokens(kinds, layers.reference, window, layers.noise)
    # A gradual change also starts by adding inputs, and removes the old ones later. A large spike
    # shows that the model has much to unlearn.
    is_superset |= (
        (model.windows_since_shift > 0)
        & ~is_stationary(settings, model)
        & ~has_large_spike(model)
        & (missing < settings.class_share)
        & distances.has_only_added_inputs(
            kinds,
            layers.reference_energy,
            layers.window_energy,
            distances.compute_coordinate_distances(
                transformed_window.coordinates, layers.transformed_reference.coordinates
            ),
        )
    )
    decision = decide_boundary(
        settings,
        model,
        normalized_distance,
        spread,
        missing,
        is_superset,
        _is_unfrozen(kinds, layers, window),
    )
    novelty, is_confirmed, replaces_reference, is_resolved = decision
    layer_scales = jnp.hypot(layers.noise, settings.blur) / distances.compute_reliability(
        kinds, window
    )
    layer_scales *= jnp.maximum(model.mean_distance, settings.least_usual)
    model, segment_coordinates, verdict = revocation.revise_decision(
        settings, kinds, model, layers, decision, transformed_window.coordinates, layer_scales
    )

    def update_mean(mean: jax.Array, value: jax.Array) -> jax.Array:
        updated = jnp.where(mean > 0, mean + jnp.minimum(step_size, 0.5) * (value - mean), value)
        return jnp.where(is_resolved & ~replaces_reference & (value > 0), updated, mean)

    references = optax.tree.where(
        is_resolved, (blended, transformed_blend), (layers.reference, layers.transformed_reference)
    )
    reference, transformed_reference = optax.tree.where(
        replaces_reference, (window, transformed_window), references
    )
    energy_step_size = jnp.where(replaces_reference, 1, jnp.where(is_resolved, step_size, 0))
    layers = layers._replace(
        window_energy=jnp.zeros_like(window),
        reference_energy=incremental_update(
            layers.window_energy, layers.reference_energy, energy_step_size
        ),
        window_sum=jnp.zeros_like(window),
        last_coordinates=transformed_window.coordinates,
        reference=reference,
        transformed_reference=transformed_reference,
        max_statistics=jnp.maximum(layers.max_statistics, jnp.where(is_resolved, window, 0)),
        noise=update_mean(layers.noise, window_distances),
        drift=layers.drift.start_window(),
        segment_coordinates=segment_coordinates,
    )
    # The anomaly score is relative to the reference, so a new reference needs new moments.
    has_candidate = model.candidate_windows > 0
    resets_cusum = is_resolved & (has_candidate | (model.reference_windows == 0))
    false_alarms = model.false_alarms * (1 - _FALSE_ALARM_DECAY / settings.memory)
    false_alarms += cast_to_float32(is_resolved & has_candidate)
    reference_windows = model.reference_windows + cast_to_float32(is_resolved)
    model = model._replace(
        cusum=optax.tree.where(resets_cusum, CusumState.make_zeros(), model.cusum),
        window_steps=jnp.zeros_like(model.window_steps),
        reference_windows=jnp.where(replaces_reference, 1, reference_windows),
        candidate_windows=jnp.where(is_resolved, 0, model.candidate_windows + 1),
        windows_since_shift=jnp.where(is_resolved, 0, model.windows_since_shift),
        mean_distance=update_mean(model.mean_distance, distance),
        false_alarms=jnp.where(is_confirmed, 0, false_alarms),
        reference_log_norm=jnp.where(is_resolved, model.window_log_norm, model.reference_log_norm),
        novelty=novelty,
    )
    return model, layers, verdict.as_arrays()


def _is_unfrozen(kinds: np.ndarray, layers: LayerState, window: jax.Array) -> jax.Array:
    """Whether layers have started to receive gradients, and none has stopped.

    While a body is frozen, the head's inputs stand in for the data, and they move once it trains.
    A new task with its own head replaces one layer by another.
    """
    before, after = (
        (distances.count_steps(kinds, x)[:, 0] > 0) & (kinds != "vector")
        for x in (layers.reference, window)
    )
    return jnp.any(before) & jnp.any(after & ~before) & ~jnp.any(before & ~after)


def _measure_window(
    settings: WatchSettings,
    kinds: np.ndarray,
    model: ModelState,
    layers: LayerState,
    window: jax.Array,
    coordinates: jax.Array,
) -> tuple[ModelState, jax.Array, jax.Array, jax.Array]:
    """Measures a window against the reference and against the previous window.

    Returns:
        `model` with its shift and stationarity counters updated, the distance from the reference
        over the noise, its spread over the layers, and each layer's distance from the
        previous window.
    """
    reference_distances, window_distances = (
        distances.compute_coordinate_distances(coordinates, other)
        for other in (layers.transformed_reference.coordinates, layers.last_coordinates)
    )
    # The statistics of a well-fitted task are noisy enough to hide a shift, but its end causes a
    # large gradient spike. That counts as a shift, and only the candidate's own noise applies.
    has_spike = has_large_spike(model)
    old_noise = jnp.where(has_spike, 0, layers.noise)
    # Inputs that are still changing, as at the end of a burst, count as noise.
    is_uncertain = (model.candidate_windows > 1) | (layers.noise == 0)
    noise = jnp.where(is_uncertain, jnp.maximum(old_noise, window_distances), layers.noise)
    relative_duration = jnp.maximum(model.candidate_windows / SHORT_CANDIDATE_WINDOWS, 1)
    training_drift = settings.blur * jnp.sqrt(relative_duration)
    reliability = distances.compute_reliability(kinds, window)
    scaled = kinds, reliability * reference_distances, jnp.hypot(noise, training_drift)
    # Training alone slowly changes the tokens' shares of the gradient.
    distance = distances.compute_input_layer_distance(
        *scaled, needs_both=is_stationary(settings, model)
    )

    shift = distances.compute_input_layer_distance(
        kinds, reliability * window_distances, layers.noise
    )
    squared_norm_ratio = jnp.exp(2 * jnp.abs(model.window_log_norm - model.reference_log_norm))
    gradient_change = jnp.maximum(squared_norm_ratio, layers.drift.compute_noise_ratio(kinds))
    # Clipping would hide a change of the norm, so it counts as one.
    is_nonstationary = (gradient_change > settings.changed) | model.cusum.is_norm_clipped
    stationary = model.stationary_windows + jnp.where(is_nonstationary, -settings.memory / 2, 1)
    since_shift = model.windows_since_shift + jnp.sign(model.windows_since_shift)
    model = model._replace(
        windows_since_shift=jnp.where(
            (shift >= settings.same) | has_spike & (model.candidate_windows == 1), 1, since_shift
        ),
        stationary_windows=jnp.clip(stationary, 0, 2 * settings.memory),
    )
    return model, distance, distances.compute_spread(*scaled), window_distances
