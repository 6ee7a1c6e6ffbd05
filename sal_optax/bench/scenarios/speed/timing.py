"""Times optimizers in interleaved rounds, so that drift in machine speed affects all equally."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

import sal_optax as sal
from sal_optax.bench.runner import Result
from sal_optax.bench.scenarios.speed.workloads import Framework, Workload

SWEEP_SEED_COUNT = 8
MICRO_BATCH_COUNT = 8
LOOPS = ("jit", "scan", "accumulate", "multisteps")


def time_compilation(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Returns the executable, which donates its first argument, and the seconds to build it."""
    start_time = time.perf_counter()
    executable = jax.jit(function, donate_argnums=0).lower(*arguments).compile()
    return executable, time.perf_counter() - start_time


def count_bytes(tree: Any) -> int:
    """Returns the total size of a pytree of concrete or abstract arrays."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class _TimedLoop:
    """One optimizer's training loop. `loop` is one of `LOOPS`, or "vmap" for a scan over seeds."""

    def __init__(self, workload: Workload, tx: Any, framework: Framework, loop: str, inputs: list):
        if loop == "multisteps":
            tx = optax.MultiSteps(tx, MICRO_BATCH_COUNT).gradient_transformation()
        if loop == "vmap":
            init_states = jax.vmap(lambda seed: framework.init_state(workload, tx, seed))
            self.state = init_states(np.arange(SWEEP_SEED_COUNT))
        else:
            self.state = framework.init_state(workload, tx, 0)
        function = {
            "scan": framework.scan_steps,
            "vmap": jax.vmap(framework.scan_steps, (0, None)),
            "accumulate": framework.accumulate_step,
        }.get(loop, framework.train_step)
        self.executable, self.compile_seconds = time_compilation(function, self.state, inputs[0])

    def time_calls(self, inputs: list, clock: Callable[[], float]) -> float:
        jax.block_until_ready(self.state)
        start_time = clock()
        for batch in inputs:
            self.state = self.executable(self.state, batch)
        jax.block_until_ready(self.state)
        return clock() - start_time

    def get_peak_bytes(self) -> int:
        memory = self.executable.memory_analysis()
        buffer_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return buffer_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes


def time_optimizers(
    workload: Workload,
    optimizers: Mapping[str, optax.GradientTransformation],
    framework: Framework,
    loop: str,
    round_count: int,
    step_count: int,
    clock: Callable[[], float] = time.perf_counter,
) -> Iterator[Result]:
    """Yields one row per optimizer, relative to the first. Every timed step enters the mean."""
    if loop in ("accumulate", "multisteps"):
        step_count = MICRO_BATCH_COUNT * math.ceil(step_count / MICRO_BATCH_COUNT)
    inputs = [batches := workload.make_batches(step_count)]
    if loop == "accumulate":
        batches = tuple(x.reshape(-1, MICRO_BATCH_COUNT, *x.shape[1:]) for x in batches)
    if loop not in ("scan", "vmap"):
        inputs = list(zip(*batches, strict=True))
    loops = {k: _TimedLoop(workload, tx, framework, loop, inputs) for k, tx in optimizers.items()}
    consolidation_seconds = 0.0
    for name, timed in loops.items():
        timed.time_calls(inputs, clock)
        for _ in range(2 * (name in ("protect", "protect-told"))):  # the first loads a library
            timed.state = framework.consolidate(timed.state)
            consolidation_seconds = timed.time_calls(inputs[:1], clock)
            timed.time_calls(inputs, clock)

    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for index in range(round_count):
        for name in list(loops)[:: -1 if index % 2 else 1]:
            seconds[name].append(loops[name].time_calls(inputs, clock))

    baseline_name, baseline = next(iter(loops.items()))
    baseline_seconds = np.array(seconds[baseline_name])
    baseline_bytes = count_bytes(framework.get_opt_state(baseline.state))
    shapes = jax.eval_shape(workload.model.init, jax.random.key(0), workload.get_batch_shapes()[0])
    weight_bytes = count_bytes(shapes) * (SWEEP_SEED_COUNT if loop == "vmap" else 1)
    for name, timed in loops.items():
        opt_state = framework.get_opt_state(timed.state)
        step_seconds = np.mean(seconds[name]) / step_count
        row: Result = {
            "transform": name,
            "step_ms": 1000 * step_seconds,
            "peak_mb": timed.get_peak_bytes() / 1e6,
            "compile_s": timed.compile_seconds,
        }
        if timed is not baseline:
            percent = 100 * (seconds[name] / baseline_seconds - 1)
            error = percent.std(ddof=1) / round_count**0.5 if round_count > 1 else None
            row["overhead_percent"] = 100 * (sum(seconds[name]) / baseline_seconds.sum() - 1)
            row["overhead_error"] = error
            row["extra_state"] = (count_bytes(opt_state) - baseline_bytes) / weight_bytes
        if name == "protect" and loop == "jit":
            row["pause_steps"] = consolidation_seconds / step_seconds
        if name == "protect" and loop != "vmap":
            # A count above 2 means that a detected consolidation was among the timed steps.
            row["consolidations"] = int(sal.report(opt_state)["protect/consolidations"])
        yield row
