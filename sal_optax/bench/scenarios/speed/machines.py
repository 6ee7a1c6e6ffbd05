"""Times the field and the cascade against NumPy loops over history items and pulse pairs."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from sal_optax import EmergenceField, PulseCascade
from sal_optax.bench.scenarios.speed.numpy_baselines import (
    LoopField,
    LoopPulse,
    normalize_vector,
    step_cascade,
)

_DIMENSIONS = 768
_BASELINE = "NumPy loop"

# Runs some observations or steps, and returns their count.
type Workload = Callable[[], int]


def time_machines(quick: bool = False) -> list[dict[str, float | str]]:
    """One row for each machine, size and way to call it.

    ``microseconds`` is the time of one observation or step, the minimum over interleaved rounds.
    ``speedup`` is against the NumPy loop of the same size. ``quick`` omits the tenfold
    sizes and most rounds.
    """
    rows: list[dict[str, float | str]] = []
    for scale in (1,) if quick else (1, 10):
        calls = (20 if quick else 100) // scale
        for machine, size, workloads in (
            ("field", f"history {100 * scale}", _make_field_workloads(100 * scale, calls)),
            ("cascade", f"{32 * scale} pulses", _make_cascade_workloads(32 * scale, calls)),
        ):
            times = _measure_microseconds(workloads, rounds=2 if quick else 9)
            rows += [
                {
                    "machine": machine,
                    "size": size,
                    "method": method,
                    "microseconds": duration,
                    "speedup": times[_BASELINE] / duration,
                }
                for method, duration in times.items()
            ]
    return rows


def _measure_microseconds(workloads: Mapping[str, Workload], rounds: int) -> dict[str, float]:
    def time_workload(workload: Workload) -> float:
        start = time.perf_counter()
        count = workload()
        return (time.perf_counter() - start) / count * 1e6

    _warm_up, *timed = [list(map(time_workload, workloads.values())) for _ in range(rounds + 1)]
    return dict(zip(workloads, np.min(timed, axis=0).tolist(), strict=True))


def _make_workload(
    step: Callable[[Any, Any], Any], state: Any, inputs: Any, steps_per_input: int = 1
) -> Workload:
    """Threads a state through `inputs`, each of which is `steps_per_input` steps."""

    def workload() -> int:
        carried = state
        for item in inputs:
            carried = step(carried, item)
        jax.block_until_ready(carried)
        return len(inputs) * steps_per_input

    return workload


def _make_field_workloads(length: int, calls: int) -> dict[str, Workload]:
    field = EmergenceField(_DIMENSIONS, length)
    scanned = length + 10 * calls
    patterns = np.random.default_rng(0).standard_normal((scanned, _DIMENSIONS), np.float32)
    on_device = jax.device_put(patterns)
    state, _ = field.observe_batch(field.init(), on_device)
    loop = LoopField(field)
    for pattern in patterns[-length:]:
        loop.observe(pattern)
    # Returning the readings prevents dead code elimination.
    return {
        _BASELINE: _make_workload(lambda _, x: loop.observe(x), None, patterns[:calls]),
        "scan": _make_workload(
            lambda s, x: field.observe_batch(s[0], x), (state,), [on_device], scanned
        ),
        "call": _make_workload(
            lambda s, x: field.observe(s[0], x), (state,), list(on_device[:calls])
        ),
    }


def _make_cascade_workloads(pulses: int, calls: int) -> dict[str, Workload]:
    cascade = PulseCascade(pulses, max_generations=1_000_000)  # so that the pool stays full
    rng = np.random.default_rng(0)
    root = normalize_vector(rng.standard_normal(_DIMENSIONS, np.float32))

    def measure(x: Any) -> tuple[Any, float, float]:
        return 0.9 + 0.1 * x[0], 0.8, 0.8

    def step(carry: Any, key: jax.Array) -> Any:
        return cascade.step(carry[0], key, None, measure)

    scan = jax.jit(lambda carry, key: cascade.run(carry[0], key, None, measure, 5 * calls))
    keys = list(jax.random.split(jax.random.key(0), calls))
    full = step((cascade.initiate(root),), keys[0])
    pool = step_cascade(cascade, [LoopPulse(root)], rng, measure)
    return {
        _BASELINE: _make_workload(lambda p, _: step_cascade(cascade, p, rng, measure), pool, keys),
        "scan": _make_workload(scan, full, keys[:1], 5 * calls),
        "call": _make_workload(step, full, keys),
        "jitted call": _make_workload(jax.jit(step), full, keys),
    }
