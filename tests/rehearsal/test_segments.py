"""The buffer keeps a short first task, and drops a burst."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sal_optax as sal

WIDTH, BATCH_SIZE, CAPACITY, CHUNK = 12, 16, 128, 100
PARAMS = jnp.ones((WIDTH, 2))


def loss_fn(params, batch):
    outputs = batch["x"] @ params
    return jnp.mean(outputs**2), outputs


def make_batch(key, offset, date):
    """The loss does not read `origin`, which identifies the phase of each stored example."""
    inputs = jax.random.normal(key, (BATCH_SIZE, WIDTH)) + offset
    return {"x": inputs.at[:, 0].set(date), "origin": jnp.full(BATCH_SIZE, offset, "f4")}


TX = sal.rehearse(loss_fn, make_batch(jax.random.key(0), 0, 0), CAPACITY)


@jax.jit
def run_chunk(state, offset, date_rate):
    def run_step(state, _):
        batch = make_batch(jax.random.key(state.step_count), offset, date_rate * state.step_count)
        return TX.update(0 * PARAMS, state, PARAMS, batch=batch)[1], None

    return jax.lax.scan(run_step, state, length=CHUNK)[0]


def run_phases(phases, state=None, date_rate=0.0):
    state = TX.init(PARAMS) if state is None else state
    for offset, step_count in phases:
        for _ in range(step_count // CHUNK):
            state = run_chunk(state, np.float32(offset), np.float32(date_rate))
    return state


def get_fraction(state, offset):
    return float(
        np.mean(state.examples[next(x for x in state.examples if "origin" in x)] == offset)
    )


def test_long_task_does_not_evict_a_short_one_or_stop_replay():
    state = run_phases([(0, 300), (1, 9000)])
    assert get_fraction(state, 0) > 0.25
    assert sal.report(state)["rehearse/need"] == 1
    assert state.segments.earlier_ratio == pytest.approx(300 / 9000, rel=0.1)
    assert sal.report(state)["rehearse/offered"] == 9300 * BATCH_SIZE


def test_equally_long_tasks_share_the_buffer_equally():
    state = run_phases([(offset, 500) for offset in range(4)])
    np.testing.assert_allclose([get_fraction(state, x) for x in range(4)], 0.25, atol=0.1)


@pytest.mark.parametrize(
    "phases",
    [
        [(0, 2000), (3, 300), (0, 400)],
        [(0, 2000), (1000, 300), (0, 400)],
        [(0, 200), (3, 300), (0, 1000)],
        [(0, 2000), (3, 100), (-3, 100), (0, 400)],
        [(0, 1000), (3, 100), (0, 100), (3, 100), (0, 600)],
    ],
    ids=["late", "extreme", "early", "two in a row", "repeated"],
)
def test_burst_leaves_the_buffer_and_stops_replay(phases):
    state = run_phases(phases)
    assert get_fraction(state, 0) == 1
    assert sal.report(state)["rehearse/need"] == 0


def test_return_after_an_equally_long_task_keeps_that_task():
    state = run_phases([(0, 1000), (1, 1000), (0, 1000)])
    assert get_fraction(state, 1) > 0.2
    assert sal.report(state)["rehearse/need"] == 1


def test_pinned_examples_outlive_a_burst_and_carry_over():
    state = run_phases([(0, 2000), (3, 300)])
    state = sal.remember(state, [make_batch(jax.random.key(1), 7, 0)])
    state = run_phases([(0, 400)], sal.carry_over(optax.chain(TX), PARAMS, state)[0])
    assert (get_fraction(state, 3), get_fraction(state, 7)) == (0, BATCH_SIZE / CAPACITY)


@pytest.mark.parametrize("date_rate", [1e-3, 1.0])
def test_one_moving_input_is_no_shift_and_hides_none(date_rate):
    state = run_phases([(0, 2000)], date_rate=date_rate)
    assert sal.report(state)["rehearse/need"] == 0
    assert sal.report(run_phases([(2, 100)], state, date_rate))["rehearse/need"] == 1
