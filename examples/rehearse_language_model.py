"""Fine-tunes a byte-level English language model on Python, German and C in sequence.

Prints each method's test loss, averaged over the four corpora. "own samples" is generative replay:
before each corpus, it fills the replay buffer with sequences sampled from the model.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal
from sal_optax import baselines
from sal_optax.bench.data.streams import sample_batch
from sal_optax.bench.data.text import build_text_stream, load_corpora
from sal_optax.bench.models import MODELS

MODEL, CONTEXT_LENGTH, BATCH_SIZE, CAPACITY, TASK_COUNT = (
    MODELS["transformer-small"],
    64,
    16,
    256,
    4,
)
ADAM = optax.adam(optax.linear_schedule(0, 1e-3, 20))


def loss_fn(params, batch):
    logits = MODEL.apply(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), logits


@functools.partial(jax.jit, static_argnums=0)
def train_steps(tx, params, opt_state, stream, key, tasks):
    """Runs one step per row of `tasks`, which contains each sequence's corpus index."""

    def step(carry, key_and_tasks):
        params, opt_state = carry
        batch = sample_batch(stream, *key_and_tasks)
        grads, _ = jax.grad(loss_fn, has_aux=True)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params, batch=batch)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(step, (params, opt_state), (jax.random.split(key, len(tasks)), tasks))[0]


@jax.jit
def sample_sequences(params, key):
    """Samples `CAPACITY` sequences, each starting with a space."""

    def sample_token(index, text):
        logits = MODEL.apply(params, text[:, :-1])[:, index]
        return text.at[:, index + 1].set(
            jax.random.categorical(jax.random.fold_in(key, index), logits)
        )

    text = jax.lax.fori_loop(
        0, CONTEXT_LENGTH, sample_token, jnp.full((CAPACITY, CONTEXT_LENGTH + 1), ord(" "))
    )
    return text[:, :-1], text[:, 1:]


@jax.jit
def compute_test_loss(params, stream):
    windows = stream.held_out.reshape(-1, BATCH_SIZE, CONTEXT_LENGTH + 1).astype(jnp.int32)
    return jax.lax.map(lambda w: loss_fn(params, (w[:, :-1], w[:, 1:]))[0], windows).mean()


def fine_tune(method, tx, params, stream, seed, steps):
    opt_state, keys = tx.init(params), iter(jax.random.split(jax.random.key(seed), 4 * TASK_COUNT))
    if method in ("replay", "rehearse"):
        english = sample_batch(stream, next(keys), jnp.zeros(CAPACITY, jnp.int32))
        opt_state = sal.remember(opt_state, [english], slots=CAPACITY // TASK_COUNT)
    for task in range(1, TASK_COUNT):
        if method == "own samples":
            opt_state = sal.remember(
                opt_state, [sample_sequences(params, next(keys))], slots=CAPACITY
            )
        tasks = jnp.full((steps, BATCH_SIZE), task, jnp.int32)
        if method == "joint":
            tasks = jax.random.randint(next(keys), tasks.shape, 0, TASK_COUNT)
        params, opt_state = train_steps(tx, params, opt_state, stream, next(keys), tasks)
    return float(compute_test_loss(params, stream))


def main(pretraining_steps, steps, seeds):
    stream = build_text_stream(list(load_corpora().values()), CONTEXT_LENGTH)
    key, english = jax.random.key(1000), jnp.zeros((pretraining_steps, BATCH_SIZE), jnp.int32)
    batch = sample_batch(stream, key, english[0])
    params = MODEL.init(key, batch[0])
    params, _ = train_steps(ADAM, params, ADAM.init(params), stream, key, english)

    rehearse_tx = optax.chain(sal.rehearse(loss_fn, batch, CAPACITY), ADAM)
    methods = {
        "adam": ADAM,
        "joint": ADAM,
        "replay": optax.chain(baselines.replay(loss_fn, batch, CAPACITY, strength=0.3), ADAM),
        "rehearse": rehearse_tx,
        "own samples": rehearse_tx,
    }
    losses = {
        name: [fine_tune(name, tx, params, stream, seed, steps) for seed in range(seeds)]
        for name, tx in methods.items()
    }
    adam_loss, joint = np.mean(losses["adam"]), np.mean(losses["joint"])
    for name, seed_losses in losses.items():
        gap_closed = (adam_loss - np.mean(seed_losses)) / (adam_loss - joint)
        mean, std = np.mean(seed_losses), np.std(seed_losses)
        print(f"{name:12} {mean:.3f} ± {std:.3f}   {gap_closed:4.0%} of the gap")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--short", action="store_true", help="smoke test")
    args = parser.parse_args()
    main(*((10, 5, 1) if args.short else (2000, 250, args.seeds)))
