"""Compares s_controlled_lr with constant learning rates, cosine decay and the published rule.

Runs five objectives and SAL's belief shift experiment, over 20 seeds. Writes s_controller.png.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import rich
from rich.table import Table

import sal_optax as sal
from sal_optax import plots

STEPS = 500
RATE_GRID = 2.0 ** (np.arange(-16, 9) / 2)  # multiples of a problem's rate, for the best fixed one
BELIEF_SHIFT_STEP = 100
RECOVERED_ERROR = 0.25
RULES = ("fixed", "cosine", "published", "default")


class Problem(NamedTuple):
    rate: float
    start: Callable[[jax.Array], jax.Array]  # Maps a PRNG key to the initial point.
    loss: Callable[[jax.Array, jax.Array], jax.Array]  # Takes a point and the step index.
    noise: float = 0.0  # standard deviation, added to the gradient


def sample_normal_start(key):
    return 3 * jax.random.normal(key, (10,))


LANDSCAPES = {
    "quadratic": Problem(
        0.1, sample_normal_start, lambda x, _: jnp.sum(np.geomspace(0.1, 2, 10) * x**2) / 2
    ),
    "Rosenbrock": Problem(
        0.001,
        lambda key: jnp.array([-1.2, 1]) + 0.1 * jax.random.normal(key, (2,)),
        lambda x, _: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2,
    ),
    "Rastrigin": Problem(
        0.01,
        lambda key: jax.random.uniform(key, (4,), minval=-5.12, maxval=5.12),
        lambda x, _: jnp.sum(10 + x**2 - 10 * jnp.cos(2 * jnp.pi * x)),
    ),
    "shifting": Problem(
        0.1, sample_normal_start, lambda x, t: jnp.sum((x - 5 * (t >= 250)) ** 2), 1.0
    ),
    "noisy": Problem(0.1, sample_normal_start, lambda x, _: jnp.sum(x**2), 1.0),
}
BELIEF = Problem(
    0.1, lambda _: jnp.zeros(()), lambda x, t: (x - 5 * (t >= BELIEF_SHIFT_STEP)) ** 2 / 2, 0.5
)


def make_optimizer(rule, optimizer, rate):
    if rule == "fixed":
        return optimizer(rate)
    if rule == "cosine":
        return optimizer(optax.cosine_decay_schedule(rate, STEPS))
    stage = sal.s_controlled_lr(rule="published") if rule == "published" else sal.s_controlled_lr()
    return optax.chain(optimizer(rate), stage)


def run_descent(problem, tx, seed, metrics_fn=lambda state: None):
    """Returns the loss and `metrics_fn(state)` after each step."""
    start_key, noise_key = jax.random.split(jax.random.key(seed))
    start = problem.start(start_key)
    noise = problem.noise * jax.random.normal(noise_key, (STEPS, *start.shape))

    def step(carry, t):
        x, state = carry
        update, state = tx.update(jax.grad(problem.loss)(x, t) + noise[t], state)
        x = x + update
        return (x, state), (problem.loss(x, t), metrics_fn(state))

    return jax.lax.scan(step, (start, tx.init(start)), jnp.arange(STEPS))[1]


def compute_medians(problem, rule, optimizer, rates, seeds, score_fn):
    """Returns the median over seeds of `score_fn(losses)`, for each learning rate."""

    def compute_median(rate):
        tx = make_optimizer(rule, optimizer, rate)
        results = jax.vmap(lambda seed: score_fn(run_descent(problem, tx, seed)[0]))(seeds)
        return jnp.median(jnp.where(jnp.isnan(results), jnp.inf, results))

    return jax.jit(jnp.vectorize(compute_median))(rates)


def compare_rules(problem, optimizer, seeds, score_fn):
    row = {
        rule: compute_medians(problem, rule, optimizer, problem.rate, seeds, score_fn)
        for rule in RULES
    }
    rates = problem.rate * RATE_GRID
    grid = compute_medians(problem, "fixed", optimizer, rates, seeds, score_fn)
    best = int(jnp.nanargmin(grid))
    return row | {"best fixed": grid[best], "its rate": rates[best]}


def get_final_loss(losses):
    return losses[-1]


def count_recovery_steps(losses):
    recovered = jnp.sqrt(2 * losses[BELIEF_SHIFT_STEP:]) < RECOVERED_ERROR
    return jnp.where(jnp.any(recovered), jnp.argmax(recovered) + 1, jnp.inf)


def print_results(title, rows):
    columns = (*RULES, "best fixed", "its rate")
    table = Table("problem", *columns, title=title, box=None)
    for name, row in rows.items():
        table.add_row(name, *(f"{row[column]:.3g}" for column in columns))
    rich.print(table)


def plot_runs(problems, seed):
    figure, axes = plt.subplots(
        3, len(problems), figsize=(11, 7.5), sharex=True, squeeze=False, layout="constrained"
    )
    for (name, problem), (top, middle, bottom) in zip(problems.items(), axes.T, strict=True):
        for rule, alpha in (("default", 1), ("published", 0.4)):
            style = {"label": rule, "linewidth": 1, "alpha": alpha}
            tx = make_optimizer(rule, optax.sgd, problem.rate)
            losses, history = run_descent(problem, tx, seed, sal.report)
            top.semilogy(losses, **style)
            plots.convergence_trace(history, ax=middle, **style)
            plots.rate_trace(history, ax=bottom, **style)
        fixed, _ = run_descent(problem, optax.sgd(problem.rate), seed)
        top.semilogy(fixed, color="0.6", label="fixed", linewidth=1, zorder=1)
        top.set(title=name, ylabel="loss", ylim=(1e-4, None))
        top.legend()
    figure.savefig("s_controller.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one landscape, with SGD only")
    short = parser.parse_args().short
    seeds = jnp.arange(20)
    landscapes = {"shifting": LANDSCAPES["shifting"]} if short else LANDSCAPES
    for optimizer in [optax.sgd] if short else [optax.sgd, optax.adam]:
        rows = {
            name: compare_rules(p, optimizer, seeds, get_final_loss)
            for name, p in landscapes.items()
        }
        print_results(f"Median loss after {STEPS} steps of {optimizer.__name__}", rows)
    recovery = compare_rules(BELIEF, optax.sgd, seeds, count_recovery_steps)
    print_results("Median steps to recover", {"belief shift": recovery})
    plot_runs({"shifting": LANDSCAPES["shifting"], "belief shift": BELIEF}, seed=0)


if __name__ == "__main__":
    main()
