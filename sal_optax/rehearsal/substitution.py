"""Evaluates a traced function as if some of its outputs had other values.

This is how a loss is evaluated at stored targets. Every remaining equation is bound unchanged.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.ref
from jax.extend import core

from sal_optax._core.jaxprs import collect_params, find_dependents, get_shape
from sal_optax._core.trees import is_floating

type Substitutes = dict[Any, Callable[[], Any]]  # lazy values, by variable or by output index

# If one of these preserves the number of entries, its transpose is its inverse.
_REARRANGEMENTS = frozenset(
    {"reshape", "transpose", "squeeze", "broadcast_in_dim", "concatenate", "stack"}
    | {"convert_element_type", "copy", "name", "sharding_constraint", "reshard"}
)
_SLICE_UPDATES = frozenset({"dynamic_update_slice", "scatter"})


def evaluate_outputs(
    jaxpr: core.Jaxpr,
    arguments: Sequence[Any],
    output_indices: Sequence[int],
    substitutes: Mapping[int, Any],
    *,
    run_effects: bool = False,
) -> list[Any]:
    """Returns some outputs of `jaxpr`. External refs are copied, and so never modified.

    Args:
        jaxpr: The traced function.
        arguments: Its flat arguments.
        output_indices: The outputs to compute.
        substitutes: Values that replace other outputs, by index, wherever they are used.
        run_effects: Whether to run checks and callbacks that no requested output depends on.
    """
    inputs = [
        jax.new_ref(value[...]) if _is_ref(var) else value
        for var, value in zip(jaxpr.all_invars, [*jaxpr.consts, *arguments], strict=True)
    ]
    thunks = {index: functools.partial(substitutes.get, index) for index in substitutes}
    return _evaluate_body(jaxpr, inputs, output_indices, thunks, run_effects)


def _is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _filter_variables(atoms: Sequence[Any]) -> list[core.Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def _evaluate_body(
    jaxpr: core.Jaxpr,
    inputs: Sequence[Any],
    output_indices: Sequence[int],
    substitutes: Substitutes,
    run_effects: bool = False,
) -> list[Any]:
    inputs = [*jaxpr.consts, *inputs][-len(jaxpr.all_invars) :] if jaxpr.all_invars else []
    by_variable = {
        jaxpr.outvars[index]: thunk
        for index, thunk in substitutes.items()
        if isinstance(jaxpr.outvars[index], core.Var)
    }
    _substitute_sources(jaxpr, inputs, by_variable)
    atoms = [jaxpr.outvars[index] for index in output_indices]
    return _evaluate_atoms(jaxpr, inputs, atoms, by_variable, run_effects)


def _evaluate_atoms(
    jaxpr: core.Jaxpr,
    inputs: Sequence[Any],
    atoms: Sequence[Any],
    substitutes: Substitutes,
    run_effects: bool = False,
) -> list[Any]:
    """Runs the equations that `atoms` depend on, directly or through a ref."""
    values = dict(zip(jaxpr.all_invars, inputs, strict=True))

    def read_value(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom.val
        return substitutes[atom]() if atom in substitutes else values[atom]

    required, schedule = {*_filter_variables(atoms), *filter(_is_ref, jaxpr.all_invars)}, []
    for eqn in reversed(jaxpr.eqns):
        indices = [i for i, var in enumerate(eqn.outvars) if var in required]
        indices = [i for i in indices if eqn.outvars[i] not in substitutes]
        accesses_ref = any(_is_ref(atom) and atom in required for atom in eqn.invars)
        if indices or accesses_ref or (run_effects and eqn.effects):
            required.update(_filter_variables(eqn.invars))
            schedule.append((eqn, indices))

    for eqn, indices in reversed(schedule):
        operands = list(map(read_value, eqn.invars))
        nested = {i: substitutes[var] for i, var in enumerate(eqn.outvars) if var in substitutes}
        if nested or (eqn.effects and not run_effects):
            results = _evaluate_nested(jaxpr, eqn, operands, indices, nested)
        else:
            results = _bind_equation(jaxpr, eqn, indices, *operands)
        values.update(zip((eqn.outvars[index] for index in indices), results, strict=True))
    return list(map(read_value, atoms))


def _bind_equation(
    jaxpr: core.Jaxpr, eqn: core.JaxprEqn, output_indices: Sequence[int], *operands: Any
) -> list[Any]:
    pairs = zip(eqn.invars, operands, strict=True)
    values = {atom: value for atom, value in pairs if isinstance(atom, core.Var)}
    outvars = [eqn.outvars[index] for index in output_indices]
    single = jaxpr.replace(constvars=[], invars=list(values), outvars=outvars, eqns=[eqn])
    return jax.core.eval_jaxpr(single, [], *values.values())


def _evaluate_nested(
    jaxpr: core.Jaxpr,
    eqn: core.JaxprEqn,
    operands: list[Any],
    output_indices: list[int],
    substitutes: Substitutes,
) -> list[Any]:
    """Applies `substitutes` inside the body of `eqn`, and skips the body's unneeded effects."""
    name, params = eqn.primitive.name, collect_params(eqn)
    bind = functools.partial(_bind_equation, jaxpr, eqn)
    bodies = list(core.jaxprs_in_params(params))

    def evaluate_body(body: core.Jaxpr, *inputs: Any) -> list[Any]:
        return _evaluate_body(body, inputs, output_indices, substitutes)

    if name == "cond":
        branches = [functools.partial(evaluate_body, body) for body in bodies]
        return jax.lax.switch(operands[0], branches, *operands[1:])
    if len(bodies) != 1:
        return bind(output_indices, *operands)
    if name == "shard_map":
        return _evaluate_shard_map(params, operands, output_indices, substitutes)
    if "length" in params and "reverse" in params:
        outputs = _evaluate_scan(eqn, operands, substitutes)
        return [outputs[index] for index in output_indices]
    is_call = name in ("jit", "eval_jaxpr", "remat2") or "policy" in params
    # Entering a custom derivative discards its rule, so it is done only for a substitution.
    has_custom_rule = name.startswith("custom_") or "_prim" in eqn.params
    if is_call or (substitutes and has_custom_rule):
        return evaluate_body(bodies[0], *operands)
    return bind(output_indices, *operands)


def _evaluate_shard_map(
    params: Mapping[str, Any],
    operands: list[Any],
    output_indices: list[int],
    substitutes: Substitutes,
) -> list[Any]:
    """Passes each substitute as a further input, sharded like the output that it replaces."""

    def evaluate_shard(inputs: list[Any], values: dict[int, Any]) -> list[Any]:
        thunks = {index: functools.partial(values.get, index) for index in values}
        return _evaluate_body(params["jaxpr"], inputs, output_indices, thunks)

    out_specs = params["out_specs"]
    return jax.shard_map(
        evaluate_shard,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), {index: out_specs[index] for index in substitutes}),
        out_specs=[out_specs[index] for index in output_indices],
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(operands, {index: thunk() for index, thunk in substitutes.items()})


def _evaluate_scan(eqn: core.JaxprEqn, operands: list[Any], substitutes: Substitutes) -> list[Any]:
    """Scans over the substitutes of stacked outputs, and of buffers that the carry fills."""
    params = collect_params(eqn)
    body = params["jaxpr"]

    def find_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> list[int]:
        return [i for i, atom in enumerate(outer) if get_shape(atom) == get_shape(inner[i])]

    # The inputs are constants, the carry and slices. The outputs are the carry and slices.
    carry_size = len(find_unstacked(eqn.outvars, body.outvars))
    unstacked = find_unstacked(eqn.invars, body.invars)
    carry_indices = unstacked[len(unstacked) - carry_size :]
    updated = [inner.outvars[0] for inner in body.eqns if inner.primitive.name in _SLICE_UPDATES]
    buffers = {
        index: thunk()
        for index, thunk in substitutes.items()
        if index < carry_size and any(body.outvars[index] is var for var in updated)
    }

    def run_iteration(carry: list[Any], slices: Any) -> tuple[list[Any], list[Any]]:
        inputs = dict(enumerate(operands)) | dict(zip(carry_indices, carry, strict=True))
        values = buffers | slices[1]
        thunks = {index: functools.partial(values.get, index) for index in values}
        inputs = list((inputs | slices[0]).values())
        outputs = _evaluate_body(body, inputs, range(len(body.outvars)), thunks)
        return outputs[:carry_size], outputs[carry_size:]

    stacked_inputs = {i: operand for i, operand in enumerate(operands) if i not in unstacked}
    stacked_outputs = {i: thunk() for i, thunk in substitutes.items() if i >= carry_size}
    carry, outputs = jax.lax.scan(
        run_iteration,
        [operands[index] for index in carry_indices],
        (stacked_inputs, stacked_outputs),
        length=params["length"],
        reverse=params["reverse"],
    )
    return carry + outputs


def _is_rearrangement(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` only moves or casts the entries of floating arrays."""
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if len(eqn.outvars) != 1 or any(map(_is_ref, eqn.invars)):
        return False
    if eqn.primitive.name == "jit":
        equations, _ = find_dependents(eqn.params["jaxpr"], range(len(eqn.invars)))
        return bool(equations) and all(map(_is_rearrangement, equations))
    return (
        eqn.primitive.name in _REARRANGEMENTS
        and all(map(is_floating, avals))
        and sum(aval.size for aval in avals[:-1]) == avals[-1].size
    )


def _substitute_sources(jaxpr: core.Jaxpr, inputs: Sequence[Any], substitutes: Substitutes) -> None:
    """Also substitutes the arrays that a substituted one was assembled from.

    A function often computes its loss from chunks, and returns them stacked or reshaped.
    """

    def invert_equation(eqn: core.JaxprEqn, index: int) -> Any:
        is_update = eqn.primitive.name in _SLICE_UPDATES
        value = substitutes[eqn.outvars[0]]()
        if is_update and index == 0:
            return value
        indices = [i for i, x in enumerate(eqn.invars) if not is_floating(x.aval)]
        atoms = [eqn.invars[i] for i in indices]
        constants = dict(zip(indices, _evaluate_atoms(jaxpr, inputs, atoms, {}), strict=True))
        linear = {i: atom.aval for i, atom in enumerate(eqn.invars) if i not in constants}

        def apply_equation(linear: dict[int, Any]) -> Any:
            operands = linear | constants
            return _bind_equation(jaxpr, eqn, [0], *(operands[i] for i in sorted(operands)))[0]

        return jax.linear_transpose(apply_equation, linear)(value)[0][index]

    for eqn in reversed(jaxpr.eqns):
        if not eqn.outvars or eqn.outvars[0] not in substitutes:
            continue
        if eqn.primitive.name in _SLICE_UPDATES or _is_rearrangement(eqn):
            for index, atom in enumerate(eqn.invars):
                if isinstance(atom, core.Var) and is_floating(atom.aval):
                    thunk = functools.cache(functools.partial(invert_equation, eqn, index))
                    substitutes.setdefault(atom, thunk)
