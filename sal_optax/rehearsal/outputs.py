"""Analyses of how a traced loss depends on its outputs, its parameters and its batch."""

import enum
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend import core

from sal_optax._core.jaxprs import AbstractInterpreter, find_dependents, get_shape
from sal_optax._core.trees import is_floating
from sal_optax.rehearsal.loss import LossArguments, Outputs, TracedLoss


def _get_last_inputs(jaxpr: core.Jaxpr, mask: Sequence[bool]) -> list[int]:
    """Converts a mask of the last inputs of `jaxpr` to indices."""
    return [i for i, selected in enumerate(mask, len(jaxpr.invars) - len(mask)) if selected]


def make_batch_mask(loss: TracedLoss) -> list[bool]:
    """Returns which leaves of the loss's arguments are arrays of the batch."""
    types = loss.argument_types
    fields = types._asdict().items()
    return [name == "batch" for name, tree in fields for _ in jax.tree.leaves(tree)]


def select_curved_outputs(loss: TracedLoss, names: Sequence[str]) -> list[str]:
    """Returns the outputs in which the loss is nonlinear, and that do not just feed another.

    This excludes metrics, per-example losses, and features from which logits are computed.
    """

    def select_jointly(names: Sequence[str]) -> list[str]:
        jaxpr = loss.trace_with_outputs(jax.grad(loss.compute_loss, argnums=1), names)
        indices = _get_last_inputs(jaxpr, [True] * len(names))
        return [
            name
            for position, (name, index) in enumerate(zip(sorted(names), indices, strict=True))
            if find_dependents(jaxpr, [index])[1][position]
        ]

    curved_names = [name for name in names if select_jointly([name])]
    return select_jointly(curved_names) if len(curved_names) > 1 else curved_names


def find_model_inputs(loss: TracedLoss, names: Sequence[str]) -> list[bool]:
    """Returns which arrays of the batch the outputs `names` depend on."""
    jaxpr = loss.trace_outputs(names)
    indices = _get_last_inputs(jaxpr, make_batch_mask(loss))
    return [any(find_dependents(jaxpr, [index])[1]) for index in indices]


def find_head_params(loss: TracedLoss, names: Sequence[str]) -> list[int]:
    """Returns the indices of the parameters that meet the data other than through the outputs.

    The gradient of a regularizer does not depend on the data, so it makes no parameter a head.
    """
    params, treedef = jax.tree.flatten(loss.argument_types.params)
    indices = [i for i, x in enumerate(params) if is_floating(x)]

    def compute_gradients(arguments: LossArguments, outputs: Outputs) -> list[jax.Array]:
        def compute_loss(params: Any) -> jax.Array:
            return loss.compute_loss(arguments._replace(params=params), outputs)

        grads = treedef.flatten_up_to(jax.grad(compute_loss, allow_int=True)(arguments.params))
        return [grads[index] for index in indices]

    jaxpr = loss.trace_with_outputs(compute_gradients, names)
    data_indices = _get_last_inputs(jaxpr, make_batch_mask(loss) + [True] * len(names))
    _, is_head = find_dependents(jaxpr, data_indices)
    return [index for index, selected in zip(indices, is_head, strict=True) if selected]


def compares_examples(loss: TracedLoss, names: Sequence[str], prime: int) -> bool:
    """Whether the outputs lead to an array with an entry for each pair of examples."""
    jaxpr = loss.trace_with_outputs(loss.compute_loss, names)
    equations, _ = find_dependents(jaxpr, _get_last_inputs(jaxpr, [True] * len(names)))
    sizes = (math.prod(get_shape(var)) for eqn in equations for var in eqn.outvars)
    return any(size and size % prime**2 == 0 for size in sizes)


def find_logits(loss: TracedLoss, names: Sequence[str]) -> Collection[str]:
    """Returns the outputs of whose last axis the loss takes a softmax."""
    jaxpr = loss.trace_with_outputs(loss.compute_loss, names)

    def is_logits(name: str) -> bool:
        analysis = _SoftmaxAnalysis()
        stages = [_Stage.LOGITS if other == name else _Stage.OTHER for other in sorted(names)]
        analysis.evaluate_jaxpr(jaxpr, [_Stage.OTHER] * (len(jaxpr.invars) - len(names)) + stages)
        widths = [get_shape(x.invars[0])[-1] for x in analysis.records if _is_sum(x)]
        part_count = sum(len(eqn.outvars) for eqn in analysis.records if not _is_sum(eqn))
        # An array that is split into logits and other predictions is not logits as a whole.
        covers_axis = loss.output_types[name].shape[-1] in widths or len(widths) >= part_count
        return analysis.has_normalizer and covers_axis

    return {name for name in names if loss.output_types[name].shape and is_logits(name)}


def _is_sum(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "reduce_sum"


class _Stage(enum.IntEnum):
    """How far an array has come from logits to a softmax's normalizer."""

    OTHER = 0
    LOGITS = 1
    EXPONENTIALS = 2
    NORMALIZER = 3


class _SoftmaxAnalysis(AbstractInterpreter[_Stage, core.JaxprEqn]):
    """Looks for a logarithm of, or division by, `sum(exp(f(x)), -1)` with `f` keeping the classes.

    It records those sums, and the static slices of the class axis.
    """

    has_normalizer = False

    def make_constant(self, atom: Any) -> _Stage:
        return _Stage.OTHER

    def join_values(self, values: Sequence[_Stage]) -> _Stage:
        return max(values)

    def apply_primitive(self, eqn: core.JaxprEqn, operands: Sequence[_Stage]) -> list[_Stage]:
        return [self._compute_stage(eqn, operands)] * len(eqn.outvars)

    def _compute_stage(self, eqn: core.JaxprEqn, operands: Sequence[_Stage]) -> _Stage:
        name, stage = eqn.primitive.name, max(operands, default=_Stage.OTHER)
        if stage is _Stage.OTHER or not eqn.outvars:
            return _Stage.OTHER
        if stage is _Stage.NORMALIZER:
            if name not in ("log", "div") or operands[-1] is not stage:
                return stage
            self.has_normalizer = True
            return _Stage.OTHER
        source, target = get_shape(eqn.invars[operands.index(stage)]), get_shape(eqn.outvars[0])
        last_axis, keeps_width = len(source) - 1, source[-1:] == target[-1:]
        if name.startswith("reduce_") and last_axis in eqn.params.get("axes", ()):
            if _is_sum(eqn) and stage is _Stage.EXPONENTIALS and len(eqn.params["axes"]) == 1:
                self.records.append(eqn)
                return _Stage.NORMALIZER
            return _Stage.OTHER
        if name in ("slice", "split") and not keeps_width:
            self.records.append(eqn)
        elif (
            "dot" in name
            or "matmul" in name
            or name == "conv_general_dilated"
            or (name == "transpose" and eqn.params["permutation"][-1] != last_axis)
            or (name in ("reshape", "broadcast_in_dim") and not keeps_width)
        ):
            return _Stage.OTHER
        if name in ("exp", "exp2"):
            return _Stage.EXPONENTIALS
        return stage if name in ("select_n", "mul", "convert_element_type") else _Stage.LOGITS
