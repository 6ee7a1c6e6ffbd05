"""Hyperparameters of the default detector."""

import dataclasses
import math

from sal_optax._core.checks import check_size
from sal_optax._core.patterns import validate_static_floats


@dataclasses.dataclass(frozen=True, kw_only=True)
class WatchSettings:
    """Hyperparameters of :class:`InputWatch`.

    The *normalized distance* is the distance of a window's input statistics from those of the
    current task, divided by its running mean.

    Attributes:
        block: The window length in steps. A confirmation takes at least two windows.
        memory: The number of windows that the task's statistics average over, so that they
            track training. A boundary stays provisional at most as long.
        alarm: The CUSUM threshold, in standard deviations, for a provisional boundary. A lower
            one detects a weak change sooner, but a change during a false alarm gets an older
            anchor.
        slack: The CUSUM drift per step, in standard deviations, which keeps noise from
            accumulating.
        blur: The distance by which training alone moves the statistics over three windows, as it
            reweights the examples.
        least_usual: The lower bound on the running mean of the distance over noise, which a
            gradient spike or a short task can underestimate. In stationary training it is divided
            by ``same``.
        same: A normalized distance above this starts or prolongs a provisional boundary. Between
            consecutive windows, it marks an abrupt shift.
        changed: The normalized distance that confirms a boundary. It is divided by ``same`` if
            training is stationary and all layers have moved alike. Training is non-stationary
            if the gradient changes this much between windows, as a ratio of squared norms or
            relative to batch noise. After a detection, a decaying gradient spike of this ratio
            confirms any distance above ``same``.
        shock_credit: The relative increase of the distance for each e-fold of a gradient spike
            that then decays. Well-fitted tasks have noisy statistics, but cause large spikes.
        class_share: The fraction of classes that may remain when the old ones disappear, and
            that must be new when classes are added.
        most_gradient: The clipping threshold, in mean gradient norms, for a batch of new classes
            only. A larger gradient would inflate Adam's second moment and slow the new task.
    """

    block: int = 50
    memory: float = 10.0
    alarm: float = 8.0
    slack: float = 0.7
    blur: float = 0.15
    least_usual: float = 0.75
    same: float = 1.2
    changed: float = 1.65
    shock_credit: float = 0.1
    class_share: float = 0.1
    most_gradient: float = 5.0

    def __post_init__(self) -> None:
        check_size("block", self.block, 2)
        at_least_one = ("alarm", "same", "changed", "most_gradient")
        nonnegative = ("slack", "blur", "least_usual", "shock_credit")
        ranges = dict.fromkeys(at_least_one, (1, math.inf)) | dict.fromkeys(
            nonnegative, (0, math.inf)
        )
        validate_static_floats(self, **ranges, memory=(3, math.inf), class_share=(0, 0.5))
