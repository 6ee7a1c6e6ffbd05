"""`stability_score`: per-tensor stability metrics, with the updates unchanged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_choice, check_number
from sal_optax._core.nonfinite import all_finite
from sal_optax._core.numerics import cast_hyperparameter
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
)
from sal_optax.stages.update_helpers import (
    group_metrics_by_parameter,
    make_scalar,
    select_next_state,
)

_NAME = "stability_score"
_SPECTRUM_METRICS = ("protected_percent", "neutral_percent", "volatile_percent")


class StabilityScoreState(NamedTuple):
    """State of :func:`stability_score`. Vectors have one element per parameter tensor."""

    format_version: jax.Array
    steps_seen: jax.Array
    previous_weights: SketchBuffer
    level: RelativeScoreState
    analyzer: AnalyzerState
    stability: jax.Array
    spectrum: jax.Array  # The percentages of protected, neutral and volatile elements.

    def get_metrics(self) -> Metrics:
        """Returns this stage's metrics for :func:`report`."""
        parameter_metrics = group_metrics_by_parameter(
            self.previous_weights.get_parameter_names(),
            stability=self.stability,
            analyzer_score=self.analyzer.compute_score(),
            **self.analyzer.compute_signals(),
        )
        percentages = jnp.unstack(self.spectrum, axis=-1)
        metrics: dict[str, jax.Array] = dict(zip(_SPECTRUM_METRICS, percentages, strict=True))
        return Metrics(_NAME, metrics, parameter_metrics)


def stability_score(
    *,
    score: str = "relative",
    history_length: ArrayLike = 50,
    protected_threshold: ArrayLike = 0.7,
    volatile_threshold: ArrayLike = 0.3,
    exact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Records a stability score for each tensor, and returns the updates unchanged.

    With :math:`\Delta w` the norm of the tensor's last change, its stability is

    .. math:: s = \frac{1}{1 + \Delta w \, \lVert g \rVert / \ell}

    where :math:`\ell` is the moving geometric mean of that product, so :math:`s = 1/2` when the
    product equals its mean. The analyzer's score is the mean of three signals,

    .. math::
        \frac{1}{1 + (\operatorname{std}\lVert w \rVert / 0.01 \, \bar w)^2},
        \quad \frac{1 + \overline{\cos(g_t, g_{t-1})}}{2}, \quad
        \frac{1}{1 + (\overline{\Delta w} / 0.002 \, \bar w)^2}

    where bars are moving averages and :math:`\bar w` is that of :math:`\lVert w \rVert`.
    The spectrum is the percentage of the model's elements that this score classifies as protected,
    neutral and volatile. :func:`report` returns all of these metrics.

    First in the chain, it scores gradients. After the optimizer, it scores that optimizer's
    updates. ``update`` requires ``params``. The method is from Self-Alignment Learning (SAL).

    Args:
        score: ``"relative"``, or ``"raw"`` for the published :math:`\ell = 1`.
        history_length: The time constant of the moving averages, in steps.
        protected_threshold: The analyzer score above which a tensor counts as protected.
        volatile_threshold: The analyzer score below which a tensor counts as volatile.
        exact: Whether to store two full copies of the parameters. By default, tensors with more
            than 65,536 elements are sketched.

    Returns:
        A :class:`optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, optax, sal_optax as sal
        >>> tx = sal.stability_score(score="raw")
        >>> state = tx.init({"w": jnp.zeros(())})
        >>> for w in (0.0, 1.5):
        ...     _, state = tx.update({"w": jnp.array(2.0)}, state, {"w": jnp.array(w)})
        >>> float(sal.report(state)["stability_score/w/stability"])
        0.25
    """
    check_choice("score", score, ("relative", "raw"))
    check_number("history_length", history_length, 2)
    check_spectrum_thresholds(protected_threshold, volatile_threshold)
    check_choice("exact", exact, (False, True))

    def init_fn(params: Any) -> Any:
        sketcher = TreeSketcher(_NAME, params, exact)
        return StabilityScoreState(
            format_version=make_scalar(FORMAT_VERSION, jnp.int32),
            steps_seen=make_scalar(0, jnp.int32),
            previous_weights=sketcher.init_buffer(params),
            level=RelativeScoreState.init(sketcher),
            analyzer=AnalyzerState.init(sketcher, params),
            stability=sketcher.make_zero_vector(),
            spectrum=jnp.array([0, 100, 0], jnp.float32),
        )

    def update_fn(
        updates: Any, state: Any, params: Any = None, *, value: Any = None, **_: Any
    ) -> tuple[Any, Any]:
        statistics = compute_step_statistics(_NAME, exact, updates, state, params)
        relative_state, relative_stability = state.level.update(statistics, history_length)
        analyzer = state.analyzer.update(statistics, history_length)
        analyzer_score = analyzer.compute_score()
        has_history = statistics.step_count > 1  # The first step has Δw = 0 by definition.
        is_protected = has_history & (analyzer_score > cast_hyperparameter(protected_threshold))
        is_volatile = has_history & (analyzer_score < cast_hyperparameter(volatile_threshold))
        masks = (is_protected, ~is_protected & ~is_volatile, is_volatile)
        new_state = state._replace(
            steps_seen=statistics.step_count,
            previous_weights=unflatten_like(state.previous_weights, statistics.param_blocks),
            level=relative_state,
            analyzer=analyzer,
            stability=compute_raw_stability(statistics) if score == "raw" else relative_stability,
            spectrum=jnp.stack(
                [compute_element_percentage(statistics.sketcher, mask) for mask in masks]
            ),
        )
        is_finite = statistics.is_finite & all_finite(analyzer.weight_norm_variance, value)
        return updates, select_next_state(is_finite, new_state, state)

    return make_transformation(init_fn, update_fn)
