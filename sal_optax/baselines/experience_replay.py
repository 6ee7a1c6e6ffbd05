"""Experience replay and DER++, on the replay buffer of :func:`sal_optax.rehearse`."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.states import Metrics
from sal_optax.rehearsal.batches import Columns
from sal_optax.rehearsal.factory import make_replay_transformation
from sal_optax.rehearsal.loss import LossFn, Outputs
from sal_optax.rehearsal.model import ReplayModel
from sal_optax.rehearsal.state import RehearseState
from sal_optax.rehearsal.step import ReplayMethod, ReplayResult


class ReplayState(RehearseState):
    """State of :func:`replay`: the examples, and no outputs."""

    __slots__ = ()

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        return Metrics("replay", self.get_buffer_metrics(), {})


class DERState(RehearseState):
    """State of :func:`der`: the examples, and all of their outputs on insertion."""

    __slots__ = ()

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        return Metrics("der", self.get_buffer_metrics(), {})


def _compute_replay_gradient(
    model: ReplayModel,
    examples: Columns,
    outputs: Outputs,
    targets: Outputs,
    *,
    strength: jax.Array,
) -> ReplayResult:
    loss_grads = model.compute_output_gradient(outputs, examples)
    output_grads = {name: strength * grad for name, grad in loss_grads.items()}
    return ReplayResult(output_grads, jnp.full(model.batch_size, strength))


def _compute_der_gradient(
    model: ReplayModel,
    examples: Columns,
    outputs: Outputs,
    targets: Outputs,
    *,
    strength: jax.Array,
    label_weight: jax.Array,
) -> ReplayResult:
    def combine_terms(output: jax.Array, target: jax.Array, loss_grad: jax.Array) -> jax.Array:
        return strength * 2 * (output - target) / output.size + label_weight * loss_grad

    loss_grads = model.compute_output_gradient(outputs, examples)
    output_grads = jax.tree.map(combine_terms, outputs, targets, loss_grads)
    return ReplayResult(output_grads, jnp.full(model.batch_size, label_weight))


def replay(
    loss_fn: LossFn,
    example_batch: Any,
    capacity: int = 256,
    *,
    share: float = 0.25,
    strength: optax.ScalarOrSchedule = 1.0,
    example_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Experience replay: adds the gradient of the loss on a few stored examples.

    .. math:: g' = g + \lambda \nabla \ell(z)

    :func:`sal_optax.remember` and :func:`sal_optax.forget_examples` work on its state.

    Args:
        loss_fn: Returns ``(loss, outputs)``, as for :func:`sal_optax.rehearse`.
        example_batch: A batch that determines the buffer's shapes, dtypes and sharding.
        capacity: The number of stored examples.
        share: The replay batch size, as a fraction of the size of ``example_batch``.
        strength: :math:`\lambda`, or a schedule of it over the finite steps.
        example_kwargs: Example values of further arrays that ``loss_fn`` takes by keyword.
        seed: The seed of reservoir sampling.
        axis_name: As for :func:`sal_optax.rehearse`.

    Returns:
        A transformation whose ``update`` requires ``params`` and ``batch=``.

    Examples:
        >>> import jax.numpy as jnp
        >>> from sal_optax import baselines
        >>> def loss_fn(weight, x):
        ...     outputs = weight * x
        ...     return jnp.mean(outputs**2), outputs
        >>> tx, one = baselines.replay(loss_fn, jnp.ones(4)), jnp.ones(())
        >>> print(tx.update(0 * one, tx.init(one), one, batch=jnp.ones(4))[0])
        2.0
    """
    return make_replay_transformation(
        ReplayMethod("replay", ReplayState, _compute_replay_gradient, stores_targets=False),
        loss_fn,
        example_batch,
        capacity=capacity,
        share=share,
        example_kwargs=example_kwargs,
        seed=seed,
        axis_name=axis_name,
        strength=strength,
    )


def der(
    loss_fn: LossFn,
    example_batch: Any,
    capacity: int = 256,
    *,
    share: float = 0.25,
    strength: optax.ScalarOrSchedule = 0.3,
    label_weight: optax.ScalarOrSchedule = 1.0,
    example_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""DER++: replay, plus distillation towards the outputs :math:`r` stored on insertion.

    .. math:: g' = g + \nabla \left(\alpha \operatorname{mean} (z - r)^2 + \beta\, \ell(z)\right)

    The authors' code samples a batch for each term; here both terms use the same examples, in
    round-robin order. Every output is stored and penalized, including padding.

    Args:
        loss_fn: As for :func:`replay`.
        example_batch: As for :func:`replay`.
        capacity: As for :func:`replay`.
        share: As for :func:`replay`.
        strength: :math:`\alpha`, or a schedule of it over the finite steps.
        label_weight: :math:`\beta`, or a schedule of it.
        example_kwargs: As for :func:`replay`.
        seed: As for :func:`replay`.
        axis_name: As for :func:`replay`.

    Returns:
        A transformation whose ``update`` requires ``params`` and ``batch=``.

    References:
        Buzzega et al., `Dark Experience for General Continual Learning
        <https://arxiv.org/abs/2004.07211>`_, 2020.
    """
    return make_replay_transformation(
        ReplayMethod("der", DERState, _compute_der_gradient),
        loss_fn,
        example_batch,
        capacity=capacity,
        share=share,
        example_kwargs=example_kwargs,
        seed=seed,
        axis_name=axis_name,
        strength=strength,
        label_weight=label_weight,
    )
