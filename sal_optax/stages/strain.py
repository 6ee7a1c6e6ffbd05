"""The stages that scale updates down as salience increases."""

import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.checks import check_choice, check_number, check_size
from sal_optax._core.nonfinite import all_finite
from sal_optax._core.numerics import cast_hyperparameter, cast_to_float32
from sal_optax._core.states import Metrics
from sal_optax._core.transformations import make_transformation
from sal_optax._core.trees import mask_leaves
from sal_optax._core.versions import FORMAT_VERSION
from sal_optax.stages.count_sketch import TreeSketcher
from sal_optax.stages.salience import GradientSignal, HiddenSignal, SalienceAverages
from sal_optax.stages.update_helpers import make_scalar, scale_updates, select_next_state

DEFAULT_TAX = 3.0

#: The presets of :func:`protective_strain`, each as ``(tax, bonus)``.
STRAIN_PRESETS: Mapping[str, tuple[float, float]] = types.MappingProxyType(
    {
        "strong": (35.0, 0.5),
        "balanced": (15.0, 0.5),
        "moderate": (35.0, 0.3),
        "modest": (35.0, 0.2),
        "slight": (35.0, 0.1),
    }
)


class _SalienceState(NamedTuple):
    format_version: jax.Array
    steps_seen: jax.Array
    signal: GradientSignal | HiddenSignal
    memories: SalienceAverages
    salience: jax.Array
    update_factor: jax.Array

    def get_metrics(self) -> Metrics:
        """Returns this stage's metrics for :func:`report`."""
        metrics = {"salience": self.salience, "factor": self.update_factor}
        return Metrics(_STAGE_NAMES[type(self)], metrics | self.memories._asdict(), {})


class ContinuityTaxState(_SalienceState):
    """State of :func:`continuity_tax`."""


class StrainBonusState(_SalienceState):
    """State of :func:`strain_bonus`."""


class ProtectiveStrainState(_SalienceState):
    """State of :func:`protective_strain`."""


_STAGE_NAMES: dict[type, str] = {
    ContinuityTaxState: "continuity_tax",
    StrainBonusState: "strain_bonus",
    ProtectiveStrainState: "protective_strain",
}


def continuity_tax(
    tax: ArrayLike = DEFAULT_TAX,
    *,
    signal: str = "gradient",
    hidden_size: int | None = None,
    decay: ArrayLike = 0.0,
    exact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Divides the updates by :math:`1 + \lambda S'`, where :math:`S'` is salience.

    Salience depends on the distance :math:`d` between a signal and its moving average :math:`m`:

    .. math::
        R &\leftarrow 0.9 R + 0.1 e^{-d} \qquad F \leftarrow 0.85 F + 0.15 d \qquad
        C = e^{-0.4 d} \\
        S' &= [0.6 (1 - e^{-d}) + 0.25 R + 0.15 P] \; C \; e^{-\text{decay} \cdot t} \;
        (1 - 0.6 \tanh F)

    clipped to [1e-4, 1.5]. For the gradient signal,
    :math:`d = \lVert g - m \rVert / (\lVert g \rVert + \lVert m \rVert)` and
    :math:`P = 1 - \lVert g \rVert / G`, with :math:`G` the maximum average norm. For the
    hidden signal, :math:`d = \lVert h - m \rVert / \sqrt{\dim h}` and
    :math:`P = 1 - \text{loss}`. :math:`P` is clipped to [0, 1].

    Chain it before SGD but **after** Adam, whose normalization cancels a constant factor. The
    method is from the protective strain experiment of Self-Alignment Learning (SAL).

    Args:
        tax: :math:`\lambda`. The default scales updates by slightly more than 0.5. SAL's value of
            15 scales them by 0.2, which lowers a short run's accuracy by several points.
        signal: ``"gradient"``, or the published ``"hidden"``. The latter requires a
            layer's activations as ``h=`` (leading axes are averaged) and the loss as ``value=``
            in ``update``.
        hidden_size: The length of the last axis of ``h``.
        decay: The exponential decay rate of salience per step. The published 1e-4 reduces the
            tax to zero in a long run.
        exact: Whether to store the gradient's moving average in full. By default, tensors with
            more than 65,536 elements are sketched.

    Returns:
        A :class:`optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> tx = sal.continuity_tax()
        >>> update, state = tx.update(jnp.ones(()), tx.init(jnp.zeros(())))
        >>> print(f"{sal.report(state)['continuity_tax/salience']:.3f} {update:.3f}")
        0.361 0.480
    """
    return _make_salience_stage(ContinuityTaxState, tax, 0.0, signal, hidden_size, decay, exact)


def strain_bonus(
    bonus: ArrayLike = 0.5,
    *,
    tax: ArrayLike = DEFAULT_TAX,
    signal: str = "gradient",
    hidden_size: int | None = None,
    decay: ArrayLike = 0.0,
    exact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Adds a bonus to salience under strain, and applies the additional tax that results.

    .. math:: g' = g \, \frac{1 + \lambda S'}{1 + \lambda (S' + \text{bonus} \cdot R \, C)}

    The symbols are those of :func:`continuity_tax`. Chained with that stage at the same ``tax``,
    it applies the tax at the increased salience. With the gradient signal this is approximate,
    because the second stage receives a scaled gradient; :func:`protective_strain` is exact.
    The bonus applies at every step unless ``update`` receives ``under_strain=False``.

    Chain it before SGD but **after** Adam, whose normalization cancels a constant factor. The
    method is from the protective strain experiment of Self-Alignment Learning (SAL).

    Args:
        bonus: The coefficient of the bonus term.
        tax: :math:`\lambda`.
        signal: As in :func:`continuity_tax`.
        hidden_size: As in :func:`continuity_tax`.
        decay: As in :func:`continuity_tax`.
        exact: As in :func:`continuity_tax`.

    Returns:
        A :class:`optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> tx, g = sal.strain_bonus(), jnp.ones(())
        >>> for strained in (True, False):
        ...     print(f"{tx.update(g, tx.init(g), under_strain=strained)[0]:.3f}")
        0.710
        1.000
    """
    return _make_salience_stage(StrainBonusState, tax, bonus, signal, hidden_size, decay, exact)


def protective_strain(
    preset: str = "balanced",
    *,
    signal: str = "gradient",
    hidden_size: int | None = None,
    decay: ArrayLike = 0.0,
    exact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Combines :func:`strain_bonus` and :func:`continuity_tax`, with one of SAL's presets.

    .. math:: g' = \frac{g}{1 + \lambda (S' + \text{bonus} \cdot R \, C)}

    It takes the same extra arguments. Chain it before SGD but **after** Adam.

    Args:
        preset: A key of :data:`STRAIN_PRESETS`.
        signal: As in :func:`continuity_tax`.
        hidden_size: As in :func:`continuity_tax`.
        decay: As in :func:`continuity_tax`.
        exact: As in :func:`continuity_tax`.

    Returns:
        A :class:`optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> tx, g = sal.protective_strain("strong"), jnp.ones(())
        >>> print(f"{tx.update(g, tx.init(g))[0]:.3f}")
        0.042
    """
    check_choice("preset", preset, tuple(STRAIN_PRESETS))
    tax, bonus = STRAIN_PRESETS[preset]
    return _make_salience_stage(
        ProtectiveStrainState, tax, bonus, signal, hidden_size, decay, exact
    )


def _make_salience_stage(
    state_type: type[_SalienceState],
    tax: ArrayLike,
    bonus: ArrayLike,
    signal: str,
    hidden_size: int | None,
    decay: ArrayLike,
    exact: bool,
) -> optax.GradientTransformationExtraArgs:
    name = _STAGE_NAMES[state_type]
    for argument, number in (("tax", tax), ("bonus", bonus), ("decay", decay)):
        check_number(argument, number, 0)
    check_choice("signal", signal, ("gradient", "hidden"))
    check_choice("exact", exact, (False, True))
    if (signal == "hidden") != (hidden_size is not None):
        raise ValueError(f"{name}() requires `hidden_size` if and only if signal='hidden'.")
    if hidden_size is not None:
        check_size("hidden_size", hidden_size)

    def init_fn(params: Any) -> Any:
        sketcher = TreeSketcher(name, params, exact)
        return state_type(
            format_version=make_scalar(FORMAT_VERSION, jnp.int32),
            steps_seen=make_scalar(0, jnp.int32),
            signal=(
                HiddenSignal.init(hidden_size)
                if hidden_size
                else GradientSignal.init(sketcher, params)
            ),
            memories=SalienceAverages.init(),
            salience=make_scalar(),
            update_factor=make_scalar(1),
        )

    def update_fn(
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        h: ArrayLike | None = None,
        value: ArrayLike | None = None,
        under_strain: ArrayLike = True,
        **_: Any,
    ) -> tuple[Any, Any]:
        if jnp.shape(under_strain):
            raise ValueError(
                f"`under_strain` must be a scalar, got shape {jnp.shape(under_strain)}."
            )
        if signal == "hidden":
            sketcher = TreeSketcher(name, updates, exact)
            tracked_updates = mask_leaves(updates, sketcher.is_tracked)
            signal_state, statistics = state.signal.update(name, tracked_updates, h, value)
        else:
            sketcher = TreeSketcher(name, updates, exact, state.signal.signal_mean)
            signal_state, statistics = state.signal.update(sketcher, updates, value)
        step_count = optax.safe_increment(state.steps_seen)
        averages, base_salience, salience = state.memories.update(
            statistics,
            decay_exponent=cast_hyperparameter(decay) * cast_to_float32(step_count),
            bonus=jnp.where(under_strain, cast_hyperparameter(bonus), 0),
        )
        factor = 1 / (1 + cast_hyperparameter(tax) * salience)
        if state_type is StrainBonusState:  # `continuity_tax` applies the tax on `base_salience`.
            factor *= 1 + cast_hyperparameter(tax) * base_salience
        new_state = state._replace(
            steps_seen=step_count,
            signal=signal_state,
            memories=averages,
            salience=salience,
            update_factor=factor,
        )
        state = select_next_state(statistics.is_finite & all_finite(under_strain), new_state, state)
        return scale_updates(updates, state.update_factor, sketcher.is_tracked), state

    return make_transformation(init_fn, update_fn)
