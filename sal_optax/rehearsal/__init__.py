"""Rehearsal: a replay buffer, and distillation towards each example's best outputs so far."""

from sal_optax.rehearsal.editing import forget_examples, remember
from sal_optax.rehearsal.state import RehearseState
from sal_optax.rehearsal.transform import rehearse

__all__ = ["RehearseState", "forget_examples", "rehearse", "remember"]
