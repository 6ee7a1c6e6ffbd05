"""Linen, NNX and Equinox models, adapters, low precision and the size of the state."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sal_optax as sal

from . import problems
from .problems import ADAM, CLASS_COUNT, FEATURE_COUNT, FRESH_INPUTS, PARAMS, REFERENCE

pytestmark = pytest.mark.slow

NEW_BATCHES = problems.draw_inputs(1, 6, 300, 16)


def check_protection(apply_fn, params, min_reduction=5):
    """Regresses the outputs to 1 on new inputs, with and without protection."""

    def make_optimizer(strength):
        stage = sal.protect_outputs(
            apply_fn, REFERENCE, divergence="squared_error", strength=strength
        )
        return optax.chain(stage, ADAM)

    def compute_loss(params, inputs):
        return jnp.mean(jnp.square(apply_fn(params, inputs) - inputs[:, 4:9]))

    @jax.jit
    def train(strength, opt_state):
        def step(carry, inputs):
            grads = jax.grad(compute_loss)(carry[0], inputs)
            updates, opt_state = make_optimizer(strength).update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), opt_state), None

        trained, _ = jax.lax.scan(step, (params, opt_state), NEW_BATCHES)[0]
        drift = jnp.mean(
            jnp.square(apply_fn(trained, FRESH_INPUTS) - apply_fn(params, FRESH_INPUTS))
        )
        return drift, compute_loss(params, NEW_BATCHES[0]) - compute_loss(trained, NEW_BATCHES[0])

    opt_state = make_optimizer(1.0).init(params)
    (plain_drift, plain_gain), (drift, gain) = train(0.0, opt_state), train(1.0, opt_state)
    assert drift < plain_drift / min_reduction
    assert gain > 0.85 * plain_gain
    return opt_state


def test_linen_with_partitioned_boxes():
    initializer = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
    model = nn.Sequential([nn.Dense(16, kernel_init=initializer), nn.tanh, nn.Dense(CLASS_COUNT)])
    check_protection(model.apply, model.init(jax.random.key(0), REFERENCE[0]))


def test_equinox():
    model = eqx.nn.MLP(FEATURE_COUNT, CLASS_COUNT, 16, 1, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    params = optax.tree.scale(2, params)  # outputs of the targets' size, as in a trained model
    check_protection(lambda params, x: jax.vmap(eqx.combine(params, static))(x), params)


def test_lora_over_a_quantized_base_neither_stores_nor_embeds_it():
    base = jnp.asarray(30 * problems.draw_normal(0, FEATURE_COUNT, 4096), jnp.int8)
    head = jnp.asarray(problems.draw_normal(1, 4096, CLASS_COUNT) / 64)
    params = {"a": problems.draw_normal(2, FEATURE_COUNT, 4) / 3, "b": np.zeros((4, 4096), "f4")}

    def apply_fn(params, inputs):
        return jnp.tanh(inputs @ (base / 60) + inputs @ params["a"] @ params["b"]) @ head

    opt_state = check_protection(apply_fn, params)
    assert opt_state[0].curvature["a"].mean_eigenvalue.item() > 0
    assert not any(x.shape == base.shape for x in jax.tree.leaves(opt_state))
    tx = sal.protect_outputs(apply_fn, REFERENCE, divergence="squared_error")
    program = jax.jit(tx.update).lower(params, opt_state[0], params).as_text()
    assert max(map(len, program.splitlines())) < base.size / 4


def test_integer_and_masked_weights_in_the_tree_pass_through():
    params = PARAMS | {"scale": np.int8(2)}
    mask = {"hidden": True, "head": False, "scale": True}
    tx = sal.protect_outputs(
        lambda p, x: p["scale"] * problems.apply_fn(p, x), REFERENCE, divergence="kl", mask=mask
    )
    updates, state = tx.update(params, tx.init(params), params)
    assert set(state.get_anchors()) == {"hidden/bias", "hidden/kernel"}
    chex.assert_trees_all_equal(updates["head"], params["head"])
    assert not np.allclose(updates["hidden"]["kernel"], params["hidden"]["kernel"])


def test_nnx_optimizer_with_add_reference_and_carry_over():
    model = nnx.LoRALinear(FEATURE_COUNT, CLASS_COUNT, lora_rank=2, rngs=nnx.Rngs(0))
    graphdef, _, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def apply_fn(params, inputs):
        return nnx.merge(graphdef, params, frozen, copy=True)(inputs)

    tx = optax.chain(sal.protect_outputs(apply_fn, REFERENCE, divergence="kl"), ADAM)
    optimizer, traces = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam), []

    @nnx.jit
    def train_step(model, optimizer, inputs):
        traces.append(None)
        argument = nnx.DiffState(0, nnx.LoRAParam)
        optimizer.update(
            model,
            nnx.grad(lambda m: jnp.mean((m(inputs) - inputs[:, 4:9]) ** 2), argnums=argument)(
                model
            ),
        )

    for inputs in NEW_BATCHES[:6]:
        train_step(model, optimizer, inputs)
    assert sal.report(optimizer)["protect_outputs/divergence"] > 0
    params = nnx.state(model, nnx.LoRAParam)
    optimizer.opt_state = sal.add_reference(tx, optimizer.opt_state, params, NEW_BATCHES[:4])
    optimizer.opt_state = sal.carry_over(optimizer, params, optimizer.opt_state)
    train_step(model, optimizer, NEW_BATCHES[0])
    assert sal.report(optimizer)["protect_outputs/references"] == 2
    assert len(traces) == 1


def test_bfloat16_weights_keep_their_dtype():
    params = optax.tree.cast(jax.tree.map(jnp.asarray, PARAMS), jnp.bfloat16)
    tx = optax.chain(problems.STAGE, ADAM)
    trained, (state, _) = problems.train(tx, params, tx.init(params))
    plain, _ = problems.train(ADAM, params, ADAM.init(params))
    chex.assert_trees_all_equal_dtypes(trained, state.anchor, params)
    assert problems.compute_kl(trained) < problems.compute_kl(plain) / 10


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_state_of_a_1b_model_is_under_1_3_times_its_weights(dtype):
    shapes = {
        "embedding": (128_256, 2048),
        "up": (16, 2048, 8192),
        "gate": (16, 2048, 8192),
        "down": (16, 8192, 2048),
    }
    shapes |= {"query": (16, 2048, 2048), "out": (16, 2048, 2048), "key_value": (16, 2048, 1024)}
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}

    def apply_fn(params, tokens):
        def apply_layer(x, layer):
            x += (x @ layer["query"] * jnp.tile(x @ layer["key_value"], 2)) @ layer["out"]
            return x + (x @ layer["up"] * (x @ layer["gate"])) @ layer["down"], None

        layers = {name: x for name, x in params.items() if name != "embedding"}
        return (
            jax.lax.scan(apply_layer, params["embedding"][tokens], layers)[0]
            @ params["embedding"].T
        )

    tx = sal.protect_outputs(apply_fn, np.zeros((64, 8, 512), "i4"), divergence="kl")
    sizes = [
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
        for tree in (jax.eval_shape(tx.init, params), params)
    ]
    assert 1 < sizes[0] / sizes[1] < 1.3
