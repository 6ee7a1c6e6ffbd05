"""SAL's protective strain experiment, run on strain_bonus and continuity_tax.

Does training under strain (flipped labels, dropout and the tax) raise salience? Prints the six
published settings, a 36-point sweep without the bonus, three alternative mechanisms and a control.
Writes protective_strain.png.
"""

import argparse
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import rich
from rich.table import Table

import sal_optax as sal

STEPS, BATCH_SIZE, WIDTH = 5000, 64, 64
LEARNING_RATE, DECAY = 0.01, 1e-4
FLIP_EVERY, SAMPLE_EVERY = 20, 50
TARGET_ACCURACY = 0.9


class Setting(NamedTuple):
    tax: float = 0.0
    bonus: float = 0.0
    dropout: float = 0.0
    flip: float = 0.0
    inverse: float = 0.0  # multiply the gradient by 1 + inverse * S'
    adaptive: float = 0.0  # reduce dropout and label noise while salience is low
    selective: float = np.inf  # dropout and tax only while S' < 0.3 * selective
    slowdown: float = 1.0  # divide the rate by a constant


PUBLISHED = {  # each setting's ratio and dilation
    Setting(35, 0.0, 0.5, 0.55): (0.798, 3),
    Setting(35, 0.1, 0.2, 0.2): (1.177, 2),
    Setting(35, 0.2, 0.2, 0.2): (1.495, 2),
    Setting(35, 0.3, 0.2, 0.2): (1.813, 3),
    Setting(35, 0.5, 0.2, 0.2): (2.448, 3),
    Setting(15, 0.5, 0.2, 0.2): (2.439, 2),
}
SWEEP = [
    Setting(tax, 0, dropout, flip)
    for tax, dropout, flip in itertools.product((1, 5, 15, 35), (0, 0.2, 0.5), (0, 0.2, 0.55))
]
ALTERNATIVES = {
    "inverse tax": [Setting(0, 0, 0.2, 0.2, inverse=a) for a in (0.5, 1, 2, 5)],
    "adaptive strain": [Setting(35, 0, 0.2, 0.2, adaptive=a) for a in (0.3, 0.5, 0.7, 1)],
    "selective strain": [Setting(35, 0, 0.2, 0.2, selective=a) for a in (0.5, 1, 1.5, 2)],
    "no tax, a smaller rate": [Setting(0, 0, 0.2, 0.2, slowdown=a) for a in (4, 8, 16)],
}


def make_data():
    """Samples two Gaussian classes: 25 training batches and a validation set."""
    rng = np.random.default_rng(42)
    centers = 2 * rng.normal(size=(2, 4))
    labels, points = np.zeros(2000, np.int32), np.zeros((2000, 4), np.float32)
    for i in range(2000):
        labels[i] = rng.integers(0, 2)
        points[i] = centers[labels[i]] + np.sqrt(0.5) * rng.normal(size=4)
    validation_indices = rng.choice(2000, 400, replace=False)
    batches = np.setdiff1d(np.arange(2000), validation_indices).reshape(-1, BATCH_SIZE)
    return jax.device_put(
        (
            (points[batches], labels[batches]),
            (points[validation_indices], labels[validation_indices]),
        )
    )


def sample_randomness(seed):
    """Samples a run's random numbers in the published order: parameters, then each step's."""
    rng = np.random.default_rng(seed)
    params = {}
    for name, shape in (("hidden", (4, WIDTH)), ("output", (WIDTH, 2))):
        limit = np.sqrt(6 / sum(shape))
        params[name] = {"w": rng.uniform(-limit, limit, shape), "b": np.zeros(shape[1])}
    flip_uniforms = np.ones((STEPS, BATCH_SIZE), np.float32)  # A value of 1 never flips a label.
    dropout_uniforms = np.empty((STEPS, BATCH_SIZE, WIDTH), np.float32)
    for t in range(1, STEPS + 1):
        if t % FLIP_EVERY == 0:
            flip_uniforms[t - 1] = rng.random(BATCH_SIZE)
        dropout_uniforms[t - 1] = rng.random((BATCH_SIZE, WIDTH))
    return jax.device_put((params, flip_uniforms, dropout_uniforms))


def apply_dense(layer, x):
    return x @ layer["w"] + layer["b"]


def loss_fn(params, points, labels, dropout_mask):
    hidden = jax.nn.relu(apply_dense(params["hidden"], points))
    dropped = apply_dense(params["output"], hidden * dropout_mask)
    # The logits have the value without dropout and the gradient with dropout.
    logits = dropped + jax.lax.stop_gradient(apply_dense(params["output"], hidden) - dropped)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return loss, hidden


def make_optimizer(tax, bonus):
    signal = {"signal": "hidden", "hidden_size": WIDTH, "decay": DECAY}
    return optax.chain(
        sal.strain_bonus(bonus, tax=tax, **signal),
        sal.continuity_tax(tax, **signal),
        optax.sgd(LEARNING_RATE),
    )


@jax.jit
def run_training(setting, data, randomness):
    """Returns salience with and without the bonus, and validation accuracy, at every 50th step."""
    (points, labels), (validation_points, validation_labels) = data
    params, flip_uniforms, dropout_uniforms = randomness

    def step(carry, t):
        params, state, salience, mean_salience = carry
        strain_scale = 1 - setting.adaptive * (1 - mean_salience)
        active = salience < 0.3 * setting.selective
        targets = labels[t % len(labels)] ^ (flip_uniforms[t] < setting.flip * strain_scale)
        dropout_mask = dropout_uniforms[t] >= setting.dropout * strain_scale * active
        (loss, hidden), grads = jax.value_and_grad(loss_fn, has_aux=True)(
            params, points[t % len(points)], targets, dropout_mask
        )
        tx = make_optimizer(setting.tax * active, setting.bonus)
        updates, state = tx.update(grads, state, h=hidden, value=loss)
        salience = sal.report(state)["strain_bonus/salience"]
        scale = (1 + setting.inverse * salience) / setting.slowdown
        params = optax.tree.add_scale(params, scale, updates)
        return (params, state, salience, 0.9 * mean_salience + 0.1 * salience), None

    def train_and_evaluate(carry, steps):
        carry, _ = jax.lax.scan(step, carry, steps)
        params, state, salience, _ = carry
        base_salience = sal.report(state)["continuity_tax/salience"]
        logits = apply_dense(
            params["output"], jax.nn.relu(apply_dense(params["hidden"], validation_points))
        )
        return carry, (salience, base_salience, jnp.mean(logits.argmax(1) == validation_labels))

    start = (params, make_optimizer(0, 0).init(params), jnp.float32(0), jnp.float32(0.3))
    return jax.lax.scan(train_and_evaluate, start, jnp.arange(STEPS).reshape(-1, SAMPLE_EVERY))[1]


def make_measure_fn(baseline_seed=42, strain_seed=165):
    """Returns a function from a setting to its two salience ratios and its dilation."""
    data = make_data()

    def summarize_run(setting, randomness):
        salience, base_salience, accuracy = jax.device_get(
            run_training(Setting(*map(float, setting)), data, randomness)
        )
        reached = np.flatnonzero(accuracy >= TARGET_ACCURACY)
        return np.array(
            [salience.mean(), base_salience.mean(), reached[0] + 1 if reached.size else np.inf]
        )

    baseline = summarize_run(Setting(), sample_randomness(baseline_seed))
    randomness = sample_randomness(strain_seed)
    return lambda setting: summarize_run(setting, randomness) / baseline


def print_results(title, results, published=None):
    fields = [
        name for name in Setting._fields if any(differs_from_default(s, name) for s in results)
    ]
    extra = ("ratio without bonus", "published") if published else ()
    table = Table(*fields, "ratio", "dilation", *extra, title=title)
    for setting, (ratio, base_salience, dilation) in results.items():
        extra_cells = (
            [f"{base_salience:.3f}", "{:.3f}, {}".format(*published[setting])] if published else []
        )
        values = (f"{getattr(setting, name):g}" for name in fields)
        table.add_row(*values, f"{ratio:.3f}", f"{dilation:g}", *extra_cells)
    rich.print(table)


def differs_from_default(setting, name):
    return getattr(setting, name) != Setting._field_defaults[name]


def plot_results(groups):
    figure, ax = plt.subplots(figsize=(7.5, 4.8), layout="constrained")
    for (name, results), marker in zip(groups.items(), "o.^sDx", strict=True):
        ratios, _, dilations = np.array(list(results.values())).T
        ax.scatter(dilations, ratios, label=name, marker=marker, alpha=0.75)
    for setting, (ratio, _, dilation) in groups["published settings"].items():
        text = f"λ {setting.tax:g}, bonus {setting.bonus:g}"
        ax.annotate(text, (dilation, ratio), xytext=(7, -3), textcoords="offset points", size=8)
    ax.axhline(1, color="0.5", linewidth=1, linestyle="--")
    ax.margins(x=0.3)
    ax.set(
        xlabel="dilation: steps to 90% accuracy, over the baseline's",
        ylabel="mean salience, over the baseline's",
        title="Only the bonus raises salience",
    )
    ax.legend(loc="upper left")
    figure.savefig("protective_strain.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one point of each other group")
    limit = 1 if parser.parse_args().short else None
    measure_fn = make_measure_fn()
    groups = {"published settings": {setting: measure_fn(setting) for setting in PUBLISHED}}
    print_results("published settings", groups["published settings"], PUBLISHED)
    for name, settings in ({"sweep without bonus": SWEEP} | ALTERNATIVES).items():
        groups[name] = {setting: measure_fn(setting) for setting in settings[:limit]}
        print_results(name, groups[name])
    plot_results(groups)


if __name__ == "__main__":
    main()
