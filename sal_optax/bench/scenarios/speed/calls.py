"""Times the public functions that users call outside the training step."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

import sal_optax as sal
from sal_optax.bench.runner import Result
from sal_optax.bench.scenarios.speed.workloads import Framework, Workload

CALIBRATION_BATCH_COUNT = 16
REFERENCE_BATCH_COUNT = 4


def time_calls(
    workload: Workload, framework: Framework, settings: Mapping[str, Any]
) -> list[Result]:
    """Calls each function twice, since the first call compiles. `settings` are for `protect`."""
    rows = []

    def time_twice(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rows.append({"call": name})
        output = None
        for key in ("first_s", "again_s"):
            start_time = time.perf_counter()
            output = jax.block_until_ready(function(*args, **kwargs))
            rows[-1][key] = time.perf_counter() - start_time
        return output

    def chain_with_adamw(transform: Any) -> Any:
        return optax.chain(transform, optax.adamw(3e-4))

    batches = list(zip(*workload.make_batches(CALIBRATION_BATCH_COUNT), strict=True))
    params = framework.get_params(framework.init_state(workload, optax.identity(), 0))
    loss_fn, mask = framework.make_loss_fn(workload), workload.get_trainable_mask

    settings = {"mask": mask, **settings}
    tx = chain_with_adamw(sal.protect(**settings))
    state = time_twice("protect.init", tx.init, params)
    state = time_twice("calibrate", sal.calibrate, tx, state, params, batches, loss_fn=loss_fn)
    time_twice("consolidate", sal.consolidate, state)
    time_twice("report", lambda: dict(sal.report(state)))
    settings["rank"] = 32
    low_rank_tx = chain_with_adamw(sal.protect(**settings))
    time_twice("carry_over", sal.carry_over, low_rank_tx, params, state)

    tx = chain_with_adamw(sal.rehearse(loss_fn, batches[0]))
    state = time_twice("rehearse.init", tx.init, params)
    state = time_twice("remember", sal.remember, state, batches)
    time_twice("forget_examples", sal.forget_examples, state)

    reference = [inputs for inputs, _ in batches[:REFERENCE_BATCH_COUNT]]
    forward = framework.make_forward(workload)
    tx = chain_with_adamw(sal.protect_outputs(forward, reference, divergence="kl", mask=mask))
    state = time_twice("protect_outputs.init", tx.init, params)
    time_twice("add_reference", sal.add_reference, tx, state, params, reference)
    return rows
