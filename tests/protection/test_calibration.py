"""`calibrate` with a loss: adapters, frozen weights, and axes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

import sal_optax as sal

RNG = np.random.default_rng(0)
BASE = jnp.float32(RNG.normal(size=(12, 6)))
# The old data uses a third of the inputs.
BATCHES = np.float32(RNG.normal(size=(6, 16, 12)) * (np.arange(12) < 4))
PARAMS = {  # No name identifies the adapter.
    "first": {"kernel": jnp.float32(RNG.normal(size=(12, 2)))},
    "second": {"kernel": jnp.zeros((2, 6))},
    "unused": {"kernel": jnp.ones((12, 2))},
    "frozen": {"kernel": BASE},
}
TX = sal.protect(rank=4, detect=False)


def loss_fn(params, batch):
    first, second, frozen = (params[name]["kernel"] for name in ("first", "second", "frozen"))
    outputs = batch @ jax.lax.stop_gradient(frozen) + batch @ first @ second
    return jnp.mean(outputs**2), outputs


def compute_gradient(params, batch):
    return jax.grad(loss_fn, has_aux=True)(params, batch)[0]


def get_input_diagonal(state, name):
    return np.ravel(state.consolidated.input_diagonal[f"{name}/kernel"])


@pytest.fixture(scope="module")
def state():
    return sal.calibrate(TX, TX.init(PARAMS), PARAMS, iter(BATCHES), loss_fn=loss_fn)


def test_factor_blocked_by_zeros_is_protected_on_the_old_inputs(state):
    assert not compute_gradient(PARAMS, BATCHES[0])["first"]["kernel"].any()
    np.testing.assert_array_equal(get_input_diagonal(state, "first") > 0, np.arange(12) < 4)
    chex.assert_trees_all_equal(state.consolidated.anchor, PARAMS)  # The noise is not stored.


def test_unused_and_frozen_parameters_stay_unconstrained(state):
    assert not get_input_diagonal(state, "unused").any()
    assert not get_input_diagonal(state, "frozen").any()


def test_grads_that_leave_an_adapter_unprotected_raise():
    grads = (compute_gradient(PARAMS, batch) for batch in BATCHES)
    with pytest.raises(ValueError, match=r"(?s)`first/kernel` would stay unprotected.*loss_fn="):
        sal.calibrate(TX, TX.init(PARAMS), PARAMS, grads=grads)


def test_grads_match_loss_fn_and_leave_frozen_parameters_unconstrained(state):
    """With `first` masked, only `frozen` has no gradient, and it is no cofactor of `second`."""
    tx = sal.protect(rank=4, detect=False, mask={x: x in ("second", "frozen") for x in PARAMS})
    after = sal.calibrate(
        tx, tx.init(PARAMS), PARAMS, [compute_gradient(PARAMS, x) for x in BATCHES]
    )
    np.testing.assert_allclose(
        get_input_diagonal(after, "second"), get_input_diagonal(state, "second"), rtol=1e-5
    )
    assert not get_input_diagonal(after, "frozen").any()


def test_nnx_lora_with_rehearse_and_extra_args():
    rngs = nnx.Rngs(0)
    model = nnx.LoRALinear(12, 6, lora_rank=2, rngs=rngs)
    graphdef, params, rest = nnx.split(model, nnx.LoRAParam, ...)

    def loss_fn(params, batch, rest):
        outputs = nnx.merge(graphdef, params, rest, copy=True)(batch)
        return jnp.mean(outputs**2), outputs

    layouts = sal.trace_layouts(loss_fn, params, BATCHES[0], rest)
    tx = optax.chain(
        sal.rehearse(loss_fn, BATCHES[0], 8, detect=False, example_kwargs={"rest": rest}),
        sal.protect(rank=4, detect=False, dimension_numbers=layouts),
    )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
    optimizer.opt_state = sal.calibrate(
        tx, optimizer.opt_state, params, BATCHES, loss_fn=loss_fn, rest=rest, unrelated=1
    )
    report = sal.report(optimizer)
    assert report["protect/lora/lora_a/capacity"] < 0.9
    assert report["rehearse/stored"] == 0


def test_transposed_layout_raises_with_a_working_fix():
    params = {"kernel": jnp.ones((12, 12))}

    def loss_fn(params, batch):
        return jnp.mean((batch @ params["kernel"].T) ** 2)

    tx = sal.protect(dimension_numbers=MuonDimensionNumbers(0, 1))
    with pytest.raises(ValueError, match=r"axes \(0,\) of `kernel`") as error:
        sal.calibrate(tx, tx.init(params), params, BATCHES, loss_fn=loss_fn)
    names = {"sal": sal, "loss_fn": loss_fn, "params": params, "batch": BATCHES[0]}
    fixed = eval(str(error.value).splitlines()[-1], names)
    assert fixed.init(params).consolidated.input_diagonal["kernel"].shape == (1, 12)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({}, TypeError, "either `batches` and `loss_fn`, or `grads`"),
        ({"grads": [PARAMS], "loss_fn": loss_fn}, TypeError, "either `batches`"),
        ({"batches": BATCHES}, ValueError, "pass `loss_fn` with batches"),
        ({"batches": [], "loss_fn": loss_fn}, ValueError, "`batches` is empty"),
        ({"batches": {"x": BATCHES}, "loss_fn": loss_fn}, TypeError, r"pass \[batch\]"),
        ({"batches": BATCHES, "loss_fn": 1.0}, TypeError, "`loss_fn` must be a function"),
        ({"batches": BATCHES, "loss_fn": lambda _, x: x}, TypeError, "a scalar loss"),
    ],
)
def test_invalid_call_raises(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        sal.calibrate(TX, TX.init(PARAMS), PARAMS, **arguments)


def test_stacked_params_require_grads():
    stacked = jax.tree.map(lambda x: x[None], PARAMS)
    with pytest.raises(ValueError, match="`params` are stacked"):
        sal.calibrate(TX, jax.vmap(TX.init)(stacked), stacked, BATCHES, loss_fn=loss_fn)


def test_second_calibration_does_not_retrace_the_optimizer():
    traces = []
    trace_counter = optax.stateless(lambda updates, _: traces.append(1) or updates)
    tx = optax.chain(TX, trace_counter)
    state = sal.calibrate(tx, tx.init(PARAMS), PARAMS, BATCHES, loss_fn=loss_fn)
    traces.clear()
    state = sal.calibrate(tx, state, PARAMS, BATCHES, loss_fn=loss_fn)
    assert not traces
    assert sal.report(state)["protect/consolidations"] == 2
