"""Stacking vectors changes the compiled program, and not the result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import sal_optax as sal
from sal_optax.outputs import model
from sal_optax.outputs.stacks import Stack

from .problems import REFERENCE, draw_normal

# In sorted order, the matrix lies between the vectors.
PARAMS = {
    "bias": draw_normal(0, 5),
    "kernel": draw_normal(1, 12, 5),
    "scale": draw_normal(2, 5),
    "temperature": np.float32(1),
}


def make_stage():
    def apply_fn(params, inputs):
        logits = (inputs @ params["kernel"]) * params["scale"] + params["bias"]
        return logits / params["temperature"]

    return sal.protect_outputs(apply_fn, REFERENCE[:2], divergence="kl")


def test_stacked_vectors_get_the_same_updates(monkeypatch):
    state, moved = make_stage().init(PARAMS), jax.tree.map(lambda x: 1.5 * x, PARAMS)
    grads = PARAMS | {"bias": 1e-6 * PARAMS["bias"]}  # only this result is clipped
    updates, stacked_state = make_stage().update(grads, state, moved)
    norms = [np.linalg.norm(grads[name]) for name in sorted(grads)]
    np.testing.assert_allclose(stacked_state.gradient_norms, norms, rtol=1e-5)
    np.testing.assert_allclose(jnp.linalg.norm(updates["bias"]), 2 * norms[0], rtol=1e-5)

    def make_single_stacks(factorizations, params):
        return [Stack((name,), x) for name, x in factorizations.items()]

    monkeypatch.setattr(model, "make_stacks", make_single_stacks)
    expected, expected_state = make_stage().update(grads, state, moved)
    chex.assert_trees_all_close(
        (updates, stacked_state.statistics), (expected, expected_state.statistics), rtol=1e-4
    )
