"""The user's model and loss as a replay step sees them: float32 outputs, one row per example.

The user's code runs on a mesh as it was written. Only the transfers between it and the replay
buffer are partitioned by the compiler.
"""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import cast_to_float32
from sal_optax._core.sharding import add_varying_axes, call_with_output_sharding
from sal_optax._core.trees import unflatten_like
from sal_optax.rehearsal import outputs as analyses
from sal_optax.rehearsal.batches import BatchSpec, Columns
from sal_optax.rehearsal.example_axis import (
    ExampleLayout,
    choose_marker_prime,
    find_example_layouts,
)
from sal_optax.rehearsal.loss import LossArguments, LossFn, Outputs, TracedLoss
from sal_optax.rehearsal.targets import normalize_outputs


class OutputSpec(NamedTuple):
    """An array from which the loss is computed."""

    layout: ExampleLayout
    is_logits: bool


class ReplayModel:
    """`loss_fn` at fixed parameters and keyword arguments.

    Attributes:
        batch_spec: The structure of a batch.
        batch_size: The replay batch size, a multiple of the smallest that `loss_fn` accepts.
        params: The parameters.
        output_specs: The outputs that can be replaced by targets.
    """

    def __init__(
        self,
        caller: str,
        loss_fn: LossFn,
        batch_spec: BatchSpec,
        batch_size: float,
        params: Any,
        kwargs: Mapping[str, Any],
        *,
        requires_outputs: bool,
        varying_axes: frozenset[Hashable] = frozenset(),
    ) -> None:
        @functools.cache
        def trace_loss(size: int) -> TracedLoss:
            batch = batch_spec.make_abstract_batch(size)
            if varying_axes:
                batch = jax.eval_shape(lambda x: add_varying_axes(x, varying_axes), batch)
            try:
                return TracedLoss(caller, loss_fn, LossArguments(params, batch, kwargs))
            except Exception as error:
                error.add_note(
                    f"{caller}() called `loss_fn` with {size} example(s) like `example_batch` and "
                    f"the keywords {sorted(kwargs)} of `example_kwargs`. It must take a batch of "
                    "any size, and the `params` that this transformation is given: put it before "
                    "a wrapper that changes them, such as optax.masked, partition or flatten."
                )
                raise

        self.batch_spec, self.params = batch_spec, params
        self._caller, self._kwargs, self._trace_loss = caller, kwargs, trace_loss
        self._min_size = self._find_min_batch_size()
        self.batch_size = self._min_size * math.ceil(batch_size / self._min_size)
        self._min_loss = trace_loss(self._min_size)
        all_names = list(self._min_loss.output_types)
        self._prime = choose_marker_prime(
            self._min_loss.trace_with_outputs(
                lambda arguments, _: (
                    self._min_loss.compute_loss(arguments, {}),
                    self._min_loss.compute_outputs(all_names, arguments),
                ),
                [],
            )
        )
        self._marked_loss = trace_loss(self._prime * self._min_size)
        self.output_specs = self._find_output_specs(requires_outputs)

    def _find_min_batch_size(self) -> int:
        """A loss that splits its batch over devices or micro-batches needs several examples."""
        step, full_size, errors = self.batch_spec.shard_count, self.batch_spec.batch_size, []
        for size in range(step, full_size + 1, step):
            if full_size % size == 0:
                try:
                    self._trace_loss(size)
                except Exception as error:
                    errors.append(error)
                else:
                    return size
        raise errors[-1]

    def _find_output_specs(self, is_required: bool) -> dict[str, OutputSpec]:
        marked, batch_size = self._marked_loss, self._prime * self._min_size
        names = [
            name
            for name, aval in self._min_loss.output_types.items()
            if marked.output_types[name].size == self._prime * aval.size > 0
        ]
        names = analyses.select_curved_outputs(self._min_loss, names)
        jaxpr, batch_mask = marked.trace_outputs(names), analyses.make_batch_mask(marked)
        layouts = find_example_layouts(jaxpr, batch_mask, batch_size, self._prime)
        shapes = {name: aval.shape for name, aval in marked.output_types.items()}
        if is_required and not names:
            raise ValueError(
                f"{self._caller}() found no outputs to distill among what `loss_fn` returns with "
                f"the loss: {shapes or 'nothing'} for {batch_size} examples. Return the very array "
                "that the loss is computed from: the logits, the predictions, or the hidden states "
                "of a tiled loss. Pass log-probabilities through optax's softmax cross-entropy, "
                "which leaves the loss unchanged. sal.baselines.replay needs no outputs."
            )
        if is_required and None in layouts:
            name = names[layouts.index(None)]
            raise ValueError(
                f"{self._caller}() cannot tell which entries of `{name}`, of shape {shapes[name]} "
                f"for {batch_size} examples, belong to which example. Make `loss_fn` compute its "
                "loss from, and return, arrays with one row per example, in the order of the batch."
            )
        logit_names = analyses.find_logits(marked, names)
        return {
            name: OutputSpec(
                layout, name in logit_names and layout.example_shape[-1:] == shapes[name][-1:]
            )
            for name, layout in zip(names, layouts, strict=True)
            if layout is not None
        }

    @functools.cached_property
    def input_names(self) -> list[str]:
        """The columns that the model reads, as opposed to labels, masks and PRNG keys."""
        is_input = analyses.find_model_inputs(self._min_loss, list(self.output_specs))
        names = zip(self.batch_spec.names, is_input, strict=True)
        return [name for name, used in names if used and name not in self.batch_spec.prng_key_names]

    @functools.cached_property
    def head_indices(self) -> list[int]:
        """The leaves of `params` that reach the loss other than through the outputs."""
        return analyses.find_head_params(self._min_loss, list(self.output_specs))

    @property
    def loss_type(self) -> Any:
        """The abstract value of the loss."""
        return self._min_loss.loss_type

    def check_per_example_loss(self) -> None:
        """Raises for a loss in which a single example has no loss to rank its targets by."""
        if analyses.compares_examples(self._marked_loss, list(self.output_specs), self._prime):
            raise ValueError(
                f"{self._caller}() needs a per-example loss, but `loss_fn` compares the examples "
                "of a batch with each other, as a contrastive loss does. Use sal.baselines.replay."
            )

    def make_abstract_outputs(self, row_count: int) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of the outputs of `row_count` examples, sharded like the batch."""
        sharding = self.batch_spec.row_sharding
        return {
            name: jax.ShapeDtypeStruct(
                (row_count, *spec.layout.example_shape), jnp.float32, sharding=sharding
            )
            for name, spec in self.output_specs.items()
        }

    def compute_outputs(self, params: Any, examples: Columns, run_effects: bool = False) -> Outputs:
        """Runs the forward pass on a replay batch."""
        outputs = self._trace_loss(self.batch_size).compute_outputs(
            list(self.output_specs), self._make_arguments(params, examples), run_effects=run_effects
        )

        def split_examples(outputs: Outputs) -> Outputs:
            return {
                name: spec.layout.split_examples(normalize_outputs(outputs[name], spec.is_logits))
                for name, spec in self.output_specs.items()
            }

        template = self.make_abstract_outputs(self.batch_size)
        return call_with_output_sharding(template, split_examples, outputs)

    def compute_output_gradient(self, outputs: Outputs, examples: Columns) -> Outputs:
        """Returns the gradient of the replay batch's loss, at the given outputs."""
        return jax.grad(self._compute_loss, argnums=2)(self.params, examples, outputs)

    def compute_head_gradient(
        self, outputs: Outputs, examples: Columns, weight: jax.Array
    ) -> dict[int, jax.Array]:
        """Returns the gradient of `weight * loss` at fixed outputs, for each of `head_indices`."""
        leaves = dict(enumerate(jax.tree.leaves(self.params)))

        def compute_loss(head: dict[int, jax.Array]) -> jax.Array:
            params = unflatten_like(self.params, list((leaves | head).values()))
            return weight * self._compute_loss(params, examples, outputs)

        return jax.grad(compute_loss)({index: leaves[index] for index in self.head_indices})

    def accepts_batch(self, batch: Columns) -> bool:
        """Whether `loss_fn` can split this batch as it splits `example_batch`."""
        return _count_rows(batch) % self._min_size == 0

    def compute_batch_gradient(self, batch: Columns, scale: jax.Array) -> list[Any]:
        """Returns the leaves of the gradient of `scale * loss_fn` on a training batch."""
        loss = self._trace_loss(_count_rows(batch))

        def compute_loss(params: Any) -> jax.Array:
            return scale * loss.compute_loss(self._make_arguments(params, batch), {})

        params = jax.lax.stop_gradient(self.params)
        return jax.tree.leaves(jax.grad(compute_loss, allow_int=True)(params))

    def compute_example_losses(self, outputs: Outputs, examples: Columns) -> jax.Array:
        """Returns each example's loss at the given outputs, as that of a batch of its copies."""

        def add_batch_axis(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = spec.sharding
            if isinstance(sharding, jax.NamedSharding):
                sharding = jax.NamedSharding(sharding.mesh, jax.P(None, *sharding.spec))
            shape = (self.batch_size, *spec.shape)
            return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=sharding)

        def make_copies(outputs: Outputs, examples: Columns) -> tuple[Outputs, Columns]:
            outputs, examples = jax.tree.map(
                lambda row: jnp.repeat(row[None], self._min_size, 0), (outputs, examples)
            )
            return self._merge_examples(self._min_loss, outputs), examples

        def compute_loss(outputs: Outputs, examples: Columns) -> jax.Array:
            return self._min_loss.compute_loss(self._make_arguments(self.params, examples), outputs)

        columns = self.batch_spec.make_abstract_columns(self._min_size)
        template = jax.tree.map(add_batch_axis, (self._get_output_types(self._min_loss), columns))
        batches = call_with_output_sharding(template, jax.vmap(make_copies), outputs, examples)
        return cast_to_float32(jax.vmap(compute_loss)(*batches))

    def _make_arguments(self, params: Any, examples: Columns) -> LossArguments:
        return LossArguments(params, self.batch_spec.convert_to_batch(examples), self._kwargs)

    def _compute_loss(self, params: Any, examples: Columns, outputs: Outputs) -> jax.Array:
        loss = self._trace_loss(self.batch_size)
        merge_examples = functools.partial(self._merge_examples, loss)
        outputs = call_with_output_sharding(self._get_output_types(loss), merge_examples, outputs)
        return loss.compute_loss(self._make_arguments(params, examples), outputs)

    def _merge_examples(self, loss: TracedLoss, outputs: Outputs) -> Outputs:
        """Converts outputs to the shapes and dtypes in which `loss` computes them."""
        types = loss.output_types
        return {
            name: spec.layout.merge_examples(outputs[name], types[name].shape).astype(
                types[name].dtype
            )
            for name, spec in self.output_specs.items()
        }

    def _get_output_types(self, loss: TracedLoss) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes, dtypes and explicit shardings in which `loss` computes outputs."""

        def convert_type(aval: Any) -> jax.ShapeDtypeStruct:
            sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

        return {name: convert_type(loss.output_types[name]) for name in self.output_specs}


def _count_rows(batch: Columns) -> int:
    return len(next(iter(batch.values())))
