import jax
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import sal_optax as sal
from sal_optax import plots


@pytest.fixture(scope="module")
def history(run_stage, trajectory):
    stages = sal.stability_score, sal.soft_protect, sal.strain_bonus, sal.s_controlled_lr
    return run_stage(lambda: optax.chain(*(stage() for stage in stages)), *trajectory)[1]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize(
    ("plot", "key"),
    [
        (plots.salience_trace, "strain_bonus/salience"),
        (plots.convergence_trace, "s_controlled_lr/convergence"),
        (plots.rate_trace, "s_controlled_lr/rate_multiplier"),
    ],
)
def test_trace_accepts_stacked_report_or_list(history, ax, plot, key):
    plot(history, ax=ax)
    plot([{key: value} for value in history[key]], ax=ax, label="list")
    for line in ax.lines:
        assert_allclose(line.get_ydata(), history[key])
    assert [line.get_label() for line in ax.lines][1:] == ["list"]


def test_spectrum_sums_to_100_percent(history, ax):
    bands = plots.spectrum_over_time(history, ax=ax).collections
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in bands]
    assert [band.get_label() for band in bands] == ["protected", "neutral", "volatile"]
    assert_allclose([tops[0], tops[2]], [15, 100], rtol=1e-5)


def test_bars_show_last_protection_rates(history, ax):
    widths = [bar.get_width() for bar in plots.protection_by_layer(history, ax=ax).patches]
    rates = [history[f"soft_protect/{name}/protection_rate"][-1] for name in "ab"]
    assert_allclose(widths, 100 * np.array(rates), rtol=1e-5)


def test_parameter_name_is_not_parsed_as_mathtext(ax):
    plots.protection_by_layer({r"soft_protect/$\oops$/protection_rate": 0.5}, ax=ax)
    ax.figure.draw_without_rendering()
    assert ax.get_yticklabels()[0].get_text() == r"$\oops$"


@pytest.mark.parametrize("plot", [plots.protection_by_layer, plots.salience_trace])
def test_missing_stage_or_batched_history_raises(history, plot):
    with pytest.raises(ValueError, match="absent"):
        plot(history, stage="absent")
    with pytest.raises(ValueError, match="one run"):
        plot(jax.tree.map(lambda x: np.stack([x, x]), history))
