"""The default detector: a CUSUM test proposes a boundary, and the next windows decide it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import compute_convergence_score
from sal_optax._core.xla_workarounds import apply_if
from sal_optax.detection import distances, features
from sal_optax.detection.interface import Verdict
from sal_optax.detection.settings import WatchSettings
from sal_optax.detection.state import LayerState, ModelState
from sal_optax.detection.windows import end_window
from sal_optax.layouts.views import MatrixView

_MIN_CONVERGENCE = -1e12


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputWatch(WatchSettings):
    """Confirms a boundary if the input distribution stays shifted or the old classes disappear."""

    def blank(self) -> tuple[ModelState, LayerState]:
        """Returns the initial states of the model and of one layer."""
        return ModelState.make_zeros(), LayerState.make_zeros()

    def update(
        self,
        views: Sequence[MatrixView],
        grads: Sequence[jax.Array],
        norm: jax.Array,
        state: tuple[ModelState, LayerState],
    ) -> tuple[Verdict, tuple[ModelState, LayerState]]:
        """Processes one step; see :meth:`Detector.update` for the arguments."""
        kinds, sketch = features.get_layer_kinds(views), features.sketch_gradients(views, grads)
        energies = features.sample_input_energies(views, grads)
        return self._observe_sketch(kinds, sketch, energies, norm, *state)

    def _observe_sketch(
        self,
        kinds: np.ndarray,
        sketch: jax.Array,
        energies: jax.Array,
        norm: jax.Array,
        model: ModelState,
        layers: LayerState,
    ) -> tuple[Verdict, tuple[ModelState, LayerState]]:
        statistics = features.compute_input_statistics(kinds, sketch, layers.last_sketch)
        log_norm = jnp.log(norm)
        anomaly = distances.compute_anomaly_score(kinds, statistics, layers.transformed_reference)
        last_cusum = model.cusum
        cusum = last_cusum.update(
            jnp.stack([log_norm, anomaly]), self.block, self.alarm, self.slack
        )
        surprise = jnp.max(cusum.cumulative_sum) / self.alarm
        has_candidate, has_reference = model.candidate_windows > 0, model.mean_distance > 0
        is_triggered = has_reference & ~has_candidate & (surprise >= 1)

        added = distances.compute_missing_class_fraction(kinds, statistics, layers.max_statistics)
        has_only_new_classes = has_reference & (added > 1 - self.class_share)
        clip_scale = self.most_gradient * jnp.exp(model.reference_log_norm - log_norm)
        throttle = jnp.where(has_only_new_classes, jnp.minimum(clip_scale, 1), 1)

        steps = jnp.where(is_triggered, 0, model.window_steps) + 1  # A trigger starts a window.
        is_rising = has_candidate | (jnp.max(last_cusum.cumulative_sum) > 0)
        has_norm_jumped = cusum.cumulative_sum[0] >= self.alarm
        is_peak = ~is_rising | (log_norm > model.peak_log_norm)
        max_prominence = jnp.where(
            model.last_log_norm == model.peak_log_norm, model.peak_log_norm - log_norm, jnp.inf
        )
        model = model._replace(
            cusum=cusum,
            signal_to_noise=model.signal_to_noise.add_step(kinds, sketch, layers.last_sketch),
            window_steps=steps,
            candidate_windows=jnp.where(is_triggered, 1, model.candidate_windows),
            stationary_windows=jnp.where(has_norm_jumped, -1, model.stationary_windows),
            window_log_norm=model.window_log_norm + (log_norm - model.window_log_norm) / steps,
            peak_log_norm=jnp.where(is_peak, log_norm, model.peak_log_norm),
            peak_prominence=jnp.where(
                is_peak,
                log_norm - model.last_log_norm,
                jnp.minimum(model.peak_prominence, max_prominence),
            ),
            last_log_norm=log_norm,
        )
        drift = layers.drift
        drift = drift._replace(window_sum=jnp.where(is_triggered, 0, drift.window_sum))
        layers = layers._replace(
            last_sketch=sketch,
            window_sum=jnp.where(is_triggered, 0, layers.window_sum) + statistics,
            window_energy=jnp.where(is_triggered, 0, layers.window_energy) + energies,
            drift=drift.add_step(sketch, layers.last_sketch),
        )
        model, layers, outcome = apply_if(
            steps >= self.block,
            lambda carry: end_window(self, kinds, *carry[:2]),
            (model, layers, Verdict().as_arrays()),
        )
        convergence = compute_convergence_score(norm, jnp.exp(last_cusum.mean[0]))
        convergence = jnp.where(last_cusum.step_count > 0, convergence, 0)
        verdict = outcome._replace(
            provisional=model.candidate_windows > 0,
            throttle=throttle,
            convergence=jnp.maximum(convergence, _MIN_CONVERGENCE),
            surprise=surprise,
            novelty=model.novelty,
            peak_signal_to_noise=model.signal_to_noise.peak,
        )
        return verdict, (model, layers)
