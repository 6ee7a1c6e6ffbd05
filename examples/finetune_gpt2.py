"""Fine-tunes distilgpt2 on German without catastrophic forgetting of English.

A checkpoint is unprotected until `sal.calibrate` has run on data like its training data. This
script fine-tunes the blocks' matrices three times:

    adam      plain Adam
    english   protect(), calibrated on English text
    sampled   protect(), calibrated on text sampled from the model, without old data

and prints held-out losses. It needs

    pip install ".[pretrained]"
    apt install fortunes fortunes-de
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
import rich
from rich.progress import track
from rich.table import Table

import sal_optax as sal
from sal_optax.bench.models import GPT, Weights
from sal_optax.bench.pretrained import gpt2

METHODS = ("adam", "english", "sampled")
TEST_FRACTION = 0.1
SHORT_DEFAULTS = {"steps": 2, "calibration_batches": 2, "test_batches": 1, "batch": 2, "length": 16}


def load_windows(directory: Path, encode: Callable, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns training and test rows of `length + 1` tokens. No fortune is in both."""
    texts = (path.read_text(encoding="utf-8") for path in sorted(directory.glob("*.u8")))
    # Hard line breaks and indents would let formatting dominate the change in loss.
    fortunes = sorted({" ".join(each.split()) for text in texts for each in text.split("\n%\n")})
    if not fortunes:
        raise SystemExit(f"No fortunes in {directory}: apt install fortunes fortunes-de")
    np.random.default_rng(0).shuffle(fortunes)
    test_count = int(len(fortunes) * TEST_FRACTION)

    def make_windows(part: list[str]) -> np.ndarray:
        tokens = np.array(encode("\n".join(part)), np.int32)
        return tokens[: len(tokens) - len(tokens) % (length + 1)].reshape(-1, length + 1)

    return make_windows(fortunes[test_count:]), make_windows(fortunes[:test_count])


@functools.partial(jax.jit, static_argnames="model")
def loss_fn(params: Weights, tokens: jax.Array, frozen: Weights, model: GPT):
    logits, _ = gpt2.run(model, params | frozen, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


gradient_fn = jax.jit(jax.grad(loss_fn), static_argnames="model")


def fine_tune(model, params, frozen, tx, old_batches, new_batches) -> Weights:
    """Trains on `new_batches`, after calibrating on `old_batches` if there are any."""
    opt_state = tx.init(params)
    if old_batches is not None:
        old_batches = track(old_batches, "calibrating")
        opt_state = sal.calibrate(
            tx, opt_state, params, old_batches, loss_fn=loss_fn, frozen=frozen, model=model
        )

    @functools.partial(jax.jit, donate_argnames="opt_state")
    def apply_gradients(params, opt_state, grads):
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    for tokens in track(new_batches, "fine-tuning"):
        params, opt_state = apply_gradients(
            params, opt_state, gradient_fn(params, tokens, frozen, model)
        )
        jax.block_until_ready(params)  # Synchronizes the progress bar.
    return params


def print_results(losses: dict[str, np.ndarray]) -> None:
    """Prints the losses, and each change as a fraction of Adam's."""
    table = Table("held-out loss", "English", "German", "of Adam's forgetting", "of Adam's gain")
    for method, pair in losses.items():
        fractions = []
        if method != "before" and "adam" in losses:
            fractions = (pair - losses["before"]) / (losses["adam"] - losses["before"])
        table.add_row(method, *(f"{x:.3f}" for x in pair), *(f"{x:.1%}" for x in fractions))
    rich.print(table)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--arms", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--strength", type=float, help="default: that of protect()")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--calibration-batches", type=int, default=30)
    parser.add_argument("--test-batches", type=int, default=32)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="smoke test with a few small steps")
    if parser.parse_args().short:
        parser.set_defaults(**SHORT_DEFAULTS)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    model, weights, encode = gpt2.load(args.model)
    params = {name: weight for name, weight in weights.items() if name.endswith("kernel")}
    frozen = {name: weight for name, weight in weights.items() if name not in params}
    english, english_test = load_windows(args.fortunes, encode, args.length)
    german, german_test = load_windows(args.fortunes / "de", encode, args.length)

    def sample_batches(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).choice(rows, (count, args.batch), replace=False)

    def compute_test_losses(params: Weights) -> np.ndarray:
        tests = (sample_batches(rows, args.test_batches, 0) for rows in (english_test, german_test))
        return np.mean(
            [[loss_fn(params, b, frozen, model) for b in test] for test in tests], axis=1
        )

    def get_calibration_batches(method: str) -> np.ndarray | None:
        if method == "adam":
            return None
        if method == "english":
            return sample_batches(english, args.calibration_batches, args.seed)
        first, count = encode(gpt2.END_OF_TEXT)[0], args.calibration_batches * args.batch
        rows = gpt2.sample(model, weights, jax.random.key(args.seed), first, count, args.length + 1)
        return np.reshape(rows, (args.calibration_batches, args.batch, -1))

    new_text = sample_batches(german, args.steps, args.seed)
    options = {} if args.strength is None else {"strength": args.strength}
    losses = {"before": compute_test_losses(params)}
    for method in args.arms:
        tx = optax.adam(args.learning_rate)
        if method != "adam":
            tx = optax.chain(sal.protect(**options), tx)
        losses[method] = compute_test_losses(
            fine_tune(model, params, frozen, tx, get_calibration_batches(method), new_text)
        )
    print_results(losses)


if __name__ == "__main__":
    main()
