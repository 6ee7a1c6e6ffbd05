"""Resuming a run, and moving its state to another model or other settings."""

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import sal_optax as sal
from sal_optax.outputs import transform

from . import problems
from .problems import PARAMS, REFERENCE, STAGE, make_stage


@pytest.fixture(scope="module")
def trained():
    return problems.train_with_adam(problems.get_initial_state(), 1.0, 1.0)


@pytest.fixture
def forbid_estimation(monkeypatch, trained):
    monkeypatch.setattr(transform, "estimate_reference", lambda *_: pytest.fail("estimated"))


def test_resume_is_exact_and_estimates_nothing(trained, forbid_estimation, tmp_path):
    params, state = trained
    template = STAGE.init(jax.eval_shape(lambda: params))
    data = serialization.to_bytes(state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"stage": state})
        checkpointer.wait_until_finished()
        restored = [
            checkpointer.restore(tmp_path / "state", {"stage": template})["stage"],
            sal.carry_over(STAGE, params, checkpointer.restore(tmp_path / "state")),
            serialization.from_bytes(template, data),
            sal.carry_over(STAGE, params, serialization.msgpack_restore(data)),
        ]
    for each in restored:
        chex.assert_trees_all_equal(
            STAGE.update(PARAMS, each, params), STAGE.update(PARAMS, state, params)
        )


def test_carry_over_estimates_a_stage_that_is_new():
    tx, adam = optax.chain(STAGE, problems.ADAM), problems.ADAM.init(PARAMS)
    chex.assert_trees_all_equal(sal.carry_over(tx, PARAMS, adam)[0], problems.get_initial_state())


@pytest.mark.parametrize("class_count", [7, 70])
def test_carry_over_to_a_grown_model(trained, forbid_estimation, class_count):
    params, state = trained
    grown = {
        "hidden": jax.tree.map(
            lambda x: np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 3)]), params["hidden"]
        ),
        "head": {"kernel": np.pad(params["head"]["kernel"], [(0, 3), (0, class_count - 5)])},
        "adapter": np.ones(3, "f4"),
    }
    carried = sal.carry_over(STAGE, grown, state)
    old, new = (x.curvature["hidden/kernel"].right for x in (state, carried))
    np.testing.assert_array_equal(new.eigenvectors[:, :16, :16], old.eigenvectors)
    np.testing.assert_array_equal(
        carried.anchor["head"]["kernel"][:16, :5], PARAMS["head"]["kernel"]
    )
    np.testing.assert_array_equal(carried.gradient_norms, [0, *state.gradient_norms])
    updates, after = STAGE.update(grown, carried, grown)
    chex.assert_tree_all_finite(updates)
    # The new classes take probability from the reference's, which counts as divergence.
    assert (
        after.statistics.divergence > STAGE.update(PARAMS, state, params)[1].statistics.divergence
    )


def test_carry_over_to_a_lower_rank_and_fewer_rows(trained, forbid_estimation):
    params, state = trained
    carried = sal.carry_over(make_stage(REFERENCE[:4], rank=3), params, state)
    old, new = (x.curvature["hidden/kernel"].left for x in (state, carried))
    np.testing.assert_array_equal(new.eigenvalues, old.eigenvalues[..., :3])
    assert sal.report(carried)["protect_outputs/stored"] == 64


def test_carry_over_raises_before_it_loses_a_parameter(trained):
    params, state = trained
    renamed = {"hidden": params["hidden"], "output": params["head"]}
    tx = sal.protect_outputs(
        lambda p, x: problems.apply_fn(p | {"head": p["output"]}, x), REFERENCE, divergence="kl"
    )
    with pytest.raises(ValueError, match=r"pass dropped=\['head/kernel'\]"):
        sal.carry_over(tx, renamed, state)
    with pytest.raises(ValueError, match="whether `head/kernel` is protected"):
        tx.update(renamed, state, renamed)
    carried = sal.carry_over(tx, renamed, state, dropped=["head"])
    chex.assert_trees_all_equal(carried.anchor["hidden"], PARAMS["hidden"])


def test_carry_over_raises_for_another_divergence(trained):
    with pytest.raises(ValueError, match="Keep the shapes of `reference_batches`"):
        sal.carry_over(make_stage(divergence="cosine"), *trained)
