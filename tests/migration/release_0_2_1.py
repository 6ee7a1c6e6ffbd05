"""The run behind the stored checkpoints. Release 0.2.1 wrote them, and they never change.

`format_1.msgpack` also contains that release's report, and its parameters after `STEPS` steps.
"""

from pathlib import Path

import jax
import numpy as np
import optax

import sal_optax as sal

DIRECTORY = Path(__file__).parent
BOUNDARIES, SAVED_AT, STEPS = (10, 20, 40), 32, 46
SHAPES = {
    "conv": {"bias": (4,), "kernel": (3, 3, 2, 4)},
    "embed": {"embedding": (11, 6)},
    "head": {"bias": (3,), "kernel": (6, 3)},
    # Eleven, so that the checkpoint's string keys sort differently from the indices.
    "gains": [(2,)] * 11,
    "layers": {"dense": {"bias": (2, 6), "kernel": (2, 6, 6)}},
}


def make_random_tree(seed, shapes=SHAPES, scale=1.0):
    random = np.random.RandomState(seed)
    return jax.tree.map(
        lambda shape: np.float32(scale * random.uniform(0.5, 2) * random.normal(size=shape)),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def make_params(shapes=SHAPES):
    return make_random_tree(1000, shapes)


def make_optimizer(**settings):
    # That release's `strength` did not scale the penalty, so this applies the upgrade step.
    defaults = {"strength": 30.0, "rank": 4, "settings": sal.protection.Settings(pull=2 / 30)}
    protection = sal.protect(**defaults | settings)
    return optax.chain(optax.clip_by_global_norm(1e6), protection, optax.adam(0.01))


def make_step(tx):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train_model(step, params, state, steps):
    """The third task starts with large gradients, so the stored penalty scale exceeds 1."""
    for index in steps:
        state = sal.consolidate(state) if index in BOUNDARIES else state
        params, state = step(
            params, state, make_random_tree(index, scale=20.0 if 20 <= index < 24 else 1.0)
        )
    return params, state
