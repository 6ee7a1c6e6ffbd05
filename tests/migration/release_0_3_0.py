"""The training runs behind the checkpoints that release 0.3.0 wrote. Never regenerate them.

Running this file as a script, with 0.3.0 installed, wrote `release_0_3_0.msgpack` and
`release_0_3_0.orbax`. The first also contains each run's report and its final parameters.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import sal_optax as sal
from sal_optax import baselines

MSGPACK_PATH = Path(__file__).with_name("release_0_3_0.msgpack").resolve()
ORBAX_PATH = MSGPACK_PATH.with_suffix(".orbax")
# The change at step 260 is not announced, so the checkpoint is inside a confirmation window.
TASK_STARTS, GIVEN_BOUNDARIES, SAVE_STEP, FINAL_STEP = (60, 260), (60, 375), 290, 385
FIELD, CASCADE = sal.EmergenceField(8, history_length=4), sal.PulseCascade(max_pulses=6)


def make_batch(step):
    """Each task has its own two classes and its own input distribution."""
    task, random = sum(step >= start for start in TASK_STARTS), np.random.RandomState(step)
    labels = 2 * task + random.randint(2, size=8)
    scales = np.where(np.arange(6) // 2 == task, 1.0, 0.1)
    inputs = 2 * np.eye(6)[labels] + scales * random.normal(size=(8, 6))
    return {"x": np.float32(inputs), "y": np.int32(labels)}


def make_params():
    random = np.random.RandomState(1000)
    return {
        name: {"bias": np.zeros(shape[1], "f4"), "kernel": np.float32(random.randn(*shape) / 3)}
        for name, shape in {"hidden": (6, 5), "output": (5, 6)}.items()
    }


def loss_fn(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    logits = hidden @ params["output"]["kernel"] + params["output"]["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), logits


def make_chain(transformation):
    return optax.chain(transformation, optax.sgd(0.02, momentum=0.5))


OPTIMIZERS = {
    "protect": optax.chain(sal.protect(rank=4), optax.adam(0.01)),
    "rehearse": make_chain(sal.rehearse(loss_fn, make_batch(0), 16)),
    "stability_score": make_chain(sal.stability_score()),
    "soft_protect": make_chain(sal.soft_protect()),
    "soft_protect_analyzer": make_chain(sal.soft_protect(score="analyzer", exact=True)),
    "continuity_tax": make_chain(sal.continuity_tax()),
    "strain_bonus": make_chain(sal.strain_bonus(signal="hidden", hidden_size=6)),
    "protective_strain": make_chain(sal.protective_strain()),
    "s_controlled_lr": optax.chain(optax.sgd(0.02), sal.s_controlled_lr()),
    "s_controlled_lr_published": optax.chain(
        optax.sgd(0.02), sal.s_controlled_lr(rule="published")
    ),
    "l2_anchor": make_chain(baselines.l2_anchor()),
    "online_ewc": make_chain(baselines.online_ewc(1.0)),
    "streaming_ewc": make_chain(baselines.streaming_ewc(1.0)),
    "synaptic_intelligence": make_chain(baselines.synaptic_intelligence()),
    "mas": make_chain(baselines.mas()),
    "upgd": baselines.upgd(optax.sgd(0.02)),
    "replay": make_chain(baselines.replay(loss_fn, make_batch(0), 16)),
    "der": make_chain(baselines.der(loss_fn, make_batch(0), 16)),
}
WITH_BOUNDARIES = {"protect", "l2_anchor", "online_ewc", "synaptic_intelligence", "mas"}


@functools.cache
def get_train_step(name):
    @jax.jit
    def train_step(params, opt_state, batch):
        (loss, logits), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, batch)
        sensitivity = jax.tree.map(jnp.abs, grads)
        extra_args = {"value": loss, "h": logits.mean(0), "sensitivity": sensitivity}
        updates, opt_state = OPTIMIZERS[name].update(
            grads, opt_state, params, batch=batch, **extra_args
        )
        return optax.apply_updates(params, updates), opt_state

    return train_step


def train_model(name, params, opt_state, steps):
    for step in steps:
        if step in GIVEN_BOUNDARIES and name in WITH_BOUNDARIES:
            opt_state = sal.consolidate(opt_state)
        params, opt_state = get_train_step(name)(params, opt_state, make_batch(step))
    return params, opt_state


def init_machines():
    return {"field": FIELD.init(), "cascade": CASCADE.initiate({"w": jnp.ones(8)})}


@jax.jit
def step_machines(states, step):
    field, _ = FIELD.observe(states["field"], jnp.sin(step * jnp.arange(8.0)))
    measure = functools.partial(FIELD.measure, field)
    cascade, _ = CASCADE.step(states["cascade"], jax.random.key(step), None, measure)
    return {"field": field, "cascade": cascade}


def write_checkpoints():
    states, expected = {}, {}
    for name, tx in OPTIMIZERS.items():
        params = make_params()
        params, states[name] = train_model(name, params, tx.init(params), range(SAVE_STEP))
        final_params, _ = train_model(name, params, states[name], range(SAVE_STEP, FINAL_STEP))
        report = dict(sal.report(states[name]))
        expected[name] = {"params": params, "report": report, "final_params": final_params}
    states["machines"] = functools.reduce(step_machines, range(5), init_machines())
    expected["machines"] = functools.reduce(step_machines, range(5, 7), states["machines"])
    MSGPACK_PATH.write_bytes(serialization.to_bytes({"states": states, "expected": expected}))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(ORBAX_PATH, states)


if __name__ == "__main__":
    write_checkpoints()
