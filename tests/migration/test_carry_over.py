"""Growth, other settings and other optimizers."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import sal_optax as sal
from sal_optax import baselines

from .release_0_2_1 import make_params, make_random_tree, make_step

SHAPES = {
    "conv": {"kernel": (3, 3, 2, 4)},
    "embed": {"embedding": (7, 6)},
    "first": {"kernel": (6, 6)},
    "layers": {"dense": {"bias": (2, 6), "kernel": (2, 6, 6)}},
    "second": {"kernel": (6, 6)},
}
GROWN = SHAPES | {
    "conv": {"kernel": (3, 3, 3, 5)},
    "embed": {"embedding": (9, 6)},
    "layers": {"dense": {"bias": (3, 6), "kernel": (3, 6, 6)}},
    "third": {"kernel": (6, 6)},
}
PARAMS = make_params(SHAPES)


def make_optimizer(**settings):
    return optax.chain(sal.protect(**{"rank": 18} | settings), optax.adam(0.01))


TX = make_optimizer()
get_step = functools.cache(make_step)


def train_two_tasks(tx, params=PARAMS):
    """Returns the state in the middle of the second task."""
    step, state = get_step(tx), tx.init(params)
    for index in range(9):
        grads = jax.tree.unflatten(
            jax.tree.structure(params), jax.tree.leaves(make_random_tree(index, SHAPES))
        )
        state = sal.consolidate(state) if index == 5 else state
        params, state = step(params, state, grads)
    return state


@functools.cache
def get_old_state():
    return train_two_tasks(TX)


def slice_like(tree, template):
    return jax.tree.map(lambda small, x: x[tuple(map(slice, small.shape))], template, tree)


def get_covariance(state, name):
    """Returns H as a matrix."""
    directions = np.asarray(optax.tree.get(state, "input_factor")[name])
    factor = directions.reshape(-1, directions.shape[-1])
    return factor @ factor.T


def restore_from_msgpack(state, directory):
    return serialization.msgpack_restore(serialization.to_bytes(state))


def restore_from_orbax(state, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "saved", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "saved")


@pytest.mark.parametrize(
    "stored", [lambda state, directory: state, restore_from_msgpack, restore_from_orbax]
)
def test_unchanged_run_continues_identically(stored, tmp_path):
    step, carried = get_step(TX), sal.carry_over(TX, PARAMS, stored(get_old_state(), tmp_path))
    chex.assert_trees_all_close(
        dict(sal.report(carried)), dict(sal.report(get_old_state())), atol=1e-5
    )
    expected, cache_size = (
        step(PARAMS, sal.consolidate(get_old_state()), PARAMS),
        step._cache_size(),
    )
    after = step(PARAMS, sal.consolidate(carried), PARAMS), expected
    # The chain order is measured again, since the chain may have changed.
    chex.assert_trees_all_close(*(optax.tree.set(x, chain_order=0) for x in after), atol=1e-5)
    assert step._cache_size() == cache_size


def test_grown_model_keeps_old_entries_and_leaves_new_inputs_unconstrained():
    params = make_params(GROWN)
    state = sal.carry_over(TX, params, get_old_state())
    for field in ("anchor", "mu", "nu"):
        before, after = optax.tree.get(get_old_state(), field), dict(optax.tree.get(state, field))
        np.testing.assert_array_equal(after.pop("third")["kernel"] != 0, field == "anchor")
        chex.assert_trees_all_equal(slice_like(after, before), before)
    assert optax.tree.get(state, "count") == 9

    grads = make_random_tree(50, GROWN)
    updates, _ = sal.protect(rank=18).update(grads, state[0], params)
    is_changed = jax.tree.map(
        lambda update, grad: ~np.isclose(update, grad, atol=1e-5), updates, grads
    )
    assert not is_changed["third"]["kernel"].any()
    assert is_changed["embed"]["embedding"].any(1).tolist() == [True] * 7 + [False] * 2
    assert is_changed["layers"]["dense"]["kernel"].any((1, 2)).tolist() == [True, True, False]
    assert is_changed["conv"]["kernel"].any((0, 1, 3)).tolist() == [True, True, False]
    assert is_changed["conv"]["kernel"][..., 4].any()  # New outputs are constrained on old inputs.


def test_current_task_survives_growth_and_a_new_rank():
    def consolidate_migrated(tx, params):
        state = sal.consolidate(sal.carry_over(tx, params, get_old_state()))
        return get_covariance(get_step(tx)(params, state, params)[1], "conv/kernel")

    expected = consolidate_migrated(TX, PARAMS)
    grown = consolidate_migrated(make_optimizer(rank=27), make_params(GROWN)).reshape(9, 3, 9, 3)
    assert not grown[:, 2].any()
    # A task's term in H has a mean of 1 over the rows, however many there are.
    earlier = 0.975 * get_covariance(get_old_state(), "conv/kernel")
    task = grown[:, :2, :, :2].reshape(18, 18) - earlier
    np.testing.assert_allclose(task * 18 / 27, expected - earlier, atol=0.02)


def test_lower_rank_keeps_the_leading_directions():
    values = np.linalg.eigvalsh(get_covariance(get_old_state(), "first/kernel"))
    kept = np.linalg.eigvalsh(
        get_covariance(
            sal.carry_over(make_optimizer(rank=2), PARAMS, get_old_state()), "first/kernel"
        )
    )
    np.testing.assert_allclose(kept, [0, 0, 0, 0, *values[-2:]], atol=1e-4)


def test_changed_mask_and_anchor_dtype():
    def make_mask(name):
        return {key: key == name for key in SHAPES}

    before, tx = (
        train_two_tasks(make_optimizer(mask=make_mask("first"))),
        make_optimizer(mask=make_mask("second")),
    )
    with pytest.raises(ValueError, match=r"`first/kernel`.*carry_over"):
        restored = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(before))
        tx.update(PARAMS, restored, PARAMS)
    assert sal.report(sal.carry_over(tx, PARAMS, before))["protect/capacity"] == 1

    tx = make_optimizer(anchor_dtype="bfloat16")
    with pytest.raises(ValueError, match=r"`anchor_dtype`.*carry_over"):
        restored = serialization.from_bytes(
            tx.init(PARAMS), serialization.to_bytes(get_old_state())
        )
        jax.eval_shape(tx.update, PARAMS, restored, PARAMS)
    anchors = [
        optax.tree.get(x, "anchor")
        for x in (sal.carry_over(tx, PARAMS, get_old_state()), get_old_state())
    ]
    chex.assert_trees_all_equal(anchors[0], optax.tree.cast(anchors[1], jnp.bfloat16))


def test_swapped_axes_of_a_square_matrix_raise():
    tx = make_optimizer(
        dimension_numbers={"first/kernel": optax.contrib.MuonDimensionNumbers(1, 0)}
    )
    with pytest.raises(ValueError, match=r"`first/kernel`.*`dimension_numbers`"):
        jax.eval_shape(tx.update, PARAMS, get_old_state(), PARAMS)
    with pytest.raises(ValueError, match=r"`first/kernel`.*`dimension_numbers`"):
        sal.carry_over(tx, PARAMS, get_old_state())


@pytest.mark.parametrize(
    ("shapes", "name"),
    [
        (SHAPES | {"first": {"kernel": (6, 5)}}, "first/kernel"),
        ({key: shape for key, shape in SHAPES.items() if key != "embed"}, "embed/embedding"),
    ],
    ids=["shrunk", "removed"],
)
def test_shrunk_or_removed_parameter_raises_unless_dropped(shapes, name):
    with pytest.raises(ValueError, match=f"`{name}`.*dropped="):
        sal.carry_over(TX, make_params(shapes), get_old_state())
    report = sal.report(sal.carry_over(TX, make_params(shapes), get_old_state(), dropped=[name]))
    assert report.get(f"protect/{name}/capacity", 1) == 1
    assert report["protect/second/kernel/capacity"] < 1


@pytest.mark.parametrize(
    ("tx", "get_old", "message"),
    [
        (optax.adam(0.01), get_old_state, "has no protect"),
        (TX, lambda: PARAMS, "no state that `tx` can continue"),
        (TX, lambda: jax.tree.map(lambda x: x[None], get_old_state()), "pmap"),
        (TX, lambda: optax.tree.set(get_old_state(), format_version=np.int32(4)), "Upgrade"),
    ],
)
def test_unusable_old_state_raises(tx, get_old, message):
    with pytest.raises(ValueError, match=message):
        sal.carry_over(tx, PARAMS, get_old())


def test_adding_protect_and_changing_the_optimizer():
    adam = optax.inject_hyperparams(optax.adam)(0.5)
    _, before = adam.update(PARAMS, adam.init(PARAMS))
    tx = optax.chain(sal.protect(), optax.inject_hyperparams(optax.adamw)(0.25))
    state = sal.carry_over(tx, PARAMS, before)
    chex.assert_trees_all_equal(state[1].inner_state[0], before.inner_state[0])
    assert (state[1].count, state[1].hyperparams["learning_rate"]) == (1, 0.25)

    state = sal.carry_over(
        optax.chain(sal.protect(rank=18), optax.lion(0.01)), PARAMS, get_old_state()
    )
    np.testing.assert_array_equal(
        get_covariance(state, "first/kernel"), get_covariance(get_old_state(), "first/kernel")
    )
    assert optax.tree.get(state, "count") == 0


def test_migration_into_partition_and_multi_steps():
    labels = {key: "a" if key < "g" else "b" for key in SHAPES}
    tx = optax.MultiSteps(optax.partition({"a": TX, "b": TX}, labels), 2)
    parts = sal.carry_over(tx, PARAMS, get_old_state()).inner_opt_state.inner_states
    for key, label in labels.items():
        for field in ("anchor", "nu"):
            pair = (optax.tree.get(state, field)[key] for state in (parts[label], get_old_state()))
            chex.assert_trees_all_equal(*pair)


def test_baseline_grows_and_stage_restarts_on_a_larger_model():
    tx = optax.chain(baselines.online_ewc(), sal.soft_protect(), optax.sgd(0.01))
    before = train_two_tasks(tx)
    chex.assert_trees_all_equal(
        sal.carry_over(tx, PARAMS, restore_from_msgpack(before, None)), before
    )
    state = sal.carry_over(tx, make_params(GROWN), before)
    chex.assert_trees_all_equal(state[0].importance["first"], before[0].importance["first"])
    chex.assert_trees_all_equal(state[1], tx.init(make_params(GROWN))[1])


def test_nnx_optimizer_from_an_orbax_checkpoint(tmp_path):
    def make_model(classes):
        model = nnx.Linear(3, classes, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    tx = TX
    model, optimizer = make_model(2)
    optimizer.opt_state = sal.calibrate(
        tx, optimizer.opt_state, nnx.state(model), [nnx.state(model)]
    )
    capacity = float(sal.report(optimizer)["protect/kernel/capacity"])
    stored = restore_from_orbax(nnx.state(optimizer), tmp_path)
    model, optimizer = make_model(4)
    optimizer.opt_state = sal.carry_over(optimizer, nnx.state(model, nnx.Param), stored)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    assert sal.report(optimizer)["protect/consolidations"] == 1
    assert sal.report(optimizer)["protect/kernel/capacity"] == pytest.approx(capacity, abs=0.01)
    assert sal.report(optimizer)["protect/regime_steps"] == 1


def test_equinox_head_grows():
    def make_model(classes):
        return eqx.filter(eqx.nn.MLP(3, classes, 4, 1, key=jax.random.key(0)), eqx.is_array)

    before = sal.calibrate(TX, TX.init(make_model(2)), make_model(2), [make_model(2)])
    state = sal.carry_over(TX, make_model(5), before)
    np.testing.assert_array_equal(*(get_covariance(x, "layers/1/weight") for x in (state, before)))


SAVE_ON_TWO_DEVICES = """
import sys, jax, orbax.checkpoint as ocp
from flax import serialization
state = serialization.msgpack_restore(sys.stdin.buffer.read())
mesh = jax.make_mesh((2,), ("data",))
def shard_array(x):
    spec = jax.P("data") if x.ndim and len(x) % 2 == 0 else jax.P()
    return jax.device_put(x, jax.NamedSharding(mesh, spec))
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(sys.argv[1], jax.tree.map(shard_array, state))
"""


@pytest.mark.slow
def test_manual_restores_without_a_template_on_fewer_devices(tmp_path):
    subprocess.run(
        [sys.executable, "-c", SAVE_ON_TWO_DEVICES, tmp_path / "saved"],
        input=serialization.to_bytes(get_old_state()),
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        check=True,
    )
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text(encoding="utf-8")
    namespace = {"jax": jax, "np": np, "ocp": ocp}
    exec(re.search(r"def restore_without_template.*?(?=```)", page, re.DOTALL)[0], namespace)
    restored = namespace["restore_without_template"](tmp_path / "saved")
    chex.assert_trees_all_equal(
        sal.carry_over(TX, PARAMS, restored), sal.carry_over(TX, PARAMS, get_old_state())
    )
