"""Compares the cascade with CMA-ES, random search and hill climbing, at 289 evaluations each.

The cascade uses its defaults. Each baseline uses its best settings, selected per objective and
dimension on the reported runs.
"""

import argparse
import functools
import itertools

import cma
import jax
import jax.numpy as jnp
import numpy as np
import rich
from rich.table import Table

import sal_optax as sal

STEPS = 10
TRIAL_COUNT = 288  # after the root: 32 pulses in each of 9 steps
LANDSCAPES = ["eight cosines", "narrow peak", "rippled", "noisy", "ill-conditioned", "ridge"]


def normalize_vectors(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def sample_problem(key, size):
    """Returns a problem's random vectors, and a PRNG key for the search."""
    problem_key, key = jax.random.split(key)
    return jax.random.normal(problem_key, (25, size)), key


def make_problem(vectors, landscape):
    """Returns the start point, and a function from a point to its noisy and true values."""
    root, targets = normalize_vectors(vectors[0]), normalize_vectors(vectors[1:9])
    frequencies = vectors[9:]

    def objective_fn(x):
        u = normalize_vectors(x)
        cosines = targets @ u
        similarity = (1 + cosines[0]) / 2
        true_values = {
            "eight cosines": jnp.max(cosines),
            "narrow peak": jnp.exp(20 * (cosines[0] - 1)),
            "rippled": 0.9 * similarity + 0.1 * jnp.mean(jnp.cos(6 * frequencies @ u)),
            "noisy": similarity,
            "ill-conditioned": 1 / (1 + jnp.logspace(-2, 1, len(u)) @ (u - targets[0]) ** 2),
            "ridge": (1 + jnp.min(cosines[:3])) / 2,
        }
        value = jnp.stack([true_values[name] for name in LANDSCAPES])[landscape]
        error = 0.014 * jnp.sin(1e4 * frequencies[0] @ u)  # a standard deviation of 0.01
        return value + error * (landscape == LANDSCAPES.index("noisy")), value

    starts_near_target = landscape == LANDSCAPES.index("narrow peak")
    start = jnp.where(starts_near_target, normalize_vectors(targets[0] + 0.3 * root), root)
    return start, objective_fn


def run_cascade(key, root, measure_fn, adapt):
    cascade = sal.PulseCascade(adapt=adapt)
    state, _ = cascade.run(
        cascade.initiate(root), key, None, lambda x: (measure_fn(x), 1, 1), STEPS
    )
    return cascade.emerge(state).embedding


def run_random_search(trials, root, measure_fn, radius):
    points = jnp.vstack([root, normalize_vectors(root + radius * trials)])
    return points[jnp.argmax(jax.vmap(measure_fn)(points))]


def run_hill_climbing(trials, root, measure_fn, setting):
    """Sequential hill climbing. A positive `rate` enables the one-fifth success rule."""
    first_step, rate = setting

    def try_step(carry, trial):
        x, value, step = carry
        moved = normalize_vectors(x + step * normalize_vectors(trial - (trial @ x) * x))
        new_value = measure_fn(moved)
        step = jnp.minimum(2, step * jnp.exp(rate * ((new_value > value) - 0.2)))
        return (jnp.where(new_value > value, moved, x), jnp.maximum(new_value, value), step), None

    return jax.lax.scan(try_step, (root, measure_fn(root), first_step), trials)[0][0]


@jax.jit
def evaluate_points(vectors, landscape, points):
    return jax.vmap(make_problem(vectors, landscape)[1])(points)


def run_cma_es(key, landscape, size, radius):
    """Returns the true value of pycma's best point. The last evaluation is of its final mean."""
    vectors, key = sample_problem(key, size)
    options = {"seed": 1 + int(jax.random.bits(key) // 2), "verbose": -9}
    # The budget is too small to estimate a large full covariance matrix.
    options["CMA_diagonal"] = size > 64
    root = np.asarray(make_problem(vectors, landscape)[0], float)
    search, evaluations = cma.CMAEvolutionStrategy(root, radius / size**0.5, options), []
    for _ in range(TRIAL_COUNT // search.popsize):
        points = search.ask()
        evaluations.append(np.array(evaluate_points(vectors, landscape, np.array(points))))
        search.tell(points, (-evaluations[-1][0]).tolist())
    measured, true_values = np.hstack(
        [*evaluations, evaluate_points(vectors, landscape, search.mean[None])]
    )
    return true_values[np.argmax(measured)]


CMA_RADII = [0.1, 0.3, 1]
STEP_SIZES = [0.05, 0.1, 0.2, 0.3, 0.48]
BASELINES = {
    "random search": (run_random_search, [0.1, 0.3, 1, 3, 1000]),
    "hill climbing": (run_hill_climbing, [(step, 0) for step in STEP_SIZES]),
    "adaptive hill climbing": (
        run_hill_climbing,
        list(itertools.product([0.1, 0.3], [0.03, 0.1, 0.3])),
    ),
}


@functools.partial(jax.jit, static_argnums=2)
def compare_methods(keys, landscape, size):
    """Returns the true value of each method's best point, as (runs,) or (runs, settings)."""

    def compare_on_problem(key):
        vectors, key = sample_problem(key, size)
        root, objective_fn = make_problem(vectors, landscape)
        trials = normalize_vectors(jax.random.normal(key, (TRIAL_COUNT, size)))

        def run_method(method, randomness, setting):
            return objective_fn(method(randomness, root, lambda x: objective_fn(x)[0], setting))[1]

        results = {
            name: jax.vmap(functools.partial(run_method, method, trials))(jnp.array(settings))
            for name, (method, settings) in BASELINES.items()
        }
        return results, run_method(run_cascade, key, False), run_method(run_cascade, key, True)

    return jax.lax.map(compare_on_problem, keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one size and few runs")
    sizes, runs = ((64,), 4) if parser.parse_args().short else ((8, 64, 384, 1024), 20)
    keys = jax.random.split(jax.random.key(0), runs)
    title = "Mean best value, and the fraction of runs in which the cascade beat each baseline"
    names = ["CMA-ES", *BASELINES]
    table = Table("landscape", "size", "cascade", "adapt=False", *names, title=title)
    for (index, landscape), size in itertools.product(enumerate(LANDSCAPES), sizes):
        baselines, non_adaptive, cascade = jax.device_get(compare_methods(keys, index, size))
        baselines["CMA-ES"] = np.array(
            [[run_cma_es(k, index, size, r) for r in CMA_RADII] for k in keys]
        )
        tuned = [baselines[name][:, np.argmax(baselines[name].mean(axis=0))] for name in names]
        cells = [f"{results.mean():.3f} ({np.mean(cascade > results):.0%})" for results in tuned]
        table.add_row(
            landscape, str(size), f"{cascade.mean():.3f}", f"{non_adaptive.mean():.3f}", *cells
        )
    rich.print(table)


if __name__ == "__main__":
    main()
