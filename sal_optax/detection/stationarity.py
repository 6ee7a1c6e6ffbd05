"""Whether training is stationary. Only then can a slow input drift be attributed to the data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import cast_to_float32, incremental_update, safe_divide
from sal_optax.detection.features import SKETCH_ROWS

_COLUMN_COUNT = 4  # Columns of the gradient sketch, which suffice to estimate one ratio.
_SIGNAL_STEP_SIZE = 0.25  # A gradient spike lasts only a few steps.


class GradientDrift(NamedTuple):
    """Sums of one layer's gradient sketches over the last two windows."""

    window_sum: jax.Array
    last_window_sum: jax.Array
    squared_differences: jax.Array  # Between consecutive steps, summed over this window.

    @classmethod
    def make_zeros(cls) -> GradientDrift:
        window_sum = jnp.zeros((SKETCH_ROWS, _COLUMN_COUNT), jnp.float32)
        return cls(window_sum, window_sum, jnp.zeros((), jnp.float32))

    def add_step(self, sketch: jax.Array, last_sketch: jax.Array) -> GradientDrift:
        sketch, last_sketch = sketch[..., :_COLUMN_COUNT], last_sketch[..., :_COLUMN_COUNT]
        difference = jnp.sum(jnp.square(sketch - last_sketch), axis=(1, 2))
        return GradientDrift(
            self.window_sum + sketch, self.last_window_sum, self.squared_differences + difference
        )

    def start_window(self) -> GradientDrift:
        zeros = jnp.zeros_like
        return GradientDrift(
            zeros(self.window_sum), self.window_sum, zeros(self.squared_differences)
        )

    def compute_noise_ratio(self, kinds: np.ndarray) -> jax.Array:
        """Returns the squared difference of two windows' gradients, relative to batch noise.

        It is at most 1 in stationary training, and larger while the targets move, as in RL.
        """
        change = jnp.sum(jnp.square(self.window_sum - self.last_window_sum), axis=(1, 2))
        is_valid = cast_to_float32((kinds == "matrix") & (self.squared_differences > 0))
        ratios = safe_divide(change, self.squared_differences)
        return safe_divide(jnp.sum(is_valid * ratios), jnp.sum(is_valid))


class SignalToNoise(NamedTuple):
    """The squared mean of the gradient sketches over their variance, in the last few steps."""

    signal: jax.Array  # The product of consecutive sketches.
    noise: jax.Array  # Half their squared difference.
    peak: jax.Array  # Of the ratio. The initialization or a new task sets it.

    @classmethod
    def make_zeros(cls) -> SignalToNoise:
        return cls(*jnp.zeros(len(cls._fields), jnp.float32))

    def add_step(
        self, kinds: np.ndarray, sketch: jax.Array, last_sketch: jax.Array
    ) -> SignalToNoise:
        sums = tuple(
            jnp.sum(x, where=(kinds == "matrix")[:, None, None])
            for x in (sketch * last_sketch, jnp.square(sketch - last_sketch) / 2)
        )
        signal, noise = incremental_update(sums, (self.signal, self.noise), _SIGNAL_STEP_SIZE)
        return SignalToNoise(signal, noise, jnp.maximum(self.peak, safe_divide(signal, noise)))
