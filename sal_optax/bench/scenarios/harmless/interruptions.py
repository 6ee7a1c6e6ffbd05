"""Changes that last long enough to be detected as tasks, although only the final data matters."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from sal_optax.bench.data.objectives import SQUARED_ERROR
from sal_optax.bench.data.samplers import (
    BATCH_SIZE,
    Corruption,
    DataSources,
    Examples,
    Sampler,
    SamplerFactory,
    corrupt_batches,
    sample_images,
    sample_text,
)
from sal_optax.bench.models.mlp import make_he_mlp
from sal_optax.bench.scenarios.harmless.scenario import ACCURACY, LOSS, Metric, Scenario
from sal_optax.bench.scenarios.harmless.trainers import SMALL_GPT
from sal_optax.bench.training.supervised import SupervisedRun, Trainer

_WIDTH, _TEST_SIZE, _DRIFT_PERIOD = 16, 4096, 800
_REGRESSOR = Trainer(make_he_mlp((64, 64, _WIDTH)), SQUARED_ERROR)
_BASE64 = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", "u1")
_ERROR, _CURRICULUM_ERROR = LOSS._replace(limit=10), LOSS._replace(limit=25)
_ACCURACY = ACCURACY._replace(limit=1.5)  # a tenth of the error

type Generate = Callable[[int, int], tuple[np.ndarray, np.ndarray]]  # from a step and a row count


def _sample_synthetic(make_generator: Callable[[Generator], Generate], size: int) -> SamplerFactory:
    """The test set is like the data of the last step, which has the index -1."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        generate = make_generator(rng)

        def get_examples(step: int, count: int = size) -> Examples:
            return Examples(*(x.astype(np.float32) for x in generate(step, count)))

        return Sampler(get_examples, get_examples(-1, _TEST_SIZE))

    return build


def sample_sensors(size: int = BATCH_SIZE, dated_steps: int = 0) -> SamplerFactory:
    """A noisy tanh network. With `dated_steps` it drifts, and the last input is the date."""

    def make_generator(rng: Generator) -> Generate:
        hidden, head = rng.normal(size=(_WIDTH - 1, 8)) / 4, rng.normal(size=(8, _WIDTH)) / 3
        heads = head + rng.normal(size=(-(-dated_steps // _DRIFT_PERIOD), 8, _WIDTH)) / 6

        def generate(step: int, count: int) -> tuple[np.ndarray, np.ndarray]:
            inputs, noise = rng.normal(size=(2, count, _WIDTH))
            if dated_steps:
                inputs[:, -1] = 2 * (step % dated_steps) / dated_steps
            weights = heads[step % dated_steps // _DRIFT_PERIOD] if dated_steps else head
            return inputs, np.tanh(inputs[:, :-1] @ hidden) @ weights + 0.1 * noise

        return generate

    return _sample_synthetic(make_generator, size)


def sample_noisy_signals(
    levels: list[float], period: int, size: int = BATCH_SIZE
) -> SamplerFactory:
    """A denoising task whose noise level, which is also an input, changes every `period` steps."""

    def make_generator(rng: Generator) -> Generate:
        frequencies = rng.normal(size=(3, _WIDTH - 1))

        def generate(step: int, count: int) -> tuple[np.ndarray, np.ndarray]:
            level = levels[min(step // period, len(levels) - 1)]
            clean = np.sin(rng.normal(size=(count, 3)) @ frequencies)
            noisy = clean + level * rng.normal(size=clean.shape)
            return np.c_[noisy, np.full(count, level)], np.c_[clean, np.zeros(count)]

        return generate

    return _sample_synthetic(make_generator, size)


def _corrupt_inputs(function: Callable[[np.ndarray, Generator], np.ndarray]) -> Corruption:
    return lambda batch, rng: batch._replace(inputs=function(batch.inputs, rng).astype(np.float32))


def _replace_with_base64(batch: Examples, rng: Generator) -> Examples:
    text = rng.choice(_BASE64, (batch.size, batch.inputs.shape[1] + 1)).astype(np.int32)
    return Examples(text[:, :-1], text[:, 1:])


def _augment_images(images: np.ndarray, rng: Generator) -> np.ndarray:
    is_flipped = rng.random((len(images), 1, 1)) < 0.5
    flipped = np.where(is_flipped, images[:, :, ::-1], images)
    padded = np.pad(flipped, ((0, 0), (2, 2), (2, 2)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:], (1, 2))
    return windows[np.arange(len(images)), *rng.integers(5, size=(2, len(images)))]


def _augment_from(start: int) -> SamplerFactory:
    """The test set is augmented too."""

    def build(sources: DataSources, rng: Generator) -> Sampler:
        factory = corrupt_batches(sample_images(), range(start, 2**31), _AUGMENT)
        get_batch, test = factory(sources, rng)
        return Sampler(get_batch, _AUGMENT(test, rng))

    return build


_OFFSET = _corrupt_inputs(lambda x, rng: x + 3 * (np.arange(_WIDTH) < 4))
_DROP = _corrupt_inputs(lambda x, rng: x * (np.arange(_WIDTH) % 2))
_SCALE = _corrupt_inputs(lambda x, rng: x * np.where(np.arange(_WIDTH) < 3, 10, 1))
_NOISE = _corrupt_inputs(lambda x, rng: rng.random(x.shape))
_UNSCALE = _corrupt_inputs(lambda x, rng: 255 * x)
_INVERT = _corrupt_inputs(lambda x, rng: 1 - x)
_AUGMENT = _corrupt_inputs(_augment_images)


def _make_burst_scenario(
    description: str,
    kind: tuple[SamplerFactory, Trainer, Metric],
    corrupt: Corruption,
    starts: list[int],
    length: int,
    step_count: int,
) -> Scenario:
    sampler, trainer, metric = kind
    steps = frozenset(start + step for start in starts for step in range(length))
    run = SupervisedRun(corrupt_batches(sampler, steps, corrupt), step_count, trainer=trainer)
    times = ", ".join(map(str, starts))
    return Scenario(f"{description} for {length} steps, from step {times}", run, metric)


_SENSORS, _IMAGES = (sample_sensors(), _REGRESSOR, _ERROR), (sample_images(), Trainer(), _ACCURACY)
_TEXT = sample_text(), SMALL_GPT, LOSS
_BURSTS = {
    "early-offset": ("4 of 16 inputs are offset", _SENSORS, _OFFSET, [200], 300, 8000),
    "late-offset": ("4 of 16 inputs are offset", _SENSORS, _OFFSET, [4000], 300, 8000),
    "first-offset": ("4 of 16 inputs are offset", _SENSORS, _OFFSET, [0], 400, 8000),
    "long-dropout": ("half of the inputs are zero", _SENSORS, _DROP, [1000], 1000, 8000),
    "repeated-scale": ("3 inputs are tenfold", _SENSORS, _SCALE, [600, 2000, 3500], 200, 8000),
    "noise-images": ("images are noise", _IMAGES, _NOISE, [500], 300, 4000),
    "unscaled-images": ("pixels are not scaled", _IMAGES, _UNSCALE, [1000], 300, 4000),
    "bad-shard": ("text is base64", _TEXT, _replace_with_base64, [400], 300, 2500),
    "augmentation-off": ("images are augmented", _IMAGES, _AUGMENT, [0], 1000, 4000),
}
_HELD_OUT_BURSTS = {
    "short-dropout": ("half of the inputs are zero", _SENSORS, _DROP, [2500], 100, 6000),
    "long-scale": ("3 inputs are tenfold", _SENSORS, _SCALE, [3000], 700, 8000),
    "inverted-images": ("images are inverted", _IMAGES, _INVERT, [300, 1500], 150, 4000),
}

SCENARIOS = {
    **{name: _make_burst_scenario(*arguments) for name, arguments in _BURSTS.items()},
    **{
        name: _make_burst_scenario(*arguments)._replace(held_out=True)
        for name, arguments in _HELD_OUT_BURSTS.items()
    },
    "augmentation-on": Scenario(
        "images are shifted and flipped from step 1,000",
        SupervisedRun(_augment_from(1000), 6000),
        _ACCURACY,
    ),
    "unfreezing": Scenario(
        "only the head of a regressor trains for 500 steps",
        SupervisedRun(sample_sensors(), 5000, trainer=_REGRESSOR, frozen_steps=500),
        _ERROR,
    ),
    "late-unfreezing": Scenario(
        "only the head of a classifier trains for 1,500 steps",
        SupervisedRun(sample_images(), 3000, frozen_steps=1500),
        _ACCURACY,
        held_out=True,
    ),
    "noise-steps": Scenario(
        "a denoiser's noise level is 1, 0.4 and then 0.1",
        SupervisedRun(sample_noisy_signals([1, 0.4, 0.1], 700), 12000, trainer=_REGRESSOR),
        _CURRICULUM_ERROR,
    ),
    "noise-steps-512": Scenario(
        "a denoiser's noise level is 1.5, 0.7, 0.3 and then 0.15, at batch size 512",
        SupervisedRun(
            sample_noisy_signals([1.5, 0.7, 0.3, 0.15], 400, 512), 8000, trainer=_REGRESSOR
        ),
        _CURRICULUM_ERROR,
        held_out=True,
    ),
    "date-feature": Scenario(
        "the targets change every 800 steps, and one input is the date",
        SupervisedRun(sample_sensors(dated_steps=4000), 4000, trainer=_REGRESSOR),
        _ERROR,
    ),
}
