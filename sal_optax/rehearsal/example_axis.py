"""Finds which entries of an output belong to which example.

The loss is traced with a batch size that has a prime factor found in no other dimension. That
factor marks the example axis of every array, whose order is then tracked from the batch onwards.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
from jax.extend import core

from sal_optax._core.jaxprs import AbstractInterpreter, Shape, find_dependents, get_shape


class ExampleLayout(NamedTuple):
    """An array that reshapes to `(outer_size, batch size, -1)`.

    `outer_size` is 1 for batch-major arrays, 2 for the concatenation of two of them, and the
    sequence length for time-major arrays.
    """

    outer_size: int
    example_shape: Shape

    def split_examples(self, array: jax.Array) -> jax.Array:
        """Returns the entries with one row per example."""
        if self.outer_size > 1:
            inner_size = math.prod(self.example_shape) // self.outer_size
            array = array.reshape(self.outer_size, -1, inner_size).swapaxes(0, 1)
        return array.reshape(-1, *self.example_shape)

    def merge_examples(self, rows: jax.Array, shape: Shape) -> jax.Array:
        """The inverse of `split_examples`, for an array of the given `shape`."""
        if self.outer_size > 1:
            rows = rows.reshape(len(rows), self.outer_size, -1).swapaxes(0, 1)
        return rows.reshape(shape)


class _Order(enum.Enum):
    UNKNOWN = enum.auto()
    PERMUTED = enum.auto()


# The number of consecutive rows per example on the example axis, or `None` without information.
type _Stride = Fraction | _Order | None


def choose_marker_prime(jaxpr: core.Jaxpr) -> int:
    """Returns the smallest odd prime that divides no dimension in `jaxpr`."""
    equations, _ = find_dependents(jaxpr, range(len(jaxpr.invars)))
    atoms = (atom for eqn in equations for atom in (*eqn.invars, *eqn.outvars))
    sizes = {size for atom in (*atoms, *jaxpr.invars) for size in get_shape(atom) if size}
    odd_numbers = itertools.count(3, 2)
    primes = (n for n in odd_numbers if all(n % divisor for divisor in range(3, n, 2)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def find_example_layouts(
    jaxpr: core.Jaxpr, is_batch_input: Sequence[bool], batch_size: int, prime: int
) -> list[ExampleLayout | None]:
    """Returns the layout of each output, or `None` where it cannot be established.

    Args:
        jaxpr: A function traced with `batch_size` examples.
        is_batch_input: Which of its inputs are arrays of the batch.
        batch_size: A multiple of `prime`.
        prime: The result of `choose_marker_prime`.
    """
    analysis = _StrideAnalysis(batch_size, prime)
    strides = analysis.evaluate_jaxpr(jaxpr, [Fraction(1) if x else None for x in is_batch_input])
    return list(map(analysis.make_layout, map(get_shape, jaxpr.outvars), strides, strict=True))


class _StrideAnalysis(AbstractInterpreter[_Stride, None]):
    def __init__(self, batch_size: int, prime: int) -> None:
        super().__init__()
        self._batch_size, self._prime = batch_size, prime

    def make_layout(self, shape: Shape, stride: _Stride) -> ExampleLayout | None:
        axis = self._find_axis(shape)
        if axis is None or stride is _Order.PERMUTED or shape[axis] % self._batch_size:
            return None
        row_count = shape[axis] // self._batch_size
        if not isinstance(stride, Fraction):
            stride = Fraction(1) if row_count == 1 else None  # as `loss_fn` is documented to
        if stride is None or stride.denominator != 1 or row_count % stride:
            return None
        rows = (row_count,) if row_count > 1 else ()
        outer_size = math.prod(shape[:axis]) * row_count // int(stride)
        return ExampleLayout(outer_size, (*shape[:axis], *rows, *shape[axis + 1 :]))

    def _find_axis(self, shape: Shape) -> int | None:
        axes = [axis for axis, size in enumerate(shape) if size and size % self._prime == 0]
        return axes[0] if len(axes) == 1 else None

    def _get_length(self, shape: Shape) -> int | None:
        axis = self._find_axis(shape)
        return None if axis is None else shape[axis]

    def make_constant(self, atom: Any) -> _Stride:
        return None

    def join_values(self, values: Sequence[_Stride]) -> _Stride:
        distinct = set(values) - {None}
        return _Order.UNKNOWN if len(distinct) > 1 else next(iter(distinct), None)

    def resize_value(self, value: _Stride, source: Shape, target: Shape) -> _Stride:
        """Shards that each hold several blocks of examples do not join into such blocks."""
        before, after = self._get_length(source), self._get_length(target)
        if isinstance(value, Fraction) and before and after and before < after:
            return value if after == value * self._batch_size else _Order.UNKNOWN
        return value

    def apply_primitive(self, eqn: core.JaxprEqn, operands: Sequence[_Stride]) -> list[_Stride]:
        return [self._compute_stride(eqn, operands, get_shape(var)) for var in eqn.outvars]

    def _compute_stride(
        self, eqn: core.JaxprEqn, operands: Sequence[_Stride], shape: Shape
    ) -> _Stride:
        name, axis = eqn.primitive.name, self._find_axis(shape)
        if axis is None:
            return None
        length, shapes = shape[axis], list(map(get_shape, eqn.invars))
        lengths = list(map(self._get_length, shapes))
        unknown = Fraction(1) if length == self._batch_size else _Order.UNKNOWN
        if name == "rev" and axis in eqn.params["dimensions"]:
            return unknown if operands[0] is _Order.PERMUTED else _Order.PERMUTED
        # Sorting a permutation, or scattering by it, inverts it, as in a mixture of experts.
        if name == "sort" and axis == eqn.params["dimension"]:
            return unknown if operands[0] is _Order.PERMUTED else _Order.PERMUTED
        if name.startswith(("gather", "scatter")) and operands[1] is _Order.PERMUTED:
            return _Order.PERMUTED if name == "gather" else unknown
        if name == "reshape" and (source_axis := self._find_axis(shapes[0])) is not None:
            is_in_order = operands[0] is None and lengths[0] == self._batch_size
            stride = Fraction(1) if is_in_order else operands[0]
            if not isinstance(stride, Fraction):
                return stride
            return stride * math.prod(shapes[0][source_axis + 1 :]) / math.prod(shape[axis + 1 :])
        if name in ("concatenate", "tile", "split", "slice"):
            stride = self.join_values(operands)
            if not isinstance(stride, Fraction) or lengths[0] == length:
                return stride
            is_strided = name == "slice" and (eqn.params["strides"] or [1] * len(shape))[axis] > 1
            return unknown if is_strided or length == self._batch_size else stride
        # Any other operation combines arrays in the same order, so one known order suffices.
        strides = [x for x, other in zip(operands, lengths, strict=True) if other == length]
        return self.join_values([x for x in strides if isinstance(x, Fraction)] or strides)
