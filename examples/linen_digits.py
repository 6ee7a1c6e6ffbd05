"""protect() in a Flax Linen script: the only change is one entry in the chain.

An MLP learns scikit-learn's digits under three pixel permutations in sequence. Task boundaries
are not given.
"""

import argparse

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from shuffled_digits import iterate_batches, load_tasks

import sal_optax as sal


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x)))


@jax.jit
def train_step(state, images, labels):
    def loss_fn(params):
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss_fn)(state.params))


def main(steps):
    tasks, model = load_tasks(), MLP()
    params = model.init(jax.random.key(0), tasks[0].test_images)
    optimizers = {
        "Adam": optax.adam(3e-3),
        "protect + Adam": optax.chain(sal.protect(), optax.adam(3e-3)),
    }
    for name, tx in optimizers.items():
        state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        for images, labels in iterate_batches(tasks, steps):
            state = train_step(state, images, labels)
        scores = [
            task.compute_accuracy(model.apply(state.params, task.test_images)) for task in tasks
        ]
        print(f"{name:>14}: final accuracy on each task {np.round(scores, 3)}")
    print(sal.report(state.opt_state))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="train for 200 steps a task")
    main(steps=200 if parser.parse_args().short else 1000)
