"""Continual learning with the weights and the batch sharded over all devices (FSDP).

Start the same command on each host of a TPU slice or GPU cluster:

    python examples/sharded.py --distributed

On one host, omit the flag. JAX_NUM_CPU_DEVICES=4 simulates four devices on a CPU.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from shuffled_digits import iterate_batches, load_tasks

import sal_optax as sal


def init_params(sizes):
    """Returns two layers whose hidden axis is sharded over the devices."""
    keys, initializer = jax.random.split(jax.random.key(0)), jax.nn.initializers.he_normal()
    specs = (P(None, "data"), P("data", None))
    return [
        {"kernel": initializer(key, shape, out_sharding=spec), "bias": jnp.zeros(shape[1])}
        for key, shape, spec in zip(keys, itertools.pairwise(sizes), specs, strict=True)
    ]


def compute_logits(params, images):
    hidden, out = jax.sharding.reshard(params, P())  # FSDP gathers weights only to use them
    x = jax.nn.relu(images @ hidden["kernel"] + hidden["bias"])
    return x @ out["kernel"] + out["bias"]


def loss_fn(params, images, labels):
    return optax.softmax_cross_entropy(compute_logits(params, images), labels).mean()


def train_tasks(tx, tasks, steps):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, opt_state, batch):
        updates, opt_state = tx.update(jax.grad(loss_fn)(params, *batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def shard_batch(batch):
        return jax.make_array_from_process_local_data(batch_sharding, batch, batch.shape)

    batch_sharding = jax.NamedSharding(jax.sharding.get_mesh(), P("data"))
    params = jax.jit(init_params, static_argnums=0)((64, max(128, jax.device_count()), 10))
    opt_state = tx.init(params)
    for images, labels in iterate_batches(tasks, steps, size=max(64, jax.device_count())):
        batch = shard_batch(images), shard_batch(np.eye(10, dtype=np.float32)[labels])
        # On host devices, too many queued steps can stall the collectives.
        params, opt_state = jax.block_until_ready(step(params, opt_state, batch))
    return params, opt_state


def main(steps):
    tasks, lines = load_tasks(), [f"{jax.device_count()} devices"]
    optimizers = {
        "Adam": optax.adam(3e-3),
        "protect + Adam": optax.chain(sal.protect(), optax.adam(3e-3)),
    }
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        for name, tx in optimizers.items():
            params, opt_state = train_tasks(tx, tasks, steps)
            scores = [
                task.compute_accuracy(jax.jit(compute_logits)(params, task.test_images))
                for task in tasks
            ]
            lines.append(f"{name:>14}: final accuracy on each task {np.round(scores, 3)}")
        lines.append(str(sal.report(opt_state)))  # A collective: every process must call it.
    if jax.process_index() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="train for 200 steps a task")
    parser.add_argument("--distributed", action="store_true", help="join the cluster's other hosts")
    arguments = parser.parse_args()
    if arguments.distributed:
        jax.distributed.initialize()
    main(steps=200 if arguments.short else 1000)
