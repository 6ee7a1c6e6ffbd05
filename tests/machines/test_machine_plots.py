import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import sal_optax as sal
from sal_optax import plots


@pytest.fixture
def ax():
    return Figure().subplots()


def test_field_map_plots_valid_readings_and_marks_emergent(ax):
    field = sal.EmergenceField(64, 20)
    patterns = np.random.default_rng(0).normal(size=(30, 64)).cumsum(axis=1)
    patterns[7] = np.nan
    state, readings = field.observe_batch(field.init(), patterns)
    scatter, markers = plots.field_map(
        [readings, field.measure(state, patterns[-1])], field, ax=ax
    ).collections
    points = np.c_[readings.coherence, readings.novelty]
    np.testing.assert_array_equal(scatter.get_offsets()[:-1], np.delete(points, 7, axis=0))
    assert len(markers.get_offsets()) == readings.emergent.sum() > 0
    assert ax.patches[0].get_xy() == (0.6, 0.4)


def test_family_tree_connects_each_pulse_to_its_source(ax):
    cascade = sal.PulseCascade(6)
    state = cascade.initiate(np.ones(8))
    _, info = cascade.run(state, jax.random.key(0), None, lambda x: (x[0] / 3, 1, 1), 4)
    births, survivals, *scatter = plots.family_tree(info, ax=ax).collections
    assert len(births.get_segments()) == info.births[:-1].sum()
    assert len(survivals.get_segments()) == (info.alive - info.births)[:-1].sum()
    assert sum(len(group.get_offsets()) for group in scatter) == info.measured.sum()
    with pytest.raises(ValueError, match="one run"):
        plots.family_tree(jax.tree.map(lambda x: x[None], info))
    for invalid_info in ([], (state, info)):
        with pytest.raises(TypeError, match="`info`"):
            plots.family_tree(invalid_info)
