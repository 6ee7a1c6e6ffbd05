"""Layouts as strings with one letter per axis: b(atch), i(nput), o(utput) or e(mbedding row)."""

import warnings

import jax
import jax.numpy as jnp

import sal_optax as sal
from sal_optax._core.trees import get_parameter_names
from sal_optax.layouts import infer_layouts


def make_array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def make_tokens(*shape):
    return make_array(*shape, dtype=jnp.int32)


def format_layout(layout):
    if layout is None:
        return "-"
    assert (layout.kind == "vector") == (not layout.input_axes)
    groups = {
        "b": layout.batch_axes,
        "e" if layout.kind == "embedding" else "i": layout.input_axes,
        "o": layout.output_axes,
    }
    letters = sorted((axis, letter) for letter, axes in groups.items() for axis in axes)
    assert [axis for axis, _ in letters] == list(range(len(letters)))
    return "".join(letter for _, letter in letters)


def format_inferred(params, *args, **kwargs):
    """The layouts that `protect` infers, in leaf order."""
    return " ".join(map(format_layout, infer_layouts(params, *args, **kwargs)))


def format_traced(apply_fn, params, *inputs):
    """The traced layouts, in leaf order. Raises if any is undetermined."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "trace_layouts")
        return format_inferred(params, sal.trace_layouts(apply_fn, params, *inputs))


def group_by_suffix(params, formatted):
    """Summarizes a large model by the last two components of each parameter name."""
    groups = {}
    for name, letters in zip(get_parameter_names(params), formatted.split(), strict=True):
        suffix = "/".join(name.replace(".", "/").split("/")[-2:])
        groups.setdefault(suffix, set()).add(letters)
    return {suffix: " ".join(sorted(layouts)) for suffix, layouts in groups.items()}
