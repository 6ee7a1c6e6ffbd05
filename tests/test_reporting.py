from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest

import sal_optax as sal
from sal_optax._core.states import Metrics

PARAMS = {"dense": {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}}


class ExampleState(NamedTuple):
    size: jax.Array
    format_version: int = 1

    def get_metrics(self):
        rows = {"w": {"size": self.size}, "line\nbreak": {}}
        return Metrics("toy", {"steps": jnp.int32(12345)}, rows, lambda name: {"axes": "0"})


def test_tables_show_metrics_and_text_and_escape_control_characters():
    assert [
        line.split() for line in str(sal.report(ExampleState(jnp.float32(1 / 3)))).split("\n")
    ] == [
        ["toy"],
        ["steps", "12345"],
        [],
        ["weight", "axes", "size"],
        ["w", "0", "0.3333"],
        [r"'line\nbreak'", "0", "-"],
    ]


def test_reports_of_one_model_share_a_tree_structure():
    first, second = (sal.report(ExampleState(jnp.float32(x))) for x in (1, 3))
    assert jax.tree.map(jnp.add, first, second)["toy/w/size"] == 4


def test_report_is_returned_from_jit_and_scan():
    tx = optax.chain(sal.stability_score(), sal.soft_protect(), optax.sgd(0.1))
    state = tx.init(PARAMS)
    for report in (jax.jit(sal.report)(state), jax.jit(lambda s: dict(sal.report(s)))(state)):
        assert report["soft_protect/threshold"] == 0.5
        assert "stability_score/dense/kernel/analyzer_score" in report
        assert {value.shape for value in report.values()} == {()}
    _, history = jax.lax.scan(lambda s, _: (s, sal.report(s)), state, length=3)
    assert history["soft_protect/threshold"].shape == (3,)
    assert "[0.5 .. 0.5]" in str(history)


def test_nested_and_repeated_stages_are_found_and_numbered():
    kernels = optax.masked(sal.soft_protect(0.8), {"dense": {"kernel": True, "bias": False}})
    tx = optax.MultiSteps(optax.chain(sal.soft_protect(0.2), kernels), 2)
    report = sal.report(tx.init(PARAMS))
    assert report["soft_protect/threshold"] == pytest.approx(0.2)
    assert report["soft_protect_2/threshold"] == pytest.approx(0.8)
    assert "soft_protect_2/dense/kernel/factor" in report
    assert "soft_protect_2/dense/bias/factor" not in report


def test_report_is_read_only():
    with pytest.raises(TypeError):
        sal.report(ExampleState(jnp.float32(1)))["toy/steps"] = 0


def test_state_without_a_sal_transformation_raises():
    with pytest.raises(ValueError, match="`opt_state`"):
        sal.report(optax.adam(1e-3).init(PARAMS))
