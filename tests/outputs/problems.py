"""A small classifier and a small causal language model, with cached compiled runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal

FEATURE_COUNT, CLASS_COUNT = 12, 5


def draw_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


PARAMS = {
    "hidden": {"kernel": draw_normal(0, FEATURE_COUNT, 16) / 2, "bias": draw_normal(1, 16) / 10},
    "head": {"kernel": draw_normal(2, 16, CLASS_COUNT) / 2},
}


def apply_fn(params, inputs):
    hidden = jnp.tanh(inputs @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["head"]["kernel"]


def draw_inputs(task, seed, *shape):
    """Each of three tasks has most of its variance in four features of its own."""
    scales = np.where(np.arange(FEATURE_COUNT) // 4 == task, 1, 0.1).astype("f4")
    return draw_normal(seed, *shape, FEATURE_COUNT) * scales


REFERENCE = draw_inputs(0, 3, 16, 16)
FRESH_INPUTS = draw_inputs(0, 4, 2048)


def compute_loss(params, inputs, task=1):
    labels = jnp.argmax(inputs @ draw_normal(10 + task, FEATURE_COUNT, CLASS_COUNT), axis=-1)
    logits = apply_fn(params, inputs).astype("f4")
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def compute_kl(params, inputs=FRESH_INPUTS, original=PARAMS):
    new, old = (jax.nn.log_softmax(apply_fn(x, inputs).astype("f4")) for x in (params, original))
    return float(optax.losses.kl_divergence_with_log_targets(new, old).mean())


def compute_gain(params, task=1):
    inputs = draw_inputs(task, 5, 2048)
    return float(compute_loss(PARAMS, inputs, task) - compute_loss(params, inputs, task))


def make_stage(reference=REFERENCE, **settings):
    return sal.protect_outputs(apply_fn, reference, **{"divergence": "kl"} | settings)


STAGE = make_stage()


@functools.cache
def get_initial_state():
    return STAGE.init(PARAMS)


def train(tx, params, opt_state, task=1, step_count=300, loss_scale=1.0):
    def step(carry, inputs):
        params, opt_state = carry
        grads = jax.grad(lambda x: loss_scale * compute_loss(x, inputs, task))(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(step, (params, opt_state), draw_inputs(task, 6, step_count, 16))[0]


ADAM = optax.adam(optax.cosine_decay_schedule(0.02, 300), eps=1e-20)


@jax.jit
def train_with_adam(state, strength=1.0, loss_scale=1.0, params=PARAMS):
    """Returns the weights and the state of the stage."""
    tx = optax.chain(make_stage(strength=strength), ADAM)
    params, opt_state = train(tx, params, (state, ADAM.init(params)), loss_scale=loss_scale)
    return params, opt_state[0]


VOCABULARY_SIZE = 100
LANGUAGE_PARAMS = {
    "embedding": draw_normal(7, VOCABULARY_SIZE, 8),
    "head": draw_normal(8, 8, VOCABULARY_SIZE),
}


def apply_causal(params, tokens):
    return jnp.tanh(jnp.cumsum(params["embedding"][tokens], axis=1)) @ params["head"]


def draw_tokens(seed, *shape):
    return np.random.default_rng(seed).integers(1, VOCABULARY_SIZE, shape)
