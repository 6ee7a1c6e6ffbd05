"""The pulse cascade: a gradient-free population search over embeddings."""

from sal_optax.cascade.pulse_cascade import PulseCascade
from sal_optax.cascade.state import CascadeInfo, CascadeState, Pulse, PulseFate

__all__ = ["CascadeInfo", "CascadeState", "Pulse", "PulseCascade", "PulseFate"]
