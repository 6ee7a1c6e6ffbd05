"""The field and the cascade under JAX's transformations, on other platforms and in checkpoints."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import sal_optax as sal

pytestmark = pytest.mark.slow

FIELD = sal.EmergenceField(8, history_length=4)
CASCADE = sal.PulseCascade(max_pulses=6)
PATTERNS = np.sin(np.arange(48, dtype=np.float32) ** 2).reshape(6, 8)
CHECKPOINT_PATH = Path(__file__).with_name(
    "format_1.msgpack"
)  # to_bytes(run_steps(5)). Never modify it.


def init_states(root=PATTERNS[0]):
    return {"field": FIELD.init(), "cascade": CASCADE.initiate({"w": root})}


def step(states, pattern):
    field, readings = FIELD.observe(states["field"], pattern)
    key = jax.random.fold_in(jax.random.key(0), states["cascade"].next_id)
    measure = functools.partial(FIELD.measure, field)
    cascade, info = CASCADE.step(states["cascade"], key, None, measure)
    return {"field": field, "cascade": cascade}, (readings, info)


jitted_step = jax.jit(step)


def run_steps(steps):
    return functools.reduce(lambda s, x: jitted_step(s, x)[0], PATTERNS[:steps], init_states())


def test_single_trace_with_donation():
    donating_step = jax.jit(chex.assert_max_traces(lambda s, x: step(s, x), n=1), donate_argnums=0)
    root = jnp.asarray(PATTERNS[0])
    states = init_states(root)
    for pattern in PATTERNS:
        states, _ = donating_step(states, pattern)
    chex.assert_trees_all_equal(states, run_steps(6))
    assert not root.is_deleted()


def test_vmap_of_scan_matches_loop():
    streams = np.stack([PATTERNS[::-1], PATTERNS])
    states = jax.vmap(lambda stream: jax.lax.scan(step, init_states(stream[0]), stream)[0])(streams)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], states), run_steps(6), atol=2e-3)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_state_dtypes_are_stable_with_x64(dtype):
    with jax.enable_x64():
        pattern = jnp.asarray(PATTERNS[0], dtype)
        stepped, _ = jax.eval_shape(step, init_states(pattern), pattern)
        chex.assert_trees_all_equal_shapes_and_dtypes(stepped, init_states(pattern))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowers_at_highest_precision(platform):
    """`jax.export` also raises on any host callback."""

    def run_machines(states):
        wide = CASCADE.initiate(jnp.ones(100))
        searched = CASCADE.run(wide, jax.random.key(0), jnp.tanh, lambda x: x[:3], 2)
        return step(states, PATTERNS[0]), FIELD.observe_batch(states["field"], PATTERNS), searched

    exported = jax.export.export(jax.jit(run_machines), platforms=[platform])(init_states())
    assert exported.platforms == (platform,)
    products = [line for line in exported.mlir_module().splitlines() if "dot_general %" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_resumes_bitwise_from_msgpack_and_orbax(tmp_path):
    saved = run_steps(5)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "saved", init_states())
    for restored in (
        from_orbax,
        serialization.from_bytes(init_states(), serialization.to_bytes(saved)),
    ):
        chex.assert_trees_all_equal(jitted_step(restored, PATTERNS[5])[0], run_steps(6))


def test_released_checkpoint_resumes():
    restored = serialization.from_bytes(init_states(), CHECKPOINT_PATH.read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, init_states())
    assert [state.format_version for state in restored.values()] == [1, 1]
    states, (readings, info) = jitted_step(restored, PATTERNS[5])
    chex.assert_trees_all_close(
        readings, FIELD.measure(run_steps(5)["field"], PATTERNS[5]), atol=1e-5
    )
    assert info.measured == 6
    assert states["cascade"].best.fitness >= restored["cascade"].best.fitness > 0


@pytest.mark.parametrize("storage", ["pinned_host", "ref"])
def test_offloaded_and_ref_inputs_match_device_arrays(storage):
    def store_tree(tree):
        if storage == "ref":
            return jax.tree.map(lambda x: jax.new_ref(jnp.asarray(x)), tree)
        device = jax.devices()[0]
        return jax.device_put(
            tree, jax.sharding.make_single_device_sharding(device, memory_kind=storage)
        )

    def call_methods(states, patterns, pattern):
        field, cascade, key = states["field"], states["cascade"], jax.random.key(0)
        return (
            FIELD.measure(field, pattern),
            FIELD.observe(field, pattern),
            FIELD.observe_batch(field, patterns),
            CASCADE.initiate(pattern),
            CASCADE.step(cascade, key, None, lambda x: x["w"][:3]),
            CASCADE.run(cascade, key, None, lambda x: x["w"][:3], 2),
            CASCADE.emerge(cascade),
        )

    inputs = run_steps(5), PATTERNS, PATTERNS[5]
    expected = jax.device_get(call_methods(*inputs))
    chex.assert_trees_all_equal(jax.device_get(call_methods(*store_tree(inputs))), expected)


@pytest.mark.parametrize("varying_input", ["root", "key", "patterns"])
def test_one_search_per_device_inside_shard_map(varying_input):
    def run_search(root, key, patterns):
        field, _ = FIELD.observe_batch(FIELD.init(), patterns[0])
        measure_fn = functools.partial(FIELD.measure, field)
        state, _ = CASCADE.run(CASCADE.initiate(root[0]), key[0], None, measure_fn, 2)
        return state.best.fitness[None]

    inputs = {"root": PATTERNS[:1], "key": jax.random.key(0)[None], "patterns": PATTERNS[None]}
    sharded_search = jax.shard_map(
        run_search,
        mesh=jax.make_mesh((1,), ("seed",), (jax.sharding.AxisType.Auto,)),
        in_specs=tuple(jax.P("seed") if name == varying_input else jax.P() for name in inputs),
        out_specs=jax.P("seed"),
    )
    actual = jax.jit(sharded_search)(*inputs.values())
    np.testing.assert_allclose(actual, jax.jit(run_search)(*inputs.values()), atol=1e-5)


def check_meshes():
    def run_machines(patterns):
        field, readings = FIELD.observe_batch(FIELD.init(), patterns)
        pool = CASCADE.initiate(patterns.mean(axis=0))
        measure = functools.partial(FIELD.measure, field)
        return readings, CASCADE.run(pool, jax.random.key(0), None, measure, 3)[1].best_fitness

    expected = jax.device_get(jax.jit(run_machines)(PATTERNS))
    for axis_type in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type, axis_type))):
            sharded = jax.jit(run_machines)(jax.device_put(PATTERNS, jax.P("data", "model")))
        chex.assert_trees_all_close(jax.device_get(sharded), expected, atol=1e-4)


def test_sharded_patterns_match_single_device():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True)
    assert child.returncode == 0, child.stderr.decode()


if __name__ == "__main__":
    check_meshes()
