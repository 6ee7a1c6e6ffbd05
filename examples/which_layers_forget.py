"""Localizes catastrophic forgetting by restoring one layer at a time to its first-task values.

    python examples/which_layers_forget.py --stream rotated --model cnn

It trains on two tasks of a benchmark stream, with Adam alone and with `protect()`. If restoring a
layer recovers the first task's score, that layer's drift caused the forgetting.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import optax
import rich
from flax.traverse_util import flatten_dict, unflatten_dict
from rich.table import Table

import sal_optax as sal
from sal_optax.bench.data.streams import sample_batch
from sal_optax.bench.models import MODELS
from sal_optax.bench.scenarios.forgetting.experiments import PROTOCOLS, Options, load_experiment


@functools.partial(jax.jit, static_argnums=(0, 1))
def train_task(config, tx, carry, stream, task, keys):
    def loss_fn(params, inputs, targets):
        return stream.objective.loss(MODELS[config.model].apply(params, inputs), targets).mean()

    def step(carry, key):
        params, opt_state = carry
        batch = sample_batch(stream, key, jnp.full(config.batch_size, task))
        updates, opt_state = tx.update(jax.grad(loss_fn)(params, *batch), opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(step, carry, keys)[0]


@functools.partial(jax.jit, static_argnums=0)
def evaluate_first_task(model, params, stream):
    def score_batch(index):
        inputs, targets, is_in_task = stream.get_evaluation_batch(index, 0)
        return stream.objective.score(MODELS[model].apply(params, inputs), targets), is_in_task

    scores, is_in_task = jax.lax.map(score_batch, jnp.arange(len(stream.held_out)))
    return jnp.mean(scores, where=is_in_task)


def restore_each_layer(old_params, new_params):
    """Yields each layer's name, and `new_params` with that layer taken from `old_params`."""
    old, new = flatten_dict(old_params), flatten_dict(new_params)
    for layer in dict.fromkeys(path[:-1] for path in old):
        restored = {path: weight for path, weight in old.items() if path[:-1] == layer}
        yield "/".join(layer[1:]), unflatten_dict(new | restored)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stream", choices=PROTOCOLS, default="rotated")
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--short", action="store_true", help="smoke test with a few steps")
    args = parser.parse_args()
    options = Options(model=args.model, tasks=2, steps=(20,) if args.short else None)
    _, config, lengths, stream, _ = load_experiment(args.stream, options)
    initial_params = MODELS[config.model].init(
        jax.random.key(0), stream.get_evaluation_batch(0, 0)[0]
    )
    keys = jax.random.split(jax.random.key(1), (2, lengths[0]))

    columns = []
    for tx in (
        config.build_base_optimizer(),
        optax.chain(sal.protect(), config.build_base_optimizer()),
    ):
        first = train_task(
            config, tx, (initial_params, tx.init(initial_params)), stream, 0, keys[0]
        )
        old_params, new_params = first[0], train_task(config, tx, first, stream, 1, keys[1])[0]
        variants = {
            "none": new_params,
            **dict(restore_each_layer(old_params, new_params)),
            "all": old_params,
        }
        columns.append(
            [evaluate_first_task(config.model, each, stream) for each in variants.values()]
        )

    table = Table("restored", "Adam", "protect()", title=f"First task: {stream.objective.name}")
    for layer, *scores in zip(variants, *columns, strict=True):
        table.add_row(layer, *(f"{score:.{stream.objective.digits}f}" for score in scores))
    rich.print(table)


if __name__ == "__main__":
    main()
