"""Loss scaling, quantized parameters, ref variables, offloading and Optax wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sal_optax as sal
from sal_optax import baselines

from .linear_models import classification_loss, cross_entropy, make_batch, sample_normal

pytestmark = pytest.mark.slow

BATCH, PARAMS = make_batch(0), sample_normal(0, 4, 3)
TX = sal.rehearse(classification_loss, BATCH, 12, detect=False)


@jax.jit
def train_with_scales(scales, noise=0.0, **extra_args):
    """Returns the parameters after SGD steps on scaled gradients, and the reported scales."""

    def train_step(carry, scale):
        params, state = carry
        grads = jax.grad(classification_loss, has_aux=True)(params, BATCH)[0] + noise
        updates, state = TX.update(scale * grads, state, params, batch=BATCH, **extra_args)
        return (params - updates / scale, state), sal.report(state)["rehearse/loss_scale"]

    (params, _), reported = jax.lax.scan(train_step, (PARAMS, TX.init(PARAMS)), scales)
    return params, reported


def make_scales(first, second=None):
    return np.repeat(np.float32([first, second or first]), [64, 6])


@pytest.mark.parametrize("scales", [make_scales(2**15), make_scales(4, 1000), make_scales(8, 1)])
def test_replay_adopts_the_loss_scale(scales):
    params, reported = train_with_scales(scales, 0 * PARAMS)
    np.testing.assert_allclose(reported, scales, rtol=1e-5)
    np.testing.assert_allclose(params, train_with_scales(make_scales(1), 0 * PARAMS)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("scale", "noise", "expected"),
    [(0.1, 0.0, 1), (1, 100.0, 1), (3, 0.1, 1), (2**15, 0.1, 2**15)],
    ids=["clipped", "unrelated", "accumulated", "scaled_and_noisy"],
)
def test_only_clear_evidence_changes_the_loss_scale(scale, noise, expected):
    _, reported = train_with_scales(make_scales(scale), noise * sample_normal(5, 4, 3))
    np.testing.assert_allclose(reported, expected, rtol=0.3)


def test_given_loss_scale_is_used_as_is():
    _, reported = train_with_scales(make_scales(1), loss_scale=512.0)
    assert set(reported.tolist()) == {512}
    with pytest.raises(ValueError, match="`loss_scale`"):
        TX.update(PARAMS, TX.init(PARAMS), PARAMS, batch=BATCH, loss_scale=-1.0)


def test_integer_parameters_pass_through():
    def loss_fn(params, batch):
        return classification_loss(params["base"] / 30 + params["adapter"], batch)

    params = {"base": np.int8(30 * sample_normal(1, 4, 3)), "adapter": PARAMS}
    tx = baselines.replay(loss_fn, BATCH, 8, share=1.0)

    @jax.jit
    def compute_updates(params):
        grads, _ = jax.grad(loss_fn, has_aux=True, allow_int=True)(params, BATCH)
        return grads, tx.update(grads, tx.init(params), params, batch=BATCH)[0]

    grads, updates = compute_updates(params)
    assert updates["base"].dtype == jax.dtypes.float0
    np.testing.assert_allclose(updates["adapter"], 2 * grads["adapter"], atol=1e-6)


def test_nnx_ref_variables_train_like_array_variables():
    def train_one_step(use_refs):
        with nnx.var_defaults(ref=use_refs):
            model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

            def loss_fn(params, batch):
                logits = nnx.merge(nnx.graphdef(model), params)(batch["x"])
                return cross_entropy(logits, batch["y"]).mean(), logits

            tx = optax.chain(baselines.replay(loss_fn, BATCH, 8, share=1.0), optax.sgd(1.0))
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            optimizer.opt_state = sal.remember(optimizer.opt_state, [make_batch(1)])
            grads = jax.tree.map(lambda x: jnp.zeros(x.shape), nnx.state(model))
            optimizer.update(model, grads, batch=BATCH)
            assert sal.report(optimizer)["replay/remembered"] == 4
            optimizer.opt_state = sal.forget_examples(optimizer.opt_state)
            assert sal.report(optimizer)["replay/stored"] == 0
        return model.kernel[...]

    chex.assert_trees_all_close(train_one_step(True), train_one_step(False))


def test_editing_an_offloaded_state_leaves_it_in_host_memory():
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    remembered = sal.remember(jax.device_put(TX.init(PARAMS), host), [BATCH])
    emptied = sal.forget_examples(remembered)
    assert [sal.report(state)["rehearse/stored"] for state in (remembered, emptied)] == [6, 0]
    leaves = jax.tree.leaves((remembered, emptied))
    assert {leaf.sharding.memory_kind for leaf in leaves} == {"pinned_host"}


def test_wrapper_that_changes_the_parameters_raises_with_advice():
    tx = sal.rehearse(lambda params, batch: classification_loss(params["w"], batch), BATCH)
    for wrapped in (optax.flatten(tx), optax.masked(tx, {"w": False, "other": True})):
        with pytest.raises((TypeError, IndexError), match="put it before a wrapper"):
            wrapped.init({"w": PARAMS, "other": PARAMS})
