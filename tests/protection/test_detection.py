"""Boundary detection, on synthetic gradients with known boundaries."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import sal_optax as sal
from sal_optax.detection import InputWatch, Verdict
from sal_optax.protection.state import BoundaryStatus

STEPS, CHANGE, ROWS, CLASSES = 1600, 800, 40, 8
STEP = np.arange(STEPS)
AFTER = STEP >= CHANGE
WINDOW = InputWatch().block
PARAMS = {"bias": jnp.ones(CLASSES), "kernel": jnp.ones((ROWS, CLASSES))}


@functools.partial(jax.jit, static_argnames="detect")
def scan_updates(grads, state, detect):
    """The parameters decrease by 1 per step, so an anchor identifies its step."""
    tx = sal.protect(detect=detect)

    def scan_step(state, inputs):
        index, grad = inputs
        update, state = tx.update(grad, state, optax.tree.scale(-jnp.float32(index), PARAMS))
        return state, (update, sal.report(state))

    state, (updates, reports) = jax.lax.scan(scan_step, state, (STEP, grads))
    return updates, reports, state


def run_protect(grads, state=None, detect=True):
    state = sal.protect(detect=detect).init(PARAMS) if state is None else state
    return scan_updates(grads, state, detect)


def make_gradients(size=1.0, mix=0.0, classes=None, seed=0):
    """Returns noise whose row variances interpolate between two patterns, with weight `mix`.

    `classes` gives the range of each step's labels, for the bias of a softmax.
    """
    rng = np.random.default_rng(seed)
    first, second = np.exp(rng.uniform(-4, 0, (2, ROWS)))
    mix, size = (np.broadcast_to(x, STEPS)[:, None] for x in (mix, size))
    rows = np.sqrt((1 - mix) * first**2 / (first @ first) + mix * second**2 / (second @ second))
    kernel = rows[..., None] * rng.normal(size=(STEPS, ROWS, CLASSES))
    bias = np.zeros((STEPS, CLASSES))
    if classes is not None:
        bias = np.full((STEPS, CLASSES), 1 / CLASSES) - np.eye(CLASSES)[rng.integers(*classes)]
    return {"bias": jnp.float32(size * bias), "kernel": jnp.float32(size[..., None] * kernel)}


def find_increments(metric, reports):
    return np.flatnonzero(np.diff(reports[f"protect/{metric}"], prepend=0)).tolist()


def find_detections(grads, **settings):
    return find_increments("detections", run_protect(grads, **settings)[1])


def make_burst_mask(length):
    return AFTER & (CHANGE + length > STEP)


SINGLE_TASK_CASES = {
    "a decay": {"size": np.geomspace(1, 0.01, STEPS)},
    "a rise": {"size": np.geomspace(1, 100, STEPS)},
    "new targets": {"size": 1 + 20 * AFTER * 0.9 ** np.maximum(STEP - CHANGE, 0)},
    "another loss scale": {"size": 1 + 20 * AFTER},
    "a burst of other inputs": {"size": 1 + 20 * make_burst_mask(30), "mix": make_burst_mask(30)},
    "more and harder data": {"size": 1 + 20 * AFTER, "mix": 0.7 * AFTER},
    **{
        f"one batch of size {x}": {"size": np.where(make_burst_mask(1), x, 1)} for x in (0, 30, 1e6)
    },
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", SINGLE_TASK_CASES)
def test_gradients_pass_through_without_a_task_change(case, seed):
    grads = make_gradients(**SINGLE_TASK_CASES[case], seed=seed)
    updates, reports, _ = run_protect(grads)
    assert find_increments("consolidations", reports) == []
    chex.assert_trees_all_equal(updates, grads)


def test_false_alarm_is_withdrawn_and_excluded_from_the_statistics():
    _, reports, state = run_protect(make_gradients(**SINGLE_TASK_CASES["a burst of other inputs"]))
    status = np.asarray(reports["protect/regime"])
    assert status[CHANGE + 5] == BoundaryStatus.PROVISIONAL
    assert status[CHANGE + 4 * WINDOW] == BoundaryStatus.WITHDRAWN
    assert "withdrawn" in str(sal.report(state))
    diagonal, clean = (
        x.accumulators.task.sketches[-1].diagonal for x in (state, run_protect(make_gradients())[2])
    )
    np.testing.assert_allclose(diagonal / diagonal.sum(), clean / clean.sum(), atol=0.01)


def test_confirmed_boundary_uses_the_anchor_from_before_the_change():
    _, reports, state = run_protect(make_gradients(mix=AFTER))
    (step,) = find_increments("detections", reports)
    assert CHANGE + WINDOW < step < CHANGE + 3 * WINDOW + 10
    assert reports["protect/regime"][step] == BoundaryStatus.CONFIRMED
    assert CHANGE - 100 < -state.consolidated.anchor["kernel"][0, 0] < CHANGE
    assert STEPS - CHANGE - 10 < reports["protect/regime_steps"][-1] <= STEPS - CHANGE


@pytest.mark.parametrize(
    ("has_anchor", "shift", "expected"), [(True, 0.25, 1), (False, 0.25, 0), (True, 0.0, 0)]
)
def test_partial_shift_with_a_spike_moves_an_existing_anchor(has_anchor, shift, expected):
    """Replay keeps old inputs in the gradient, so a later task looks like a partial shift."""
    is_late = STEP >= 1200
    size = 1 + 4 * is_late * 0.9 ** np.maximum(STEP - 1200, 0)
    mix = np.where(has_anchor & (STEP < 500), 0, 1 - shift * is_late)
    detections = find_detections(make_gradients(size, mix))
    assert len(detections) == has_anchor + expected


def test_abrupt_change_is_detected_under_clipping():
    grads = make_gradients(mix=AFTER)
    grads["kernel"] /= jnp.linalg.norm(grads["kernel"], axis=(1, 2), keepdims=True)
    (step,) = find_detections(grads)
    assert CHANGE < step < CHANGE + 3 * WINDOW + 10


def test_gradual_change_is_detected():
    steps = find_detections(make_gradients(mix=np.clip((STEP - CHANGE) / 500, 0, 1)))
    assert CHANGE < steps[0] < CHANGE + 500


def test_drift_under_constant_clipping_is_not_confirmed():
    """Clipping hides non-stationarity, so it is indistinguishable from a policy's drift."""
    grads = make_gradients(mix=np.clip((STEP - CHANGE) / 500, 0, 0.9))
    assert find_detections(grads)
    grads["kernel"] /= jnp.linalg.norm(grads["kernel"], axis=(1, 2), keepdims=True)
    assert find_detections(grads) == []


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("size", [1e6, np.inf, np.nan])
def test_outlier_batch_does_not_mask_a_later_change(size):
    (step,) = find_detections(
        make_gradients(size=np.where(STEP == CHANGE - 300, size, 1), mix=AFTER)
    )
    assert CHANGE < step < CHANGE + 3 * WINDOW + 10


def test_replaced_classes_are_a_boundary_and_added_classes_are_not():
    spike = SINGLE_TASK_CASES["new targets"]["size"]
    replaced = make_gradients(size=spike, classes=(4 * AFTER, 4 + 4 * AFTER))
    updates, reports, _ = run_protect(replaced)
    assert len(find_increments("detections", reports)) == 1
    norms = np.linalg.norm(updates["kernel"], axis=(1, 2))
    assert norms[CHANGE : CHANGE + 5].max() < 7 * norms[:CHANGE].mean()
    assert find_detections(make_gradients(size=spike, mix=AFTER, classes=(0, 4 + 4 * AFTER))) == []


@jax.jit
def count_embedding_detections(grads):
    tx, params = sal.protect(), {"embedding": jnp.ones(grads.shape[1:])}
    state, _ = jax.lax.scan(
        lambda state, grad: tx.update({"embedding": grad}, state, params)[::-1],
        tx.init(params),
        grads,
    )
    return sal.report(state)["protect/detections"]


@pytest.mark.parametrize(("tokens", "changes"), [(slice(20, 60), 1), (slice(0, 60), 0)])
def test_replaced_tokens_are_a_boundary_and_added_tokens_are_not(tokens, changes):
    used = np.full((STEPS, 60, 1), 0.01)
    used[:CHANGE, :40] = used[CHANGE:, tokens] = 1
    grads = jnp.float32(used * np.random.default_rng(0).normal(size=(STEPS, 60, 2)))
    assert count_embedding_detections(grads) == changes


def test_given_boundary_overrides_a_provisional_one():
    _, _, state = run_protect(make_gradients(size=1 + 20 * (STEP > STEPS - 20)))
    assert sal.report(state)["protect/regime"] == BoundaryStatus.PROVISIONAL
    _, reports, state = run_protect(make_gradients(), sal.consolidate(state))
    assert find_increments("consolidations", reports) == [0]
    assert state.consolidated.anchor["kernel"][0, 0] == 0  # The parameters at the boundary.
    assert reports["protect/capacity"][-1] < 1


def test_detection_can_be_disabled_and_enabled():
    grads = make_gradients(size=1 + 20 * AFTER, mix=AFTER)
    updates, _, state = run_protect(grads, detect=False)
    chex.assert_trees_all_equal(updates, grads)
    assert not jax.tree.leaves(state.detector)

    tx, steady = sal.protect(), make_gradients(mix=1.0)
    state = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(state))
    _, state = tx.update(jax.tree.map(lambda x: x[0], steady), state, PARAMS)
    assert find_detections(steady, state=state) == []


def test_change_at_carry_over_is_detected():
    state = sal.carry_over(sal.protect(), PARAMS, run_protect(make_gradients())[2])
    assert len(find_detections(make_gradients(mix=1.0), state=state)) == 1


@dataclasses.dataclass(frozen=True)
class PeriodicDetector:
    period: int

    def blank(self):
        return jnp.zeros(()), ()

    def update(self, views, grads, norm, state):
        steps, _ = state
        return Verdict(confirmed=steps % self.period == 0), (steps + 1, ())


def test_custom_detector():
    assert find_detections(make_gradients(), detect=PeriodicDetector(500)) == [500, 1000, 1500]


@pytest.mark.parametrize(("name", "value"), [("block", 1), ("alarm", np.nan), ("memory", "long")])
def test_invalid_setting_raises(name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        InputWatch(**{name: value})
