"""Elastic weight consolidation: a quadratic penalty weighted by the diagonal Fisher."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_number
from sal_optax._core.numerics import (
    cast_hyperparameter,
    compute_bias_correction,
    convert_decay_to_step_size,
    get_ema_step_size,
    incremental_update,
)
from sal_optax._core.states import Metrics
from sal_optax._core.trees import copy_params, make_zeros_like_params
from sal_optax.baselines import _shared as shared


class OnlineEWCState(NamedTuple):
    """State of :func:`online_ewc`: three parameter-shaped buffers."""

    format_version: jax.Array
    boundaries: jax.Array
    at_boundary: jax.Array
    task_steps: jax.Array
    anchor: Any
    importance: Any
    squared_grads: Any

    def with_boundary(self) -> OnlineEWCState:
        """Returns the state after :func:`sal_optax.consolidate`."""
        return shared.mark_boundary(self)

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        overall = {"consolidations": self.boundaries}
        return shared.make_mean_metrics("online_ewc", overall, self, "importance")


def online_ewc(
    strength: ArrayLike = 100.0,
    *,
    decay: ArrayLike = 1.0,
    fisher_rate: ArrayLike = 0.01,
    floor: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Online elastic weight consolidation.

    At each boundary, with :math:`F` the Fisher diagonal of the task that ended, and then on
    every step:

    .. math::
        \Omega \leftarrow \gamma \Omega + F, \quad \theta^* \leftarrow \theta, \qquad
        g' = g + \lambda \Omega (\theta - \theta^*)

    Put it before the optimizer, and call :func:`sal_optax.consolidate` when a task ends. For
    the paper's :math:`F`, pass :func:`fisher_diagonal` as ``fisher=`` to the next update.
    Without it, :math:`F` is a moving average of the task's squared batch gradients, which is
    smaller by about the batch size.

    Args:
        strength: :math:`\lambda`.
        decay: :math:`\gamma`, the fraction of earlier tasks' importance that a boundary keeps.
        fisher_rate: The step size of the moving average.
        floor: If given, :math:`F` is divided by its mean over all weights and then this is added.
            Try 0.1, with a strength near 1. ``None`` gives the paper's form.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> from sal_optax import baselines
        >>> tx, one = baselines.online_ewc(1.0), jnp.ones(())
        >>> _, state = tx.update(2 * one, tx.init(one), one)
        >>> _, state = tx.update(0 * one, sal.consolidate(state), one)
        >>> print(tx.update(0 * one, state, 2 * one)[0])
        4.0

    References:
        Schwarz et al., `Progress & Compress <https://arxiv.org/abs/1805.06370>`_, 2018.
    """
    check_number("strength", strength, 0)
    check_number("decay", decay, 0, 1)
    check_number("fisher_rate", fisher_rate, 0, 1)
    shared.check_floor(floor)

    def init_fn(params: Any) -> OnlineEWCState:
        return OnlineEWCState(
            **shared.init_boundary_counters("online_ewc", params, "task_steps"),
            anchor=copy_params(params),
            importance=make_zeros_like_params(params),
            squared_grads=make_zeros_like_params(params),
        )

    def update_fn(
        updates: Any, state: Any, params: Any = None, *, fisher: Any = None, **_: Any
    ) -> tuple[Any, Any]:
        if fisher is None:
            fisher = state.squared_grads
        grads, weights, fisher = shared.flatten_arguments(
            "online_ewc", state.anchor, updates=updates, params=params, fisher=fisher
        )
        importance = shared.map_leaves(
            lambda old, new: jnp.where(
                state.at_boundary, cast_hyperparameter(decay) * old + new, old
            ),
            state.importance,
            shared.normalize_importance(fisher, floor),
        )
        step_count = optax.safe_increment(jnp.where(state.at_boundary, 0, state.task_steps))
        step_size = get_ema_step_size(fisher_rate, step_count)
        squared_grads = shared.map_leaves(
            lambda mean, g: incremental_update(g * g, mean, step_size), state.squared_grads, grads
        )
        boundary_fields = shared.apply_boundary(state, weights)
        updates = shared.add_penalty_gradient(
            updates, weights, boundary_fields["anchor"], importance, strength
        )
        return updates, shared.update_fields(
            state,
            (grads, weights, importance),
            **boundary_fields,
            task_steps=step_count,
            importance=importance,
            squared_grads=squared_grads,
        )

    return shared.make_baseline(init_fn, update_fn)


def fisher_diagonal(loss_fn: Callable[[Any, Any], jax.Array], params: Any, examples: Any) -> Any:
    r"""Returns the mean squared per-example gradient, for :func:`online_ewc`.

    .. math:: F = \frac{1}{N} \sum_n \left(\nabla_\theta \ell(\theta, x_n)\right)^2

    Args:
        loss_fn: Maps the weights and one example to its negative log-likelihood. Labels drawn
            from the model give the Fisher information, and true ones the empirical Fisher.
        params: The weights at the end of the task.
        examples: An array or a tree of arrays, with one example along each leading axis.

    Examples:
        >>> import jax.numpy as jnp
        >>> from sal_optax import baselines
        >>> print(baselines.fisher_diagonal(jnp.multiply, jnp.ones(()), jnp.array([1.0, -3.0])))
        5.0
    """
    return shared.average_example_gradients(jnp.square, loss_fn, params, examples)


class StreamingEWCState(NamedTuple):
    """State of :func:`streaming_ewc`: two parameter-shaped buffers, both bias-corrected."""

    format_version: jax.Array
    steps_seen: jax.Array
    anchor: Any
    importance: Any

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        return shared.make_mean_metrics("streaming_ewc", {}, self, "importance")


def streaming_ewc(
    strength: optax.ScalarOrSchedule = 100.0,
    *,
    anchor_decay: ArrayLike = 0.999,
    fisher_decay: ArrayLike = 0.999,
    floor: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Elastic weight consolidation without task boundaries.

    With :math:`\bar\theta` and :math:`F` the moving averages of :math:`\theta` and
    :math:`g^2`, bias-corrected as in Adam:

    .. math:: g' = g + \lambda F (\theta - \bar\theta)

    Put it before the optimizer.

    Args:
        strength: :math:`\lambda`, or a schedule of it over the finite steps.
        anchor_decay: The decay of :math:`\bar\theta`.
        fisher_decay: The decay of :math:`F`.
        floor: If given, :math:`F` is divided by its mean over all weights and then this is added.
            Try 0.1, with a strength near 1. ``None`` gives the paper's form.

    Examples:
        >>> import jax.numpy as jnp
        >>> from sal_optax import baselines
        >>> tx, one = baselines.streaming_ewc(1.0), jnp.ones(())
        >>> _, state = tx.update(one, tx.init(one), one)
        >>> print(f"{tx.update(one, state, 3 * one)[0]:.1f}")
        2.0

    References:
        Elsayed and Mahmood, `Addressing Loss of Plasticity and Catastrophic Forgetting in
        Continual Learning <https://github.com/mohmdelsayed/upgd>`_, 2024.
    """
    schedule = shared.convert_to_schedule(strength)
    check_number("anchor_decay", anchor_decay, 0, 1, exclusive=True)
    check_number("fisher_decay", fisher_decay, 0, 1, exclusive=True)
    shared.check_floor(floor)

    def init_fn(params: Any) -> StreamingEWCState:
        return StreamingEWCState(
            **shared.init_counters("streaming_ewc", params, "steps_seen"),
            anchor=copy_params(params),
            importance=make_zeros_like_params(params),
        )

    def update_fn(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        grads, weights = shared.flatten_arguments(
            "streaming_ewc", state.anchor, updates=updates, params=params
        )
        step_count = optax.safe_increment(state.steps_seen)

        def update_average(decay: ArrayLike, means: Any, values: shared.Leaves) -> shared.Leaves:
            step_size = convert_decay_to_step_size(decay)
            step_size /= compute_bias_correction(step_size, step_count)
            step_size = jnp.where(step_count == 1, 1, step_size)
            return shared.map_leaves(
                lambda mean, value: incremental_update(value, mean, step_size), means, values
            )

        anchor = update_average(anchor_decay, state.anchor, weights)
        importance = update_average(
            fisher_decay, state.importance, shared.map_leaves(jnp.square, grads)
        )
        normalized = shared.normalize_importance(importance, floor)
        updates = shared.add_penalty_gradient(
            updates, weights, anchor, normalized, schedule(state.steps_seen)
        )
        return updates, shared.update_fields(
            state,
            (grads, weights),
            steps_seen=step_count,
            anchor=anchor,
            importance=importance,
        )

    return shared.make_baseline(init_fn, update_fn)
