"""Measures how well the field's scores separate inliers, outliers and noise. Writes field_map.png.

For each group of images or sentences, 100 patterns fill the history. The group's other patterns
are inliers, and those of other groups are outliers. Nearest-neighbor distances are the baselines.
"""

import argparse
import functools

import jax
import numpy as np
import rich
import sentences
from rich.table import Table
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import sal_optax as sal
from sal_optax import plots
from sal_optax.bench.data.fashion import load_fashion_mnist

GARMENTS = {"tops": [0, 2, 3, 4, 6], "trousers": [1], "footwear": [5, 7, 9], "bags": [8]}
TOPICS = ["food", "perl", "startrek", "law", "linux", "love", "politics", "science"]
HISTORY_LENGTH = 100
DISTANCES = [("cosine", 1), ("cosine", 5), ("euclidean", 1)]  # (metric, neighbor count)


@functools.partial(jax.jit, static_argnums=0)
def measure_patterns(field, history, patterns):
    state, _ = field.observe_batch(field.init(), history)
    return jax.lax.map(functools.partial(field.measure, state), patterns)


def sample_sets(groups, index, rng, count=200):
    """Samples a history, and up to `count` each of inliers, outliers and Gaussian noise."""
    group = rng.permutation(groups[index])
    others = np.concatenate(groups[:index] + groups[index + 1 :])
    test_sets = [
        group[HISTORY_LENGTH:],
        rng.permutation(others),
        rng.normal(size=(count, group.shape[1])),
    ]
    return group[:HISTORY_LENGTH], [test_set[:count] for test_set in test_sets]


def measure_test_sets(history, test_sets):
    field = sal.EmergenceField(history.shape[1], HISTORY_LENGTH)
    # Padded to one shape, so that `measure_patterns` compiles once.
    padded = [np.resize(test_set, test_sets[-1].shape).astype(np.float32) for test_set in test_sets]
    readings = jax.device_get([measure_patterns(field, history, test_set) for test_set in padded])
    return [
        sal.FieldReading(*(column[: len(test_set)] for column in reading))
        for reading, test_set in zip(readings, test_sets, strict=True)
    ]


def compute_auroc(positive_scores, negative_scores):
    return roc_auc_score(
        np.arange(len(positive_scores) + len(negative_scores)) < len(positive_scores),
        np.r_[positive_scores, negative_scores],
    )


def compute_knn_auroc(history, test_sets, metric, neighbor_count):
    nearest = NearestNeighbors(n_neighbors=neighbor_count, metric=metric).fit(history)
    inliers, outliers = (nearest.kneighbors(test_set)[0].mean(axis=1) for test_set in test_sets[:2])
    return compute_auroc(outliers, inliers)


def compute_metrics(history, test_sets):
    inliers, outliers, noise = measure_test_sets(history, test_sets)
    return [
        compute_auroc(inliers.coherence, noise.coherence),
        compute_auroc(outliers.coherence, noise.coherence),
        compute_auroc(outliers.novelty, inliers.novelty),
        compute_auroc(inliers.resonance, outliers.resonance),
        noise.emergent.mean(),
        *(compute_knn_auroc(history, test_sets, *distance) for distance in DISTANCES),
    ]


def load_image_groups(rng):
    data = load_fashion_mnist()
    images = data.test_images.reshape(len(data.test_images), -1).astype(np.float32)
    garments = [images[np.isin(data.test_labels, labels)] for labels in GARMENTS.values()]
    classes = [images[data.test_labels == label] for label in range(10)]
    order = rng.permutation(images.shape[1])
    return {
        "4 garment types": garments,
        "4 types, pixels shuffled": [group[:, order] for group in garments],
        "10 classes": classes,
        "10 classes, pixels shuffled": [group[:, order] for group in classes],
        "10 classes, centered": [x - x.mean(axis=1, keepdims=True) for x in classes],
    }


def make_noise_table(rng, sizes, count):
    table = Table("dimensions", "Gaussian", "uniform", title="Emergent in a stream of noise")
    for size in sizes:
        field = sal.EmergenceField(size)
        streams = rng.standard_normal((count, size), np.float32), rng.random((count, size), "f")
        rates = [field.observe_batch(field.init(), x)[1].emergent.mean() for x in streams]
        table.add_row(str(size), *(f"{rate:.2%}" for rate in rates))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="fewer topics and repeats")
    parser.add_argument("--fortunes", default=sentences.FORTUNES, help="directory of fortune files")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    topics, limit, repeats = (TOPICS[:2], 130, 1) if options.short else (TOPICS, 300, 10)
    texts = [
        sentences.embed_texts(sentences.load_topic(t, limit, options.fortunes)) for t in topics
    ]

    columns = "coherence, inliers", "coherence, outliers", "novelty", "resonance", "noise emergent"
    baseline_columns = (
        f"{metric}, {neighbor_count} nearest" for metric, neighbor_count in DISTANCES
    )
    table = Table(
        "groups", *columns, *baseline_columns, title="Mean AUROC, and the emergent fraction"
    )
    images = load_image_groups(rng)
    for name, groups in {**images, f"{len(topics)} text topics": texts}.items():
        rows = [
            compute_metrics(*sample_sets(groups, i, rng))
            for i in list(range(len(groups))) * repeats
        ]
        table.add_row(name, *(f"{mean:.3f}" for mean in np.mean(rows, axis=0)))
    rich.print(table)
    sizes, count = ((64,), 500) if options.short else ((64, 128, 384, 1024, 4096), 10_000)
    rich.print(make_noise_table(rng, sizes, count))

    readings = measure_test_sets(*sample_sets(images["10 classes"], 0, rng))
    ax = plots.field_map(readings, sal.EmergenceField(784))
    ax.set_title("T-shirts, other classes and noise, against 100 T-shirts")
    ax.figure.savefig("field_map.png")


if __name__ == "__main__":
    main()
