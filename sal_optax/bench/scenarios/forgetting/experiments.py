"""The named task streams, and the options that override their defaults."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sal_optax.bench.data.fashion import Images, load_fashion_mnist
from sal_optax.bench.data.streams import Stream, build_image_stream
from sal_optax.bench.data.text import build_text_stream, load_corpora
from sal_optax.bench.errors import UsageError
from sal_optax.bench.models import GPT, MODELS
from sal_optax.bench.training.methods import LEARNING_RATES, TrainingConfig


class Protocol(NamedTuple):
    """A stream's defaults. `transform` is "text", or that of `build_image_stream`."""

    transform: str
    tasks: int = 5
    steps: int = 1000
    model: str = "mlp"
    batch_size: int = 128
    warmup: int = 0
    context_length: int = 0


PROTOCOLS = {
    "permuted": Protocol("permuted", 10),
    "rotated": Protocol("rotated"),
    "blurred": Protocol("blurred"),
    "split-domain": Protocol("split-domain"),
    "split-class": Protocol("split-class"),
    "still": Protocol("still", 1, 5000),
    "permuted-50": Protocol("permuted", 50, 500),
    "permuted-200": Protocol("permuted", 200, 500),
    "regression": Protocol("regression"),
    "text": Protocol("text", 4, 1200, "transformer", 32, 100, 128),
    "text-small": Protocol("text", 4, 600, "transformer-small", 16, 100, 64),
    "text-still": Protocol("text", 1, 9600, "transformer", 32, 100, 128),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """Overrides of a protocol, named after the command's options. `None` keeps the default."""

    model: str | None = None
    tasks: int | None = None
    steps: tuple[int, ...] | None = None  # cycled until every task has a length
    batch_size: int | None = None
    standardise: bool = False
    optimizer: str = "adam"
    learning_rate: float | None = None
    schedule: str = "constant"
    warmup: int | None = None
    clip: float | None = None
    loss_scale: float = 1.0
    settings: tuple[tuple[str, Any], ...] = ()
    capacity: int = TrainingConfig.capacity
    validation: bool = False
    data: Path | None = None
    text: Path | None = None


class Experiment(NamedTuple):
    """A stream with the settings that all methods share."""

    name: str
    config: TrainingConfig
    task_lengths: tuple[int, ...]
    stream: Stream
    get_validation_stream: Callable[[], Stream]  # built only for tuning


def load_experiment(name: str, options: Options, images: Images | None = None) -> Experiment:
    """Loads the stream `name`, from `images` instead of Fashion-MNIST if they are given."""
    protocol = PROTOCOLS[name]
    model, task_count = options.model or protocol.model, options.tasks or protocol.tasks
    is_text = protocol.transform == "text"
    compatible = [key for key, module in MODELS.items() if isinstance(module, GPT) == is_text]
    if model not in compatible:
        raise UsageError(f"The `model` for {name} is one of {', '.join(compatible)}, not {model}.")
    if len(options.steps or ()) > task_count:
        raise UsageError(f"`steps` gives more lengths than the {task_count} tasks of {name}.")
    lengths = itertools.cycle(options.steps or [protocol.steps])
    task_lengths = tuple(itertools.islice(lengths, task_count))

    if is_text:
        if options.standardise:
            raise UsageError(f"`standardise` applies to images, not to {name}.")
        corpora = list(load_corpora(options.text).values())
        if task_count > len(corpora):
            raise UsageError(f"{name} has at most {len(corpora)} `tasks`, got {task_count}.")
        build = functools.partial(build_text_stream, corpora[:task_count], protocol.context_length)
    else:
        arguments = images or load_fashion_mnist(options.data), protocol.transform, task_count
        build = functools.partial(build_image_stream, *arguments, standardise=options.standardise)
    config = TrainingConfig(
        model=model,
        batch_size=options.batch_size or protocol.batch_size,
        total_steps=sum(task_lengths),
        optimizer=options.optimizer,
        learning_rate=options.learning_rate or LEARNING_RATES[options.optimizer],
        schedule=options.schedule,
        warmup=protocol.warmup if options.warmup is None else options.warmup,
        clip=options.clip,
        loss_scale=options.loss_scale,
        settings=options.settings,
        capacity=options.capacity,
    )
    get_validation_stream = functools.cache(functools.partial(build, validation=True))
    stream = get_validation_stream() if options.validation else build()
    return Experiment(name, config, task_lengths, stream, get_validation_stream)
