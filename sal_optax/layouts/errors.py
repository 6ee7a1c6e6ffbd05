"""The error for weights whose names and shapes do not determine a layout."""

from collections.abc import Mapping, Sequence

from sal_optax._core.trees import format_path
from sal_optax.layouts.layout import Layout
from sal_optax.layouts.scopes import Axes, Weight


def _describe_layout(weight: Weight, layout: Layout) -> str:
    def format_sizes(axes: Axes) -> str:
        return " x ".join(str(weight.shape[axis]) for axis in axes)

    stack = f"a stack of {format_sizes(layout.batch_axes)}, each " if layout.batch_axes else ""
    inputs, outputs = format_sizes(layout.input_axes), format_sizes(layout.output_axes)
    return f"{stack}from {inputs} inputs to {outputs} outputs"


def _format_override(weight: Weight, layout: Layout) -> str:
    entry = f"optax.contrib.MuonDimensionNumbers({layout.input_axes}, {layout.output_axes})"
    return f"{{{format_path(weight.path)!r}: {entry}}}" if weight.path else entry


def make_ambiguity_error(candidates: Mapping[Weight, Sequence[Layout]]) -> ValueError:
    """Suggests tracing, which resolves every weight, and explicit overrides for the first."""
    weight, *others = candidates
    more = f" So are those of {len(others)} more weights." if others else ""
    lines = [
        f"The input axes of `{format_path(weight.path)}`, of shape {weight.shape}, are ambiguous."
        f"{more} Trace them from the model by passing to protect()",
        "  dimension_numbers=sal.trace_layouts(apply_fn, params, *example_inputs)",
        "or specify them, for example as one of",
        *(
            f"  dimension_numbers={_format_override(weight, layout)}"
            f"  # {_describe_layout(weight, layout)}"
            for layout in candidates[weight]
            if layout.kind == "matrix"
        ),
        "Pass 'embedding' for a lookup table and 'vector' for an elementwise weight.",
    ]
    return ValueError("\n".join(lines))
