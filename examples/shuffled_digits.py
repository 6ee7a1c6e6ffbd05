"""Data for the framework examples: scikit-learn's digits, with the pixels shuffled per task."""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Task(NamedTuple):
    images: np.ndarray
    test_images: np.ndarray
    labels: np.ndarray
    test_labels: np.ndarray

    def compute_accuracy(self, test_logits):
        return np.mean(np.argmax(np.asarray(test_logits), axis=-1) == self.test_labels)


def load_tasks(count=3):
    images, labels = load_digits(return_X_y=True)
    images, rng = images.astype(np.float32) / 16, np.random.default_rng(0)
    return [
        Task(*train_test_split(rng.permutation(images, axis=1), labels, random_state=0))
        for _ in range(count)
    ]


def iterate_batches(tasks, steps, size=64):
    """Yields `steps` batches of each task in order, deterministically."""
    rng = np.random.default_rng(0)
    for task in tasks:
        for rows in rng.integers(len(task.labels), size=(steps, size)):
            yield task.images[rows], task.labels[rows]
