import types

import pytest

from sal_optax.bench.scenarios.speed import machines

pytestmark = pytest.mark.slow


def test_every_calling_convention_is_timed_beside_numpy():
    rows = machines.time_machines(quick=True)
    assert {(row["machine"], row["method"]) for row in rows} >= {
        (machine, method)
        for machine in ("field", "cascade")
        for method in ("NumPy loop", "scan", "call")
    }


def test_time_is_the_minimum_over_rounds_after_warm_up(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def make_workload(seconds, steps):
        rounds = iter(seconds)

        def workload():
            clock.now += next(rounds)
            return steps

        return workload

    def make_workloads(loop):
        return lambda *_: {
            "NumPy loop": make_workload(loop, 10),
            "scan": make_workload([1e-6, 1e-3, 2e-3], 100),
        }

    monkeypatch.setattr(machines, "time", clock)
    monkeypatch.setattr(machines, "_make_field_workloads", make_workloads([1e-6, 9e-3, 4e-3]))
    monkeypatch.setattr(machines, "_make_cascade_workloads", make_workloads([1e-6, 5e-5, 7e-5]))
    rows = machines.time_machines(quick=True)
    assert [row["microseconds"] for row in rows] == pytest.approx([400, 10, 5, 10])
    assert [row["speedup"] for row in rows] == pytest.approx([1, 40, 1, 0.5])
