"""Class-incremental learning on Fashion-MNIST: the head grows from five classes to ten.

`sal.carry_over` migrates the optimizer state to the larger model. No old data is replayed, and
the task boundary is not given.
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax

import sal_optax as sal
from sal_optax.bench.data.fashion import load_fashion_mnist


def make_model(class_count):
    return nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(class_count)])


def train_task(tx, model, params, opt_state, images, labels):
    def loss_fn(params, x, y):
        logits = model.apply(params, x / 255)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(carry, batch):
        params, opt_state = carry
        updates, opt_state = tx.update(jax.grad(loss_fn)(params, *batch), opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(step, (params, opt_state), (images, labels))[0]


def evaluate_optimizer(tx, data, steps, seed):
    images, test_images = (x.reshape(len(x), -1) for x in (data.train_images, data.test_images))
    labels, rng, key = (
        np.int32(data.train_labels),
        np.random.default_rng(seed),
        jax.random.key(seed),
    )
    old, new = (rng.choice(np.flatnonzero(labels // 5 == half), (steps, 128)) for half in (0, 1))

    params = make_model(5).init(key, images[:1] / 255)
    params, opt_state = train_task(
        tx, make_model(5), params, tx.init(params), images[old], labels[old]
    )

    grown_params = make_model(10).init(key, images[:1] / 255)
    params = jax.tree.map(
        lambda new, old: new.at[..., : old.shape[-1]].set(old), grown_params, params
    )
    opt_state = sal.carry_over(tx, params, opt_state)
    params, _ = train_task(tx, make_model(10), params, opt_state, images[new], labels[new])
    return 100 * np.mean(
        make_model(10).apply(params, test_images / 255).argmax(-1) == data.test_labels
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="smoke test with one seed")
    steps, seeds = (300, 1) if parser.parse_args().short else (1000, 3)
    data, adam = load_fashion_mnist(), optax.adam(1e-3)
    for name, tx in {"Adam": adam, "protect + Adam": optax.chain(sal.protect(), adam)}.items():
        scores = [evaluate_optimizer(tx, data, steps, seed) for seed in range(seeds)]
        print(f"{name}: {np.mean(scores):.1f} ± {np.std(scores):.1f}% on all ten classes")


if __name__ == "__main__":
    main()
