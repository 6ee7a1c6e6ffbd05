"""protect() with Flax NNX: calibrates a pretrained model, then fine-tunes it.

An MLP is pretrained on scikit-learn's digits with Adam. After `calibrate`, it is fine-tuned on two
pixel permutations in sequence.
"""

import argparse

import numpy as np
import optax
from flax import nnx
from shuffled_digits import iterate_batches, load_tasks

import sal_optax as sal


@nnx.jit
@nnx.grad
def gradient_fn(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_step(model, optimizer, images, labels):
    optimizer.update(model, gradient_fn(model, images, labels))


def train_tasks(model, optimizer, tasks, steps):
    for images, labels in iterate_batches(tasks, steps):
        train_step(model, optimizer, images, labels)


def main(steps):
    tasks, rngs, adam = load_tasks(), nnx.Rngs(0), optax.adam(3e-3)
    old_tasks, new_tasks = tasks[:1], tasks[1:]
    unprotected = nnx.Sequential(
        nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 10, rngs=rngs)
    )
    train_tasks(unprotected, nnx.Optimizer(unprotected, adam, wrt=nnx.Param), old_tasks, steps)
    protected = nnx.clone(unprotected)
    train_tasks(unprotected, nnx.Optimizer(unprotected, adam, wrt=nnx.Param), new_tasks, steps)

    tx = optax.chain(sal.protect(), adam)
    optimizer = nnx.Optimizer(protected, tx, wrt=nnx.Param)
    grads = (gradient_fn(protected, *batch) for batch in iterate_batches(old_tasks, 32))
    params = nnx.state(protected, nnx.Param)
    optimizer.opt_state = sal.calibrate(tx, optimizer.opt_state, params, grads)
    train_tasks(protected, optimizer, new_tasks, steps)

    for name, model in (("Adam", unprotected), ("protect + Adam", protected)):
        scores = [task.compute_accuracy(model(task.test_images)) for task in tasks]
        print(f"{name:>14}: final accuracy on each task {np.round(scores, 3)}")
    print(sal.report(optimizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="train for 200 steps a task")
    main(steps=200 if parser.parse_args().short else 1000)
