"""`soft_protect`: scales down the updates of stable tensors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_choice, check_number
from sal_optax._core.nonfinite import all_finite
from sal_optax._core.numerics import (
    cast_hyperparameter,
    cast_to_float32,
    incremental_update,
    safe_divide,
    safe_sqrt,
)
from sal_optax._core.states import Metrics
from sal_optax._core.transformations import make_transformation
from sal_optax._core.trees import unflatten_like
from sal_optax._core.versions import FORMAT_VERSION
from sal_optax.stages.count_sketch import SketchBuffer, TreeSketcher
from sal_optax.stages.stability import (
    AnalyzerState,
    RelativeScoreState,
    check_spectrum_thresholds,
    compute_element_percentage,
    compute_raw_stability,
    compute_step_statistics,
    get_history_step_size,
)
from sal_optax.stages.update_helpers import (
    group_metrics_by_parameter,
    make_scalar,
    scale_updates,
    select_next_state,
)

_NAME = "soft_protect"
THRESHOLD_RANGE = (0.1, 0.9)


class SoftProtectState(NamedTuple):
    """State of :func:`soft_protect`. Vectors have one element per parameter tensor."""

    format_version: jax.Array
    steps_seen: jax.Array
    previous_weights: SketchBuffer
    last_gradient_norm: jax.Array
    mobility: jax.Array  # The last nonzero effective learning rate, Δw / ‖g‖ before scaling.
    scorer: RelativeScoreState | AnalyzerState | None  # None for the raw score.
    norm_moments: jax.Array  # The first and second moments of ‖g‖ over tensors and steps.
    adapted_threshold: jax.Array
    stability: jax.Array
    protected: jax.Array
    protected_percent: jax.Array
    update_factor: jax.Array
    protection_rate: jax.Array  # The moving average of 1 - `update_factor`.

    def get_metrics(self) -> Metrics:
        """Returns this stage's metrics for :func:`report`."""
        metrics = {"threshold": self.adapted_threshold, "protected_percent": self.protected_percent}
        parameter_metrics = group_metrics_by_parameter(
            self.previous_weights.get_parameter_names(),
            stability=self.stability,
            protected=self.protected.astype(jnp.int32),
            factor=self.update_factor,
            protection_rate=self.protection_rate,
        )
        return Metrics(_NAME, metrics, parameter_metrics)


def soft_protect(
    threshold: ArrayLike = 0.5,
    *,
    threshold_adaptation: ArrayLike = 0.1,
    soft_protection: bool = True,
    history_length: ArrayLike = 100,
    score: str = "relative",
    protected_threshold: ArrayLike = 0.7,
    volatile_threshold: ArrayLike = 0.3,
    exact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Scales down the update of each tensor whose stability exceeds an adaptive threshold.

    .. math::
        g' = \begin{cases} (1 - s)\, g & s > \tau \\ g & \text{otherwise} \end{cases} \qquad
        \tau = \operatorname{clip}(\tau_0 + \alpha \, \sigma / \mu,\ 0.1,\ 0.9)

    The stability :math:`s` is that of :func:`stability_score`, which need not be in the chain.
    :math:`\mu` and :math:`\sigma` are the mean and standard deviation of the gradient norms over
    all tensors and recent steps. The score uses the parameter change without this stage's
    scaling. Scaling therefore does not raise the score, and a frozen tensor is unfrozen when its
    gradient grows. Only ``score="raw"`` in soft mode uses the actual change, as published, and
    that form nearly stops training.

    Chain it before SGD but **after** Adam, whose normalization cancels a constant factor.
    ``update`` requires ``params``. The method is from Self-Alignment Learning (SAL).

    Args:
        threshold: :math:`\tau_0`, from 0.1 to 0.9. A higher value protects fewer tensors.
        threshold_adaptation: :math:`\alpha`.
        soft_protection: If false, the update of a protected tensor is multiplied by 0.
        history_length: The time constant of the moving averages, in steps.
        score: ``"relative"``, the published ``"raw"``, or ``"analyzer"``. The analyzer multiplies
            the updates of protected, neutral and volatile tensors by :math:`1 - s`,
            :math:`1 - s/2` and 1.
        protected_threshold: The analyzer score that a protected tensor must also exceed.
        volatile_threshold: The analyzer score below which an update is unchanged.
        exact: Whether to store a full copy of the parameters. By default, tensors with more than
            65,536 elements are sketched.

    Returns:
        A :class:`optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> tx = sal.soft_protect(score="raw")
        >>> state = tx.init(jnp.zeros(()))
        >>> for w in (0.0, 0.25):
        ...     update, state = tx.update(jnp.array(1.0), state, jnp.array(w))
        >>> round(float(update), 3)  # s = 1 / 1.25
        0.2
    """
    check_number("threshold", threshold, *THRESHOLD_RANGE)
    check_number("threshold_adaptation", threshold_adaptation, 0)
    check_choice("soft_protection", soft_protection, (False, True))
    check_number("history_length", history_length, 2)
    check_choice("score", score, ("relative", "raw", "analyzer"))
    check_spectrum_thresholds(protected_threshold, volatile_threshold)
    check_choice("exact", exact, (False, True))
    is_published_rule = score == "raw" and soft_protection

    def init_fn(params: Any) -> Any:
        sketcher = TreeSketcher(_NAME, params, exact)
        if score == "analyzer":
            scorer = AnalyzerState.init(sketcher, params)
        else:
            scorer = RelativeScoreState.init(sketcher) if score == "relative" else None
        return SoftProtectState(
            format_version=make_scalar(FORMAT_VERSION, jnp.int32),
            steps_seen=make_scalar(0, jnp.int32),
            previous_weights=sketcher.init_buffer(params),
            last_gradient_norm=sketcher.make_zero_vector(),
            mobility=sketcher.make_zero_vector(),
            scorer=scorer,
            norm_moments=jnp.zeros(2, jnp.float32),
            adapted_threshold=jnp.copy(cast_to_float32(threshold)),
            stability=sketcher.make_zero_vector(),
            protected=sketcher.make_zero_vector(bool),
            protected_percent=make_scalar(),
            update_factor=sketcher.make_zero_vector() + 1,
            protection_rate=sketcher.make_zero_vector(),
        )

    def update_fn(
        updates: Any, state: Any, params: Any = None, *, value: Any = None, **_: Any
    ) -> tuple[Any, Any]:
        statistics = compute_step_statistics(_NAME, exact, updates, state, params)
        gradient_norm = statistics.gradient_norm
        # Undo this stage's scaling of the last change. For a tensor that did not change, estimate
        # the change as its gradient norm times its last nonzero effective learning rate.
        unscaled_change = statistics.change_norm
        if not is_published_rule:
            unscaled_change = safe_divide(unscaled_change, state.update_factor)
        effective_rate = safe_divide(unscaled_change, state.last_gradient_norm)
        effective_rate = jnp.where(effective_rate > 0, effective_rate, state.mobility)
        change_norm = jnp.where(
            unscaled_change > 0, unscaled_change, effective_rate * gradient_norm
        )
        statistics = statistics._replace(change_norm=change_norm)

        if score == "analyzer":
            scorer = state.scorer.update(statistics, history_length)
            stability = scorer.compute_score()
        elif score == "relative":
            scorer, stability = state.scorer.update(statistics, history_length)
        else:
            scorer, stability = None, compute_raw_stability(statistics)

        step_size = get_history_step_size(history_length, statistics.step_count)
        step_moments = jnp.stack([jnp.mean(gradient_norm), jnp.mean(gradient_norm**2)])
        moments = incremental_update(step_moments, state.norm_moments, step_size)
        adapted_threshold = _adapt_threshold(threshold, threshold_adaptation, moments)
        # Without this condition, the first step or a warm-up from 0 would freeze every tensor.
        has_changed = effective_rate > 0
        is_protected = has_changed & (stability > adapted_threshold)
        unprotected_factor = 1
        if score == "analyzer":
            is_protected &= stability > cast_hyperparameter(protected_threshold)
            is_neutral = has_changed & (stability >= cast_hyperparameter(volatile_threshold))
            unprotected_factor = jnp.where(is_neutral, 1 - stability / 2, 1)
        protected_factor = 1 - stability if soft_protection else 0
        factor = jnp.where(is_protected, protected_factor, unprotected_factor)

        new_state = state._replace(
            steps_seen=statistics.step_count,
            previous_weights=unflatten_like(state.previous_weights, statistics.param_blocks),
            last_gradient_norm=gradient_norm,
            mobility=effective_rate,
            scorer=scorer,
            norm_moments=moments,
            adapted_threshold=adapted_threshold,
            stability=stability,
            protected=is_protected,
            protected_percent=compute_element_percentage(statistics.sketcher, is_protected),
            update_factor=cast_to_float32(factor),
            protection_rate=incremental_update(1 - factor, state.protection_rate, step_size),
        )
        is_finite = statistics.is_finite & all_finite(moments, effective_rate, change_norm, value)
        state = select_next_state(is_finite, new_state, state)
        return scale_updates(updates, state.update_factor, statistics.sketcher.is_tracked), state

    return make_transformation(init_fn, update_fn)


def _adapt_threshold(threshold: ArrayLike, adaptation: ArrayLike, moments: jax.Array) -> jax.Array:
    mean, mean_square = moments
    coefficient_of_variation = safe_divide(safe_sqrt(mean_square - mean**2), mean)
    return jnp.clip(
        cast_hyperparameter(threshold) + cast_hyperparameter(adaptation) * coefficient_of_variation,
        *THRESHOLD_RANGE,
    )
