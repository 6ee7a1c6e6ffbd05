"""The loss function and the keyword arguments that a user passes to `calibrate`."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax._core.trees import unflatten_like
from sal_optax.layouts import Layout, trace_layouts
from sal_optax.protection.batch_statistics import check_no_batch_statistics

type Kwargs = dict[str, Any]


def filter_kwargs(function: Callable[..., Any], kwargs: Kwargs) -> Kwargs:
    """Returns the `kwargs` that `function` accepts after its first two arguments."""
    if not callable(function):
        raise TypeError(f"`loss_fn` must be a function, got {function!r:.60}.")
    signature = inspect.signature(function)

    def is_accepted(name: str) -> bool:
        try:
            signature.bind_partial(None, None, **{name: None})
        except TypeError:
            return False
        return True

    return {name: value for name, value in kwargs.items() if is_accepted(name)}


def partition_kwargs(kwargs: Kwargs) -> tuple[Kwargs, Kwargs]:
    """Separates the trees of arrays from the static arguments.

    Arrays are passed to `jit` as arguments. It cannot close over one that spans several hosts, and
    would embed a copy of any other.
    """
    arrays = {
        name: value
        for name, value in kwargs.items()
        if all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
    }
    return arrays, {name: value for name, value in kwargs.items() if name not in arrays}


class CalibrationLoss:
    """`loss_fn` as a scalar function of the parameters and a batch."""

    def __init__(self, loss_fn: Callable[..., Any], extra_args: Kwargs) -> None:
        self._loss_fn = loss_fn
        self._arrays, self._static_kwargs = partition_kwargs(filter_kwargs(loss_fn, extra_args))
        self._gradient_fn = jax.jit(self._differentiate)

    def compute_gradient(self, params: Any, batch: Any) -> Any:
        """Returns a tree like `params`, with zeros for leaves such as int8 weights."""
        return self._gradient_fn(params, batch, self._arrays)

    def check_batch_norm(self, params: Any, batch: Any) -> None:
        check_no_batch_statistics(self._compute_loss, params, batch, self._arrays)

    def trace_layouts(self, params: Any, batch: Any) -> dict[str, Layout | None]:
        with warnings.catch_warnings():  # A parameter that cannot be traced is just not checked.
            warnings.filterwarnings("ignore", r"trace_layouts\(\)")
            return trace_layouts(self._compute_loss, params, batch, self._arrays)

    def _compute_loss(self, params: Any, batch: Any, arrays: Kwargs) -> jax.Array:
        kwargs = arrays | self._static_kwargs
        try:
            result = self._loss_fn(params, batch, **kwargs)
        except AttributeError as error:
            if error.name != "fast":
                raise
            # Under `optax.lookahead`, `loss_fn` may select the fast parameters itself.
            result = self._loss_fn(optax.LookaheadParams.init_synced(params), batch, **kwargs)
        loss = result[0] if isinstance(result, tuple | list) and len(result) == 2 else result
        if not isinstance(loss, jax.Array) or loss.shape or jnp.issubdtype(loss.dtype, jnp.integer):
            raise TypeError(
                f"`loss_fn` must return a scalar loss or (loss, aux), got {result!r:.80}."
            )
        return loss

    def _differentiate(self, params: Any, batch: Any, arrays: Kwargs) -> Any:
        return replace_float0(
            jax.grad(self._compute_loss, allow_int=True)(params, batch, arrays), params
        )


def replace_float0(grads: Any, params: Any) -> Any:
    """Returns `grads` in the structure of `params`, with zeros for each `float0` gradient."""
    leaves = [
        jnp.zeros_like(param) if getattr(grad, "dtype", None) == jax.dtypes.float0 else grad
        for grad, param in zip(jax.tree.leaves(grads), jax.tree.leaves(params), strict=True)
    ]
    return unflatten_like(params, leaves)
