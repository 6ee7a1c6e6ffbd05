"""Assertions that the tests of all packages share."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sal_optax as sal

from ..notation import format_traced, group_by_suffix


def format_matrices(apply_fn, params, *inputs):
    """The traced layouts by name suffix, without those of unstacked vectors."""
    groups = group_by_suffix(params, format_traced(apply_fn, params, *inputs))
    return {suffix: letters for suffix, letters in groups.items() if letters != "o"}


def assert_requires_tracing(params):
    with pytest.raises(ValueError, match=r"dimension_numbers=sal\.trace_layouts\("):
        jax.eval_shape(sal.protect().init, params)


def compute_next_token_loss(logits, tokens):
    logits = logits[:, :-1].astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def make_token_tasks(vocabulary_size, length=8):
    half = vocabulary_size // 2
    old, new = np.random.default_rng(0).integers(1, half, (2, 2, length), dtype="int32")
    return old, new + half


def assert_protects(*arguments, **options):
    assert measure_relative_forgetting(*arguments, **options) < 0.5


def measure_relative_forgetting(loss_fn, params, old, new, learning_rate=3e-3):
    """Trains on `old`, consolidates and trains on `new`. Returns forgetting relative to Adam."""
    layouts = sal.trace_layouts(loss_fn, params, old)

    def make_optimizer(strength):
        protection = sal.protect(strength, rank=16, detect=False, dimension_numbers=layouts)
        return optax.chain(protection, optax.adam(learning_rate))

    @jax.jit
    def train_step(strength, params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = make_optimizer(strength).update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def train_task(strength, params, state, batch):
        for _ in range(150):  # to convergence, since the anchor is a moving average
            params, state, loss = train_step(strength, params, state, batch)
        return params, state, loss

    params, state, initial_loss = train_task(1.0, params, make_optimizer(1.0).init(params), old)
    state = sal.consolidate(state)
    forgetting = {}
    for strength in (0.0, 1.0):
        new_params, new_state, loss = train_task(strength, params, state, new)
        assert sal.report(new_state)["protect/consolidations"] == 1
        assert loss < train_step(strength, params, state, new)[2]
        forgetting[strength] = train_step(strength, new_params, new_state, old)[2] - initial_loss
    assert forgetting[0.0] > 0
    return float(forgetting[1.0] / forgetting[0.0])


def read_finetuning_snippet(package):
    """Returns the snippet of the fine-tuning page that imports `package`."""
    page = (Path(__file__).parents[3] / "docs" / "finetuning.md").read_text(encoding="utf-8")
    (snippet,) = (x for x in re.findall(r"```python3\n(.*?)```", page, re.DOTALL) if package in x)
    return snippet
