"""SAL's five stages, each a standalone gradient transformation."""

from sal_optax.stages.controller import SControlledLRState, s_controlled_lr
from sal_optax.stages.scoring import StabilityScoreState, stability_score
from sal_optax.stages.soft_protection import SoftProtectState, soft_protect
from sal_optax.stages.strain import (
    STRAIN_PRESETS,
    ContinuityTaxState,
    ProtectiveStrainState,
    StrainBonusState,
    continuity_tax,
    protective_strain,
    strain_bonus,
)

__all__ = [
    "STRAIN_PRESETS",
    "ContinuityTaxState",
    "ProtectiveStrainState",
    "SControlledLRState",
    "SoftProtectState",
    "StabilityScoreState",
    "StrainBonusState",
    "continuity_tax",
    "protective_strain",
    "s_controlled_lr",
    "soft_protect",
    "stability_score",
    "strain_bonus",
]
