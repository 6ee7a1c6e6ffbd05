"""Conditional computation, inside and outside `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sal_optax._core.xla_workarounds import apply_if, apply_if_or_select, broadcast_under_vmap

CONDITIONS = np.array([[True, False, True], [False, False, False]])
VALUES = np.arange(6.0).reshape(2, 3) + 1


def double_if(condition, value):
    return apply_if(condition, lambda x: 2 * x, value)


@pytest.mark.parametrize(
    ("inner", "outer", "condition", "values", "expected"),
    [
        (0, 0, CONDITIONS, VALUES, [[2, 2, 6], [4, 5, 6]]),
        ((None, 0), 0, CONDITIONS[:, 0], VALUES, [[2, 4, 6], [4, 5, 6]]),
        (0, (None, 0), CONDITIONS[0], VALUES, [[2, 2, 6], [8, 5, 12]]),
        ((0, None), (0, None), CONDITIONS, 1.0, [[2, 1, 2], [1, 1, 1]]),
    ],
)
def test_apply_if_changes_only_elements_whose_condition_is_true(
    inner, outer, condition, values, expected
):
    nested = jax.jit(jax.vmap(jax.vmap(double_if, inner), outer))
    np.testing.assert_array_equal(nested(condition, values), expected)


def test_apply_if_keeps_its_branch_under_vmap():
    def add_factor_if(condition, total, matrix):
        return apply_if(condition, lambda x: x + jnp.linalg.cholesky(matrix), total)

    matrices = jnp.ones((3, 8, 8))
    program = (
        jax.jit(jax.vmap(add_factor_if))
        .lower(CONDITIONS[0], matrices, matrices)
        .compile()
        .as_text()
    )
    subcomputations, entry_computation = program.split("\nENTRY")
    assert "cholesky" in subcomputations
    assert "cholesky" not in entry_computation


@pytest.mark.parametrize(("inner", "outer"), [((None, 0), (None, 0)), ((None, 0), (0, 0))])
def test_broadcast_under_vmap_preserves_values(inner, outer):
    constant = VALUES if outer[0] == 0 else VALUES[0]
    repeated = jax.vmap(jax.vmap(broadcast_under_vmap, inner), outer)(constant, np.ones((2, 4)))
    np.testing.assert_array_equal(repeated, np.broadcast_to(constant[..., None, :], (2, 4, 3)))


@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize(("condition", "expected"), [(True, np.nan), (False, 3)])
def test_apply_if_or_select_discards_the_result_if_the_condition_is_false(
    monkeypatch, platform, condition, expected
):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[platform]())
    result = apply_if_or_select(jnp.array(condition), jnp.multiply, jnp.float32(3), jnp.nan)
    np.testing.assert_array_equal(result, expected)
