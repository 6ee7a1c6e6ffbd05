"""Memory aware synapses: a quadratic penalty weighted by the sensitivity of the outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_number
from sal_optax._core.numerics import compute_squared_norms
from sal_optax._core.states import Metrics
from sal_optax._core.trees import copy_params, make_zeros_like_params
from sal_optax.baselines import _shared as shared


class MASState(NamedTuple):
    """State of :func:`mas`: two parameter-shaped buffers."""

    format_version: jax.Array
    boundaries: jax.Array
    at_boundary: jax.Array
    anchor: Any
    importance: Any

    def with_boundary(self) -> MASState:
        """Returns the state after :func:`sal_optax.consolidate`."""
        return shared.mark_boundary(self)

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        overall = {"consolidations": self.boundaries}
        return shared.make_mean_metrics("mas", overall, self, "importance")


def mas(
    strength: ArrayLike = 0.01, *, floor: ArrayLike | None = None
) -> optax.GradientTransformationExtraArgs:
    r"""Memory aware synapses.

    At each boundary, with :math:`S` the :func:`output_sensitivity` on the task that ended, and
    then on every step:

    .. math::
        \Omega \leftarrow \Omega + S, \quad \theta^* \leftarrow \theta, \qquad
        g' = g + \lambda \Omega (\theta - \theta^*)

    Put it before the optimizer, and call :func:`sal_optax.consolidate` when a task ends.
    A loss gradient does not reveal :math:`S`, so every update takes ``sensitivity=``. Only the
    update after a boundary reads it; pass any tree shaped like the weights to the others.

    Args:
        strength: :math:`\lambda`, twice the factor of the paper's penalty.
        floor: If given, :math:`S` is divided by its mean over all weights and then this is added.
            Try 0.1, with a strength near 1. ``None`` gives the paper's form.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> from sal_optax import baselines
        >>> tx, one = baselines.mas(1.0), jnp.ones(())
        >>> _, state = tx.update(0 * one, sal.consolidate(tx.init(one)), one, sensitivity=3 * one)
        >>> print(tx.update(0 * one, state, 2 * one, sensitivity=one)[0])
        3.0

    References:
        Aljundi et al., Memory Aware Synapses: Learning what (not) to forget, ECCV 2018.
    """
    check_number("strength", strength, 0)
    shared.check_floor(floor)

    def init_fn(params: Any) -> MASState:
        return MASState(
            **shared.init_boundary_counters("mas", params),
            anchor=copy_params(params),
            importance=make_zeros_like_params(params),
        )

    def update_fn(
        updates: Any, state: Any, params: Any = None, *, sensitivity: Any = None, **_: Any
    ) -> tuple[Any, Any]:
        grads, weights, sensitivity = shared.flatten_arguments(
            "mas", state.anchor, updates=updates, params=params, sensitivity=sensitivity
        )
        importance = shared.map_leaves(
            lambda old, new: old + jnp.where(state.at_boundary, new, 0),
            state.importance,
            shared.normalize_importance(shared.map_leaves(jnp.abs, sensitivity), floor),
        )
        boundary_fields = shared.apply_boundary(state, weights)
        return (
            shared.add_penalty_gradient(
                updates, weights, boundary_fields["anchor"], importance, strength
            ),
            shared.update_fields(
                state, (grads, weights, importance), **boundary_fields, importance=importance
            ),
        )

    return shared.make_baseline(init_fn, update_fn)


def output_sensitivity(apply_fn: Callable[[Any, Any], Any], params: Any, examples: Any) -> Any:
    r"""Returns the sensitivity of the output's squared norm to each weight, for :func:`mas`.

    .. math:: S = \frac{1}{N} \sum_n \left| \nabla_\theta \|f(\theta, x_n)\|^2 \right|

    Args:
        apply_fn: Maps the weights and one input to the model's output.
        params: The weights at the end of the task.
        examples: Inputs, along the leading axis. No labels are needed.

    Examples:
        >>> import jax.numpy as jnp
        >>> from sal_optax import baselines
        >>> print(baselines.output_sensitivity(jnp.multiply, jnp.ones(()), jnp.array([1.0, -2.0])))
        5.0
    """

    def compute_squared_output(weights: Any, example: Any) -> jax.Array:
        return jnp.sum(compute_squared_norms(jax.tree.leaves(apply_fn(weights, example))))

    return shared.average_example_gradients(jnp.abs, compute_squared_output, params, examples)
