"""Linear models whose outputs and gradients can be derived in closed form."""

import jax
import numpy as np
import optax

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def make_batch(seed, batch_size=8, classes=3, tokens=()):
    labels = np.random.default_rng(seed).integers(classes, size=(batch_size, *tokens), dtype="i4")
    return {"x": sample_normal(seed, batch_size, *tokens, 4), "y": labels}


def classification_loss(params, batch):
    logits = batch["x"] @ params
    return cross_entropy(logits, batch["y"]).mean(), logits


def regression_loss(params, batch):
    predictions = batch["x"] @ params
    return optax.squared_error(predictions.sum(-1), batch["y"] * 1.0).mean(), predictions


def get_replay_gradients(tx, batch, *weights, **kwargs):
    """Returns what `tx` adds to a zero gradient at each of `weights`, and the final state."""
    update, state, gradients = jax.jit(tx.update), tx.init(weights[0]), []
    kwargs["loss_scale"] = 1.0  # so that no measurement is compiled
    for params in weights:
        gradient, state = update(
            optax.tree.zeros_like(params), state, params, batch=batch, **kwargs
        )
        gradients.append(gradient)
    return gradients, state


def make_trainer(tx, loss_fn):
    @jax.jit
    def train_step(params, state, batch):
        grads, _ = jax.grad(loss_fn, has_aux=True)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    def train(params, state, batches):
        for batch in batches:
            params, state = jax.block_until_ready(train_step(params, state, batch))
        return params, state

    return train
