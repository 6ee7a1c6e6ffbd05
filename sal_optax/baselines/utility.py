"""Utility-based perturbed gradient descent: updates and noise are gated by utility."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_number
from sal_optax._core.numerics import (
    apply_in_float32,
    cast_hyperparameter,
    compute_bias_correction,
    convert_decay_to_step_size,
    incremental_update,
    safe_divide,
)
from sal_optax._core.states import Metrics
from sal_optax._core.trees import make_zeros_like_params, unflatten_like
from sal_optax._core.xla_workarounds import prevent_fusion
from sal_optax.baselines import _shared as shared


class UPGDState(NamedTuple):
    """State of :func:`upgd`, paired with the inner optimizer's: one parameter-shaped buffer."""

    format_version: jax.Array
    steps_seen: jax.Array
    utility: Any

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        return shared.make_mean_metrics("upgd", {}, self, "utility")


def upgd(
    optimizer: optax.GradientTransformation,
    strength: optax.ScalarOrSchedule = 1.0,
    *,
    decay: ArrayLike = 0.999,
    noise: ArrayLike = 1e-6,
    seed: ArrayLike = 0,
) -> optax.GradientTransformationExtraArgs:
    r"""Utility-based perturbed gradient descent, which needs no boundaries.

    With :math:`U` the moving average of the utility :math:`-g\theta`, :math:`\hat U` the same
    bias-corrected, and :math:`\Delta` the optimizer's step:

    .. math::
        \Delta' = 2 \left(1 - \operatorname{sigmoid}(\lambda \hat U / \max U)\right)
        (\Delta + \sigma \varepsilon), \qquad \varepsilon \sim N(0, 1)

    It wraps the optimizer, because Adam's normalization would cancel a gate on its input. Around
    ``optax.sgd`` at strength 1, this is the authors' rule without weight decay. The noise also
    moves a weight whose gradient is zero, so freeze weights with ``optax.partition``.

    Args:
        optimizer: Gives :math:`\Delta`, learning rate included.
        strength: :math:`\lambda`, or a schedule of it over the finite steps. It is not in the
            paper, and makes the gate tunable; 0 disables the gate.
        decay: The decay of :math:`U`.
        noise: :math:`\sigma`, in units of the weights: the paper's noise times its learning rate.
        seed: The seed of the noise.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from sal_optax import baselines
        >>> tx, weights = baselines.upgd(optax.sgd(1.0), noise=0.0), jnp.array([1.0, 0.0])
        >>> print(tx.update(-jnp.ones(2), tx.init(weights), weights)[0])
        [0. 1.]

    References:
        Elsayed and Mahmood, `Addressing Loss of Plasticity and Catastrophic Forgetting in
        Continual Learning <https://github.com/mohmdelsayed/upgd>`_, 2024.
    """
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"`optimizer` must be a transformation such as optax.adam(1e-3), got {optimizer!r}."
        )
    schedule = shared.convert_to_schedule(strength)
    check_number("decay", decay, 0, 1, exclusive=True)
    check_number("noise", noise, 0)
    inner = optax.with_extra_args_support(optimizer)

    def init_fn(params: Any) -> tuple[UPGDState, Any]:
        upgd_state = UPGDState(
            **shared.init_counters("upgd", params, "steps_seen"),
            utility=make_zeros_like_params(params),
        )
        return upgd_state, inner.init(params)

    def update_fn(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        upgd_state, inner_state = state
        grads, weights = shared.flatten_arguments(
            "upgd", upgd_state.utility, updates=updates, params=params
        )
        step_count = optax.safe_increment(upgd_state.steps_seen)
        step_size = convert_decay_to_step_size(decay)
        utility = shared.map_leaves(
            lambda u, g, w: incremental_update(-g * w, u, step_size),
            upgd_state.utility,
            grads,
            weights,
        )
        # While no utility is positive, `safe_divide` gives 0 and the gate is 1.
        max_utility = jnp.max(jnp.array([0, *(jnp.max(u, initial=0) for u in utility)]))
        max_utility = prevent_fusion(max_utility)
        sharpness = cast_hyperparameter(schedule(upgd_state.steps_seen)) / compute_bias_correction(
            step_size, step_count
        )
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), step_count), len(utility))

        def apply_gate(update: jax.Array, leaf_utility: jax.Array, key: jax.Array) -> jax.Array:
            gate = 2 * jax.nn.sigmoid(-sharpness * safe_divide(leaf_utility, max_utility))
            sharding = jax.typeof(
                leaf_utility
            ).sharding  # or each device would sample all the noise
            out_sharding = sharding if any(sharding.spec) else None
            samples = jax.random.normal(
                key, leaf_utility.shape, leaf_utility.dtype, out_sharding=out_sharding
            )
            perturbation = cast_hyperparameter(noise) * samples
            return apply_in_float32(update, lambda x, g, p: g * (x + p), gate, perturbation)

        updates, inner_state = inner.update(updates, inner_state, params, **extra_args)
        upgd_state = shared.update_fields(
            upgd_state, (grads, weights), steps_seen=step_count, utility=utility
        )
        gated_updates = shared.map_leaves(apply_gate, updates, utility, list(keys))
        return unflatten_like(updates, gated_updates), (upgd_state, inner_state)

    return shared.make_baseline(init_fn, update_fn)
