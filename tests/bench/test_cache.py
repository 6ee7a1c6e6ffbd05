import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sal_optax.bench import cache
from sal_optax.bench.cache import ResultCache, hash_arrays, hash_source_tree
from sal_optax.bench.runner import Job, clear_cache, run_jobs

CALLS = []


def compute_curve(seed, *, scale):
    CALLS.append(seed)
    return {"gain": [seed * scale]}


@pytest.fixture(autouse=True)
def reset_calls():
    CALLS.clear()


def test_plain_function_runs_once_for_each_set_of_arguments(tmp_path):
    arguments = [(1, 2), (1, 2), (1, 3), (2, 2)]
    results = [ResultCache(tmp_path).call(compute_curve, s, scale=x) for s, x in arguments]
    assert [result["gain"] for result in results] == [[2], [2], [3], [4]]
    assert CALLS == [1, 1, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(cache, "SOURCE_DIGEST", "edited"),
        lambda patch: patch.setattr(cache, "get_hardware_name", lambda: "other"),
        lambda patch: patch.setattr(importlib.metadata, "version", lambda name: "0"),
    ],
)
def test_changed_library_source_hardware_or_dependency_is_a_miss(tmp_path, monkeypatch, change):
    ResultCache(tmp_path).call(compute_curve, 1, scale=2)
    change(monkeypatch)
    ResultCache(tmp_path).call(compute_curve, 1, scale=2)
    assert CALLS == [1, 1]


def test_source_digest_covers_nested_files(tmp_path):
    (tmp_path / "nested").mkdir()
    digests = set()
    for source in ("x = 1", "x = 2"):
        (tmp_path / "nested" / "module.py").write_text(source)
        digests.add(hash_source_tree(tmp_path))
    assert len(digests) == 2


def test_edited_helper_in_a_users_module_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 20):
        Path("user_scenario.py").write_text(f"X = {value}\ndef get_x():\n    return X\n")
        sys.modules.pop("user_scenario", None)
        function = importlib.import_module("user_scenario").get_x
        assert ResultCache(tmp_path / "cache").call(function) == value


def test_another_process_reuses_every_job(tmp_path):
    code = (
        "import pathlib, sys, uuid; from sal_optax.bench.cache import ResultCache;"
        "print([ResultCache(pathlib.Path(name)).call(uuid.uuid4) for name in sys.argv[1:]])"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code, *names]).split(b"UUID")[-1]
        for names in ("ab", "b")
    )
    assert first == second


def test_closure_is_rejected(tmp_path):
    with pytest.raises(Exception, match="pickle"):
        ResultCache(tmp_path).call(lambda: tmp_path)


def test_array_digest_depends_on_every_value():
    changed = np.zeros(100_000)
    changed[54_321] = 1
    assert hash_arrays([np.zeros(100_000)]) == hash_arrays([0 * changed]) != hash_arrays([changed])


def test_clearing_a_job_keeps_the_results_of_other_jobs(tmp_path):
    jobs = [
        Job(("curve", str(i)), lambda context, i=i: [context.cache.call(compute_curve, i, scale=1)])
        for i in range(2)
    ]
    assert run_jobs(jobs, tmp_path / "runs") == [{"gain": [0]}, {"gain": [1]}]
    clear_cache(jobs[:1], tmp_path / "runs")
    run_jobs(jobs, tmp_path / "runs")
    assert CALLS == [0, 1, 0]
