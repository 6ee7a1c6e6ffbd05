"""One forward traversal of jaxprs, for analyses that assign an abstract value to each variable.

The traversal handles calls, branches, loops, `shard_map` and refs. An analysis subclasses
`AbstractInterpreter` and sees only the remaining equations, all of which operate on arrays.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.ref
from jax.extend import core

type Shape = tuple[int, ...]


def get_shape(atom: Any) -> Shape:
    """The shape of a variable or literal, or `()` for a token."""
    return tuple(getattr(atom.aval, "shape", ()))


def trace_jaxpr(function: Callable[..., Any], *args: Any) -> core.Jaxpr:
    """Traces `function` on the types of `args`, as if all of them were in device memory.

    High-level primitives are not lowered, because with `jax_scan3` lowering deletes a scan that
    returns only its carry. `collect_params` exposes their bodies.
    """

    def get_device_type(leaf: Any) -> Any:
        aval = leaf if isinstance(leaf, jax.core.AbstractValue) else jax.typeof(leaf)
        is_offloaded = getattr(aval, "memory_space", None) == jax.memory.Space.Host
        return aval.update(memory_space=jax.memory.Space.Device) if is_offloaded else aval

    return jax.make_jaxpr(function)(*jax.tree.map(get_device_type, args))


class AbstractInterpreter[Value, Record](abc.ABC):
    """Propagates abstract values from the inputs of a jaxpr to its outputs.

    Attributes:
        records: Appended to by the analysis, in program order. A loop body is evaluated until its
            carry reaches a fixed point, and only the records of the last iteration are kept.
        active_loops: The loop equations that enclose the current equation, outermost first.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.active_loops: list[core.JaxprEqn] = []
        self._expansions: dict[int, core.Jaxpr | None] = {}  # by the ID of the equation

    @abc.abstractmethod
    def make_constant(self, atom: Any) -> Value:
        """The value of a literal or of a closed-over variable."""

    @abc.abstractmethod
    def apply_primitive(self, eqn: core.JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        """The outputs of an equation that has no body."""

    @abc.abstractmethod
    def join_values(self, values: Sequence[Value]) -> Value:
        """An upper bound of the values from several branches or iterations."""

    def resize_value(self, value: Value, source: Shape, target: Shape) -> Value:
        """Adapts a value that `scan` slices or stacks, or that `shard_map` splits or joins."""
        return value

    def evaluate_jaxpr(self, jaxpr: core.Jaxpr, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of `jaxpr`, given the values of its inputs."""
        return self._evaluate_body(jaxpr, arguments)[: len(jaxpr.outvars)]

    def evaluate_equation(self, eqn: core.JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        """The outputs of `eqn`, followed by the final contents of its ref operands."""
        if bodies := _find_bodies(eqn):
            branches = [self._enter_body(eqn, body, operands) for body in bodies]
            if len(branches) == 1:
                return branches[0]
            return [self.join_values(values) for values in zip(*branches, strict=True)]
        if id(eqn) not in self._expansions:
            self._expansions[id(eqn)] = _trace_ref_access(eqn) or _expand_high_level(eqn)
        if expansion := self._expansions[id(eqn)]:
            return self.evaluate_jaxpr(expansion, operands)
        unchanged = [operands[index] for index in _find_refs(eqn.invars)]
        return self.apply_primitive(eqn, operands) + unchanged

    def _evaluate_body(self, jaxpr: core.Jaxpr, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of `jaxpr`, followed by the final contents of its ref inputs."""
        environment = dict(zip(jaxpr.invars, arguments, strict=True))

        def read_value(atom: Any) -> Value:
            is_bound = isinstance(atom, core.Var) and atom in environment
            return environment[atom] if is_bound else self.make_constant(atom)

        for eqn in jaxpr.eqns:
            results = self.evaluate_equation(eqn, list(map(read_value, eqn.invars)))
            environment.update(zip(_get_written_atoms(eqn), results, strict=True))
        return list(map(read_value, _get_written_atoms(jaxpr)))

    def _resize_values(
        self, values: Sequence[Value], sources: Sequence[Any], targets: Sequence[Any]
    ) -> list[Value]:
        shapes = zip(map(get_shape, sources), map(get_shape, targets), strict=True)
        return [
            value if source == target else self.resize_value(value, source, target)
            for value, (source, target) in zip(values, shapes, strict=True)
        ]

    def _enter_body(
        self, eqn: core.JaxprEqn, body: core.Jaxpr, operands: Sequence[Value]
    ) -> list[Value]:
        start = len(operands) - len(body.invars)
        inputs, is_loop = eqn.invars[start:], _is_loop(eqn)
        outer_loops = self.active_loops
        self.active_loops = [*outer_loops, eqn] if is_loop else outer_loops
        arguments = self._resize_values(operands[start:], inputs, body.invars)
        if is_loop:
            results = self._iterate_to_fixed_point(eqn, body, arguments)
        else:
            results = self._evaluate_body(body, arguments)
        targets = [*eqn.outvars, *(inputs[index] for index in _find_refs(inputs))]
        results = self._resize_values(results, _get_written_atoms(body), targets)
        self.active_loops = outer_loops
        skipped_refs = [operands[index] for index in _find_refs(eqn.invars[:start])]
        return results[: len(eqn.outvars)] + skipped_refs + results[len(eqn.outvars) :]

    def _iterate_to_fixed_point(
        self, eqn: core.JaxprEqn, body: core.Jaxpr, arguments: list[Value]
    ) -> list[Value]:
        def count_unstacked(inner: Sequence[Any], outer: Sequence[Any]) -> int:
            pairs = zip(inner, outer[len(outer) - len(inner) :], strict=True)
            return sum(get_shape(first) == get_shape(second) for first, second in pairs)

        # The inputs are constants, the carry and slices. The outputs are the carry and slices.
        carry_size = count_unstacked(body.outvars, eqn.outvars)
        carry_end = count_unstacked(body.invars, eqn.invars)
        input_indices = dict(enumerate(range(carry_end - carry_size, carry_end)))
        input_indices |= dict(enumerate(_find_refs(body.invars), len(body.outvars)))
        while True:
            outer_records, self.records = self.records, []
            results = self._evaluate_body(body, arguments)
            body_records, self.records = self.records, outer_records
            previous = list(arguments)
            for output, index in input_indices.items():
                results[output] = self.join_values([arguments[index], results[output]])
                arguments[index] = results[output]
            if arguments == previous:
                self.records += body_records
                return results


def _find_refs(atoms: Sequence[Any]) -> list[int]:
    return [index for index, atom in enumerate(atoms) if isinstance(atom.aval, jax.ref.AbstractRef)]


def _get_written_atoms(node: core.Jaxpr | core.JaxprEqn) -> list[Any]:
    return [*node.outvars, *(node.invars[index] for index in _find_refs(node.invars))]


def collect_params(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The parameters of `eqn`, including those of a high-level primitive that it wraps.

    With JAX's upgrade flags, `checkpoint`, `scan` and custom derivatives are such primitives.
    """
    params = dict(eqn.params)
    for value in eqn.params.values():
        params |= value.params if hasattr(value, "expand") else {}
    return {
        name: value.jaxpr if isinstance(value, jax.stages.Traced) else value
        for name, value in params.items()
    }


def _is_loop(eqn: core.JaxprEqn) -> bool:
    params = collect_params(eqn)
    return "body_jaxpr" in params or params.keys() >= {"jaxpr", "length"}


def _find_bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The nested jaxprs that map the last operands of `eqn` to its outputs.

    Outside loops this is decided by signature, so any call primitive is recognized. One leading
    operand may be left over, as the branch index of `cond` is.
    """
    params = collect_params(eqn)
    if _is_loop(eqn):
        return [params.get("body_jaxpr") or params["jaxpr"]]

    def get_ranks(atoms: Sequence[Any]) -> list[int]:
        return [len(get_shape(atom)) for atom in atoms]

    signatures = get_ranks(eqn.invars), get_ranks(eqn.invars[1:])
    return [
        body
        for body in core.jaxprs_in_params(params)
        if get_ranks(body.invars) in signatures
        and get_ranks(body.outvars) == get_ranks(eqn.outvars)
    ]


def _expand_high_level(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """The implementation of a high-level primitive on arrays, such as `checkpoint_name`."""
    types = [atom.aval for atom in eqn.invars]
    if not eqn.primitive.is_high(*types, **eqn.params):
        return None
    if not all(isinstance(x.aval, jax.core.ShapedArray) for x in (*eqn.invars, *eqn.outvars)):
        return None
    return trace_jaxpr(functools.partial(eqn.primitive.to_lojax, **eqn.params), *types)


def _trace_ref_access(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """A read or write of a ref as a function of arrays that also returns the new contents."""
    if _find_refs(eqn.invars) != [0] or "tree" not in eqn.params:
        return None
    treedef = eqn.params["tree"]
    value_count = len(eqn.invars) - 1 - treedef.num_leaves
    transforms = treedef.unflatten([0] * treedef.num_leaves)
    if len(transforms) > 1 or not all(hasattr(each, "indices") for each in transforms):
        return None

    def convert_index(index: Any) -> Any:
        if not hasattr(index, "stride"):
            return index
        start = index.start if isinstance(index.start, int) else 0  # only the size matters
        return slice(start, start + index.size * index.stride, index.stride)

    def access_array(array: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        indexers = treedef.unflatten(operands[value_count:])
        index = tuple(convert_index(each) for indexer in indexers for each in indexer.indices)
        if not value_count:
            return [array[index], array]
        value = operands[0]
        if not eqn.outvars:
            return [array.at[index].add(value)]
        return [array[index], value if value.shape == array.shape else array.at[index].set(value)]

    avals: list[Any] = [atom.aval for atom in eqn.invars]
    types = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
    return trace_jaxpr(access_array, *types)


class _DependencyAnalysis(AbstractInterpreter[bool, core.JaxprEqn]):
    """Marks the variables that depend on selected inputs, and records their equations."""

    def make_constant(self, atom: Any) -> bool:
        return False

    def apply_primitive(self, eqn: core.JaxprEqn, operands: Sequence[bool]) -> list[bool]:
        self.records += [eqn] * any(operands)
        return [any(operands)] * len(eqn.outvars)

    def join_values(self, values: Sequence[bool]) -> bool:
        return any(values)

    def evaluate_equation(self, eqn: core.JaxprEqn, operands: Sequence[bool]) -> list[bool]:
        results = super().evaluate_equation(eqn, operands)
        has_control_dependency = eqn.primitive.name in ("cond", "while") and any(operands)
        return [result or has_control_dependency for result in results]


def find_dependents(
    jaxpr: core.Jaxpr, input_indices: Sequence[int]
) -> tuple[list[core.JaxprEqn], list[bool]]:
    """The equations at any depth that depend on the given inputs, and which outputs do."""
    analysis = _DependencyAnalysis()
    arguments = [index in input_indices for index in range(len(jaxpr.invars))]
    outputs = analysis.evaluate_jaxpr(jaxpr, arguments)
    return analysis.records, outputs
