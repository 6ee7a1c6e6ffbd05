"""Salience S', computed from the distance between a signal and its moving average."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sal_optax._core.checks import require_argument
from sal_optax._core.nonfinite import all_finite
from sal_optax._core.numerics import (
    cast_to_float32,
    compute_tree_norm,
    incremental_update,
    safe_divide,
)
from sal_optax._core.trees import unflatten_like
from sal_optax.stages.count_sketch import SketchBuffer, TreeSketcher
from sal_optax.stages.update_helpers import make_scalar

SALIENCE_RANGE = (1e-4, 1.5)
SIGNAL_EMA_STEP_SIZE = 0.05


class SignalStatistics(NamedTuple):
    """The inputs of the salience formula for one step."""

    distance: jax.Array  # d, between the signal and its moving average
    payoff: jax.Array  # P
    is_finite: jax.Array


class HiddenSignal(NamedTuple):
    """The published signal: a layer's batch-mean activation. The loss determines the payoff."""

    signal_mean: jax.Array

    @classmethod
    def init(cls, hidden_size: int) -> HiddenSignal:
        return cls(jnp.zeros(hidden_size, jnp.float32))

    def update(
        self, stage_name: str, updates: Any, h: ArrayLike | None, value: ArrayLike | None
    ) -> tuple[HiddenSignal, SignalStatistics]:
        """Returns the new average and the statistics of the activations `h` and loss `value`."""
        h = cast_to_float32(require_argument(stage_name, "h", h))
        value = cast_to_float32(require_argument(stage_name, "value", value))
        (hidden_size,) = self.signal_mean.shape
        if h.shape[-1:] != (hidden_size,):
            raise ValueError(
                f"{stage_name}() has hidden_size={hidden_size}, but `h` has shape {h.shape}."
            )
        if value.shape:
            raise ValueError(f"{stage_name}() requires a scalar `value`, got shape {value.shape}.")
        h = jnp.mean(h, axis=tuple(range(h.ndim - 1)))
        distance = compute_tree_norm(h - self.signal_mean) / (hidden_size**0.5 + 1e-6)
        is_finite = all_finite(compute_tree_norm(updates), distance, value)
        statistics = SignalStatistics(distance, jnp.clip(1 - value, 0, 1), is_finite)
        signal_mean = incremental_update(h, self.signal_mean, SIGNAL_EMA_STEP_SIZE)
        return HiddenSignal(signal_mean), statistics


class GradientSignal(NamedTuple):
    """The default signal: the gradient. Its statistics are invariant to the gradient's scale."""

    signal_mean: SketchBuffer
    mean_norm: jax.Array
    peak_norm: jax.Array  # G, the maximum of `mean_norm` so far

    @classmethod
    def init(cls, sketcher: TreeSketcher, params: Any) -> GradientSignal:
        return cls(sketcher.init_buffer(params), make_scalar(), make_scalar())

    def update(
        self, sketcher: TreeSketcher, updates: Any, value: ArrayLike | None
    ) -> tuple[GradientSignal, SignalStatistics]:
        """Returns the new averages and the statistics of `updates`."""
        gradient = sketcher.compute_blocks(updates)
        mean = sketcher.get_stored_blocks(self.signal_mean, gradient)
        block_pairs = list(zip(gradient, mean, strict=True))
        norm = compute_tree_norm(gradient)
        distance = safe_divide(
            compute_tree_norm([g - m for g, m in block_pairs]), norm + compute_tree_norm(mean)
        )
        mean_norm = incremental_update(norm, self.mean_norm, SIGNAL_EMA_STEP_SIZE)
        peak_norm = jnp.maximum(self.peak_norm, mean_norm)
        payoff = jnp.clip(1 - safe_divide(norm, peak_norm), 0, 1)
        signal_mean = unflatten_like(
            self.signal_mean,
            [incremental_update(g, m, SIGNAL_EMA_STEP_SIZE) for g, m in block_pairs],
        )
        statistics = SignalStatistics(distance, payoff, all_finite(norm, distance, value))
        return GradientSignal(signal_mean, mean_norm, peak_norm), statistics


class SalienceAverages(NamedTuple):
    """The two moving averages in the formula of S'."""

    retention: jax.Array  # R, the average of exp(-d)
    fatigue: jax.Array  # F, the average of d

    @classmethod
    def init(cls) -> SalienceAverages:
        return cls(make_scalar(0.9), make_scalar())

    def update(
        self, statistics: SignalStatistics, decay_exponent: jax.Array, bonus: jax.Array
    ) -> tuple[SalienceAverages, jax.Array, jax.Array]:
        """Returns the new averages, S' without `bonus` and S' with `bonus`."""
        similarity = jnp.exp(-statistics.distance)
        retention = incremental_update(similarity, self.retention, 0.1)
        fatigue = incremental_update(statistics.distance, self.fatigue, 0.15)
        coherence = jnp.exp(-0.4 * statistics.distance)
        weighted_sum = 0.6 * (1 - similarity) + 0.25 * retention + 0.15 * statistics.payoff
        base_salience = (
            weighted_sum * coherence * jnp.exp(-decay_exponent) * (1 - 0.6 * jnp.tanh(fatigue))
        )
        salience = base_salience + bonus * retention * coherence
        return (
            SalienceAverages(retention, fatigue),
            jnp.clip(base_salience, *SALIENCE_RANGE),
            jnp.clip(salience, *SALIENCE_RANGE),
        )
