"""The emergence field: novelty detection against a ring buffer of recent patterns."""

from sal_optax.field.emergence_field import EmergenceField, FieldReading
from sal_optax.field.history import FieldState

__all__ = ["EmergenceField", "FieldReading", "FieldState"]
