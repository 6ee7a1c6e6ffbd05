"""The training loop that every fine-tuning method shares."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sal_optax.bench.finetuning.methods import AdamW
from sal_optax.bench.models import Weights


def _make_optimizer(learning_rate: Any, step_count: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, 1, max(step_count // 10, 1), step_count + 1)
    adamw = optax.adamw(lambda step: learning_rate * schedule(step + 1), weight_decay=0.01)
    return optax.chain(optax.clip_by_global_norm(1), adamw)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _train_step(
    method: AdamW, step_count: int, carry: Any, batch: Any, learning_rate: Any, strength: Any
) -> Any:
    params, state, opt_state = carry
    grads = jax.grad(lambda x: method.problem.loss_fn(method.get_weights(x), batch))(params)
    grads, state = method.regularize(grads, state, params, strength)
    updates, opt_state = _make_optimizer(learning_rate, step_count).update(grads, opt_state, params)
    return optax.apply_updates(params, method.constrain(updates, state, strength)), state, opt_state


def train_weights(
    method: AdamW,
    learning_rate: float,
    strength: Any,
    seed: int,
    on_step: Callable[[Any], None] = lambda state: None,
) -> Weights:
    """Trains on each task in turn, with warm-up, cosine decay and clipping."""
    params, state = method.init_params(seed), None
    for task in range(len(method.problem.references)):
        batches = method.problem.sample_batches(seed, task)
        step_count = len(jax.tree.leaves(batches)[0])
        opt_state = _make_optimizer(learning_rate, step_count).init(params)
        carry = jax.tree.map(jnp.copy, (params, method.start_task(state, params, task), opt_state))
        for step in range(step_count):
            batch = jax.tree.map(lambda x, step=step: x[step], batches)
            carry = _train_step(method, step_count, carry, batch, learning_rate, strength)
            on_step(jax.block_until_ready(carry[1]))
        params, state, _ = carry
    return method.get_weights(params)
