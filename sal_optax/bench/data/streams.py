"""Streams of image tasks, stored on the device so that batches are sampled inside a scan.

Streams differ in their arrays only, so those of one shape share a compilation.
"""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from sal_optax.bench.data.fashion import CLASS_COUNT, Images
from sal_optax.bench.data.objectives import ACCURACY, SQUARED_ERROR, Objective
from sal_optax.bench.errors import UsageError
from sal_optax.bench.models import OUTPUT_SIZE

DEGREES_PER_TASK = 30
EVALUATION_BATCH_SIZE = 500


class Stream(Protocol):
    """A pytree with the data of a sequence of tasks."""

    @property
    def objective(self) -> Objective: ...

    @property
    def blur(self) -> Any:
        """The fraction of a task, on each side of a boundary, in which tasks are mixed."""

    @property
    def spans(self) -> Any:
        """(tasks, 2): the start and stop index of each task's training data."""

    @property
    def held_out(self) -> Any:
        """Evaluation data, in batches along the leading axis."""

    def get_examples(self, rows: jax.Array, tasks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns training inputs and targets, with each row transformed for its task."""
        ...

    def get_evaluation_batch(self, index: Any, task: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns held-out inputs, targets, and a mask of the rows that belong to `task`."""
        ...


def sample_batch(stream: Stream, key: jax.Array, tasks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Samples one example, with replacement, for each entry of `tasks`."""
    start, stop = stream.spans[tasks].T
    return stream.get_examples(jax.random.randint(key, tasks.shape, start, stop), tasks)


class ImageStream(struct.PyTreeNode):
    """Each task is a range of classes under one permutation or rotation of the pixels."""

    pixels: jax.Array  # (examples, pixels + 1), sorted by class; the last pixel is black
    targets: jax.Array
    spans: jax.Array
    held_out: jax.Array  # (batches, examples, pixels + 1)
    held_out_targets: jax.Array
    held_out_classes: jax.Array  # -1 in the padding
    classes: jax.Array  # (tasks, 2): the first class and one past the last
    pixel_indices: jax.Array  # (tasks, height, width): the source index of each pixel
    mean: jax.Array
    scale: jax.Array
    blur: jax.Array
    objective: Objective = struct.field(pytree_node=False)

    def get_examples(self, rows: jax.Array, tasks: jax.Array) -> tuple[jax.Array, jax.Array]:
        pixels = self.pixels[rows[:, None, None], self.pixel_indices[tasks]]
        return (pixels - self.mean) / self.scale, self.targets[rows]

    def get_evaluation_batch(self, index: Any, task: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        pixels = self.held_out[index][:, self.pixel_indices[task]]
        (first, last), classes = self.classes[task], self.held_out_classes[index]
        mask = (classes >= first) & (classes < last)
        return (pixels - self.mean) / self.scale, self.held_out_targets[index], mask


def compute_rotation_indices(shape: tuple[int, ...], degrees: float) -> np.ndarray:
    """Returns each pixel's nearest source index under a rotation about the center."""
    center = (np.array(shape)[:, None, None] - 1) / 2
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    source = np.tensordot([[cos, sin], [-sin, cos]], np.indices(shape) - center, 1) + center
    row, column = np.rint(source).astype(int)
    inside = (row >= 0) & (row < shape[0]) & (column >= 0) & (column < shape[1])
    return np.where(inside, row * shape[1] + column, math.prod(shape))


def _build_pixel_indices(transform: str, shape: tuple[int, ...], tasks: int) -> np.ndarray:
    if transform == "permuted":
        rng = np.random.default_rng(0)
        return np.stack([rng.permutation(math.prod(shape)).reshape(shape) for _ in range(tasks)])
    degrees = DEGREES_PER_TASK if transform in ("rotated", "blurred", "regression") else 0
    return np.stack([compute_rotation_indices(shape, degrees * task) for task in range(tasks)])


def _project_on_components(train: np.ndarray, *parts: np.ndarray) -> list[np.ndarray]:
    """Projects `parts` on the whitened principal components of `train`."""
    sample = train[:10_000].reshape(-1, train[0].size).astype(float)
    variances, axes = np.linalg.eigh(np.cov(sample.T))
    axes = axes[:, -OUTPUT_SIZE:] / np.sqrt(variances[-OUTPUT_SIZE:])
    axes = (axes * np.sign(axes.sum(0))).astype(np.float32)  # the solver's signs are arbitrary
    return [part.reshape(len(part), -1) @ axes - sample.mean(0) @ axes for part in parts]


def _split_into_batches(array: np.ndarray, fill: int = 0) -> np.ndarray:
    size = min(EVALUATION_BATCH_SIZE, len(array))
    padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, padding, constant_values=fill).reshape(-1, size, *array.shape[1:])


def append_black_pixel(images: np.ndarray) -> np.ndarray:
    """Flattens images and appends a zero, the source of pixels rotated in from outside."""
    return np.pad(images.reshape(len(images), -1), ((0, 0), (0, 1)))


def build_image_stream(
    data: Images, transform: str, tasks: int, *, standardise: bool = False, validation: bool = False
) -> ImageStream:
    """Builds a stream. With `validation`, it is evaluated on held-out training images."""
    images, labels, test_images, test_labels = data
    labels, test_labels = labels.astype(np.int32), test_labels.astype(np.int32)
    sort_keys = labels.copy()
    if validation:
        held_out_count = min(len(test_images), len(images) // 2)
        test_images, test_labels = images[-held_out_count:], labels[-held_out_count:]
        # They sort last, outside every span, so that array shapes do not change.
        sort_keys[-held_out_count:] = CLASS_COUNT

    classes = np.tile([0, CLASS_COUNT], (tasks, 1))
    if transform.startswith("split"):
        if tasks > CLASS_COUNT // 2:
            raise UsageError(f"{transform} has at most {CLASS_COUNT // 2} `tasks`, got {tasks}.")
        classes = 2 * np.arange(tasks)[:, None] + [0, 2]
    rows = np.argsort(sort_keys, kind="stable")
    spans = np.searchsorted(sort_keys[rows], classes)
    for first, last in classes:
        if not all(((first <= part) & (part < last)).any() for part in (sort_keys, test_labels)):
            raise UsageError(f"The data has too few images of the classes {first} to {last - 1}.")

    targets, test_targets = labels, test_labels
    if transform == "split-domain":
        targets, test_targets = labels % 2, test_labels % 2
    if transform == "regression":
        targets, test_targets = _project_on_components(images, images, test_images)
    sample = images[:10_000]
    return ImageStream(
        pixels=jnp.asarray(append_black_pixel(images[rows])),
        targets=jnp.asarray(targets[rows]),
        spans=jnp.asarray(spans),
        held_out=jnp.asarray(_split_into_batches(append_black_pixel(test_images))),
        held_out_targets=jnp.asarray(_split_into_batches(test_targets)),
        held_out_classes=jnp.asarray(_split_into_batches(test_labels, fill=-1)),
        classes=jnp.asarray(classes),
        pixel_indices=jnp.asarray(_build_pixel_indices(transform, images.shape[1:], tasks)),
        mean=jnp.float32(sample.mean() if standardise else 0),
        scale=jnp.float32(sample.std() if standardise else 255),
        blur=jnp.float32(0.25 if transform == "blurred" else 0),
        objective=SQUARED_ERROR if transform == "regression" else ACCURACY,
    )
