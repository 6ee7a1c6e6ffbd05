"""The static description of the user's model: its function, parameter axes and outputs."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax._core.trees import get_parameter_names, unbox_tree, unflatten_like
from sal_optax.curvature.kronecker import Factorization
from sal_optax.layouts import Layout, infer_layouts, trace_layouts
from sal_optax.outputs.batches import ReferenceBatches
from sal_optax.outputs.divergences import Arrays, KLDivergence
from sal_optax.outputs.row_sharding import (
    RowSharding,
    call_on_rows,
    eval_shape_on_auto_axes,
    get_row_sharding,
)
from sal_optax.outputs.stacks import Stack, make_stacks
from sal_optax.outputs.terms import Term, make_terms

type ByName = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """The arguments of `protect_outputs` that are never traced."""

    apply_fn: Callable[[Any, Any], Any]
    reference: ReferenceBatches
    divergence: Any
    output_mask: Callable[[Any], Any] | None
    rank: int
    mask: Any
    models: dict[Any, Model] = dataclasses.field(default_factory=dict)  # by the type of `params`

    @functools.cached_property
    def batch_size(self) -> int:
        return max(*self.reference.row_counts, 2)  # two rows show the spread of the outputs

    @functools.cached_property
    def row_types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return self.reference.row_types

    @functools.cached_property
    def row_sharding(self) -> RowSharding:
        return get_row_sharding(self.reference.batches[0][0])

    def get_row_count(self, batch_fraction: float) -> int:
        """Returns that fraction of a batch, rounded up to the same count on each shard."""
        shard_count = self.row_sharding.shard_count
        return math.ceil(batch_fraction * self.batch_size / shard_count) * shard_count

    def make_abstract_inputs(self, row_shapes: Any = None) -> Any:
        """Returns the type of one batch, padded or with the given shape for each leaf's rows."""
        shapes = row_shapes or [row.shape for row in self.row_types]
        leaves = [
            jax.ShapeDtypeStruct(
                (self.batch_size, *shape), row.dtype, sharding=self.row_sharding.explicit
            )
            for shape, row in zip(shapes, self.row_types, strict=True)
        ]
        return self.reference.treedef.unflatten(leaves)

    def get_model(self, params: Any) -> Model:
        """Traces `apply_fn`, once for each type of `params`."""
        leaves, treedef = jax.tree.flatten(params)
        key = treedef, tuple(map(_get_abstract_value, leaves))
        if key not in self.models:
            self.models[key] = _trace_model(self, params)
        return self.models[key]


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _get_abstract_value(leaf: Any) -> Any:
    """Equinox modules also have leaves that are no arrays, such as activation functions."""
    return jax.typeof(leaf) if is_array(leaf) else leaf


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """`apply_fn` as a function of a flat dict of arrays. It is a static argument of `jit`."""

    config: Config
    abstract_params: Any
    names: tuple[str, ...]  # of the leaves of `params`
    factorizations: dict[str, Factorization]  # of the protected parameters, sorted by name
    terms: tuple[Term, ...]
    output_treedef: Any

    @functools.cached_property
    def stacks(self) -> list[Stack]:
        return make_stacks(self.factorizations, self.flatten_params(self.abstract_params))

    def flatten_params(self, tree: Any) -> dict[str, Any]:
        pairs = zip(self.names, jax.tree.leaves(tree), strict=True)
        return {name: leaf for name, leaf in pairs if is_array(leaf)}

    def select_protected(self, arrays: ByName) -> dict[str, jax.Array]:
        return {name: arrays[name] for name in self.factorizations}

    def apply(self, params: ByName, inputs: Arrays) -> list[jax.Array]:
        """Returns the leaves of the outputs."""

        def call(params: ByName, inputs: Arrays) -> list[jax.Array]:
            tree = _fill_params(self.abstract_params, self.names, params)
            batch = self.config.reference.treedef.unflatten(inputs)
            return jax.tree.leaves(self.config.apply_fn(tree, batch))

        abstract = self.flatten_params(self.abstract_params)
        return call_on_rows(call, abstract, self.config.row_sharding, dict(params), inputs)

    def get_abstract_outputs(self, row_shapes: Any = None) -> list[jax.ShapeDtypeStruct]:
        """Returns the leaves of the outputs for `Config.make_abstract_inputs(row_shapes)`."""
        return self.evaluate_shape(self.apply, row_shapes)

    def evaluate_shape(self, function: Callable[..., Any], row_shapes: Any = None) -> Any:
        """Returns the type of `function(params, inputs)` on one batch."""
        inputs = tuple(jax.tree.leaves(self.config.make_abstract_inputs(row_shapes)))
        return eval_shape_on_auto_axes(function, self.flatten_params(self.abstract_params), inputs)

    def compute_user_masks(self, inputs: Arrays) -> list[Any]:
        """Returns the result of `output_mask` for each leaf of the outputs."""
        output_mask, treedef = self.config.output_mask, self.output_treedef
        masks = output_mask and output_mask(self.config.reference.treedef.unflatten(inputs))
        prefix, prefix_treedef = jax.tree.flatten(masks, is_leaf=lambda node: node is None)
        try:
            subtrees = prefix_treedef.flatten_up_to(treedef.unflatten(range(treedef.num_leaves)))
        except ValueError as error:
            raise ValueError(f"`output_mask` returns no prefix of the outputs: {error}") from None
        return [
            mask for mask, tree in zip(prefix, subtrees, strict=True) for _ in jax.tree.leaves(tree)
        ]

    def compute_divergences(
        self, leaves: list[jax.Array], targets: Any, masks: Arrays
    ) -> jax.Array:
        """Returns each term's mean divergence, given the leaves of the outputs."""
        return jnp.stack(
            [
                term.divergence.compute_mean(term.mask_outputs(leaves, mask), target, mask)
                for term, target, mask in zip(self.terms, targets, masks, strict=True)
            ]
        )


def _trace_model(config: Config, params: Any) -> Model:
    names = get_parameter_names(params)
    if len(set(names)) < len(names):
        raise ValueError(f"Two leaves of `params` have the name `{max(names, key=names.count)}`.")
    for name, leaf in zip(names, jax.tree.leaves(params), strict=True):
        if is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise TypeError(
                f"protect_outputs() supports real weights, but `{name}` is {leaf.dtype}."
            )
    abstract_params = jax.tree.map(_make_shape_struct, params)
    inputs = config.make_abstract_inputs()
    arrays = {
        n: x for n, x in zip(names, jax.tree.leaves(abstract_params), strict=True) if is_array(x)
    }

    def call(arrays: ByName, inputs: Any) -> Any:
        return config.apply_fn(_fill_params(abstract_params, names, arrays), inputs)

    try:
        outputs = jax.eval_shape(call, arrays, inputs)
    except Exception as error:
        error.add_note(
            "protect_outputs() called `apply_fn` on one of `reference_batches` and on the `params` "
            "that it received. If a wrapper such as optax.masked, optax.partition or optax.flatten "
            "changes those, chain protect_outputs() before it, and use its `mask`."
        )
        raise
    terms = make_terms(config.divergence, outputs, config.batch_size)
    class_counts = {
        term.select_outputs(jax.tree.leaves(outputs))[0].shape[-1]
        for term in terms
        if isinstance(term.divergence, KLDivergence)
    }
    layouts = _find_layouts(config, abstract_params, inputs)
    factorizations = {
        name: _make_factorization(arrays[name].shape, layout, config.rank, class_counts)
        for name, layout in sorted(zip(names, layouts, strict=True))
        if layout is not None
    }
    if not factorizations:
        raise ValueError("protect_outputs() has no weight to protect: check `params` and `mask`.")
    return Model(
        config, abstract_params, tuple(names), factorizations, terms, jax.tree.structure(outputs)
    )


def _fill_params(template: Any, names: Sequence[str], arrays: ByName) -> Any:
    pairs = zip(names, jax.tree.leaves(template), strict=True)
    return unflatten_like(template, [arrays.get(name, leaf) for name, leaf in pairs])


def _make_shape_struct(leaf: Any) -> Any:
    if not is_array(leaf):
        return leaf
    value = jax.typeof(leaf)
    sharding = value.sharding if value.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)


def _find_layouts(config: Config, params: Any, inputs: Any) -> list[Layout | None]:
    """Any split of the axes gives a valid factorization, so an untraced weight gets a default."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"trace_layouts\(\)")
        traced: dict[str, Any] = trace_layouts(config.apply_fn, params, inputs)
    leaves = dict(zip(get_parameter_names(params), jax.tree.leaves(params), strict=True))
    for name in (name for name, layout in traced.items() if layout is None):
        *inputs, output = range(max(leaves[name].ndim, 1))
        traced[name] = Layout("matrix", (), tuple(inputs), (output,)) if inputs else "vector"
    return infer_layouts(unbox_tree(params), traced, config.mask)


def _make_factorization(
    shape: tuple[int, ...], layout: Layout, rank: int, class_counts: set[int]
) -> Factorization:
    """Token frequencies dominate the vocabulary side of an embedding or a head: it is diagonal."""
    sides = layout.input_axes, layout.output_axes
    input_size, output_size = map(Factorization(shape, (), sides, (0, 0)).get_size, sides)
    is_head = output_size in class_counts and output_size > rank
    ranks = (
        min(rank, input_size) if layout.kind == "matrix" and input_size > 1 else 0,
        min(rank, output_size)
        if layout.kind != "vector" and output_size > 1 and not is_head
        else 0,
    )
    if layout.outputs_first:  # in the order of memory, so that no transpose is required
        sides, ranks = (sides[1], sides[0]), (ranks[1], ranks[0])
    return Factorization(shape, layout.batch_axes, sides, ranks)
