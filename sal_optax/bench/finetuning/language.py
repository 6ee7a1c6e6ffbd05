"""A language model learns new domains, and is compared with its checkpoint on other text."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax.bench.finetuning.corpora import read_corpus
from sal_optax.bench.finetuning.problem import Problem, Size, Split
from sal_optax.bench.finetuning.transformers import compute_logits, load_transformer, sample_tokens
from sal_optax.bench.models import Weights, checkpoints

OLD_CORPORA = ("english", "manuals", "python")
_HELD_OUT_PERIOD = 10  # of ten blocks of windows, one validates and one tests
_BLOCK_SIZE = 16


def make_problem(
    checkpoint: str, size: Size, text_directory: Path | None, tasks: tuple[str, ...]
) -> Problem:
    model, weights = load_transformer(checkpoint)
    tokenizer = checkpoints.read_tokenizer(checkpoint)
    texts = {
        name: np.array(tokenizer.encode(read_corpus(name, text_directory)).ids)
        for name in tasks + OLD_CORPORA
    }
    if size.vocabulary_size is not None:
        weights, texts = _restrict_vocabulary(weights, texts, size.vocabulary_size)
    windows = {name: _split_windows(tokens, size.context + 1) for name, tokens in texts.items()}
    apply_fn = functools.partial(compute_logits, model)

    def sample_model(seed: int, batch_count: int) -> np.ndarray:
        """Random first tokens spread the samples over more domains than one start token does."""
        first_key, key = jax.random.split(jax.random.key(seed))
        vocabulary_size = jax.eval_shape(apply_fn, weights, np.zeros((1, 1), np.int32)).shape[-1]
        first_tokens = jax.random.randint(
            first_key, (batch_count * size.batch_size,), 0, vocabulary_size
        )
        tokens = sample_tokens(model, weights, key, first_tokens, size.context + 1)
        return np.asarray(tokens).reshape(batch_count, size.batch_size, -1)

    def sample_windows(name: str, split: str, seed: int, batch_count: int) -> np.ndarray:
        rows = np.random.default_rng(seed).permutation(windows[name][split])
        return np.resize(rows, (batch_count, size.batch_size, size.context + 1))

    def compute_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    predict = jax.jit(lambda params, tokens: jax.nn.log_softmax(apply_fn(params, tokens[:, :-1])))

    @jax.jit
    def compare_predictions(new: jax.Array, old: jax.Array, tokens: jax.Array) -> jax.Array:
        divergence = optax.losses.kl_divergence_with_log_targets(new, old).mean()
        return jnp.stack([compute_loss(new, tokens) - compute_loss(old, tokens), divergence])

    @functools.lru_cache(maxsize=None if size.vocabulary_size else 0)  # too large otherwise
    def predict_original(split: Split, name: str, index: int) -> jax.Array:
        return predict(weights, get_evaluation_batches(split)[name][index])

    @functools.cache
    def get_evaluation_batches(split: Split) -> dict[str, np.ndarray]:
        count = size.evaluation_batch_count
        batches = {
            name: sample_windows(name, split, 0, count * (1 + (name in tasks))) for name in windows
        }
        return batches | {"samples": sample_model(1 + (split == "test"), count)}

    def evaluate(trained: Weights, split: Split) -> dict[str, float]:
        rises, divergences = {}, {}
        for name, batches in get_evaluation_batches(split).items():
            results = [
                compare_predictions(
                    predict(trained, batch), predict_original(split, name, index), batch
                )
                for index, batch in enumerate(batches)
            ]
            rises[name], divergences[name] = map(float, np.array(results).mean(axis=0))
        return {
            "gain": -float(np.mean([rises[name] for name in tasks])),
            "forgetting": float(np.mean([divergences[name] for name in (*OLD_CORPORA, "samples")])),
            "old_loss_rise": float(np.mean([rises[name] for name in OLD_CORPORA])),
            "sample_divergence": divergences["samples"],
        }

    count = size.reference_batch_count
    references = [
        sample_model(0, count),
        *(sample_windows(name, "train", 0, count) for name in tasks[:-1]),
    ]
    return Problem(
        weights=weights,
        apply_fn=apply_fn,
        divergence="kl",
        references=[tokens[..., :-1] for tokens in references],
        loss_fn=lambda params, tokens: compute_loss(apply_fn(params, tokens[:, :-1]), tokens),
        sample_batches=lambda seed, task: sample_windows(
            tasks[task], "train", 1 + seed, size.step_count
        ),
        evaluate=evaluate,
        matrices=tuple(name for name, weight in weights.items() if weight.ndim == 3),
    )


def _restrict_vocabulary(
    weights: Weights, texts: dict[str, np.ndarray], vocabulary_size: int
) -> tuple[Weights, dict[str, np.ndarray]]:
    tables = [name for name in weights if name.startswith(("embed_", "lm_head"))]
    token_count = len(weights[tables[0]])
    frequencies = sum(np.bincount(x, minlength=token_count) / len(x) for x in texts.values())
    kept = np.sort(np.argsort(-frequencies, kind="stable")[:vocabulary_size])
    texts = {name: np.searchsorted(kept, x[np.isin(x, kept)]) for name, x in texts.items()}
    return weights | {name: weights[name][kept] for name in tables}, texts


def _split_windows(tokens: np.ndarray, length: int) -> dict[str, np.ndarray]:
    windows = tokens[: len(tokens) // length * length].reshape(-1, length).astype(np.int32)
    phase = np.arange(len(windows)) // _BLOCK_SIZE % _HELD_OUT_PERIOD
    return {
        "validation": windows[phase == 0],
        "test": windows[phase == 1],
        "train": windows[phase > 1],
    }
