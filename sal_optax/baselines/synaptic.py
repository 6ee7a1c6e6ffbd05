"""Synaptic intelligence: a quadratic penalty weighted by each weight's loss reduction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_number
from sal_optax._core.numerics import cast_positive_hyperparameter
from sal_optax._core.states import Metrics
from sal_optax._core.trees import copy_params, make_zeros_like_params
from sal_optax.baselines import _shared as shared

_NAME = "synaptic_intelligence"


class SynapticIntelligenceState(NamedTuple):
    """State of :func:`synaptic_intelligence`: five parameter-shaped buffers."""

    format_version: jax.Array
    boundaries: jax.Array
    at_boundary: jax.Array
    anchor: Any
    importance: Any
    path_integral: Any
    last_grads: Any  # a step's displacement is known only from the next step's weights
    last_weights: Any

    def with_boundary(self) -> SynapticIntelligenceState:
        """Returns the state after :func:`sal_optax.consolidate`."""
        return shared.mark_boundary(self)

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        overall = {"consolidations": self.boundaries}
        return shared.make_mean_metrics(_NAME, overall, self, "importance")


def synaptic_intelligence(
    strength: ArrayLike = 1.0, *, damping: ArrayLike = 0.1, floor: ArrayLike | None = None
) -> optax.GradientTransformationExtraArgs:
    r"""Synaptic intelligence.

    During a task, :math:`\omega = -\sum_t g_t (\theta_{t+1} - \theta_t)`. At its boundary, and
    then on every step:

    .. math::
        \Omega \leftarrow \Omega + \frac{\max(\omega, 0)}{(\theta - \theta^*)^2 + \xi}, \quad
        \theta^* \leftarrow \theta, \qquad g' = g + \lambda \Omega (\theta - \theta^*)

    The clipping at 0 is not in the paper: a negative importance would make a weight diverge.
    Put it before the optimizer, and call :func:`sal_optax.consolidate` when a task ends.

    Args:
        strength: :math:`\lambda`, twice the factor of the paper's penalty.
        damping: :math:`\xi`, which bounds the importance of a weight that barely moved.
        floor: If given, what a task adds to :math:`\Omega` is divided by its mean over all weights
            and then this is added. Try 0.1 with a strength near 1. ``None`` is the paper's form.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> from sal_optax import baselines
        >>> tx, one = baselines.synaptic_intelligence(damping=1.0), jnp.ones(())
        >>> _, state = tx.update(one, tx.init(one), one)
        >>> _, state = tx.update(0 * one, sal.consolidate(state), 0 * one)
        >>> print(tx.update(0 * one, state, one)[0])
        0.5

    References:
        Zenke, Poole and Ganguli, Continual Learning Through Synaptic Intelligence, ICML 2017.
    """
    check_number("strength", strength, 0)
    check_number("damping", damping, 0, exclusive=True)
    shared.check_floor(floor)

    def init_fn(params: Any) -> SynapticIntelligenceState:
        return SynapticIntelligenceState(
            **shared.init_boundary_counters(_NAME, params),
            anchor=copy_params(params),
            importance=make_zeros_like_params(params),
            path_integral=make_zeros_like_params(params),
            last_grads=make_zeros_like_params(params),
            last_weights=copy_params(params),
        )

    def update_fn(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        grads, weights = shared.flatten_arguments(
            _NAME, state.anchor, updates=updates, params=params
        )
        path_integral = shared.map_leaves(
            lambda total, grad, weight, last_weight: total - grad * (weight - last_weight),
            state.path_integral,
            state.last_grads,
            weights,
            state.last_weights,
        )

        def compute_importance(total: jax.Array, weight: jax.Array, anchor: jax.Array) -> jax.Array:
            return jnp.maximum(total, 0) / (
                jnp.square(weight - anchor) + cast_positive_hyperparameter(damping)
            )

        def init_anchor(
            anchor: jax.Array, last_weight: jax.Array, last_grad: jax.Array, weight: jax.Array
        ) -> jax.Array:
            # After `init` on abstract shapes the anchor is zero, so the first step sets it.
            is_unset = (anchor == 0) & (last_weight == 0) & (last_grad == 0)
            return jnp.where((state.boundaries == 0) & is_unset, weight, anchor)

        anchor = shared.map_leaves(
            init_anchor, state.anchor, state.last_weights, state.last_grads, weights
        )
        importance = shared.map_leaves(
            lambda old, new: jnp.where(state.at_boundary, old + new, old),
            state.importance,
            shared.normalize_importance(
                shared.map_leaves(compute_importance, path_integral, weights, anchor), floor
            ),
        )
        boundary_fields = shared.apply_boundary(state._replace(anchor=anchor), weights)
        updates = shared.add_penalty_gradient(
            updates, weights, boundary_fields["anchor"], importance, strength
        )
        return updates, shared.update_fields(
            state,
            (grads, weights),
            **boundary_fields,
            importance=importance,
            path_integral=shared.map_leaves(
                lambda total: jnp.where(state.at_boundary, 0, total), path_integral
            ),
            last_grads=grads,
            last_weights=weights,
        )

    return shared.make_baseline(init_fn, update_fn)
