"""A state of release 0.2.1, which inferred a vector for `ada_ln/w` and x @ W for each `weight`."""

import chex
import optax
import pytest
from flax import serialization
from optax.contrib import MuonDimensionNumbers

import sal_optax as sal

from .release_0_2_1 import DIRECTORY

STORED = serialization.msgpack_restore((DIRECTORY / "format_1_misread.msgpack").read_bytes())
PARAMS, OLD = STORED["params"], STORED["opt_state"]
STORED_LAYOUTS = {
    "ada_ln/w": sal.Layout("vector", (0,), (), (1,)),
    **dict.fromkeys(("o_proj", "q_proj"), MuonDimensionNumbers(0, 1)),
}


def migrate_state(dimension_numbers, dropped=()):
    tx = optax.chain(sal.protect(rank=4, dimension_numbers=dimension_numbers), optax.adam(0.01))
    return sal.carry_over(tx, PARAMS, OLD, dropped=dropped)


def get_protected_names(state):
    return {name for name, size in state[0].consolidated.gradient_rms.items() if size.any()}


@pytest.mark.filterwarnings("error")
def test_stored_layouts_keep_every_parameter_protected():
    assert get_protected_names(migrate_state(STORED_LAYOUTS)) == set(
        migrate_state(STORED_LAYOUTS)[0].consolidated.gradient_rms
    )


def test_changed_layouts_raise_unless_dropped():
    correct_layouts = dict.fromkeys(("o_proj", "q_proj"), MuonDimensionNumbers(1, 0))
    with pytest.raises(ValueError, match=r"ada_ln/w.*Layout.*\n.*o_proj.*\n.*q_proj.*\n.*dropped"):
        migrate_state(correct_layouts)
    state = migrate_state(correct_layouts, dropped=list(STORED_LAYOUTS))
    assert get_protected_names(state) == {"ada_ln/b", "head/bias", "head/kernel"}
    moments = optax.tree.get(state, "mu")["head"]
    chex.assert_trees_all_equal(moments, OLD["1"]["0"]["mu"]["head"])
