"""Gradient transformations that let a JAX model keep learning without forgetting."""

from sal_optax import baselines
from sal_optax.boundaries import consolidate
from sal_optax.cascade import CascadeInfo, CascadeState, Pulse, PulseCascade, PulseFate
from sal_optax.field import EmergenceField, FieldReading, FieldState
from sal_optax.layouts import Layout, trace_layouts
from sal_optax.migration import carry_over
from sal_optax.outputs import ProtectOutputsState, add_reference, protect_outputs
from sal_optax.protection import ProtectState, calibrate, protect
from sal_optax.rehearsal import RehearseState, forget_examples, rehearse, remember
from sal_optax.reporting import Report, report
from sal_optax.stages import (
    STRAIN_PRESETS,
    ContinuityTaxState,
    ProtectiveStrainState,
    SControlledLRState,
    SoftProtectState,
    StabilityScoreState,
    StrainBonusState,
    continuity_tax,
    protective_strain,
    s_controlled_lr,
    soft_protect,
    stability_score,
    strain_bonus,
)

__all__ = [
    "STRAIN_PRESETS",
    "CascadeInfo",
    "CascadeState",
    "ContinuityTaxState",
    "EmergenceField",
    "FieldReading",
    "FieldState",
    "Layout",
    "ProtectOutputsState",
    "ProtectState",
    "ProtectiveStrainState",
    "Pulse",
    "PulseCascade",
    "PulseFate",
    "RehearseState",
    "Report",
    "SControlledLRState",
    "SoftProtectState",
    "StabilityScoreState",
    "StrainBonusState",
    "add_reference",
    "baselines",
    "calibrate",
    "carry_over",
    "consolidate",
    "continuity_tax",
    "forget_examples",
    "protect",
    "protect_outputs",
    "protective_strain",
    "rehearse",
    "remember",
    "report",
    "s_controlled_lr",
    "soft_protect",
    "stability_score",
    "strain_bonus",
    "trace_layouts",
]
