"""MiniLM learns to match C macros with their comments, and should keep matching WordNet."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax.bench.finetuning.corpora import read_corpus
from sal_optax.bench.finetuning.problem import Problem, Size, Split
from sal_optax.bench.finetuning.transformers import compute_embeddings, load_transformer
from sal_optax.bench.models import Weights, checkpoints

_INVERSE_TEMPERATURE = 20.0
_PAIR_COUNT = 8192
_EVALUATION_BATCH_SIZE = 128


def _read_pairs(text_directory: Path | None) -> dict[str, list[tuple[str, str]]]:
    pattern = r"^#define\s+(\w+)\s+\S+\s*/\* *([^*\n]{12,}?) *\*/"
    macros = dict(re.findall(pattern, read_corpus("c", text_directory, None), re.MULTILINE))
    entries = re.findall(
        r"^\d+ \d+ n \w+ (\S+) .*?\| ([^;\n]+)", read_corpus("wordnet", None, None), re.MULTILINE
    )
    return {
        "new": list(macros.items()),
        "old": [(x.replace("_", " "), gloss) for x, gloss in entries],
    }


def make_problem(checkpoint: str, size: Size, text_directory: Path | None) -> Problem:
    model, weights = load_transformer(checkpoint)
    tokenizer, apply_fn = (
        checkpoints.read_tokenizer(checkpoint),
        functools.partial(compute_embeddings, model),
    )

    def encode(text: str) -> list[int]:
        *ids, separator = tokenizer.encode(text).ids
        return [*ids[: size.context - 1], separator, *[0] * size.context][: size.context]

    pairs, count = {}, size.evaluation_batch_count * _EVALUATION_BATCH_SIZE
    for name, texts in _read_pairs(text_directory).items():
        order = np.random.default_rng(0).permutation(len(texts))[:_PAIR_COUNT]
        tokens = np.array([list(map(encode, texts[index])) for index in order], np.int32)
        pairs[name] = dict(
            zip(("validation", "test", "train"), np.split(tokens, [count, 2 * count]), strict=True)
        )

    def compute_similarities(embeddings: jax.Array) -> jax.Array:
        return embeddings[::2] @ embeddings[1::2].T

    def compute_loss(params: Weights, batch: jax.Array) -> jax.Array:
        logits = _INVERSE_TEMPERATURE * compute_similarities(apply_fn(params, batch))
        return optax.losses.softmax_cross_entropy_with_integer_labels(
            logits, jnp.arange(len(logits))
        ).mean()

    embed = jax.jit(apply_fn)

    def compute_scores(params: Weights, split: Split) -> np.ndarray:
        """The mean reciprocal rank of each text's partner, in percent, for both corpora."""
        scores = []
        for splits in pairs.values():
            batches = splits[split].reshape(-1, _EVALUATION_BATCH_SIZE, size.context)
            similarities = compute_similarities(
                jnp.concatenate([embed(params, x) for x in batches])
            )
            ranks = np.sum(similarities >= np.diag(similarities)[:, None], axis=1)
            scores.append(100 * np.mean(1 / ranks))
        return np.array(scores)

    get_initial_scores = functools.cache(functools.partial(compute_scores, weights))

    def evaluate(trained: Weights, split: Split) -> dict[str, float]:
        (new, old), (first_new, first_old) = (
            compute_scores(trained, split).tolist(),
            get_initial_scores(split).tolist(),
        )
        return {
            "gain": new - first_new,
            "forgetting": first_old - old,
            "new_score": new,
            "old_score": old,
        }

    def sample_batches(name: str, seed: int, count: int) -> np.ndarray:
        rows = np.random.default_rng(seed).permutation(pairs[name]["train"])
        return np.resize(rows, (count, size.batch_size, size.context))

    return Problem(
        weights=weights,
        apply_fn=apply_fn,
        divergence="cosine",
        references=[sample_batches("old", 0, size.reference_batch_count)],
        loss_fn=compute_loss,
        sample_batches=lambda seed, _: sample_batches("new", 1 + seed, size.step_count),
        evaluate=evaluate,
        matrices=tuple(name for name, weight in weights.items() if weight.ndim == 3),
    )
