"""Compares each stage, with SGD and Adam, to the optimizer alone on scikit-learn's digits.

Writes stages_on_digits.png, which shows the stages' metrics during one run.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import rich
from flax import linen as nn
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sal_optax as sal
from sal_optax import plots

MODEL = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
DEFAULTS = {
    "stability_score()": sal.stability_score(),
    "soft_protect()": sal.soft_protect(),
    "continuity_tax()": sal.continuity_tax(),
    "strain_bonus()": sal.strain_bonus(),
    "s_controlled_lr()": sal.s_controlled_lr(),
}
OPTIONS = {
    "protective_strain()": sal.protective_strain(),
    "soft_protect, hard": sal.soft_protect(soft_protection=False),
    "soft_protect, analyzer": sal.soft_protect(score="analyzer"),
    "soft_protect, raw (published)": sal.soft_protect(score="raw"),
    "s_controlled_lr, published": sal.s_controlled_lr(rule="published"),
}


@functools.cache
def load_dataset():
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, test_size=0.25, random_state=0)
    return jax.tree.map(lambda x: x.astype(np.float32 if x.ndim > 1 else np.int32), parts)


def train_model(tx, seed, steps, batch_size, metrics_fn=lambda state: None):
    """Returns the final test accuracy in percent, and `metrics_fn(state)` for each step."""
    images, test_images, labels, test_labels = map(jnp.asarray, load_dataset())
    model_key, order_key = jax.random.split(jax.random.key(seed))
    epoch_keys = jax.random.split(order_key, steps * batch_size // len(images) + 1)
    order = jax.vmap(lambda key: jax.random.permutation(key, len(images)))(epoch_keys)
    batches = order.ravel()[: steps * batch_size].reshape(steps, batch_size)

    def loss_fn(params, batch):
        logits = MODEL.apply(params, images[batch])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch]).mean()

    def step(carry, batch):
        params, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), metrics_fn(state)

    params = MODEL.init(model_key, images[:1])
    (params, _), history = jax.lax.scan(step, (params, tx.init(params)), batches)
    return 100 * jnp.mean(MODEL.apply(params, test_images).argmax(1) == test_labels), history


def compute_mean_accuracy(tx, seeds, steps, batch_size):
    run = jax.jit(lambda seed: train_model(tx, seed, steps, batch_size)[0])
    return np.mean([run(seed) for seed in seeds])


def plot_metrics(steps, batch_size):
    tx = optax.chain(sal.stability_score(), optax.adam(1e-2), *list(DEFAULTS.values())[1:])
    _, history = train_model(tx, 0, steps, batch_size, sal.report)
    figure, axes = plt.subplots(2, 2, figsize=(11, 6.5), layout="constrained")
    plots.spectrum_over_time(history, ax=axes[0, 0])
    plots.protection_by_layer(history, ax=axes[0, 1])
    plots.salience_trace(history, ax=axes[1, 0], linewidth=0.7)
    plots.convergence_trace(history, ax=axes[1, 1], linewidth=0.7)
    figure.savefig("stages_on_digits.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--short", action="store_true", help="one stage, one seed, 200 steps")
    args = parser.parse_args()
    steps, seeds = (200, [0]) if args.short else (args.steps, range(5))
    stages = {"soft_protect()": sal.soft_protect()} if args.short else DEFAULTS | OPTIONS

    table = Table("stage", "before SGD 0.1", "after Adam 1e-3", title="Test accuracy (%)")
    for name, stage in ({"none": optax.identity()} | stages).items():
        chains = optax.chain(stage, optax.sgd(0.1)), optax.chain(optax.adam(1e-3), stage)
        accuracies = [compute_mean_accuracy(tx, seeds, steps, args.batch_size) for tx in chains]
        table.add_row(name, *(f"{accuracy:.1f}" for accuracy in accuracies))
    rich.print(table)
    plot_metrics(steps, args.batch_size)


if __name__ == "__main__":
    main()
