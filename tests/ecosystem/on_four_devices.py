"""Sharding tests. `test_devices.py` runs this file in a process with four CPU devices."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from jax import P
from jax.sharding import AxisType

import sal_optax as sal
from sal_optax.detection.features import SKETCH_ROWS

from . import catalog
from .catalog import BOUNDARY_INDEX, make_extra_args, make_gradients, make_optimizer, make_step

# Each sharded parameter has a unique size, which identifies it if the program gathers it.
LAYERS = {
    "embedding": ((52, 1268), P("model", "data")),  # The stages sketch this one.
    "fsdp/kernel": ((12, 44), P(("data", "model"))),
    "layers/kernel": ((2, 12, 38), P("data", None, "model")),
    "rows/kernel": ((12, 46), P("model")),
    "whole/kernel": ((5, 3), P()),
}
PARAMS = catalog.make_params({name: shape for name, (shape, _) in LAYERS.items()})
SPECS = {name: spec for name, (_, spec) in LAYERS.items()}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2)


def assert_close(tree, expected):
    leaves = jax.device_get([jax.tree.leaves(tree), jax.tree.leaves(expected)])
    chex.assert_trees_all_close(*leaves, atol=2e-4, rtol=1e-4)


def assert_sharded_like(tree, template):
    for (path, leaf), expected in zip(
        jax.tree.leaves_with_path(tree), jax.tree.leaves(template), strict=True
    ):
        assert leaf.sharding.is_equivalent_to(expected.sharding, leaf.ndim), path


def get_array_sizes(program):
    """Returns the per-device sizes of the arrays in `program`."""
    shapes = set(re.findall(r"\w\[([\d,]+)\]", program))
    return {math.prod(map(int, shape.split(","))) for shape in shapes}


@functools.cache
def get_step(family):
    return make_step(make_optimizer(family))


@functools.cache
def train_on_single_device(family, step_count=catalog.STEP_COUNT):
    state = jax.jit(make_optimizer(family).init)(PARAMS)
    return catalog.run_steps(get_step(family), PARAMS, state, make_gradients(PARAMS)[:step_count])


def test_sharded_params_are_not_gathered_and_compile_once(family, mesh):
    tx, expected = make_optimizer(family), train_on_single_device(family)[0]
    with jax.set_mesh(mesh):
        params, *grads = (jax.device_put(x, SPECS) for x in (PARAMS, *make_gradients(PARAMS)))
        step, state = get_step(family), jax.jit(tx.init)(params)
        program = step.lower(params, state, grads[0], catalog.BATCH).compile().as_text()
        with catalog.record_compilations() as compiled:
            params, state = catalog.run_steps(step, params, state, grads)
        assert "jit(step)" not in compiled
        assert_sharded_like(params, grads[0])
        chex.assert_tree_all_finite(jax.device_get(dict(sal.report(state))))
    assert_close(params, expected)
    by_shape = {weight.shape: weight for weight in params.values()}
    buffers = [leaf for leaf in jax.tree.leaves(state) if leaf.shape in by_shape]
    assert_sharded_like(buffers, [by_shape[leaf.shape] for leaf in buffers])
    full_sizes = {weight.size for weight in params.values() if not weight.is_fully_replicated}
    assert 12 * 46 // 2 in get_array_sizes(program)
    assert not full_sizes & get_array_sizes(program)
    # The ENTRY computation excludes branches, so it contains the work of every step.
    gathers = re.findall(r"= (\S+) all-gather\(", program.partition("\nENTRY")[2])
    if family == "protection":  # Detection gathers a few rows of each layer in the stack.
        gathers = [shape for shape in gathers if not shape.startswith(f"f32[2,{SKETCH_ROWS},")]
    rows, sketch = LAYERS["embedding"][0]
    assert all(size <= rows or size == sketch for size in get_array_sizes(" ".join(gathers)))


def test_large_factors_are_sharded_and_match_single_device(mesh):
    tx = optax.chain(sal.protect(detect=False), optax.sgd(0.1))
    weights = catalog.make_params({"a/kernel": (4096, 8), "b/kernel": (4096, 8)})
    grads = make_gradients(weights)
    expected, _ = catalog.run_steps(make_step(tx), weights, tx.init(weights), grads)
    with jax.set_mesh(mesh):
        params, *grads = (jax.device_put(x, P("data")) for x in (weights, *grads))
        step, initial_state = make_step(tx), tx.init(params)
        with catalog.record_compilations() as compiled:
            params, state = catalog.run_steps(step, params, tx.init(params), grads)
        assert compiled.count("jit(step)") == 1
        migrated_state = sal.carry_over(tx, params, state)
    assert_close(params, expected)
    assert_close(migrated_state[0].consolidated, state[0].consolidated)
    for each in (state, migrated_state):
        assert_sharded_like(each, initial_state)
    factors = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 3]
    assert len(factors) == 6
    assert all(4 * math.prod(x.sharding.shard_shape(x.shape)) == x.size for x in factors)


def make_typical_optimizer():
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        sal.protect(rank=4),
        optax.sgd(0.1, momentum=0.5),
        sal.s_controlled_lr(window=2),
    )


def train_mlp(shard_params, shard_batch, out_sharding):
    """Calibrates, trains and consolidates, with gradients from a possibly sharded batch."""

    @jax.jit
    @jax.grad
    def gradient_fn(params, x):
        hidden = jnp.tanh(jnp.dot(x, params["w1"], out_sharding=out_sharding) + params["b1"])
        return jnp.mean((jnp.dot(hidden, params["w2"], out_sharding=out_sharding) - x[:, :4]) ** 2)

    @jax.jit
    def step(params, state, x, _):
        updates, state = tx.update(gradient_fn(params, x), state, params)
        return optax.apply_updates(params, updates), state

    tx = make_typical_optimizer()
    params = shard_params(catalog.make_params({"w1": (8, 12), "b1": (12,), "w2": (12, 4)}))
    batches = [shard_batch(x) for x in make_gradients(np.zeros((16, 8), "f4"))]
    state = sal.calibrate(
        tx, tx.init(params), params, (gradient_fn(params, x) for x in batches[:3])
    )
    with catalog.record_compilations() as compiled:
        params, state = catalog.run_steps(step, params, state, batches)
    assert compiled.count("jit(step)") == 1
    assert sal.report(state)["protect/consolidations"] == 2
    return params


@functools.cache
def train_mlp_on_single_device():
    return train_mlp(jax.device_put, jax.device_put, None)


@pytest.mark.parametrize(
    "specs",
    [
        P(),
        {"w1": P("data"), "b1": P(), "w2": P("data")},
        {"w1": P(None, "model"), "b1": P("model"), "w2": P("model")},
    ],
    ids=["data-parallel", "fsdp", "tensor-parallel"],
)
def test_training_matches_single_device(mesh, specs):
    expected = train_mlp_on_single_device()
    with jax.set_mesh(mesh):
        params = train_mlp(
            lambda weights: jax.device_put(weights, specs),
            lambda batch: jax.device_put(batch, P("data")),
            P("data") if mesh.explicit_axes else None,
        )
    assert_close(params, expected)


def test_shardings_are_stable_without_context_mesh(mesh):
    """Some scripts shard each array with `device_put` and never call `jax.set_mesh`."""
    tx, expected = make_optimizer("protection"), train_on_single_device("protection")[0]
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS)
    params, *grads = (jax.device_put(x, shardings) for x in (PARAMS, *make_gradients(PARAMS)))
    step, state = make_step(tx), jax.jit(tx.init)(params)
    with catalog.record_compilations() as compiled:
        params, state = catalog.run_steps(step, params, state, grads)
    assert compiled.count("jit(step)") == 1
    assert_close(params, expected)


def test_data_parallel_shard_map():
    tx, mesh = make_optimizer("all"), jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    params = catalog.make_params({"kernel": (5, 3)})
    grads = make_gradients(params)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data"), P()), out_specs=P())
    def step(params, state, shard_grads, batch):
        mean = jax.lax.pmean({"kernel": shard_grads[0]}, "data")
        return catalog.make_eager_step(tx)(params, state, mean, batch)

    shard_grads = [np.multiply.outer(np.float32([0, 2, 3, -1]), grad["kernel"]) for grad in grads]
    state = jax.device_put((params, tx.init(params)), jax.NamedSharding(mesh, P()))
    expected, _ = catalog.run_steps(make_step(tx), params, tx.init(params), grads)
    assert_close(catalog.run_steps(step, *state, shard_grads)[0], expected)


def test_checkpoint_restores_from_single_device_to_mesh(mesh, tmp_path):
    tx, grads = make_optimizer("protection"), make_gradients(PARAMS)
    saved = train_on_single_device("protection", 9)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        with jax.set_mesh(mesh):
            params = jax.device_put(PARAMS, SPECS)
            restored = checkpointer.restore(tmp_path / "saved", (params, jax.jit(tx.init)(params)))
            remaining_grads = [jax.device_put(grad, SPECS) for grad in grads[9:]]
            params, _ = catalog.run_steps(
                get_step("protection"), *restored, remaining_grads, start_index=9
            )
    assert_close(params, train_on_single_device("protection")[0])


def make_annotated_initializer(partitioning):
    """Returns an annotated initializer. Factors and sketches have another rank than the kernel."""
    return partitioning(nn.initializers.normal(), ("data", "model"))


def test_nnx_sharding_annotations(mesh):
    @nnx.jit
    def step(model, optimizer):
        grads = nnx.state(model)
        optimizer.update(model, grads, **make_extra_args(grads))

    with jax.set_mesh(mesh):
        model = nnx.Linear(
            6,
            12_000,
            rngs=nnx.Rngs(0),
            kernel_init=make_annotated_initializer(nnx.with_partitioning),
        )
        tx = make_optimizer("all")
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        before = jax.tree.map(jnp.copy, nnx.state(optimizer))
        specs = nnx.get_named_sharding(before, mesh)
        placed = jax.device_put(nnx.as_pure(before), nnx.as_pure(specs))  # Raises on a wrong rank.
        with catalog.record_compilations() as compiled:
            for _ in range(3):
                step(model, optimizer)
                optimizer.opt_state = sal.consolidate(optimizer.opt_state)
        assert compiled.count("jit(step)") == 1
        assert_sharded_like(nnx.state(optimizer), before)
        assert sal.report(optimizer)["protect/consolidations"] == 2
    assert model.kernel[...].sharding.spec == P("data", "model")
    assert all(x.size < 6 * 12_000 or not x.is_fully_replicated for x in jax.tree.leaves(placed))


def test_linen_partitioned_params(mesh):
    """As in Flax's guide, the state's shardings come from its `Partitioned` wrappers."""
    tx = make_optimizer("all")

    def init_run():
        kernel = make_annotated_initializer(nn.with_partitioning)(jax.random.key(0), (6, 12_000))
        params = {"kernel": kernel, "bias": jnp.ones(12_000)}
        return params, tx.init(params)

    with jax.set_mesh(mesh):
        shardings = nn.get_sharding(jax.eval_shape(init_run), mesh)
        params, state = jax.jit(init_run, out_shardings=shardings)()
        before = jax.tree.map(jnp.copy, state)
        grads = [jax.tree.map(jnp.copy, params)] * (BOUNDARY_INDEX + 1)
        with catalog.record_compilations() as compiled:
            params, state = catalog.run_steps(make_step(tx), params, state, grads)
        assert compiled.count("jit(step)") == 1
        assert_sharded_like(state, before)
    assert params["kernel"].names == ("data", "model")
    assert all(x.size < 6 * 12_000 or not x.is_fully_replicated for x in jax.tree.leaves(state))


@pytest.mark.parametrize("spec", [None, P()], ids=["unchanged", "replicated"])
def test_stacked_sharded_vectors(mesh, spec):
    """The stages stack these vectors without their wrappers, so Flax replicates the stack."""
    tx, params = make_optimizer("stability_score"), catalog.make_params([(8,)] * 12)
    _, expected = catalog.run_steps(make_step(tx), params, tx.init(params), make_gradients(params))
    with jax.set_mesh(mesh):
        params, *grads = jax.device_put([params, *make_gradients(params)], P("model"))
        _, state = catalog.run_steps(
            make_step(tx), params, jax.device_put(tx.init(params), spec), grads
        )
    assert_close(state, expected)
