"""`protect`: a low-rank penalty on each layer's input directions, estimated from gradients."""

from sal_optax.protection.calibration import calibrate
from sal_optax.protection.settings import Settings
from sal_optax.protection.state import ProtectState
from sal_optax.protection.transform import protect

__all__ = ["ProtectState", "Settings", "calibrate", "protect"]
