"""A user's `loss_fn`, traced for one batch size."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from sal_optax._core.jaxprs import trace_jaxpr
from sal_optax.rehearsal.batches import format_column_name
from sal_optax.rehearsal.substitution import evaluate_outputs

type LossFn = Callable[..., tuple[jax.Array, Any]]
type Outputs = dict[str, jax.Array]


class LossArguments(NamedTuple):
    """The arguments of `loss_fn`."""

    params: Any
    batch: Any
    kwargs: Mapping[str, Any]


class TracedLoss:
    """Evaluates `loss_fn` up to its outputs, or from given outputs to the loss.

    Attributes:
        argument_types: The abstract values that it was traced with.
        loss_type: The abstract value of the loss.
        output_types: The abstract values of the floating arrays returned with the loss, by name.
    """

    def __init__(self, caller: str, loss_fn: LossFn, arguments: LossArguments) -> None:
        def call_loss_fn(arguments: LossArguments) -> tuple[jax.Array, dict[str, Any]]:
            result = loss_fn(arguments.params, arguments.batch, **arguments.kwargs)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"{caller}() needs a `loss_fn` that returns (loss, outputs), as for "
                    f"jax.grad(loss_fn, has_aux=True), but it returned {result!r:.80}."
                )
            loss, aux = result
            if not _is_floating_array(loss) or loss.shape:
                raise TypeError(
                    f"{caller}(): `loss_fn` must return a scalar loss, got {loss!r:.80}."
                )
            return loss, {
                format_column_name("outputs", path): leaf
                for path, leaf in jax.tree.leaves_with_path(aux)
                if _is_floating_array(leaf)
            }

        self._jaxpr, (_, outputs) = jax.make_jaxpr(call_loss_fn, return_shape=True)(arguments)
        self._indices = {name: index for index, name in enumerate(sorted(outputs), 1)}
        input_types = [var.aval for var in self._jaxpr.invars]
        self.argument_types = jax.tree.unflatten(jax.tree.structure(arguments), input_types)
        self.loss_type, *output_types = self._jaxpr.out_avals
        self.output_types: dict[str, Any] = dict(zip(self._indices, output_types, strict=True))

    def compute_outputs(
        self, names: Sequence[str], arguments: LossArguments, *, run_effects: bool = False
    ) -> Outputs:
        """Returns the outputs `names`. `run_effects` also runs every check and callback."""
        indices = [self._indices[name] for name in names]
        leaves = jax.tree.leaves(arguments)
        outputs = evaluate_outputs(self._jaxpr, leaves, indices, {}, run_effects=run_effects)
        return dict(zip(names, outputs, strict=True))

    def compute_loss(self, arguments: LossArguments, outputs: Outputs) -> jax.Array:
        """Returns the loss, with `outputs` in place of those that the model would compute."""
        substitutes = {self._indices[name]: value for name, value in outputs.items()}
        return evaluate_outputs(self._jaxpr, jax.tree.leaves(arguments), [0], substitutes)[0]

    def trace_outputs(self, names: Sequence[str]) -> core.Jaxpr:
        """Traces `compute_outputs`, for an analysis. The results are in the order of `names`."""

        def compute_outputs(arguments: LossArguments) -> list[jax.Array]:
            return list(self.compute_outputs(names, arguments).values())

        return trace_jaxpr(compute_outputs, self.argument_types)

    def trace_with_outputs(self, function: Callable[..., Any], names: Sequence[str]) -> core.Jaxpr:
        """Traces `function(arguments, outputs)`. Its last inputs are the sorted outputs `names`."""
        outputs = {name: self.output_types[name] for name in names}
        return trace_jaxpr(function, self.argument_types, outputs)


def _is_floating_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
