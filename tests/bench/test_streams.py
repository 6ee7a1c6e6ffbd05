import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from sal_optax.bench.data import streams, text
from sal_optax.bench.errors import DataError
from sal_optax.bench.models import MODELS
from sal_optax.bench.scenarios.speed.workloads import WORKLOADS
from sal_optax.bench.training.continual import StreamPosition, sample_task_indices


def sample_task(stream, task, count=300):
    return streams.sample_batch(stream, jax.random.key(0), jnp.full(count, task))


def to_byte_set(images):
    return {np.rint(image).astype(np.uint8).tobytes() for image in images}


@pytest.mark.parametrize("degrees", [0, 30, 60, 90, 120])
def test_rotation_matches_scipy(degrees):
    image = np.arange(1, 28 * 28 + 1).reshape(28, 28)
    rotated = np.append(image, 0)[streams.compute_rotation_indices((28, 28), degrees)]
    expected = ndimage.rotate(image, degrees, reshape=False, order=0, mode="grid-constant")
    np.testing.assert_array_equal(rotated, expected)


def test_permutation_is_the_same_for_training_and_test_images(images):
    stream = streams.build_image_stream(images, "permuted", 3)
    assert len({indices.tobytes() for indices in np.asarray(stream.pixel_indices)}) == 3
    inverse = np.argsort(stream.pixel_indices[2].ravel())
    inputs, labels = sample_task(stream, 2)
    label_of = {i.tobytes(): label for i, label in zip(*images[:2], strict=True)}
    for pixels, label in zip(np.asarray(inputs), np.asarray(labels), strict=True):
        assert label_of[to_byte_set([255 * pixels.ravel()[inverse]]).pop()] == label
    pixels, labels, _ = stream.get_evaluation_batch(0, 2)
    assert to_byte_set(255 * np.reshape(pixels, (100, -1))[:, inverse]) == to_byte_set(
        images.test_images
    )
    np.testing.assert_array_equal(labels, images.test_labels)


@pytest.mark.parametrize(
    ("transform", "labels"), [("split-class", {6, 7}), ("split-domain", {0, 1})]
)
def test_split_task_contains_its_pair_of_classes(images, transform, labels):
    stream = streams.build_image_stream(images, transform, 5)
    inputs, targets = sample_task(stream, 3)
    assert set(targets.tolist()) == labels
    assert to_byte_set(255 * inputs) <= to_byte_set(
        images.train_images[images.train_labels // 2 == 3]
    )
    np.testing.assert_array_equal(
        stream.get_evaluation_batch(0, 3)[2], images.test_labels // 2 == 3
    )


def test_padding_is_masked_in_evaluation(images, monkeypatch):
    monkeypatch.setattr(streams, "EVALUATION_BATCH_SIZE", 64)
    stream = streams.build_image_stream(images, "still", 1)
    assert [stream.get_evaluation_batch(index, 0)[2].sum() for index in (0, 1)] == [64, 36]


def test_validation_split_is_disjoint_from_training_and_test(images):
    stream = streams.build_image_stream(images, "still", 1, validation=True)
    scored = to_byte_set(255 * stream.get_evaluation_batch(0, 0)[0])
    assert not scored & (
        to_byte_set(255 * sample_task(stream, 0, 3000)[0]) | to_byte_set(images.test_images)
    )
    chex.assert_trees_all_equal_shapes(stream, streams.build_image_stream(images, "still", 1))


def test_standardised_pixels_and_regression_targets_have_unit_variance(images):
    inputs, targets = sample_task(
        streams.build_image_stream(images, "regression", 2, standardise=True), 0, 3000
    )
    for values in (inputs, targets):
        np.testing.assert_allclose([values.mean(), values.std()], [0, 1], atol=0.05)


def test_task_mixture_is_pure_blurred_or_joint(images):
    def get_fractions(transform, step, joint=False):
        position = StreamPosition(1, step, 100, joint, False)
        tasks = sample_task_indices(
            streams.build_image_stream(images, transform, 3), jax.random.key(0), position, (1, 9000)
        )
        return np.bincount(tasks[0], minlength=3) / 9000

    assert (
        get_fractions("rotated", 0)[1]
        == get_fractions("rotated", 99)[1]
        == get_fractions("blurred", 50)[1]
        == 1
    )
    np.testing.assert_allclose(get_fractions("blurred", 0), [0.5, 0.5, 0], atol=0.02)
    np.testing.assert_allclose(get_fractions("blurred", 90), [0, 0.7, 0.3], atol=0.02)
    np.testing.assert_allclose(get_fractions("rotated", 0, joint=True), 1 / 3, atol=0.02)


def test_text_is_split_by_block_and_by_corpus():
    # Each block has one byte value, which identifies a window's source.
    corpora = [
        np.repeat(np.arange(40, dtype=np.uint8) + k, text.BLOCK_SIZE).tobytes() for k in (0, 99)
    ]
    test, validation = (text.build_text_stream(corpora, 8, validation=v) for v in (False, True))
    assert set(np.unique(test.get_evaluation_batch(0, 1)[0])) == {99, 119}
    assert set(np.unique(validation.get_evaluation_batch(0, 1)[0])) == {100, 120}
    inputs, targets = sample_task(test, 1, 5000)
    assert set(np.unique(inputs)) == set(range(101, 139)) - {119, 120}
    np.testing.assert_array_equal(inputs[:, 1:], targets[:, :-1])
    assert (inputs != targets).any()


def test_missing_corpus_is_named_with_its_package(tmp_path):
    with pytest.raises(DataError, match=r"english\.txt.*fortunes.*--text"):
        text.load_corpora(tmp_path)


@pytest.mark.parametrize(
    ("model", "inputs", "weights"),
    [
        (MODELS["mlp"], np.zeros((1, 28, 28)), 269_322),
        (MODELS["cnn"], np.zeros((1, 28, 28)), 188_234),
        (WORKLOADS["gpt-124m"].model, np.zeros((1, 1024), int), 124_475_904),
    ],
)
def test_models_have_the_documented_parameter_counts(model, inputs, weights):
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == weights


def test_transformer_is_causal():
    tokens = np.array([[1, 2, 3, 4], [1, 2, 9, 9]])
    logits, _ = jax.jit(MODELS["transformer-small"].init_with_output)(jax.random.key(0), tokens)
    np.testing.assert_allclose(logits[0, :2], logits[1, :2], atol=1e-5)
    assert not np.allclose(logits[0, 2], logits[1, 2])
