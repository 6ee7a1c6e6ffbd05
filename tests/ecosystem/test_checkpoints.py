"""Saving, restoring and resuming every transformation."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import sal_optax as sal

from . import catalog
from .catalog import (
    BOUNDARY_INDEX,
    ENTRIES,
    STEP_COUNT,
    init_reference_state,
    make_gradients,
    make_optimizer,
    make_params,
    run_reference,
)

pytestmark = pytest.mark.slow

SAVE_INDEX = 9  # After the boundary, in the middle of the second task.


def round_trip_msgpack(tree, template, directory=None):
    return serialization.from_bytes(template, serialization.to_bytes(tree))


def round_trip_orbax(tree, template, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "checkpoint", template)


def resume_run(name, checkpoint, start_index, **options):
    step, gradients = catalog.make_reference_step(name), make_gradients(make_params())[start_index:]
    return jax.device_get(
        catalog.run_steps(step, *checkpoint, gradients, start_index=start_index, **options)
    )


def load_released_checkpoint(name):
    """Loads `run_reference(name, SAVE_INDEX)` without a batch shift, as a release wrote it."""
    path = Path(__file__).with_name(ENTRIES[name].checkpoint_file)  # Never regenerate these files.
    checkpoint = serialization.msgpack_restore(path.read_bytes())[name]
    return checkpoint["0"], checkpoint["1"]


@pytest.mark.parametrize("round_trip", [round_trip_msgpack, round_trip_orbax])
def test_resumes_bitwise(round_trip, tmp_path):
    """Saves in the middle of a task, and between `consolidate` and the next update."""
    checkpoints, templates = {}, {}
    for name in ENTRIES:
        at_boundary = catalog.mark_boundary(run_reference(name, BOUNDARY_INDEX))
        checkpoints[name] = [run_reference(name, SAVE_INDEX), at_boundary]
        templates[name] = [(make_params(), init_reference_state(name))] * 2
    restored = jax.device_get(round_trip(checkpoints, templates, tmp_path))
    for name, (mid_task, at_boundary) in restored.items():
        chex.assert_trees_all_equal(
            run_reference(name),
            resume_run(name, mid_task, SAVE_INDEX),
            resume_run(name, at_boundary, BOUNDARY_INDEX, boundary_index=None),
        )


def test_protect_format_1_migrates():
    params, stored = load_released_checkpoint("protect")
    state = sal.carry_over(make_optimizer("protect"), params, stored)
    chex.assert_trees_all_equal(optax.tree.get(state, "anchor"), stored["0"]["anchor"])
    directions = optax.tree.get(state, "input_factor")
    for index, name in enumerate(["hidden/kernel", "out/kernel"]):
        expected = stored["0"]["memories"]["1"]["factor"][index]
        np.testing.assert_array_equal(directions[name][:, 0], expected)
    _, state = catalog.make_reference_step("protect")(params, sal.consolidate(state), params)
    assert sal.report(state)["protect/consolidations"] == 2
    assert sal.report(state)["protect/capacity"] < 1


@pytest.mark.parametrize(
    "name", [name for name, entry in ENTRIES.items() if entry.checkpoint_file and name != "protect"]
)
def test_released_checkpoint_resumes(name):
    params, stored = load_released_checkpoint(name)
    template = init_reference_state(name)
    if optax.tree.get(stored, "format_version") == optax.tree.get(template, "format_version"):
        # `from_state_dict` ignores stored fields that the template lacks.
        chex.assert_trees_all_equal_shapes_and_dtypes(stored, serialization.to_state_dict(template))
        state = serialization.from_state_dict(template, stored)
    else:
        state = sal.carry_over(make_optimizer(name), params, stored)
    actual = resume_run(name, (params, state), SAVE_INDEX, shift_index=STEP_COUNT)
    catalog.assert_runs_close(actual, run_reference(name, shift_index=STEP_COUNT))


def test_nnx_optimizer_resumes_bitwise(tmp_path):
    tx = optax.chain(sal.protect(), optax.adam(0.01), sal.soft_protect())
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))

    def create_run():
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    original, restored = create_run(), create_run()
    step(*original)
    original[1].opt_state = sal.consolidate(original[1].opt_state)
    step(*original)
    nnx.update(restored, round_trip_orbax(nnx.state(original), nnx.state(restored), tmp_path))
    for run in (original, restored):
        step(*run)
    chex.assert_trees_all_equal(nnx.state(original), nnx.state(restored))


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.checks_shapes])
def test_checkpoint_of_another_model_raises(name):
    """msgpack does not check shapes."""
    tx = make_optimizer(name)
    params = make_params(catalog.SHAPES | {"out": {"bias": (1,), "kernel": (6, 1)}})
    state = round_trip_msgpack(run_reference(name)[1], jax.eval_shape(tx.init, params))
    with pytest.raises(ValueError, match="another model"):
        jax.eval_shape(catalog.make_eager_step(tx), params, state, params)


def test_checkpoint_of_another_rank_raises():
    tx, params = optax.chain(sal.protect(rank=2), optax.sgd(0.1)), make_params()
    state = round_trip_msgpack(run_reference("protect")[1], jax.eval_shape(tx.init, params))
    with pytest.raises(ValueError, match="another `rank`"):
        jax.eval_shape(catalog.make_eager_step(tx), params, state, params)


def test_newer_format_version_raises(name):
    _, state = run_reference(name)
    state = optax.tree.set(state, format_version=optax.tree.get(state, "format_version") + 1)
    with pytest.raises(ValueError, match="format_version"):
        sal.report(state)


def test_protect_joins_run_with_adam_state():
    adam, protect = optax.adam(0.01), catalog.make_transformation("protect")
    params, gradients = jax.tree.map(jnp.array, make_params()), make_gradients(make_params())
    step = catalog.make_step(adam)
    params, adam_state = catalog.run_steps(step, params, adam.init(params), gradients)
    tx = optax.chain(protect, adam)
    state = sal.calibrate(tx, (protect.init(params), adam_state), params, gradients)
    chex.assert_trees_all_equal(state[1], adam_state)
    assert sal.report(state)["protect/consolidations"] == 1
    assert sal.report(state)["protect/capacity"] < 0.9
    step = catalog.make_eager_step(optax.chain(catalog.make_jitted("protect"), adam))
    _, state = step(params, state, gradients[0])
    assert optax.tree.get(state, "count") == len(gradients) + 1
