"""The public entry point of layout tracing."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from sal_optax._core.jaxprs import trace_jaxpr
from sal_optax._core.trees import format_path, unbox_tree, unflatten_like
from sal_optax.layouts.layout import Layout
from sal_optax.layouts.scopes import Weight, build_scope_tree
from sal_optax.layouts.tracing.analysis import WeightUseAnalysis
from sal_optax.layouts.tracing.axis_maps import AxisMap
from sal_optax.layouts.tracing.resolution import resolve_layout
from sal_optax.layouts.tracing.values import Stage, Use, Value


def trace_layouts(
    apply_fn: Callable[..., Any], params: Any, *example_inputs: Any
) -> dict[str, Layout | None]:
    """Determines the input, output and batch axes of each weight from the model's jaxpr.

    Each weight is tracked to the matrix product, convolution or lookup that uses it. Nothing is
    computed or compiled, so any array may be a ``jax.ShapeDtypeStruct`` or a tracer.

    Args:
        apply_fn: The model or its loss, called as ``apply_fn(params, *example_inputs)``.
        params: The weights, in the tree that the optimizer will receive.
        *example_inputs: The other arguments. Leaves that are not arrays, such as flags, are static.

    Returns:
        The layout of each floating-point weight by name, for the ``dimension_numbers`` argument of
        :func:`protect`.

    Warns:
        UserWarning: Lists the weights whose layout could not be determined. Their entries are
            ``None``, so :func:`protect` infers them from names and shapes.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> params = {"proj.weight": jnp.ones((8, 4))}
        >>> layouts = sal.trace_layouts(lambda p, x: x @ p["proj.weight"].T, params, jnp.ones(4))
        >>> layouts["proj.weight"]
        Layout(kind='matrix', batch_axes=(), input_axes=(1,), output_axes=(0,))
        >>> tx = sal.protect(dimension_numbers=layouts)
    """
    if not callable(apply_fn):
        raise TypeError(f"`apply_fn` must be a function, got {type(apply_fn).__name__}.")
    weights = {weight.index: weight for weight in build_scope_tree(unbox_tree(params)).root.weights}
    if not weights:
        raise ValueError("trace_layouts() found no floating-point weight in `params`.")
    uses = defaultdict(list)
    for use in _find_uses(apply_fn, params, example_inputs, weights):
        uses[use.axis_map.source].append(use)

    layouts: dict[Weight, Layout] = {}
    failures = []
    for index in uses | weights:  # in program order, so that a bias follows its layer
        weight = weights[index]
        result = resolve_layout(weight, uses[index], layouts)
        if isinstance(result, Layout):
            layouts[weight] = result
        else:
            failures.append(f"  `{format_path(weight.path)}` {weight.shape} {result}")
    if failures:
        lines = [
            "trace_layouts() could not determine the layouts of these weights:",
            *failures,
            "protect() will infer them. To set one, pass `layouts | {name: entry}`.",
        ]
        warnings.warn("\n".join(lines), stacklevel=2)
    return {format_path(weight.path): layouts.get(weight) for weight in weights.values()}


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _find_uses(
    apply_fn: Callable[..., Any], params: Any, inputs: Sequence[Any], weights: Mapping[int, Weight]
) -> list[Use]:
    leaves, parameter_count = jax.tree.leaves((params, inputs)), len(jax.tree.leaves(params))
    traced_indices = [i for i, leaf in enumerate(leaves) if i in weights or _is_array(leaf)]

    def apply_flat(*arrays: Any) -> list[jax.Array]:
        by_index = dict(enumerate(leaves)) | dict(zip(traced_indices, arrays, strict=True))
        traced_params, traced_inputs = unflatten_like((params, inputs), list(by_index.values()))
        outputs = jax.tree.leaves(apply_fn(traced_params, *traced_inputs))
        return [output for output in outputs if isinstance(output, jax.Array)]

    def make_argument(index: int) -> Value:
        axis_maps = (
            (AxisMap.make_identity(index, weights[index].shape),) if index in weights else ()
        )
        stage = Stage.CONSTANT if index < parameter_count else Stage.INPUT
        return Value(stage, axis_maps, number=index)

    analysis = WeightUseAnalysis()
    jaxpr = trace_jaxpr(apply_flat, *(leaves[index] for index in traced_indices))
    analysis.evaluate_jaxpr(jaxpr, list(map(make_argument, traced_indices)))
    return analysis.records
