"""Per-tensor stability s: the raw score, the relative score and the analyzer's score."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_number, is_low_precision, is_traced, require_argument
from sal_optax._core.nonfinite import all_finite
from sal_optax._core.numerics import (
    cast_hyperparameter,
    cast_to_float32,
    get_ema_step_size,
    incremental_update,
    safe_divide,
    safe_sqrt,
)
from sal_optax._core.trees import check_same_shapes, unflatten_like
from sal_optax.stages.count_sketch import SketchBuffer, TreeSketcher

# Fractions of a tensor's norm at which `low_variance` and `small_change` equal 1/2.
MIDPOINT_RELATIVE_STD = 1e-2
MIDPOINT_RELATIVE_CHANGE = 2e-3


def check_spectrum_thresholds(protected_threshold: Any, volatile_threshold: Any) -> None:
    """Raises unless 0 <= `volatile_threshold` < `protected_threshold` <= 1."""
    check_number("protected_threshold", protected_threshold, 0, 1)
    check_number("volatile_threshold", volatile_threshold, 0, 1)
    if is_traced(protected_threshold) or is_traced(volatile_threshold):
        return
    lower, upper = map(float, jax.device_get((volatile_threshold, protected_threshold)))
    is_rounded = is_low_precision(protected_threshold) or is_low_precision(volatile_threshold)
    if lower > upper or (lower == upper and not is_rounded):
        raise ValueError(
            f"`volatile_threshold` ({volatile_threshold}) must be below "
            f"`protected_threshold` ({protected_threshold})."
        )


def get_history_step_size(history_length: ArrayLike, step_count: jax.Array) -> jax.Array:
    """Returns the EMA step size 1 / min(`history_length`, `step_count`)."""
    return get_ema_step_size(1 / cast_hyperparameter(history_length), step_count)


class StepStatistics(NamedTuple):
    """One step's sketched parameters and gradient, and their per-tensor norms."""

    sketcher: TreeSketcher
    step_count: jax.Array  # Includes this step.
    param_blocks: list[jax.Array]
    gradient_blocks: list[jax.Array]
    gradient_norm: jax.Array
    change_norm: jax.Array  # Δw, the norm of the last parameter change. It is 0 at the first step.
    is_finite: jax.Array


def compute_step_statistics(
    stage_name: str, exact: bool, updates: Any, state: Any, params: Any
) -> StepStatistics:
    """Computes the statistics in one pass over `params` and one over `updates`."""
    check_same_shapes(stage_name, "params", require_argument(stage_name, "params", params), updates)
    sketcher = TreeSketcher(stage_name, updates, exact, state.previous_weights)
    param_blocks = sketcher.compute_blocks(params)
    gradient_blocks = sketcher.compute_blocks(updates)
    previous_blocks = sketcher.get_stored_blocks(state.previous_weights, param_blocks)
    change_norm = sketcher.compute_norms(
        [new - old for new, old in zip(param_blocks, previous_blocks, strict=True)]
    )
    gradient_norm = sketcher.compute_norms(gradient_blocks)
    return StepStatistics(
        sketcher=sketcher,
        step_count=jnp.asarray(optax.safe_increment(state.steps_seen)),
        param_blocks=param_blocks,
        gradient_blocks=gradient_blocks,
        gradient_norm=gradient_norm,
        change_norm=jnp.where(state.steps_seen > 0, change_norm, 0),
        is_finite=all_finite(gradient_norm, change_norm),
    )


def compute_raw_stability(statistics: StepStatistics) -> jax.Array:
    """Returns the published score s = 1 / (1 + Δw ‖g‖)."""
    return 1 / (1 + statistics.change_norm * statistics.gradient_norm)


class RelativeScoreState(NamedTuple):
    """The moving geometric mean ℓ of each tensor's product Δw ‖g‖."""

    log_product: jax.Array  # log ℓ. Averaging logarithms limits the influence of outliers.
    products_seen: jax.Array

    @classmethod
    def init(cls, sketcher: TreeSketcher) -> RelativeScoreState:
        return cls(sketcher.make_zero_vector(), sketcher.make_zero_vector(jnp.int32))

    def update(
        self, statistics: StepStatistics, history_length: ArrayLike
    ) -> tuple[RelativeScoreState, jax.Array]:
        """Returns the new state and the score s = 1 / (1 + Δw ‖g‖ / ℓ)."""
        norms = statistics.change_norm, statistics.gradient_norm
        is_nonzero = (statistics.change_norm > 0) & (statistics.gradient_norm > 0)
        log_product = sum(jnp.log(jnp.where(is_nonzero, norm, 1)) for norm in norms)
        count = jnp.where(is_nonzero, optax.safe_increment(self.products_seen), self.products_seen)
        step_size = jnp.where(is_nonzero, get_history_step_size(history_length, count), 0)
        log_mean = incremental_update(log_product, self.log_product, step_size)
        stability = jnp.where(is_nonzero, jax.nn.sigmoid(log_mean - log_product), 1)
        return RelativeScoreState(log_mean, count), stability


class AnalyzerState(NamedTuple):
    """Per-tensor moving averages for the analyzer's three signals."""

    previous_gradient: SketchBuffer
    previous_gradient_norm: jax.Array
    mean_weight_norm: jax.Array
    weight_norm_variance: jax.Array
    mean_cosine: jax.Array
    mean_change: jax.Array

    @classmethod
    def init(cls, sketcher: TreeSketcher, params: Any) -> AnalyzerState:
        buffer = sketcher.init_buffer(params)
        return cls(buffer, *(sketcher.make_zero_vector() for _ in cls._fields[1:]))

    def update(self, statistics: StepStatistics, history_length: ArrayLike) -> AnalyzerState:
        """Adds one step to the moving averages."""
        sketcher, step_count, param_blocks, gradient, gradient_norm, change_norm, _ = statistics
        step_size = get_history_step_size(history_length, step_count)
        # Statistics of two consecutive steps have one sample fewer.
        pair_step_size = get_history_step_size(history_length, step_count - 1)
        weight_norm = sketcher.compute_norms(param_blocks)
        deviation = weight_norm - self.mean_weight_norm
        previous_gradient = sketcher.get_stored_blocks(self.previous_gradient, gradient)
        inner_product = sketcher.compute_inner_products(gradient, previous_gradient)
        cosine = safe_divide(inner_product, gradient_norm * self.previous_gradient_norm)
        return AnalyzerState(
            previous_gradient=unflatten_like(self.previous_gradient, gradient),
            previous_gradient_norm=gradient_norm,
            mean_weight_norm=incremental_update(weight_norm, self.mean_weight_norm, step_size),
            weight_norm_variance=(1 - step_size)
            * (self.weight_norm_variance + step_size * deviation**2),
            mean_cosine=incremental_update(
                jnp.clip(cosine, -1, 1), self.mean_cosine, pair_step_size
            ),
            mean_change=incremental_update(change_norm, self.mean_change, pair_step_size),
        )

    def compute_signals(self) -> dict[str, jax.Array]:
        """Returns the three signals, each from 0 (volatile) to 1 (stable)."""

        def score_magnitude(magnitude: jax.Array, relative_midpoint: float) -> jax.Array:
            midpoint = relative_midpoint * self.mean_weight_norm
            return safe_divide(midpoint, jnp.hypot(magnitude, midpoint), default=1.0) ** 2

        weight_norm_std = safe_sqrt(self.weight_norm_variance)
        return {
            "low_variance": score_magnitude(weight_norm_std, MIDPOINT_RELATIVE_STD),
            "consistency": (1 + self.mean_cosine) / 2,
            "small_change": score_magnitude(self.mean_change, MIDPOINT_RELATIVE_CHANGE),
        }

    def compute_score(self) -> jax.Array:
        """Returns the mean of the three signals."""
        return jnp.mean(jnp.stack(list(self.compute_signals().values())), axis=0)


def compute_element_percentage(sketcher: TreeSketcher, tensor_mask: jax.Array) -> jax.Array:
    """Returns the percentage of all elements that are in the tensors selected by `tensor_mask`."""
    total_size = max(sum(sketcher.leaf_sizes), 1)
    percentages = jnp.array([100 * size / total_size for size in sketcher.leaf_sizes])
    return jnp.sum(jnp.where(tensor_mask, cast_to_float32(percentages), 0))
