"""The default rule of `s_controlled_lr`: anneal when the updates yield little net displacement."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sal_optax._core.numerics import (
    cast_hyperparameter,
    cast_positive_hyperparameter,
    cast_to_float32,
    compute_convergence_score,
    compute_tree_norm,
    get_ema_step_size,
    incremental_update,
)
from sal_optax._core.trees import unflatten_like
from sal_optax._core.xla_workarounds import prevent_fusion
from sal_optax.stages.count_sketch import SketchBuffer, TreeSketcher
from sal_optax.stages.update_helpers import make_scalar

FAST_EMA_STEP_SIZE, SLOW_EMA_STEP_SIZE = 0.5, 0.05
# Q / A is 4 for a constant direction, 2 for a random walk and 1 at a stationary distribution.
NEUTRAL_GROWTH_RATIO = 1.7
RATE_CHANGE_RANGE = (0.5, 4.0)
MIN_BOOST_COSINE = 0.5


class UpdateNormAverages(NamedTuple):
    """Exponential moving averages of the update norm."""

    late_size: jax.Array  # L, the fast average
    early_size: jax.Array  # E, the slow average

    def update(
        self, update_norm: jax.Array, step_count: ArrayLike
    ) -> tuple[UpdateNormAverages, jax.Array]:
        """Returns the new averages and the convergence score S."""
        fast_step_size = get_ema_step_size(FAST_EMA_STEP_SIZE, step_count)
        fast_average = incremental_update(update_norm, self.late_size, fast_step_size)
        convergence = compute_convergence_score(fast_average, self.early_size)
        slow_step_size = get_ema_step_size(SLOW_EMA_STEP_SIZE, step_count)
        slow_average = incremental_update(update_norm, self.early_size, slow_step_size)
        return UpdateNormAverages(fast_average, slow_average), convergence


class DisplacementState(NamedTuple):
    """The sum of the normalized updates over the current period of two windows."""

    path: SketchBuffer  # z. Between two periods it contains only the last direction.
    path_steps: jax.Array  # The number of steps in the current period.
    halfway_reach: jax.Array  # A, the value of Q after one window
    annealed_rate: jax.Array  # r
    boost_steps_left: jax.Array

    @classmethod
    def init(cls, sketcher: TreeSketcher, params: Any) -> DisplacementState:
        return cls(
            path=sketcher.init_buffer(params),
            path_steps=make_scalar(0, jnp.int32),
            halfway_reach=make_scalar(1),
            annealed_rate=make_scalar(1),
            boost_steps_left=make_scalar(0, jnp.int32),
        )

    def update(
        self,
        sketcher: TreeSketcher,
        direction: list[jax.Array],
        is_crash: jax.Array,
        window: ArrayLike,
        min_rate: ArrayLike,
    ) -> tuple[DisplacementState, jax.Array]:
        """Adds the unit vector `direction`. Returns the new state and whether to boost the step."""
        window_steps = jnp.round(cast_hyperparameter(window)).astype(jnp.int32)
        displacement = sketcher.get_stored_blocks(self.path, direction)
        block_pairs = list(zip(displacement, direction, strict=True))
        inner_product = sum(jnp.sum(z * u) for z, u in block_pairs)
        displacement_norm = compute_tree_norm(displacement)
        is_in_period = self.path_steps > 0
        # Q = 1 + ‖z + u‖², with ‖u‖ = 1.
        q = 2 + jnp.where(is_in_period, displacement_norm**2 + 2 * inner_product, 0)

        period_steps = self.path_steps + 1
        is_period_end = period_steps >= 2 * window_steps
        rate_change = jnp.clip(q / (NEUTRAL_GROWTH_RATIO * self.halfway_reach), *RATE_CHANGE_RANGE)
        annealed_rate = jnp.clip(
            self.annealed_rate * rate_change, cast_positive_hyperparameter(min_rate), 1
        )
        rate = jnp.where(is_crash, 1, jnp.where(is_period_end, annealed_rate, self.annealed_rate))
        should_reset = is_period_end | is_crash
        keep_mask = prevent_fusion(cast_to_float32(is_in_period & ~should_reset))

        is_boosted = (self.boost_steps_left > 0) & (
            inner_product > MIN_BOOST_COSINE * displacement_norm
        )
        boost_steps_left = jnp.where(is_boosted, self.boost_steps_left - 1, 0)
        new_state = DisplacementState(
            path=unflatten_like(self.path, [keep_mask * z + u for z, u in block_pairs]),
            path_steps=jnp.where(should_reset, 0, period_steps),
            halfway_reach=jnp.where(period_steps == window_steps, q, self.halfway_reach),
            annealed_rate=rate,
            boost_steps_left=jnp.where(is_crash, window_steps, boost_steps_left),
        )
        return new_state, is_boosted
