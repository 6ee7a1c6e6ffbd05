"""The batch, input and output axes of each weight, by naming convention or by tracing."""

from sal_optax.layouts.inference import infer_layouts
from sal_optax.layouts.layout import Layout
from sal_optax.layouts.tracing import trace_layouts

__all__ = ["Layout", "infer_layouts", "trace_layouts"]
