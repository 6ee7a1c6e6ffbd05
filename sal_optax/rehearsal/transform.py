"""`rehearse`: the public constructor."""

from collections.abc import Hashable, Mapping
from typing import Any

import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_choice, check_size
from sal_optax.rehearsal.factory import make_replay_transformation
from sal_optax.rehearsal.loss import LossFn
from sal_optax.rehearsal.objective import compute_replay_gradient
from sal_optax.rehearsal.state import RehearseState
from sal_optax.rehearsal.step import ReplayMethod


def rehearse(
    loss_fn: LossFn,
    example_batch: Any,
    capacity: int = 256,
    *,
    share: float = 0.125,
    strength: optax.ScalarOrSchedule = 1.0,
    divergence_weight: ArrayLike = 0.5,
    logit_weight: ArrayLike = 1.0,
    label_weight: ArrayLike = 1.0,
    replay_weight: ArrayLike = 0.1,
    detect: bool = True,
    classes: int | None = 16,
    example_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Replays stored examples, and distills the model towards its best outputs on them.

    Put it before the optimizer and before :func:`protect`. Each step adds the batch to a replay
    buffer by reservoir sampling, and runs the model on the next few stored examples. If an
    example's outputs :math:`z` have a lower loss :math:`\ell` than its stored target :math:`r`,
    by a margin, they replace the target. Each example then adds the gradient of

    .. math:: \alpha\, D(r, z) + \beta\, c \ln(0.3 + \operatorname{Var}(z - r))
        + (\gamma\, s + \delta)\, \ell(z).

    :math:`D` is the Bregman divergence of the loss: KL for a cross-entropy, the squared distance
    for a squared error. The second term and the margin, of :math:`\min(c, \ln 2)` nats, apply
    to logits only. There :math:`c = 0.3 q^2 / (1.03 - q)`, with :math:`q` the replay batch's mean
    of :math:`\operatorname{softmax}(z) \cdot \operatorname{softmax}(r)`. The forgotten part of the
    loss, :math:`s = \max(0, 1 - \ell(r) / \ell(z))`, and :math:`c` are constants. Positions that
    the loss masks are masked in every term. The sum of the incoming and the replay gradient is
    clipped to the norm of the incoming one, or to twice the mean of that norm if that is larger.

    Nothing is added until a distribution shift is detected, so a pretrained model is protected
    only after :func:`remember`. The terms in :math:`\beta` and :math:`\gamma` also wait until the
    old distribution is absent from the batches. After the optimizer, or with a policy-gradient
    loss, it adds nothing, and :func:`report` says so.

    The state contains training examples, and so does a checkpoint of it: see
    :func:`forget_examples`.

    Args:
        loss_fn: ``loss_fn(params, batch, **kwargs)`` returns ``(loss, outputs)``, for a batch of
            any size. The loss is a mean over examples or tokens. ``outputs`` is the array that it
            is computed from, or any pytree that contains it. Parameters that are applied after
            it, such as the head of a tiled loss, get only the term in :math:`\ell`.
        example_batch: A pytree of arrays or ``jax.ShapeDtypeStruct``, with one row per example.
            It determines the buffer's shapes, dtypes and sharding.
        capacity: The number of stored examples.
        share: The replay batch size, as a fraction of the size of ``example_batch``, rounded up.
        strength: Scales the replay gradient. It may be a schedule over the finite steps.
        divergence_weight: :math:`\alpha`.
        logit_weight: :math:`\beta`.
        label_weight: :math:`\gamma`.
        replay_weight: :math:`\delta`.
        detect: Whether replay waits for a shift in the inputs or the label frequencies. If not, it
            is always on, which slightly harms stationary training and resists corrected labels.
        classes: How many top logits are stored per position, in addition to the log-sum-exp of
            the others. ``None`` stores all.
        example_kwargs: Example values of further arrays that ``loss_fn`` takes by keyword, such as
            a dropout key or batch statistics. ``update`` requires the same keywords.
        seed: The seed of reservoir sampling.
        axis_name: Under ``jax.pmap`` or ``jax.shard_map``, the axis or axes over which the replay
            gradient is averaged. ``()`` means that each device trains an independent model.

    Returns:
        A transformation whose ``update`` requires ``params`` and ``batch=``. If the gradients
        carry a loss scale, it is measured, unless ``update`` is given ``loss_scale=``.

    References:
        Buzzega et al., `Dark Experience for General Continual Learning
        <https://arxiv.org/abs/2004.07211>`_, 2020, store each example's logits on insertion.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, sal_optax as sal
        >>> def loss_fn(params, batch):
        ...     logits = batch["x"] @ params
        ...     losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        ...     return losses.mean(), logits
        >>> params, batch = jnp.zeros((4, 3)), {"x": jnp.ones((8, 4)), "y": jnp.zeros(8, int)}
        >>> tx = optax.chain(sal.rehearse(loss_fn, batch), optax.adam(1e-3))
        >>> grads, _ = jax.grad(loss_fn, has_aux=True)(params, batch)
        >>> updates, opt_state = tx.update(grads, tx.init(params), params, batch=batch)
        >>> int(sal.report(opt_state)["rehearse/stored"])
        8
    """
    check_choice("detect", detect, (True, False))
    if classes is not None:
        check_size("classes", classes)
    method = ReplayMethod(
        "rehearse",
        RehearseState,
        compute_replay_gradient,
        top_k=classes,
        detects_shift=detect,
        uses_per_example_loss=True,
        clips_gradient=True,
    )
    return make_replay_transformation(
        method,
        loss_fn,
        example_batch,
        capacity=capacity,
        share=share,
        example_kwargs=example_kwargs,
        seed=seed,
        axis_name=axis_name,
        strength=strength,
        divergence_weight=divergence_weight,
        logit_weight=logit_weight,
        label_weight=label_weight,
        replay_weight=replay_weight,
    )
