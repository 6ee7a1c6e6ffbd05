"""Published continual-learning methods, as baselines for :func:`sal_optax.protect`."""

from sal_optax.baselines.ewc import (
    OnlineEWCState,
    StreamingEWCState,
    fisher_diagonal,
    online_ewc,
    streaming_ewc,
)
from sal_optax.baselines.experience_replay import DERState, ReplayState, der, replay
from sal_optax.baselines.l2 import L2AnchorState, l2_anchor
from sal_optax.baselines.sensitivity import MASState, mas, output_sensitivity
from sal_optax.baselines.synaptic import SynapticIntelligenceState, synaptic_intelligence
from sal_optax.baselines.utility import UPGDState, upgd

__all__ = [
    "DERState",
    "L2AnchorState",
    "MASState",
    "OnlineEWCState",
    "ReplayState",
    "StreamingEWCState",
    "SynapticIntelligenceState",
    "UPGDState",
    "der",
    "fisher_diagonal",
    "l2_anchor",
    "mas",
    "online_ewc",
    "output_sensitivity",
    "replay",
    "streaming_ewc",
    "synaptic_intelligence",
    "upgd",
]
