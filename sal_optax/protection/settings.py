"""Hyperparameters of `protect`."""

import dataclasses
import math

from sal_optax._core.patterns import validate_static_floats
from sal_optax.detection import Detector, InputWatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Hyperparameters of :func:`protect`. To retain more or less, change ``strength`` instead.

    Attributes:
        stiffness: The regularization strength λ of a layer with average sensitivity, in a model
            whose spectral flatness is 0.02.
        pull: The penalty coefficient is ``k = strength * pull * rms(gradient) / rms(anchor)``.
        crowded_stiffness: The factor on λ for a layer with no unused input direction: a bias,
            whose input is constant, or a convolution, since all image patches span one subspace.
        sensitivity_power: The exponent of a layer's sensitivity in λ. With it, λk grows about as
            the squared gradient, like the Fisher information.
        flatness_power: The exponent with which λ decreases as unused directions run out.
        least_flatness: Bounds λ from above, for data that spans very few directions.
        most_flatness: Bounds λ from below, so that a saturated model is still regularized.
        own_flatness: The bounds on the ratio of a dense matrix's flatness to the model's. A
            matrix with many unused directions can be constrained strongly at no cost.
        missed_share: The weight of the residual diagonal, which overestimates the directions
            that the data uses.
        retention: The decay of H at each consolidation, which down-weights the oldest tasks.
        early_weight: The additional weight of a task's first sample. Early gradients reflect all
            of the data, and later ones only the examples that are still mispredicted.
        early_steps: The step at which that weight has decayed to a quarter.
        average_rate: The step size of the parameter EMA that becomes the anchor.
        outlier: The clipping threshold for a sample's gradient RMS, relative to its mean.
        usual_shock: The ratio of a new task's gradient norm to that of earlier tasks above which
            k increases.
        shock_power: The exponent of that increase.
        most_shock: The maximum factor on k.
        max_cost: The squared ratio of the penalty to the gradient, over the gradient's peak
            signal-to-noise ratio, above which outlasted detected tasks are weakened.
        detector: The detector that ``detect=True`` uses.
    """

    stiffness: float = 24.0
    pull: float = 2.0
    crowded_stiffness: float = 10.0
    sensitivity_power: float = 1.3
    flatness_power: float = 1.8
    least_flatness: float = 0.014
    most_flatness: float = 0.105
    own_flatness: tuple[float, float] = (1 / 6, 4.0)
    missed_share: float = 0.2
    retention: float = 0.975
    early_weight: float = 40.0
    early_steps: float = 30.0
    average_rate: float = 0.15
    outlier: float = 10.0
    usual_shock: float = 5.0
    shock_power: float = 1.25
    most_shock: float = 100.0
    max_cost: float = 0.007
    detector: Detector = dataclasses.field(default_factory=InputWatch)

    def __post_init__(self) -> None:
        ranges = {
            field.name: (0, math.inf) for field in dataclasses.fields(self) if field.type is float
        }
        ranges |= dict.fromkeys(("retention", "average_rate"), (0, 1))
        ranges |= dict.fromkeys(("early_steps", "outlier", "most_shock"), (1, math.inf))
        validate_static_floats(self, **ranges | {"most_flatness": (1e-6, 1)})
        if not isinstance(self.detector, Detector):
            raise TypeError(f"`detector` must be a sal.detection.Detector, got {self.detector!r}.")
