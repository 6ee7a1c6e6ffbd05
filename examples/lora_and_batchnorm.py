"""Fine-tunes a Fashion-MNIST classifier on images rotated by 90 degrees.

One model is an MLP with LoRA adapters of rank 8. The other two have batch normalization, with
frozen running statistics under `protect()` and batch statistics under Adam alone.
"""

import argparse
import functools
from collections import defaultdict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal
from sal_optax.bench.data.fashion import load_fashion_mnist
from sal_optax.bench.data.streams import build_image_stream, sample_batch
from sal_optax.bench.report.tables import print_table

OLD_TASK, NEW_TASK, BATCH_SIZE, RANK = 0, 3, 128, 8  # each task of the stream adds 30 degrees
ADAM = optax.adam(1e-3)
PROTECTED = optax.chain(sal.protect(), ADAM)


class AdaptedMLP(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        for layer, width in enumerate((256, 256, 10)):
            x = nn.relu(x) if layer else x
            a = nn.Dense(RANK, False, name=f"lora_a{layer}")
            b = nn.Dense(width, False, kernel_init=nn.initializers.zeros, name=f"lora_b{layer}")
            x = nn.Dense(width)(x) + b(a(x))
        return x


class BatchNormModel(nn.Module):
    channels: tuple[int, ...]
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x, train):
        x, norm = x[..., None], functools.partial(nn.BatchNorm, not train, momentum=0.9)
        for channels in self.channels:
            x = nn.relu(norm()(nn.Conv(channels, (3, 3), 2, use_bias=False)(x)))
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.relu(norm()(nn.Dense(width, use_bias=False)(x)))
        return nn.Dense(10)(x)


MODELS = {
    "lora": AdaptedMLP(),
    "bn-mlp": BatchNormModel((), (256, 256)),
    "bn-cnn": BatchNormModel((16, 32), (128,)),
}


def loss_fn(params, batch, frozen, model, train):
    """`frozen` contains the frozen weights and the running statistics."""
    variables = {"params": params | frozen[0], "batch_stats": frozen[1]}
    logits, new_variables = model.apply(variables, batch[0], train, mutable="batch_stats")
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
    return loss, (logits, new_variables["batch_stats"])


gradient_fn = jax.jit(jax.grad(loss_fn, has_aux=True), static_argnames=("model", "train"))
jitted_loss_fn = jax.jit(loss_fn, static_argnames=("model", "train"))
jitted_batch_fn = jax.jit(sample_batch)


@functools.partial(jax.jit, static_argnums=0)
def apply_gradients(tx, params, opt_state, grads):
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def sample_batches(stream, key, tasks, count):
    return (
        jitted_batch_fn(stream, each, np.resize(tasks, BATCH_SIZE))
        for each in jax.random.split(key, count)
    )


def train_model(model, params, frozen, new_batches, train, old_batches=None):
    """Trains with Adam, preceded by a calibrated `protect()` if `old_batches` is given."""
    tx, keywords = PROTECTED if old_batches else ADAM, {"model": model, "train": train}
    opt_state = tx.init(params)
    if old_batches:
        opt_state = sal.calibrate(
            tx, opt_state, params, old_batches, loss_fn=loss_fn, frozen=frozen, **keywords
        )
    for batch in new_batches:
        grads, (_, statistics) = gradient_fn(params, batch, frozen, **keywords)
        params, opt_state = apply_gradients(tx, params, opt_state, grads)
        frozen = frozen[0], statistics
    return params, frozen


def compute_accuracy(model, params, frozen, stream, task):
    def compute_batch_accuracy(index):
        images, labels, _ = stream.get_evaluation_batch(index, task)
        _, (logits, _) = jitted_loss_fn(params, (images, labels), frozen, model, False)
        return np.mean(logits.argmax(-1) == labels)

    return 100 * np.mean([compute_batch_accuracy(index) for index in range(len(stream.held_out))])


def compare_methods(model, stream, seed, steps):
    """Returns each method's accuracy on the old and the new task."""
    first, old, new = jax.random.split(jax.random.key(seed), 3)
    variables = jax.jit(model.init, static_argnums=2)(first, jnp.ones((1, 28, 28)), False)
    base, statistics = dict(variables["params"]), variables.get("batch_stats", {})
    adapters = {name: base.pop(name) for name in list(base) if name.startswith("lora")}
    pretraining = sample_batches(stream, first, OLD_TASK, steps)
    base, (_, statistics) = train_model(model, base, (adapters, statistics), pretraining, True)
    start = (adapters, (base, statistics)) if adapters else (base, ({}, statistics))

    def fine_tune(tasks, train, protected=False):
        calibration = list(sample_batches(stream, old, OLD_TASK, 30)) if protected else None
        return train_model(
            model, *start, sample_batches(stream, new, tasks, steps), train, calibration
        )

    results = {
        "before": start,
        "adam": fine_tune(NEW_TASK, True),
        "joint": fine_tune([OLD_TASK, NEW_TASK], True),
    }
    results["protect"] = fine_tune(NEW_TASK, False, protected=True)
    return {
        method: [compute_accuracy(model, *x, stream, t) for t in (OLD_TASK, NEW_TASK)]
        for method, x in results.items()
    }


def main(models, seeds, steps):
    stream = build_image_stream(load_fashion_mnist(), "rotated", NEW_TASK + 1)
    for name in models:
        scores = defaultdict(list)
        for seed in range(seeds):
            for method, pair in compare_methods(MODELS[name], stream, seed, steps).items():
                scores[method].append(pair)
        adam, joint, rows = np.mean(scores["adam"]), np.mean(scores["joint"]), []
        for method, pairs in scores.items():
            old, new = (f"{np.mean(x):.1f} ± {np.std(x):.1f}" for x in np.transpose(pairs))
            gap_closed = (np.mean(pairs) - adam) / (joint - adam)
            rows.append({"": method, "old": old, "new": new, "gap closed": f"{gap_closed:.0%}"})
        print_table(f"{name}: accuracy, %", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--short", action="store_true", help="smoke test")
    args = parser.parse_args()
    main(*((["lora"], 1, 20) if args.short else (args.model, args.seeds, 500)))
