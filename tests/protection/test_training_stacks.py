"""Set-ups in which `optax.adam` works: offloading, quantization, refs, wrappers and tracing."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import sal_optax as sal
from sal_optax import baselines
from sal_optax._core.transformations import skip_non_floating

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
# The zero factor blocks the gradient of the other, as in a new LoRA adapter.
PARAMS = {
    "down": {"kernel": jnp.float32(RANDOM.normal(size=(8, 2)))},
    "up": {"kernel": jnp.zeros((2, 3))},
}
BATCHES = jnp.float32(RANDOM.normal(size=(4, 16, 8)))
PROTECT = sal.protect(detect=False)
TX = optax.chain(PROTECT, optax.adam(0.01))


def loss_fn(params, batch):
    return jnp.mean((batch @ params["down"]["kernel"] @ params["up"]["kernel"] - 1) ** 2)


def calibrate_model(batches=BATCHES, tx=TX, params=PARAMS, loss_fn=loss_fn):
    return sal.calibrate(tx, tx.init(params), params, batches, loss_fn=loss_fn)


@functools.cache
def get_calibrated_state():
    return calibrate_model()


def assert_calibrated(opt_state):
    """Compares with eager calibration. The factors are unique only up to a rotation."""
    actual, expected = (
        optax.tree.get(x, "consolidated") for x in (opt_state, get_calibrated_state())
    )
    assert sal.report(opt_state)["protect/consolidations"] == 1
    for name in ("down/kernel", "up/kernel"):
        for field in ("input_diagonal", "gradient_rms"):
            pair = (np.asarray(getattr(state, field)[name]) for state in (actual, expected))
            np.testing.assert_allclose(*pair, rtol=1e-4)


def offload_tree(tree):
    return jax.device_put(tree, jax.memory.Space.Host)


def get_memory_kinds(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree)}


def test_offloaded_state_is_calibrated_and_stays_in_host_memory():
    initial = offload_tree(TX.init(PARAMS))
    opt_state = sal.calibrate(TX, initial, offload_tree(PARAMS), BATCHES, loss_fn=loss_fn)
    assert get_memory_kinds(opt_state) == {"pinned_host"}
    assert_calibrated(opt_state)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_report_and_consolidate_accept_offloaded_states(transform):
    others = optax.chain(baselines.online_ewc(), sal.soft_protect(), sal.s_controlled_lr())
    opt_state = get_calibrated_state(), others.init(PARAMS)
    offloaded = offload_tree(opt_state)
    report = transform(sal.report)(offloaded)
    chex.assert_trees_all_close(dict(report), dict(sal.report(opt_state)))
    marked = transform(sal.consolidate)(offloaded)
    assert get_memory_kinds(marked) == {"pinned_host"}
    chex.assert_trees_all_equal(jax.device_get(marked), sal.consolidate(opt_state))


def test_carry_over_keeps_each_part_in_its_memory_space():
    protect_state, adam_state = get_calibrated_state()
    opt_state = sal.carry_over(TX, PARAMS, (offload_tree(protect_state), adam_state))
    assert list(map(get_memory_kinds, opt_state)) == [{"pinned_host"}, {"device"}]
    assert_calibrated(opt_state)


def test_non_floating_leaves_are_skipped():
    base = jnp.int8(30 * RANDOM.normal(size=(8, 3)))
    params = PARAMS | {"base": base, "is_pruned": base > 0}

    def compute_loss(params, batch):
        return loss_fn(params, batch) + jnp.mean(batch @ (params["base"] * params["is_pruned"]))

    opt_state = calibrate_model(params=params, loss_fn=compute_loss)
    assert_calibrated(opt_state)
    stored = serialization.to_state_dict(opt_state)
    assert_calibrated(sal.carry_over(TX, params, stored))

    params["up"] = {"kernel": jnp.ones((2, 3))}
    grads = jax.grad(compute_loss, allow_int=True)(params, BATCHES[0])
    assert grads["base"].dtype == jax.dtypes.float0
    report = sal.report(sal.calibrate(TX, opt_state, params, grads=[grads]))
    assert report["protect/consolidations"] == 2
    assert not any("base" in key for key in report)


def test_skip_non_floating_passes_integer_updates_through():
    tx = skip_non_floating(optax.with_extra_args_support(optax.scale_by_rms()))
    params = {"base": jnp.ones(2, jnp.int8), "kernel": jnp.ones(2)}
    updates, opt_state = tx.update(params, tx.init(params), params)
    chex.assert_trees_all_equal(updates["base"], params["base"], strict=True)
    np.testing.assert_allclose(updates["kernel"], 10**0.5, rtol=1e-5)
    assert len(jax.tree.leaves(opt_state)) == 1


def test_nnx_ref_variables():
    with nnx.var_defaults(ref=True):
        model = nnx.Dict(
            {name: nnx.Dict(kernel=nnx.Param(x["kernel"])) for name, x in PARAMS.items()}
        )
        optimizer, restored = (nnx.Optimizer(model, TX, wrt=nnx.Param) for _ in range(2))
    graphdef, params = nnx.split(model)

    def compute_loss(params, batch):
        model = nnx.merge(graphdef, params)
        return jnp.mean((batch @ model.down.kernel[...] @ model.up.kernel[...] - 1) ** 2)

    optimizer.opt_state = sal.calibrate(
        TX, optimizer.opt_state, params, BATCHES, loss_fn=compute_loss
    )
    restored.opt_state = sal.carry_over(restored, params, optimizer.opt_state)
    expected = sal.report(get_calibrated_state())["protect/capacity"]
    assert sal.report(restored)["protect/capacity"] == pytest.approx(float(expected), rel=1e-3)

    @nnx.jit
    def train_step(model, optimizer):
        optimizer.update(model, jax.tree.map(lambda ref: ref[...] + 1, nnx.state(model)))

    train_step(model, restored)
    restored.opt_state = sal.consolidate(restored.opt_state)
    train_step(model, restored)
    assert sal.report(restored)["protect/consolidations"] == 2
    assert all(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(restored.opt_state))


def test_init_calibrate_and_update_inside_shard_map():
    """The state is a `scan` carry, so it must vary over the mesh axis from the start."""
    tx, mesh = sal.protect(), jax.make_mesh((1,), ("seed",), (jax.sharding.AxisType.Auto,))

    def train_model(params):
        params = jax.tree.map(lambda x: x[0], params)
        opt_state = calibrate_model(tx=tx, params=params)
        _, updates = jax.lax.scan(
            lambda state, _: tx.update(params, sal.consolidate(state), params)[::-1],
            opt_state,
            length=1,
        )
        return updates

    specs = {"in_specs": jax.P("seed"), "out_specs": jax.P("seed")}
    updates = jax.jit(jax.shard_map(train_model, mesh=mesh, **specs))(
        jax.tree.map(lambda x: x[None], PARAMS)
    )
    expected, _ = PROTECT.update(PARAMS, get_calibrated_state()[0], PARAMS)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[0], updates), expected, atol=1e-3)


jitted_calibrate = jax.jit(calibrate_model)


def test_calibrate_under_jit_equals_eager_calibration():
    assert_calibrated(jitted_calibrate(BATCHES))


def test_calibrate_under_jit_raises_for_unusable_gradients():
    with pytest.raises(jax.errors.JaxRuntimeError, match="3 of the 4 gradients in `batches`"):
        jax.block_until_ready(jitted_calibrate(BATCHES.at[1:].set(jnp.nan)))
        jax.effects_barrier()


def test_calibrate_traces_one_step_for_any_number_of_batches():
    texts = (jitted_calibrate.lower(x).as_text() for x in (BATCHES, jnp.tile(BATCHES, (8, 1, 1))))
    assert len({text.count("call @run_step") for text in texts}) == 1


def test_calibrate_under_vmap_and_scan_skips_bad_batches_per_element():
    def calibrate_tasks(tasks):
        def calibrate_task(opt_state, batches):
            opt_state = sal.calibrate(TX, opt_state, PARAMS, batches, loss_fn=loss_fn)
            return opt_state, opt_state

        return jax.lax.scan(calibrate_task, TX.init(PARAMS), tasks)[1]

    batches = jnp.stack([jnp.concatenate([BATCHES, x * BATCHES[:1]]) for x in (jnp.nan, 1)])
    states = jax.vmap(calibrate_tasks)(jnp.stack([batches, batches], axis=1))
    assert_calibrated(jax.tree.map(lambda x: x[0, 0], states))
    np.testing.assert_array_equal(sal.report(states)["protect/consolidations"], [[1, 2], [1, 2]])


def rename_parameters(inner):
    """A user's wrapper, which passes its inner optimizer a list."""

    def update(updates, state, params):
        leaves, state = inner.update(jax.tree.leaves(updates), state, jax.tree.leaves(params))
        return jax.tree.unflatten(jax.tree.structure(updates), leaves), state

    return optax.GradientTransformation(lambda params: inner.init(jax.tree.leaves(params)), update)


WRAPPED = {
    "lookahead": optax.lookahead(TX, 3, 0.5),
    "before_lookahead": optax.chain(PROTECT, optax.lookahead(optax.adam(0.01), 3, 0.5, True)),
    "schedule_free": optax.contrib.schedule_free(optax.chain(PROTECT, optax.sgd(0.01)), 0.01),
    "partition": optax.partition({"all": optax.masked(TX, True)}, "all"),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrapped_optimizer_is_calibrated_and_carried_over(name):
    tx = WRAPPED[name]
    params = optax.LookaheadParams.init_synced(PARAMS) if "lookahead" in name else PARAMS
    opt_state = calibrate_model(tx=tx, params=params)
    assert_calibrated(opt_state)
    assert_calibrated(sal.carry_over(tx, params, serialization.to_state_dict(opt_state)))


def test_lookahead_accepts_either_form_of_params_and_loss():
    tx, params = WRAPPED["lookahead"], optax.LookaheadParams.init_synced(PARAMS)
    assert_calibrated(calibrate_model(tx=tx))
    assert_calibrated(calibrate_model(BATCHES, tx, params, lambda x, y: loss_fn(x.fast, y)))


def test_calibrate_raises_if_a_wrapper_resets_the_state():
    with pytest.raises(ValueError, match="resets the state of protect"):
        calibrate_model(tx=optax.lookahead(PROTECT, 3, 0.5, reset_state=True))


def test_wrapper_that_renames_parameters():
    layouts = optax.contrib.MuonDimensionNumbers(0, 1)
    tx = rename_parameters(sal.protect(detect=False, dimension_numbers=layouts))
    report = sal.report(sal.carry_over(tx, PARAMS, calibrate_model(tx=tx)))
    expected = sal.report(get_calibrated_state())["protect/down/kernel/capacity"]
    assert report["protect/0/capacity"] == pytest.approx(float(expected), rel=1e-3)


def test_flatten_is_calibrated_as_a_vector_that_cannot_grow():
    tx = optax.flatten(TX)
    opt_state = calibrate_model(tx=tx)
    assert sal.report(sal.carry_over(tx, PARAMS, opt_state))["protect/capacity"] < 1
    with pytest.raises(ValueError, match=r"flat vector.*dropped"):
        sal.carry_over(tx, PARAMS | {"added": jnp.ones(2)}, opt_state)
    with pytest.warns(UserWarning, match="optax.flatten"):
        optax.flatten(sal.protect()).init(PARAMS)


def test_float32_matmuls_have_full_precision_on_a_tpu():
    tx = sal.protect()
    traced = jax.jit(tx.update).trace(PARAMS, tx.init(PARAMS), PARAMS)
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    matmuls = re.findall(r"stablehlo\.dot_general.*", program)
    assert matmuls
    assert [line for line in matmuls if "[HIGHEST, HIGHEST]" not in line] == []
