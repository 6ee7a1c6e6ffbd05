"""Reservoir sampling, `remember`, `forget_examples` and checkpoints."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st

import sal_optax as sal
from sal_optax._core.chain_order import ChainOrderState
from sal_optax.bench.scenarios.speed.timing import count_bytes
from sal_optax.bench.scenarios.speed.workloads import WORKLOADS
from sal_optax.rehearsal import reservoir

from .linear_models import (
    classification_loss,
    cross_entropy,
    make_batch,
    make_trainer,
    sample_normal,
)

PARAMS = sample_normal(0, 4, 3)
TX = optax.chain(
    sal.rehearse(classification_loss, make_batch(0), 12, detect=False), optax.adam(0.1)
)
train = make_trainer(TX, classification_loss)
boolean_masks = lambda size: st.lists(st.booleans(), min_size=size, max_size=size).map(np.array)  # noqa: E731


def run_training(steps=6):
    return train(PARAMS, TX.init(PARAMS), map(make_batch, range(steps)))


def get_stored_inputs(state):
    return {tuple(row) for row in np.asarray(state[0].examples["batch.x"])[state[0].is_occupied]}


def test_reservoir_sample_is_uniform():
    def fill_buffer(key):
        def insert_batch(stored, step):
            masks = jnp.ones(10, bool), stored < 0, jnp.ones(6, bool)
            slots = reservoir.choose_slots(jax.random.fold_in(key, step), 10 * step, *masks)
            return reservoir.scatter_rows(stored, slots, 10 * step + jnp.arange(10)), None

        return jax.lax.scan(insert_batch, jnp.full(6, -1), jnp.arange(3))[0]

    stored = jax.jit(jax.vmap(fill_buffer))(jax.random.split(jax.random.key(0), 10_000))
    np.testing.assert_allclose(np.bincount(stored.ravel()) / 10_000, 6 / 30, atol=0.015)


@given(boolean_masks(7), boolean_masks(5), boolean_masks(5), st.sampled_from([0, 3, 40, 2**31 - 1]))
def test_chosen_slots_are_unique_writable_and_fill_vacancies(
    is_valid, is_vacant, is_writable, seen_count
):
    is_vacant = is_vacant & is_writable
    choose = jax.jit(reservoir.choose_slots)
    slots = np.asarray(choose(jax.random.key(0), seen_count, is_valid, is_vacant, is_writable))
    chosen = slots[slots < 5]
    assert len(set(chosen)) == len(chosen)
    assert is_writable[chosen].all()
    assert is_valid[slots < 5].all()
    assert is_vacant[chosen].sum() >= min(is_valid.sum(), is_vacant.sum())


@given(boolean_masks(9), st.integers(0, 20))
def test_round_robin_visits_each_slot_once(mask, start):
    slots, is_unique = jax.jit(reservoir.select_round_robin, static_argnums=2)(mask, start, 9)
    assert sorted(np.asarray(slots)[is_unique]) == np.flatnonzero(mask).tolist()


def test_pinned_examples_survive_training_and_use_half_the_capacity():
    old = [make_batch(100 + seed, batch_size=5) for seed in range(3)]
    start = sal.remember(TX.init(PARAMS), iter(old))
    _, end = train(PARAMS, start, map(make_batch, range(200)))
    assert get_stored_inputs(start) < {tuple(row) for batch in old for row in batch["x"]}
    assert get_stored_inputs(start) < get_stored_inputs(end)
    assert (len(get_stored_inputs(start)), len(get_stored_inputs(end))) == (6, 12)
    assert sal.report(end)["rehearse/remembered"] == 6


def test_smaller_final_batch_is_inserted():
    _, state = train(PARAMS, TX.init(PARAMS), [make_batch(0), make_batch(1, batch_size=3)])
    assert len(get_stored_inputs(state)) == sal.report(state)["rehearse/offered"] == 11


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38], ids=["nan", "inf", "outputs overflow"])
def test_nonfinite_examples_are_rejected(value):
    params, batch = np.full((4, 3), 9, "f4"), make_batch(0)
    batch["x"][2] = value
    updates, state = jax.jit(TX.update)(params, TX.init(params), params, batch=batch)
    chex.assert_tree_all_finite((updates, state))
    assert (len(get_stored_inputs(state)), sal.report(state)["rehearse/rejected"]) == (7, 1)


def test_empty_buffer_adds_no_gradient():
    tx, batch = (
        sal.rehearse(classification_loss, make_batch(0), detect=False),
        make_batch(0) | {"x": np.full((8, 4), np.nan)},
    )
    chex.assert_trees_all_equal(tx.update(PARAMS, tx.init(PARAMS), PARAMS, batch=batch)[0], PARAMS)


def test_resuming_from_checkpoint_is_bit_identical():
    params, state = run_training()
    restored = serialization.from_bytes(TX.init(PARAMS), serialization.to_bytes(state))
    chex.assert_trees_all_equal(
        train(params, restored, map(make_batch, range(6, 12))), run_training(12)
    )


def test_forget_examples_restores_initial_state():
    params, state = run_training()
    row = np.asarray(state[0].examples["batch.x"][0]).tobytes()
    emptied = sal.forget_examples(state)
    assert row in serialization.to_bytes(state)
    chex.assert_trees_all_equal(emptied, (TX.init(PARAMS)[0], state[1]))
    assert len(get_stored_inputs(train(params, emptied, [make_batch(0)])[1])) == 8


@pytest.mark.parametrize(("capacity", "classes"), [(12, 3), (20, 3), (8, 3), (12, 5)])
def test_carry_over_changes_capacity_or_output_shape(capacity, classes):
    params, state = run_training()
    state = train(params, sal.remember(state, [make_batch(50, batch_size=4)]), [make_batch(7)])[1]
    tx = optax.chain(
        sal.rehearse(classification_loss, make_batch(0), capacity, detect=False), optax.adam(0.1)
    )
    params = np.pad(params, ((0, 0), (0, classes - 3)))
    old = serialization.msgpack_restore(serialization.to_bytes(state))
    carried = sal.carry_over(tx, params, old)
    assert (
        {tuple(row) for row in make_batch(50, batch_size=4)["x"]}
        < get_stored_inputs(carried)
        <= get_stored_inputs(state)
    )
    assert len(get_stored_inputs(carried)) == min(capacity, 12)
    assert carried[0].has_targets.sum() == (min(capacity, 12) if classes == 3 else 0)
    if (capacity, classes) == (12, 3):
        chex.assert_trees_all_equal(
            carried, (state[0]._replace(chain_order=ChainOrderState.unknown()), state[1])
        )
    after = make_trainer(tx, classification_loss)(params, carried, [make_batch(8)])[1][0]
    np.testing.assert_array_equal(after.has_targets, after.is_occupied)


def test_gpt_124m_state_is_under_a_tenth_of_the_parameters():
    gpt = WORKLOADS["gpt-124m"].resize_model(
        layer_count=1
    )  # the state does not depend on the depth

    def loss_fn(params, batch):
        logits = gpt.model.apply(params, batch[0])
        return cross_entropy(logits, batch[1]).mean(), logits

    params = jax.eval_shape(gpt.model.init, jax.random.key(0), gpt.get_batch_shapes()[0])
    state = jax.eval_shape(sal.rehearse(loss_fn, gpt.get_batch_shapes(), 256).init, params)
    assert state.examples["batch.0"].shape == (256, 1024)
    assert count_bytes(state) < 0.1 * 4 * 124e6
