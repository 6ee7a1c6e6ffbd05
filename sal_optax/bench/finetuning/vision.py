"""ResNet-18 learns Fashion-MNIST with a new head, and should keep its ImageNet predictions.

ImageNet is not redistributable, so the old score is the agreement with the checkpoint's own top
class, on crops from a held-out strip of two photographs.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from sal_optax.bench.data.pretrained_streams import build_resnet_stream
from sal_optax.bench.finetuning.problem import Problem, Size, Split
from sal_optax.bench.models import Weights

_EVALUATION_BATCH_SIZE = 128


def make_problem(checkpoint: str, size: Size, data_directory: Path | None) -> Problem:
    stream = build_resnet_stream(checkpoint, data_directory, size.context)
    weights = {name: stream.weights[name] for name in stream.trainable_names}

    def compute_logits(params: Weights, batch: Any) -> jax.Array:
        return stream.forward(stream.weights | params, batch, False)[0]

    def apply_fn(params: Weights, images: jax.Array) -> jax.Array:
        return compute_logits(params, {"inputs": images, "head": np.zeros(len(images), np.int32)})

    def compute_loss(params: Weights, batch: Any) -> jax.Array:
        return optax.losses.softmax_cross_entropy_with_integer_labels(
            compute_logits(params, batch), batch["targets"]
        ).mean()

    def sample_batches(is_new: bool, seed: int, split: Any, count: int, batch_size: int) -> Any:
        sample: Any = (
            (lambda *x: stream.sample_task(x[0], x[1], 0, x[2]))
            if is_new
            else stream.sample_reference
        )
        rng = np.random.default_rng(seed)
        return jax.tree.map(
            lambda *x: np.stack(x), *(sample(rng, split, batch_size) for _ in range(count))
        )

    @jax.jit
    def predict(params: Weights, batches: Any) -> jax.Array:
        return jax.lax.map(lambda batch: compute_logits(params, batch).argmax(-1), batches)

    @functools.cache
    def get_evaluation_batches(split: Split) -> tuple[Any, Any]:
        new, old = (
            sample_batches(x, 0, split, size.evaluation_batch_count, _EVALUATION_BATCH_SIZE)
            for x in (True, False)
        )
        return new, old | {"targets": predict(weights, old)}

    def evaluate(trained: Weights, split: Split) -> dict[str, float]:
        new, old = (
            100 * float(np.mean(predict(trained, x) == x["targets"]))
            for x in get_evaluation_batches(split)
        )
        return {
            "gain": new - 10,
            "forgetting": 100 - old,
            "new_score": new,
            "old_score": old,
        }  # chance is 10%

    return Problem(
        weights=weights,
        apply_fn=apply_fn,
        divergence="kl",
        references=[
            sample_batches(False, 0, "train", size.reference_batch_count, size.batch_size)["inputs"]
        ],
        loss_fn=compute_loss,
        sample_batches=lambda seed, _: sample_batches(
            True, 1 + seed, "train", size.step_count, size.batch_size
        ),
        evaluate=evaluate,
        matrices=tuple(name for name, weight in weights.items() if weight.ndim == 4),
        always_trained=stream.new_names,
    )
