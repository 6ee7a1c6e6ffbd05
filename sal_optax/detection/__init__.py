"""Task boundary detection. `protect(detect=...)` takes any :class:`Detector`."""

from sal_optax.detection.detector import InputWatch
from sal_optax.detection.interface import Detector, Verdict
from sal_optax.detection.settings import WatchSettings

__all__ = ["Detector", "InputWatch", "Verdict", "WatchSettings"]
