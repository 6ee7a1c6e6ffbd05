"""The fast stage of detection: a CUSUM test, whose false alarms change no update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.numerics import get_ema_step_size

_SIGNAL_COUNT = 2
_MIN_STD = 0.02  # Of a logarithm. It keeps a noise-free signal from triggering the test.


class CusumState(NamedTuple):
    """Page's cumulative sum on two signals: the log gradient norm and the input anomaly score."""

    step_count: jax.Array
    mean: jax.Array
    variance: jax.Array
    cumulative_sum: jax.Array  # In standard deviations, minus the slack of each step.

    @classmethod
    def make_zeros(cls) -> CusumState:
        return cls(jnp.zeros((), jnp.float32), *jnp.zeros((3, _SIGNAL_COUNT), jnp.float32))

    @property
    def is_norm_clipped(self) -> jax.Array:
        """Whether the gradient norm varies less than batch noise would make it."""
        return self.variance[0] < _MIN_STD**2

    def update(self, signals: jax.Array, span: float, threshold: float, slack: float) -> CusumState:
        """Adds one step. The moments average over `span` steps, and warm up for half as many."""
        is_warm, step_count = self.step_count >= span / 2, self.step_count + 1
        std = jnp.sqrt(self.variance + _MIN_STD**2)
        # The cap keeps one batch from triggering, and a shift from raising its own threshold.
        z_score = jnp.minimum((signals - self.mean) / std, threshold / 2 + slack)
        residual = jnp.where(is_warm, z_score * std, signals - self.mean)
        step_size = get_ema_step_size(1 / span, step_count)
        squared_residual = jnp.where(self.step_count > 0, jnp.square(residual), 0)
        variance = optax.incremental_update(squared_residual, self.variance, step_size)
        cumulative_sum = jnp.maximum(self.cumulative_sum + z_score - slack, 0)
        return CusumState(
            step_count=step_count,
            mean=self.mean + step_size * residual,
            variance=jnp.asarray(variance),
            cumulative_sum=jnp.where(is_warm, cumulative_sum, 0),
        )
