"""Migrates an optimizer state to another model, other settings or a later release."""

from sal_optax.migration.optimizer import carry_over

__all__ = ["carry_over"]
