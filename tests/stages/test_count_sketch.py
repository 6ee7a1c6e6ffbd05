"""The count sketch of large tensors, and the stacking of vectors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

import sal_optax as sal
from sal_optax.stages.count_sketch import TreeSketcher

RNG = np.random.default_rng(3)
STAGES = [sal.stability_score, sal.soft_protect, sal.continuity_tax, sal.s_controlled_lr]


def center_columns(matrix):
    return matrix - matrix.mean(axis=0)


@pytest.mark.parametrize(
    "tensor",
    [
        RNG.normal(size=(300, 700)),
        np.ones((300, 700)),
        np.outer(RNG.normal(size=700), RNG.normal(size=300)),
        center_columns(RNG.normal(size=(300, 700))),  # Its unsigned column sums are zero.
        np.eye(512),
        RNG.normal(size=(3, 3, 128, 128)),
        RNG.normal(size=(70_000,)),
    ],
    ids=["noise", "constant", "rank one", "centered", "identity", "convolution", "vector"],
)
def test_sketch_preserves_norm(tensor):
    sketcher = TreeSketcher("test", tensor, exact=False)
    estimate = jax.jit(lambda x: sketcher.compute_norms(sketcher.compute_blocks(x)))(tensor)
    assert_allclose(estimate, norm(tensor), rtol=0.12)


def test_sketch_signs_match_checkpoint_format():
    tensor = np.ones((300, 700), np.float32)
    rng = np.random.RandomState(0)
    rows, columns = (rng.randint(2**32, size=n, dtype=np.uint32) | 1 for n in tensor.shape)
    signs = np.where(np.outer(rows, columns) >> 31, 1, -1)
    assert_allclose(
        TreeSketcher("test", tensor, False).compute_blocks(tensor)[0], signs.sum(axis=0)
    )


def make_deep_tree(steps):
    def sample_tensor(*shape):
        return np.float32(RNG.uniform(0.1, 3) * (1 + RNG.normal(size=(steps, *shape))))

    layers = [
        {"bias": sample_tensor(5), "kernel": sample_tensor(2, 5)} if i < 2 else sample_tensor(5)
        for i in range(13)
    ]
    return {"layers": layers, "wide": sample_tensor(100, 700)}


@pytest.mark.parametrize("stage", STAGES)
def test_sketched_and_stacked_metrics_match_exact(run_stage, stage):
    grads, params = make_deep_tree(8), make_deep_tree(8)
    _, sketched, state = run_stage(stage, grads, params)
    _, exact, exact_state = run_stage(stage, grads, params, exact=True)
    assert list(sketched) == list(exact)
    for key in exact:
        if "/layers/" in key and key.startswith("stability_score"):
            assert_allclose(sketched[key], exact[key], atol=1e-5, err_msg=key)
        elif key.endswith(("stability", "consistency", "salience", "convergence")):
            assert_allclose(sketched[key], exact[key], atol=0.08, err_msg=key)
    assert optax.tree.size(state) < 3_000 and optax.tree.size(exact_state) > 70_000


@pytest.mark.parametrize(
    "tx",
    [
        sal.stability_score(exact=True, history_length=10**6),
        sal.soft_protect(exact=True, history_length=10**6, score="analyzer"),
        sal.strain_bonus(exact=True),
        sal.s_controlled_lr(exact=True, window=10**6),
    ],
)
def test_exact_state_is_at_most_two_parameter_copies(tx):
    state = jax.eval_shape(tx.init, jax.ShapeDtypeStruct((1000, 1000), jnp.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 2 * 1000**2 + 50


@pytest.mark.parametrize("params_are_passed", [True, False])
def test_int8_parameter_is_ignored_after_adam(params_are_passed):
    """Adam's update of an int8 parameter is float32, so only the state identifies the leaf."""
    stages = [sal.continuity_tax(), sal.s_controlled_lr()]
    tx = optax.chain(optax.adam(0.1), *stages, *[sal.soft_protect()] * params_are_passed)
    params = {"base": np.ones((300, 300), np.int8), "vectors": [np.ones(3, "f4")] * 12}
    state = jax.eval_shape(tx.init, params)
    _, new_state = jax.eval_shape(tx.update, params, state, params if params_are_passed else None)
    assert new_state[1:] == state[1:]
    float_state = jax.eval_shape(tx.init, {"vectors": params["vectors"]})
    assert jax.tree.leaves(new_state[1:]) == jax.tree.leaves(float_state[1:])
    assert jax.eval_shape(sal.report, new_state) == jax.eval_shape(sal.report, float_state)


MESH_SCRIPT = """
import jax, numpy as np, optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
import sal_optax as sal

shapes = [(256, 512), (512, 256)] + [(512,)] * 10
specs = [P("x", "y"), P("x", "y")] + [P("y"), P()] * 5
random = np.random.default_rng(0)
weights = [np.float32(random.normal(size=shape)) for shape in shapes]
tx = optax.chain(sal.soft_protect(score="analyzer"), sal.continuity_tax(), sal.s_controlled_lr())

@jax.jit
def step(params, state):
    updates, state = tx.update(params, state, params)
    return optax.apply_updates(params, updates), state

expected, _ = step(*step(weights, jax.jit(tx.init)(weights)))
for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type, axis_type))
    with jax.set_mesh(mesh):
        params = jax.device_put(weights, [NamedSharding(mesh, spec) for spec in specs])
        start = jax.jit(tx.init)(params)
        compiled = step.lower(params, start).compile()
        params, state = compiled(*compiled(params, start))  # Raises if a sharding changed.
    gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
    assert not any("f32[256,512]" in line or "f32[512,256]" in line for line in gathers)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), params, expected)
"""


def test_sketches_and_stacks_on_mesh():
    result = subprocess.run([sys.executable, "-c", MESH_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
