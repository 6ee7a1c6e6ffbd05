"""The interface between a fine-tuning scenario and the methods that run on it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax

from sal_optax.bench.models import Weights

type Split = Literal["validation", "test"]


@dataclasses.dataclass(frozen=True)
class Size:
    step_count: int  # for each task
    batch_size: int
    context: int  # tokens in a row, or pixels on a side
    reference_batch_count: int
    evaluation_batch_count: int  # for each corpus
    vocabulary_size: int | None = (
        None  # keeps the most frequent tokens, and drops others from the text
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A checkpoint, the tasks that it learns in turn, and what it should keep."""

    weights: Weights
    apply_fn: Callable[[Weights, Any], jax.Array]  # the outputs to keep
    divergence: str
    references: list[
        Any
    ]  # as (batches, rows, ...): the checkpoint's, then each task's but the last
    loss_fn: Callable[[Weights, Any], jax.Array]
    sample_batches: Callable[[int, int], Any]  # from a seed and a task index, as (steps, rows, ...)
    # `gain` is the rise of the new tasks' score, and `forgetting` the fall of the old one.
    evaluate: Callable[[Weights, Split], dict[str, float]]
    matrices: tuple[str, ...]  # the (..., inputs, outputs) weights that LoRA and OSF adapt
    always_trained: tuple[str, ...] = ()  # a new head
