"""The state of the default detector. Checkpoints store it flattened, so field order matters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sal_optax.detection.cusum import CusumState
from sal_optax.detection.distances import TransformedStatistics
from sal_optax.detection.features import SKETCH_COLUMNS, SKETCH_ROWS, STATISTICS_SIZE
from sal_optax.detection.stationarity import GradientDrift, SignalToNoise

SEGMENT_COUNT = 4


class Segments(NamedTuple):
    """The latest references that were replaced, newest first. Each field is (SEGMENT_COUNT,)."""

    windows: jax.Array  # How long the data lasted; 0 for an empty entry.
    is_protected: jax.Array  # 1 if its end was confirmed, and not revoked.
    departure: jax.Array  # The normalized distance of the data that replaced it, over all layers.
    input_departure: jax.Array  # The same for the input layers.
    excursion: jax.Array  # The windows until its data returned; 0 if the present task is another.


class LayerState(NamedTuple):
    """The state of one layer, or of all layers stacked."""

    last_sketch: jax.Array
    window_sum: jax.Array  # Of the input statistics.
    last_coordinates: jax.Array  # Of the previous window.
    reference: jax.Array  # The input statistics of the current task.
    transformed_reference: TransformedStatistics
    max_statistics: jax.Array  # Over all windows; a constrained bias can hide a class for long.
    noise: jax.Array  # The running mean of the distance between consecutive windows.
    drift: GradientDrift
    window_energy: jax.Array  # The sum of `sample_input_energies` over this window.
    reference_energy: jax.Array
    segment_coordinates: jax.Array  # (SEGMENT_COUNT, STATISTICS_SIZE)

    @classmethod
    def make_zeros(cls) -> LayerState:
        zeros = jnp.zeros(STATISTICS_SIZE, jnp.float32)
        return cls(
            last_sketch=jnp.zeros((SKETCH_ROWS, SKETCH_COLUMNS), jnp.float32),
            window_sum=zeros,
            last_coordinates=zeros,
            reference=zeros,
            transformed_reference=TransformedStatistics(zeros, zeros),
            max_statistics=zeros,
            noise=jnp.zeros((), jnp.float32),
            drift=GradientDrift.make_zeros(),
            window_energy=zeros,
            reference_energy=zeros,
            segment_coordinates=jnp.zeros((SEGMENT_COUNT, STATISTICS_SIZE), jnp.float32),
        )


class ModelState(NamedTuple):
    """The state that all layers share."""

    cusum: CusumState
    window_steps: jax.Array
    reference_windows: jax.Array  # The number of windows in the reference.
    candidate_windows: jax.Array  # Windows started since a provisional boundary; 0 without one.
    windows_since_shift: jax.Array  # Since the candidate's last abrupt shift; 0 without one.
    stationary_windows: jax.Array  # Stationary windows increment it, and others reduce it.
    mean_distance: jax.Array  # The running mean of the distance from the reference, over noise.
    false_alarms: jax.Array  # A decaying count.
    window_log_norm: jax.Array  # The mean log gradient norm of this window.
    reference_log_norm: jax.Array
    peak_log_norm: jax.Array  # Since the cumulative sum became positive.
    novelty: jax.Array
    segment_windows: jax.Array  # The length of the current segment, with those it has resumed.
    peak_prominence: jax.Array  # Of `peak_log_norm` over the steps before and after it.
    last_log_norm: jax.Array
    signal_to_noise: SignalToNoise
    segments: Segments

    @classmethod
    def make_zeros(cls) -> ModelState:
        segments = Segments(*jnp.zeros((len(Segments._fields), SEGMENT_COUNT), jnp.float32))
        scalars = jnp.zeros(len(cls._fields) - 3, jnp.float32)
        return cls._make((CusumState.make_zeros(), *scalars, SignalToNoise.make_zeros(), segments))
