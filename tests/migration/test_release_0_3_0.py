"""Checkpoints of release 0.3.0 open completely, and damaged ones raise."""

import copy
import functools

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import sal_optax as sal
from sal_optax._core.states import find_states
from sal_optax._core.stored import flatten_by_path
from sal_optax.protection import ProtectState
from sal_optax.rehearsal import clipping, objective

from . import release_0_3_0 as release
from .release_0_3_0 import FINAL_STEP, OPTIMIZERS, SAVE_STEP

CHECKPOINT = serialization.msgpack_restore(release.MSGPACK_PATH.read_bytes())
STATES, EXPECTED = CHECKPOINT["states"], CHECKPOINT["expected"]
for_each_transformation = pytest.mark.parametrize("name", OPTIMIZERS)


@functools.cache
def restore_from_orbax():
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(release.ORBAX_PATH)


def migrate_state(name, stored):
    return sal.carry_over(OPTIMIZERS[name], EXPECTED[name]["params"], stored)


def get_own_state(stored):
    return next(state for state in stored.values() if "format_version" in state)


@for_each_transformation
def test_every_stored_array_is_restored(name):
    opt_state = migrate_state(name, STATES[name])
    chex.assert_trees_all_equal(opt_state, migrate_state(name, restore_from_orbax()[name]))
    restored = {np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(opt_state)}
    for state in find_states(opt_state, ProtectState):  # The detector has further fields now.
        stored = get_own_state(STATES[name])["detector"]
        restored.add(np.asarray(state.detector.model_state)[: len(stored["of_model"])].tobytes())
        rows = np.asarray(state.detector.layer_states)
        restored.add(rows[:, : stored["by_unit"].shape[1]].tobytes())
    recomputed = {"format_version", "order", "cache"}
    for path, array in flatten_by_path(STATES[name]).items():
        assert array.tobytes() in restored or recomputed & set(path.split("/")), path
    report = sal.report(opt_state)
    for key, expected in EXPECTED[name]["report"].items():
        if not key.endswith("state_bytes"):
            np.testing.assert_allclose(report[key], expected, atol=1e-4, err_msg=key)


@pytest.fixture
def released_replay_objective(monkeypatch):
    """In 0.3.0, the logit term was 2 (Σp²)² √(1 + Var), its margin 0.05 (Σp²)², without a clip."""

    def compute_drift_scale(logits, targets, position_weights):
        return 0.05 * (jax.nn.softmax(targets) ** 2).sum(-1, keepdims=True) ** 2

    def compute_drift_term(drift):
        return (2 / 0.05 * (1 + drift.var(-1)) ** 0.5).sum()

    monkeypatch.setattr(objective, "_compute_drift_scale", compute_drift_scale)
    monkeypatch.setattr(objective, "_compute_drift_gradient", jax.grad(compute_drift_term))
    monkeypatch.setattr(clipping, "_MAX_RATIO", 1e30)


@pytest.mark.usefixtures("released_replay_objective")
@for_each_transformation
def test_training_continues_as_in_the_release(name):
    opt_state, steps = migrate_state(name, STATES[name]), range(SAVE_STEP, FINAL_STEP)
    params, _ = release.train_model(name, EXPECTED[name]["params"], opt_state, steps)
    chex.assert_trees_all_close(params, EXPECTED[name]["final_params"], atol=1e-3)


def test_stored_protect_state_has_a_consolidation_and_a_provisional_boundary():
    report = EXPECTED["protect"]["report"]
    assert (report["protect/consolidations"], report["protect/regime"]) == (1, 1)


def test_field_and_cascade_restore_into_a_template_and_continue():
    template = release.init_machines()
    states = serialization.from_state_dict(template, STATES["machines"])
    chex.assert_trees_all_equal(
        flatten_by_path(states), flatten_by_path(restore_from_orbax()["machines"])
    )
    states = functools.reduce(release.step_machines, range(5, 7), states)
    actual = serialization.to_state_dict(states)
    chex.assert_trees_all_close(actual, EXPECTED["machines"], atol=1e-4)


@for_each_transformation
def test_unknown_missing_or_renamed_field_raises(name):
    for field in (*get_own_state(STATES[name]), "extra"):
        stored = copy.deepcopy(STATES[name])
        state = get_own_state(stored)
        value = state.pop(field, np.zeros(2))
        if field != "extra":
            with pytest.raises(ValueError, match=f"{field}` is missing"):
                migrate_state(name, stored)
        state["renamed"] = value
        with pytest.raises(ValueError, match=r"renamed` is unknown|format_version` is missing"):
            migrate_state(name, stored)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("protect", "tally/detections"),
        ("protect", "running/recent_weights"),
        ("protect", "running/trial/sums/1/row_usage"),
        ("rehearse", "order/votes"),
        ("soft_protect_analyzer", "scorer/mean_cosine"),
        ("continuity_tax", "signal/peak_norm"),
        ("online_ewc", "importance/hidden/kernel"),
    ],
)
def test_missing_nested_field_raises(name, path):
    stored, (*parents, field) = copy.deepcopy(STATES[name]), path.split("/")
    del functools.reduce(dict.get, parents, get_own_state(stored))[field]
    with pytest.raises(ValueError, match=f"{path}` is missing"):
        migrate_state(name, stored)


def test_valid_states_that_the_optimizer_does_not_use_are_ignored():
    checkpoint = {"format_version": 7, "machines": STATES["machines"], "run": STATES["der"]}
    tx = optax.sgd(0.02, momentum=0.5)
    opt_state = sal.carry_over(tx, EXPECTED["der"]["params"], checkpoint)
    chex.assert_trees_all_equal(opt_state[0].trace, STATES["der"]["1"]["0"]["trace"])
