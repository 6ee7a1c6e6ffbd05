import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sal_optax.bench.tuner import climb_log_grid, search_log_grid


def make_score_fn(**shapes):
    return lambda variant, values: [shapes[variant](math.log10(s)) for s in values]


@given(st.floats(-9, 9), st.sampled_from([1, 3, 9]))
def test_search_finds_a_peak_far_outside_the_initial_grid(peak, batch_size):
    score_fn = make_score_fn(
        only=lambda decade: -abs(decade - peak) if decade < peak + 2 else math.nan
    )
    result = search_log_grid(score_fn, {"only": 1.0}, 3, batch_size)
    assert abs(math.log10(result.value) - peak) <= 0.251
    assert not result.at_edge


@pytest.mark.parametrize("peak", [-4, 4])
@pytest.mark.parametrize("noise", [0, 0.2])
def test_search_crosses_a_plateau_whose_center_scores_best(peak, noise):
    score_fn = make_score_fn(only=lambda d: 20 + noise * (d == 0) + max(0, 20 - 30 * abs(d - peak)))
    assert search_log_grid(score_fn, {"only": 1.0}, 3).value == pytest.approx(10.0**peak)


def test_peak_at_the_center_takes_five_evaluations():
    assert (
        len(
            search_log_grid(make_score_fn(only=lambda d: 50 - 5 * abs(d)), {"only": 1.0}, 3).scores[
                "only"
            ]
        )
        == 5
    )


def test_search_reports_its_limit_and_keeps_the_center_of_a_flat_function():
    assert search_log_grid(make_score_fn(only=math.exp), {"only": 1.0}, 3).at_edge
    assert search_log_grid(make_score_fn(only=lambda d: math.nan), {"only": 1.0}, 3).at_edge
    flat = search_log_grid(make_score_fn(only=lambda d: 0.0), {"only": 5.0}, 3)
    assert (flat.value, flat.at_edge, len(flat.scores["only"])) == (5.0, False, 11)


def test_best_variant_wins_despite_a_worse_center():
    score_fn = make_score_fn(near=lambda d: 50 - 9 * abs(d), far=lambda d: 60 - 9 * abs(d - 3.5))
    result = search_log_grid(score_fn, {"near": 1.0, "far": 1.0}, 3)
    assert (result.variant, result.value) == ("far", pytest.approx(10**3.5))


def test_variant_without_a_center_is_evaluated_at_the_best_value():
    score_fn = make_score_fn(first=lambda d: 50 - 9 * abs(d - 2), second=lambda d: 60)
    result = search_log_grid(score_fn, {"first": 1.0, "second": None}, 3)
    assert (result.variant, result.value, result.scores["second"]) == ("second", 100, {100: 60})


def test_climb_leaves_a_diverging_region_and_evaluates_each_value_once():
    evaluated = []

    def score_fn(rate):
        evaluated.append(rate)
        return math.nan if rate > 2e-3 else -abs(math.log(rate / 3e-5))

    assert climb_log_grid(score_fn, 1e-3) == 3.2e-5
    assert len(set(evaluated)) == len(evaluated)
