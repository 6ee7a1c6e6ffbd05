"""Matplotlib plots of the transformations, the field and the cascade. Requires the `plot` extra."""

from sal_optax.plots.machines import family_tree, field_map
from sal_optax.plots.protection import divergence_trace, protection_trace
from sal_optax.plots.stages import (
    convergence_trace,
    protection_by_layer,
    rate_trace,
    salience_trace,
    spectrum_over_time,
)

__all__ = [
    "convergence_trace",
    "divergence_trace",
    "family_tree",
    "field_map",
    "protection_by_layer",
    "protection_trace",
    "rate_trace",
    "salience_trace",
    "spectrum_over_time",
]
