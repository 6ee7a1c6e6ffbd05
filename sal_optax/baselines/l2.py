"""L2 regularization towards the parameters at the end of the previous task."""

from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_number
from sal_optax._core.states import Metrics
from sal_optax._core.trees import copy_params
from sal_optax.baselines import _shared as shared


class L2AnchorState(NamedTuple):
    """State of :func:`l2_anchor`: one parameter-shaped buffer."""

    format_version: jax.Array
    boundaries: jax.Array
    at_boundary: jax.Array
    anchor: Any

    def with_boundary(self) -> L2AnchorState:
        """Returns the state after :func:`sal_optax.consolidate`."""
        return shared.mark_boundary(self)

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        return Metrics("l2_anchor", {"consolidations": self.boundaries}, {})


def l2_anchor(strength: ArrayLike = 0.01) -> optax.GradientTransformationExtraArgs:
    r"""Penalizes the distance to the weights :math:`\theta^*` at the last task boundary.

    .. math:: g' = g + \lambda (\theta - \theta^*)

    Put it before the optimizer, and call :func:`sal_optax.consolidate` when a task ends.
    Until the first call it leaves the gradients unchanged.

    Args:
        strength: :math:`\lambda`.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> from sal_optax import baselines
        >>> tx, one = baselines.l2_anchor(0.5), jnp.ones(())
        >>> _, state = tx.update(0 * one, sal.consolidate(tx.init(one)), one)
        >>> print(tx.update(0 * one, state, 3 * one)[0])
        1.0
    """
    check_number("strength", strength, 0)

    def init_fn(params: Any) -> L2AnchorState:
        return L2AnchorState(
            **shared.init_boundary_counters("l2_anchor", params), anchor=copy_params(params)
        )

    def update_fn(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        grads, weights = shared.flatten_arguments(
            "l2_anchor", state.anchor, updates=updates, params=params
        )
        boundary_fields = shared.apply_boundary(state, weights)
        importance = [boundary_fields["boundaries"] > 0] * len(weights)
        return (
            shared.add_penalty_gradient(
                updates, weights, boundary_fields["anchor"], importance, strength
            ),
            shared.update_fields(state, (grads, weights), **boundary_fields),
        )

    return shared.make_baseline(init_fn, update_fn)
