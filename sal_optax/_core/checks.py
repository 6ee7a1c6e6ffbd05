"""Argument checks whose errors name the argument."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np


def is_traced(value: Any) -> bool:
    """Whether a value is a tracer, as a hyperparameter is under `inject_hyperparams` or `vmap`."""
    return isinstance(value, jax.core.Tracer)


def is_low_precision(value: Any) -> bool:
    """Whether a value has under 32 bits, as `inject_hyperparams` gives for such parameters."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def check_number(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    exclusive: bool = False,
) -> None:
    """Requires a finite scalar from `low` to `high`. A traced value passes unchecked.

    A 16-bit value passes if a valid one rounds to it, so it can equal an excluded bound.
    `cast_positive_hyperparameter` and `convert_decay_to_step_size` move it back inside.
    """
    if is_traced(value):
        return
    if callable(value):
        raise TypeError(
            f"`{name}` must be a number, got {value!r}. To schedule it, wrap the transformation "
            f"as in optax.inject_hyperparams(transformation)({name}=schedule)."
        )
    is_array = isinstance(value, jax.Array | np.ndarray) and value.shape == ()
    if isinstance(value, bool) or not (is_array or isinstance(value, numbers.Real)):
        raise TypeError(f"`{name}` must be a number, got {value!r}.")
    number = float(jax.device_get(value))
    is_in_range = low < number < high if exclusive else low <= number <= high
    hint = ""
    if is_low_precision(value):
        rounded_low, rounded_high = (
            np.array([low, high]).astype(jnp.result_type(value)).astype(float)
        )
        is_in_range = rounded_low <= number <= rounded_high
        hint = " With optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
    if not (is_in_range and math.isfinite(number)):
        left = "(" if exclusive or low == -math.inf else "["
        right = ")" if exclusive or high == math.inf else "]"
        raise ValueError(
            f"`{name}` must lie in {left}{low:g}, {high:g}{right}, got {number:g}.{hint}"
        )


def check_size(name: str, value: Any, low: int = 1) -> None:
    """Requires a Python integer of at least `low`, for an argument that determines a shape."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"`{name}` determines the state's shape, so it must be a Python integer. "
            f"With optax.inject_hyperparams, pass static_args=('{name}',)."
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    if int(value) < low:
        raise ValueError(f"`{name}` must be at least {low}, got {value}.")


def check_values(check: Callable[..., None], *arrays: Any) -> None:
    """Calls `check` on the values of `arrays`: now, or at run time if they are traced.

    At run time, JAX re-raises its exception as a `jax.errors.JaxRuntimeError`.
    """
    if any(map(is_traced, arrays)):
        jax.debug.callback(lambda *values: check(*map(np.asarray, values)), *arrays)
    else:
        check(*jax.device_get(arrays))


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Requires one of `choices`."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, got {value!r}.")


def require_argument[T](caller: str, name: str, value: T | None) -> T:
    """Returns an argument of `update` that the transformation `caller` requires."""
    if value is None:
        raise ValueError(f"{caller}() needs `{name}`: call tx.update(grads, state, {name}=...).")
    return value
