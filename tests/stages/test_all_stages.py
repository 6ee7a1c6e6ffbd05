"""Properties shared by all stages."""

import operator

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sal_optax as sal

STAGES = [
    sal.stability_score,
    sal.soft_protect,
    sal.continuity_tax,
    sal.strain_bonus,
    sal.protective_strain,
    sal.s_controlled_lr,
]


def chain_all_stages():
    return optax.chain(*(stage() for stage in STAGES))


@pytest.mark.parametrize("stage", STAGES)
def test_nonfinite_step_propagates_and_preserves_state(trajectory, stage):
    tx = stage()
    update = jax.jit(tx.update)
    state = jax.jit(tx.init)(jax.tree.map(lambda x: x[0], trajectory[1]))
    for index in range(60):
        grads, params = jax.tree.map(operator.itemgetter(index), trajectory)
        _, state = update(grads, state, params, value=1.0)
    for nonfinite in (np.nan, np.inf):
        nonfinite_grads = grads | {"a": grads["a"] * nonfinite}
        updates, new_state = update(nonfinite_grads, state, params, value=1.0)
        chex.assert_trees_all_equal(new_state, state)
        assert not np.isfinite(updates["a"]).any()
        chex.assert_trees_all_equal(update(grads, state, params, value=nonfinite)[1], state)
    assert int(update(grads, state, params, value=1.0)[1].steps_seen) == 61


def test_vmap_matches_separate_runs(trajectory):
    tx = optax.chain(optax.adam(0.01), chain_all_stages())

    def train(grads):
        def step(carry, gradient):
            updates, state = tx.update(gradient, carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (grads[0], tx.init(grads[0])), grads)[0][0]

    runs = trajectory[0]["b"].reshape(2, 30, 17)
    chex.assert_trees_all_close(
        jax.jit(jax.vmap(train))(runs)[1], jax.jit(train)(runs[1]), atol=1e-5
    )


def test_empty_params_give_no_empty_state_arrays():
    tx = chain_all_stages()
    updates, state = jax.eval_shape(lambda: tx.update({}, tx.init({}), {}))
    assert updates == {}
    assert all(leaf.size for leaf in jax.tree.leaves(state))


def test_nnx_report_names_stacked_and_sketched_parameters():
    def compute_report():
        rngs = nnx.Rngs(0)
        norms = [nnx.LayerNorm(4, rngs=rngs) for _ in range(6)]
        model = nnx.Sequential(*norms, nnx.Linear(4, 20_000, rngs=rngs))
        tx = optax.chain(sal.soft_protect(), optax.sgd(0.1))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, nnx.state(model, nnx.Param))
        return sal.report(optimizer)

    report = jax.device_get(jax.jit(compute_report)())
    assert report["soft_protect/layers/5/scale/factor"] == 1
    assert report["soft_protect/layers/6/kernel/factor"] == 1


@pytest.mark.parametrize("stage", STAGES)
def test_state_shape_mismatch_raises(stage):
    with pytest.raises(ValueError, match="another model"):
        jax.eval_shape(lambda: stage().update(jnp.ones(3), stage().init(jnp.ones(1)), jnp.ones(3)))


@pytest.mark.parametrize("stage", [sal.stability_score, sal.soft_protect])
def test_missing_params_raises(stage):
    with pytest.raises(ValueError, match="`params`"):
        jax.eval_shape(lambda: stage().update(jnp.ones(3), stage().init(jnp.ones(3))))


@pytest.mark.parametrize(
    ("stage", "name", "invalid_value"),
    [
        (sal.stability_score, "protected_threshold", 1.1),
        (sal.stability_score, "protected_threshold", 0.2),
        (sal.stability_score, "volatile_threshold", -0.1),
        (sal.stability_score, "history_length", 1),
        (sal.stability_score, "score", "analyzer"),
        (sal.soft_protect, "threshold", 0.95),
        (sal.soft_protect, "threshold", np.nan),
        (sal.soft_protect, "threshold_adaptation", -1),
        (sal.soft_protect, "volatile_threshold", 0.7),
        (sal.soft_protect, "soft_protection", "hard"),
        (sal.continuity_tax, "tax", -1),
        (sal.continuity_tax, "decay", -1),
        (sal.continuity_tax, "signal", "loss"),
        (sal.continuity_tax, "hidden_size", 4),
        (sal.strain_bonus, "bonus", -1),
        (sal.strain_bonus, "tax", np.inf),
        (sal.protective_strain, "preset", "mild"),
        (sal.s_controlled_lr, "rule", "cosine"),
        (sal.s_controlled_lr, "window", 0),
        (sal.s_controlled_lr, "min_rate", 0),
        (sal.s_controlled_lr, "min_rate", 2),
        (sal.s_controlled_lr, "crash_threshold", 0.5),
        (sal.s_controlled_lr, "boost", 0.5),
    ],
)
def test_invalid_setting_raises(stage, name, invalid_value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        stage(**{name: invalid_value})
