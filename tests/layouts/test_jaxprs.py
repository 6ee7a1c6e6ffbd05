"""The jaxpr traversal propagates values through control flow and refs, with any upgrade flags."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from sal_optax._core.jaxprs import AbstractInterpreter, trace_jaxpr


class InputNames(AbstractInterpreter):
    """Computes the names of the inputs that each variable depends on."""

    def make_constant(self, atom):
        return frozenset()

    def apply_primitive(self, eqn, operands):
        self.records.append(eqn.primitive.name)
        return [self.join_values(operands)] * len(eqn.outvars)

    def join_values(self, values):
        return frozenset().union(*values)


def rotate_in_scan(a, b, c):
    def body(carry, _):
        return (jnp.sin(carry[1]), carry[2] * 2, carry[2] * 3), carry[1] + 1

    carry, stacked = lax.scan(body, (a, b, c), length=3)
    return *carry, stacked


def overwrite_ref(a, b, c):
    ref = jax.new_ref(a)
    before = ref[...]
    jax.jit(lambda ref, b: ref.__setitem__(..., jnp.sin(b)))(ref, b)
    overwritten = ref[...]
    ref[0] = c[0]
    updated = ref[1:]
    jax.ref.addupdate(ref, ..., a)
    return before, overwritten, updated, jax.freeze(ref)


def select_branch(a, b, c):
    return lax.cond(True, lambda: (jnp.sin(a), c * 2), lambda: (b, c * 3))


def call_nested(a, b, c):
    return jax.checkpoint(lambda a, b, c: (jax.nn.relu(b), jax.jit(jnp.sin)(a) + c))(a, b, c)


@pytest.mark.usefixtures("upgrade_flags")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (rotate_in_scan, ["abc", "bc", "c", "bc"]),
        (overwrite_ref, ["a", "b", "bc", "abc"]),
        (select_branch, ["ab", "c"]),
        (call_nested, ["b", "ac"]),
    ],
)
def test_outputs_depend_on_expected_inputs(function, expected):
    analysis = InputNames()
    jaxpr = trace_jaxpr(function, *[jax.ShapeDtypeStruct((4,), jnp.float32)] * 3)
    outputs = analysis.evaluate_jaxpr(jaxpr, list(map(frozenset, "abc")))
    assert ["".join(sorted(names)) for names in outputs] == expected
    assert analysis.records.count("sin") == 1
