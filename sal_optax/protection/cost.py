"""Weakens detected tasks that the present one has outlasted, while their penalty blocks it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.numerics import incremental_update, safe_divide
from sal_optax.protection.settings import Settings

MEASUREMENT_INTERVAL = 64  # In steps.
_STEP_SIZE = 0.25  # Of the moving average over measurements.
_DOMINANT_RATIO = 1.5
_RESPONSE_STEPS = 2 * MEASUREMENT_INTERVAL / _STEP_SIZE  # The weights adapt to a release in these.


class CostState(NamedTuple):
    """The evidence since the present task has outlasted the detected ones."""

    cost: jax.Array  # A moving average, which restarts at each release.
    log_norm: jax.Array  # Of the gradient, averaged over two intervals.
    first_log_norm: jax.Array  # Before the current series of releases.
    steps_left: jax.Array  # In which a fall of the norm is attributed to the last release.

    @classmethod
    def make_zeros(cls) -> CostState:
        return cls(*(jnp.zeros((), jnp.float32) for _ in cls._fields))


def weigh_detected_tasks(
    settings: Settings,
    state: CostState,
    norm: jax.Array,
    penalty_ratio: jax.Array,
    peak_signal_to_noise: jax.Array,
    is_outlasted: jax.Array,
    is_measured: jax.Array,
) -> tuple[CostState, jax.Array]:
    """Returns the state after one step, and the factor on the protection of detected tasks.

    Where the penalty balances the mean gradient, `penalty_ratio` squared is that gradient's
    signal-to-noise ratio. Over the peak of that ratio, it does not depend on the batch size.

    The factor is 1/2 if this cost is high. It is 0 once such halvings have cut the squared
    gradient norm, and hence about the loss, by a third: the tasks then dominate the error.
    """
    step_size = jnp.where(state.log_norm == 0, 1, 0.5 / MEASUREMENT_INTERVAL)
    log_norm = incremental_update(jnp.log(norm), state.log_norm, step_size)
    first_log_norm = jnp.where(state.steps_left > 0, state.first_log_norm, log_norm)
    cost = safe_divide(jnp.square(penalty_ratio), peak_signal_to_noise)
    cost = incremental_update(cost, state.cost, jnp.where(is_measured, _STEP_SIZE, 0))
    is_costly = is_outlasted & (cost > settings.max_cost)
    is_dominant = is_outlasted & (2 * (first_log_norm - log_norm) > math.log(_DOMINANT_RATIO))
    updated = CostState(
        jnp.where(is_costly, 0, cost),
        log_norm,
        first_log_norm,
        jnp.where(is_costly, _RESPONSE_STEPS, jnp.maximum(state.steps_left - 1, 0)),
    )
    state = optax.tree.where(
        is_outlasted, updated, CostState.make_zeros()._replace(log_norm=log_norm)
    )
    return state, jnp.where(is_dominant, 0, jnp.where(is_costly, jnp.float32(0.5), 1))
