"""`s_controlled_lr`: a learning rate multiplier driven by the convergence score S."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_choice, check_number
from sal_optax._core.nonfinite import all_finite
from sal_optax._core.numerics import (
    cast_hyperparameter,
    cast_positive_hyperparameter,
    compute_convergence_score,
    compute_tree_norm,
    safe_divide,
)
from sal_optax._core.states import Metrics
from sal_optax._core.transformations import make_transformation
from sal_optax._core.versions import FORMAT_VERSION
from sal_optax._core.xla_workarounds import prevent_fusion
from sal_optax.stages.count_sketch import TreeSketcher
from sal_optax.stages.displacement import DisplacementState, UpdateNormAverages
from sal_optax.stages.update_helpers import make_scalar, scale_updates, select_next_state

_NAME = "s_controlled_lr"
MIN_CONVERGENCE = -10.0
PUBLISHED_WINDOW = 10


class SControlledLRState(NamedTuple):
    """State of :func:`s_controlled_lr`."""

    format_version: jax.Array
    steps_seen: jax.Array
    convergence: jax.Array  # S
    rate_multiplier: jax.Array
    pace: UpdateNormAverages | None  # Default rule only.
    travel: DisplacementState | None  # Default rule only.
    recent_sizes: jax.Array | None  # Published rule only: the last output norms, oldest first.

    def get_metrics(self) -> Metrics:
        """Returns this stage's metrics for :func:`report`."""
        metrics = {"convergence": self.convergence, "rate_multiplier": self.rate_multiplier}
        return Metrics(_NAME, metrics, {})


def s_controlled_lr(
    *,
    rule: str = "travel",
    window: ArrayLike = 20,
    min_rate: ArrayLike = 0.01,
    crash_threshold: ArrayLike = -2.0,
    boost: ArrayLike = 2.5,
    exact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Anneals the learning rate when updates cancel out, and resets it when their norm spikes.

    The convergence score :math:`S = 1 - L / E` compares a fast and a slow moving average of the
    norm of the update :math:`u`. The output is :math:`r u`. The stage accumulates the displacement
    :math:`z = \sum u / \lVert u \rVert`, evaluates :math:`Q = 1 + \lVert z \rVert^2` after one
    window (as :math:`A`) and after two, and then sets

    .. math::
        r \leftarrow \operatorname{clip}\left(r \cdot \operatorname{clip}
        \left(\frac{Q}{1.7 A},\ 0.5,\ 4\right),\ r_{\min},\ 1\right)

    A crash, :math:`S` below ``crash_threshold``, resets :math:`r` to 1. For up to one window after
    it, the output is also multiplied by ``boost``. The boost ends as soon as the angle between an
    update and :math:`z` exceeds 60 degrees, as it does after an outlier or an overshoot.

    Chain it before SGD but **after** Adam, whose normalization cancels a constant factor. The
    score and the published rule are from Self-Alignment Learning (SAL).

    Args:
        rule: ``"travel"`` for the displacement rule above, or ``"published"`` for
            :math:`r = \max(S, r_{\min})`, which can stall training. The published :math:`S`
            compares the last 10 output norms with the 10 before them, and that rule uses only
            ``min_rate`` and ``exact``.
        window: The number of steps in a window. :math:`r` changes every two windows.
        min_rate: :math:`r_{\min}`, the minimum multiplier.
        crash_threshold: The value of :math:`S` below which :math:`r` is reset. :math:`S` is
            clipped at -10.
        boost: The multiplier after a crash. 1 disables the boost.
        exact: Whether to store :math:`z` in full. By default, tensors with more than 65,536
            elements are sketched.

    Returns:
        A :class:`optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> tx = sal.s_controlled_lr(window=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for u in (1.0, -1.0, 1.0, -1.0):  # no net displacement
        ...     _, state = tx.update(jnp.array(u), state)
        >>> print(f"{sal.report(state)['s_controlled_lr/rate_multiplier']:.2f}")
        0.59
    """
    check_choice("rule", rule, ("travel", "published"))
    check_number("window", window, 1)
    check_number("min_rate", min_rate, 0, exclusive=True)
    check_number("min_rate", min_rate, 0, 1)
    check_number("crash_threshold", crash_threshold, MIN_CONVERGENCE, 0, exclusive=True)
    check_number("boost", boost, 1)
    check_choice("exact", exact, (False, True))

    is_published = rule == "published"

    def init_fn(params: Any) -> Any:
        sketcher = TreeSketcher(_NAME, params, exact)
        return SControlledLRState(
            format_version=make_scalar(FORMAT_VERSION, jnp.int32),
            steps_seen=make_scalar(0, jnp.int32),
            convergence=make_scalar(),
            rate_multiplier=make_scalar(1),
            pace=None if is_published else UpdateNormAverages(make_scalar(), make_scalar()),
            travel=None if is_published else DisplacementState.init(sketcher, params),
            recent_sizes=jnp.zeros(2 * PUBLISHED_WINDOW, jnp.float32) if is_published else None,
        )

    def apply_published_rule(state: Any, update_norm: jax.Array) -> SControlledLRState:
        early, late = state.recent_sizes.reshape(2, PUBLISHED_WINDOW).mean(axis=1)
        convergence = jnp.where(
            state.steps_seen > 2 * PUBLISHED_WINDOW, compute_convergence_score(late, early), 1
        )
        multiplier = jnp.maximum(convergence, cast_positive_hyperparameter(min_rate))
        return state._replace(
            convergence=jnp.maximum(convergence, MIN_CONVERGENCE),
            rate_multiplier=multiplier,
            recent_sizes=jnp.append(state.recent_sizes[1:], multiplier * update_norm),
        )

    def apply_displacement_rule(
        state: Any, sketcher: TreeSketcher, blocks: list[jax.Array], update_norm: jax.Array
    ) -> SControlledLRState:
        averages, convergence = state.pace.update(update_norm, state.steps_seen)
        direction = [block * safe_divide(1, update_norm) for block in blocks]
        is_crash = convergence < cast_hyperparameter(crash_threshold)
        displacement, is_boosted = state.travel.update(
            sketcher, direction, is_crash, window, min_rate
        )
        return state._replace(
            convergence=jnp.maximum(convergence, MIN_CONVERGENCE),
            rate_multiplier=displacement.annealed_rate
            * jnp.where(is_boosted, cast_hyperparameter(boost), 1),
            pace=averages,
            travel=displacement,
        )

    def update_fn(
        updates: Any, state: Any, params: Any = None, *, value: Any = None, **_: Any
    ) -> tuple[Any, Any]:
        sketcher = TreeSketcher(_NAME, updates, exact, None if is_published else state.travel.path)
        blocks = sketcher.compute_blocks(updates)
        update_norm = prevent_fusion(compute_tree_norm(blocks))
        new_state = state._replace(steps_seen=optax.safe_increment(state.steps_seen))
        if is_published:
            new_state = apply_published_rule(new_state, update_norm)
        else:
            new_state = apply_displacement_rule(new_state, sketcher, blocks, update_norm)
        # A zero update, as at the start of a warm-up, has no direction and is skipped.
        is_valid = all_finite(update_norm, value) & (update_norm > 0)
        state = select_next_state(is_valid, new_state, state)
        return scale_updates(updates, state.rate_multiplier, sketcher.is_tracked), state

    return make_transformation(init_fn, update_fn)
