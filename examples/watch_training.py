"""A Flax training loop with protect(), the stability spectrum and a field on the activations.

Each task rotates the digits by 90 degrees, and task boundaries are not given. The novelty of each
batch's mean hidden activation detects them. Writes watch_training.png.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sal_optax as sal
from sal_optax import plots

WIDTH, BATCH_SIZE, TASK_COUNT = 128, 64, 4
NOVELTY_THRESHOLD = 0.97  # Seven times the reference nearest-neighbor distance.

field = sal.EmergenceField(dimensions=WIDTH)
tx = optax.chain(sal.protect(), optax.adam(1e-3), sal.stability_score())


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        hidden = nn.relu(nn.Dense(WIDTH)(images.reshape(len(images), -1)))
        hidden = nn.relu(nn.Dense(WIDTH)(hidden))
        return nn.Dense(10)(hidden), hidden


def loss_fn(params, images, labels):
    logits, hidden = Classifier().apply(params, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), hidden


def train_step(carry, batch):
    params, opt_state, field_state = carry
    grads, hidden = jax.grad(loss_fn, has_aux=True)(params, *batch)
    updates, opt_state = tx.update(grads, opt_state, params)
    field_state, readings = field.observe(field_state, hidden.mean(axis=0))
    carry = optax.apply_updates(params, updates), opt_state, field_state
    return carry, (readings, sal.report(opt_state))


def plot_run(readings, reports, detections, boundaries):
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
    top.vlines(boundaries, 0, 1.05, color="0.6", linestyle="--", label="task changes", zorder=0)
    top.plot(readings.novelty, linewidth=0.5, label="novelty")
    top.plot(
        detections,
        readings.novelty[detections],
        "ro",
        fillstyle="none",
        label=f"above {NOVELTY_THRESHOLD}",
    )
    top.set(ylabel="novelty", ylim=(0, 1.05))
    top.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    plots.spectrum_over_time(reports, ax=bottom)
    figure.savefig("watch_training.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="shorter tasks")
    steps = 300 if parser.parse_args().short else 800
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images.astype(np.float32) / 16, digits.target, random_state=0
    )
    indices = np.random.default_rng(0).integers(len(images), size=(TASK_COUNT, steps, BATCH_SIZE))
    rotated = [np.rot90(images[rows], task, axes=(-2, -1)) for task, rows in enumerate(indices)]
    stream = np.concatenate(rotated), np.concatenate(labels[indices])

    params = Classifier().init(jax.random.key(0), images[:1])
    carry = params, tx.init(params), field.init()
    (params, _, _), (readings, reports) = jax.lax.scan(train_step, carry, stream)

    # Skip the first readings, whose reference distance has too few samples.
    detections = 20 + np.flatnonzero(readings.novelty[20:] > NOVELTY_THRESHOLD)
    boundaries = steps * np.arange(1, TASK_COUNT)
    print(f"Task boundaries: {boundaries}. Novelty above {NOVELTY_THRESHOLD}: {detections}.")
    for task in range(TASK_COUNT):
        logits, _ = Classifier().apply(params, np.rot90(test_images, task, axes=(-2, -1)))
        accuracy = jnp.mean(logits.argmax(axis=1) == test_labels)
        print(f"Final test accuracy at {90 * task:3} degrees: {accuracy:.1%}")
    plot_run(readings, reports, detections, boundaries)


if __name__ == "__main__":
    main()
