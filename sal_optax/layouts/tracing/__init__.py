"""Layout inference from the jaxpr of a model."""

from sal_optax.layouts.tracing.interface import trace_layouts

__all__ = ["trace_layouts"]
