"""The limit on the sum of the training and replay gradients."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sal_optax as sal
from sal_optax import baselines
from sal_optax.rehearsal.clipping import update_mean_norm

from .linear_models import classification_loss, make_batch, sample_normal

BATCH, PARAMS, GRADIENT = make_batch(0), sample_normal(1, 4, 3), sample_normal(2, 4, 3)


@jax.jit(static_argnums=0)
def get_last_update(factory, strength, gradient_sizes, loss_scale=1.0):
    """Replays one pinned batch, with parameters that move against `GRADIENT`."""
    settings = {"detect": False} if factory is sal.rehearse else {}
    tx = factory(classification_loss, BATCH, 8, share=1.0, strength=strength, **settings)

    def step(state, inputs):
        index, size = inputs
        grads, params = loss_scale * size * GRADIENT, PARAMS - index * GRADIENT
        return tx.update(grads, state, params, batch=BATCH, loss_scale=loss_scale)[::-1]

    state = sal.remember(tx.init(PARAMS), [BATCH], slots=8)
    return jax.lax.scan(step, state, (jnp.arange(2.0), gradient_sizes))[1][-1] / loss_scale


@pytest.mark.parametrize("loss_scale", [1.0, 1024.0])
@pytest.mark.parametrize(("sizes", "expected"), [((4, 1), 4), ((1, 100), 100), ((3, 0), 6)])
def test_sum_is_clipped_and_keeps_its_direction(sizes, expected, loss_scale):
    replay = get_last_update(sal.rehearse, 1e4, np.zeros(2, "f4"), 1.0)
    total = replay + sizes[1] * GRADIENT
    actual = get_last_update(sal.rehearse, 1e4, np.float32(sizes), loss_scale)
    expected = total * expected * np.linalg.norm(GRADIENT) / np.linalg.norm(total)
    chex.assert_trees_all_close(actual, expected, rtol=2e-3)


def test_gradient_without_replay_is_not_clipped():
    actual = get_last_update(sal.rehearse, 0.0, np.float32([1, 1000]), 1.0)
    chex.assert_trees_all_equal(actual, 1000 * GRADIENT)


def test_baselines_are_not_clipped():
    actual = get_last_update(baselines.replay, 1e4, np.ones(2, "f4"), 1.0)
    assert optax.tree.norm(actual) > 100 * np.linalg.norm(GRADIENT)


@pytest.mark.parametrize("norm", [0, np.inf, np.nan])
@pytest.mark.parametrize("mean_norm", [0, 2])
def test_mean_ignores_zero_and_nonfinite_norms(mean_norm, norm):
    assert update_mean_norm(jnp.float32(mean_norm), jnp.float32(norm), jnp.int32(5)) == mean_norm
