"""Checkpoints of release 0.2.1 open completely."""

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import sal_optax as sal

from . import release_0_2_1 as release
from .release_0_2_1 import DIRECTORY, SAVED_AT, SHAPES, STEPS

STORED = serialization.msgpack_restore((DIRECTORY / "format_1.msgpack").read_bytes())
PARAMS = serialization.from_state_dict(release.make_params(), STORED["params"])
TX = release.make_optimizer()
STEP = release.make_step(TX)


def restore_from_orbax():
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(DIRECTORY / "format_1.orbax")["opt_state"]


@pytest.mark.parametrize("restore", [lambda: STORED["opt_state"], restore_from_orbax])
def test_training_continues_as_in_the_release(restore):
    """The run crosses a boundary, so it depends on the task's sketches and spike norm."""
    state = sal.carry_over(TX, PARAMS, restore())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, TX.init(PARAMS))
    params, _ = release.train_model(STEP, PARAMS, state, range(SAVED_AT, STEPS))
    expected = serialization.from_state_dict(PARAMS, STORED["resumed"])
    chex.assert_trees_all_close(params, expected, atol=1e-4)


def test_report_matches_the_release():
    report = sal.report(sal.carry_over(TX, PARAMS, STORED))
    compared_metrics = ("capacity", "rank", "consolidations", "regime_steps")
    for key, value in STORED["report"].items():
        if key.endswith(compared_metrics):
            np.testing.assert_allclose(report[key], value, atol=1e-4, err_msg=key)
    assert report["protect/regime"] == 2


def test_marked_boundary_is_kept():
    old = STORED["opt_state"] | {"1": STORED["opt_state"]["1"] | {"phase": np.int32(1)}}
    _, state = STEP(PARAMS, sal.carry_over(TX, PARAMS, old), PARAMS)
    assert sal.report(state)["protect/consolidations"] == 3


def test_migration_to_a_model_with_grown_added_and_removed_layers():
    shapes = SHAPES | {"added": {"kernel": (6, 6)}, "head": {"bias": (5,), "kernel": (6, 5)}}
    del shapes["embed"]
    state = sal.carry_over(TX, release.make_params(shapes), STORED, dropped=["embed"])
    unchanged = sal.carry_over(TX, PARAMS, STORED)
    for name in ("head/kernel", "layers/dense/kernel", "gains/10", "gains/2"):
        for field in ("input_factor", "input_diagonal", "gradient_rms"):
            chex.assert_trees_all_equal(
                *(getattr(x[1].consolidated, field)[name] for x in (state, unchanged))
            )
    assert sal.report(state)["protect/added/kernel/capacity"] == 1


def test_restoring_into_a_current_template_raises():
    with pytest.raises(ValueError, match="do not match"):
        serialization.from_state_dict(TX.init(PARAMS), STORED["opt_state"])


def test_stored_arrays_are_not_modified():
    before = jax.tree.map(np.copy, STORED["opt_state"])
    sal.carry_over(TX, PARAMS, STORED["opt_state"])
    chex.assert_trees_all_equal(STORED["opt_state"], before)
