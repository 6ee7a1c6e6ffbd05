"""One of the two processes that `test_devices.py` starts, with a port, rank and directory."""

import importlib
import sys

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import sal_optax as sal

from . import catalog


def train_all(shard_tree):
    """Calibrates, trains and consolidates with every transformation in one chain."""
    tx, initial_params = (
        catalog.make_optimizer("all"),
        catalog.make_params({"kernel": (8, 4), "bias": (4,)}),
    )
    params, *grads = map(shard_tree, (initial_params, *catalog.make_gradients(initial_params)))
    state = sal.calibrate(
        tx, tx.init(params), params, grads[:3], **catalog.make_extra_args(grads[0])
    )
    return catalog.run_steps(catalog.make_step(tx), params, state, grads)


def main(port, rank, output_directory):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    with jax.set_mesh(mesh):
        params, state = train_all(
            lambda tree: jax.device_put(tree, jax.NamedSharding(mesh, jax.P("data")))
        )
        assert not params["kernel"].is_fully_addressable
        # One program: many small ones in flight can deadlock the collectives of CPU processes.
        report = jax.block_until_ready(jax.jit(sal.report)(state))
        assert report["protect/consolidations"] == 2
        assert "capacity" in str(report)
        local_batches = [catalog.BATCH + int(rank)] * 2
        tx = sal.protect_outputs(catalog.model_fn, local_batches, divergence="squared_error")
        with pytest.raises(ValueError, match="`reference_batches` differs between processes"):
            tx.init(params)
    np.savez(
        f"{output_directory}/{rank}.npz", **multihost_utils.process_allgather(params, tiled=True)
    )
    importlib.import_module("sharded").main(steps=3)


if __name__ == "__main__":
    main(*sys.argv[1:])
