"""The forms of references and outputs, and the errors for invalid ones."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sal_optax as sal

from . import problems
from .problems import (
    LANGUAGE_PARAMS,
    PARAMS,
    REFERENCE,
    apply_causal,
    apply_fn,
    draw_tokens,
    make_stage,
)

DRIFTED = jax.tree.map(lambda x: x + problems.draw_normal(9, *x.shape) / 10, PARAMS)


def apply_once(tx, params=PARAMS, drifted=DRIFTED):
    """Returns the update and the reported divergence after a jump to `drifted`."""
    updates, state = tx.update(params, tx.init(params), drifted)
    return updates, sal.report(state)["protect_outputs/divergence"]


def test_ragged_batches_equal_batches_padded_by_the_user():
    batches = [draw_tokens(0, 8, 6), draw_tokens(1, 8, 4), draw_tokens(2, 3, 5)]
    padded = [np.pad(x, ((0, 0), (0, 6 - x.shape[1]))) for x in batches]
    make = functools.partial(sal.protect_outputs, apply_causal, divergence="kl")
    drifted = optax.tree.scale(0.8, LANGUAGE_PARAMS)
    ragged = apply_once(make(iter(batches)), LANGUAGE_PARAMS, drifted)
    masked = apply_once(make(padded, output_mask=lambda x: x > 0), LANGUAGE_PARAMS, drifted)
    chex.assert_trees_all_close(ragged, masked, atol=1e-5)
    assert ragged[1] > 0.01


def test_masked_positions_and_excluded_classes_may_be_nonfinite():
    def apply_with_holes(params, inputs):
        logits = apply_fn(params, inputs).at[:, 0].set(-jnp.inf)
        return jnp.where(inputs[:, :1] > 1, jnp.nan, logits)

    tx = sal.protect_outputs(
        apply_with_holes, REFERENCE, divergence="kl", output_mask=lambda x: x[:, 0] <= 1
    )
    updates, divergence = apply_once(tx)
    chex.assert_tree_all_finite(updates)
    assert 0 < divergence < 1
    assert not np.allclose(updates["head"]["kernel"], PARAMS["head"]["kernel"])


def test_tree_of_divergences_reports_their_sum():
    def apply_many(params, inputs):
        logits = apply_fn(params, inputs["features"])
        return {
            "logits": logits,
            "embedding": logits,
            "value": logits[:, 0],
            "class": logits.argmax(-1),
        }

    row = np.tile(REFERENCE[0, :1], (16, 1))  # every held-out row is this one
    divergence = {"logits": "kl", "embedding": "cosine", "value": "squared_error", "class": None}
    _, reported = apply_once(
        sal.protect_outputs(apply_many, [{"features": row}], divergence=divergence)
    )
    new, old = apply_fn(DRIFTED, row[0]), apply_fn(PARAMS, row[0])
    expected = (
        problems.compute_kl(DRIFTED, row)
        + optax.losses.cosine_distance(new, old)
        + (new - old)[0] ** 2
    )
    assert reported == pytest.approx(float(expected), rel=1e-3)


def test_update_is_invariant_to_the_unit_of_the_outputs():
    expected, divergence = apply_once(make_stage(divergence="squared_error"))
    scaled = sal.protect_outputs(
        lambda params, inputs: 1024 * apply_fn(params, inputs),
        REFERENCE,
        divergence=lambda outputs, targets: jnp.mean((outputs - targets) ** 2),
    )
    updates, scaled_divergence = apply_once(scaled)
    chex.assert_trees_all_close(updates, expected, rtol=0.01, atol=1e-3)
    assert scaled_divergence == pytest.approx(1024**2 * float(divergence), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": []}, "`reference_batches` is empty"),
        ({"reference": [REFERENCE[0, :7]]}, "`reference_batches` is too small: it has 7 rows"),
        ({"reference": {"inputs": REFERENCE[0]}}, r"pass \[batch\]"),
        ({"reference": itertools.repeat(REFERENCE[0])}, "more than 4096 batches"),
        ({"reference": [["some text"] * 8]}, r"`reference_batches\[0\]\[0\]` must be a numeric"),
        ({"reference": [REFERENCE[0], {"x": REFERENCE[0]}]}, r"`reference_batches\[1\]` must"),
        ({"reference": [(REFERENCE[0], REFERENCE[0, :3])]}, r"\[0\]\[1\]` has shape \(3, 12\)"),
        ({"reference": [REFERENCE[0], REFERENCE[1] * np.nan]}, r"\[1\]` contains a value that is"),
        ({"divergence": "mse"}, "`divergence` must be one of"),
        ({"divergence": {"logits": "kl"}}, "`divergence` is no prefix"),
        ({"output_mask": lambda x: x > 0}, r"`output_mask` returns the shape \(16, 12\)"),
        ({"output_mask": 1}, "`output_mask` must be a function"),
        ({"strength": -1}, "`strength` must lie in"),
        ({"max_divergence": 0}, "`max_divergence` must lie in"),
        ({"rank": 0}, "`rank` must be at least 1"),
        ({"mask": False}, "no weight to protect"),
        ({"output_mask": lambda x: x[:, 0] > 99}, "`output_mask` excludes every position"),
        ({"divergence": lambda a, b: jnp.abs(a - b)}, "with no curvature"),
        ({"divergence": lambda a, b: (a - b) ** 2 + 1}, "must be 0"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_stage(**arguments).init(PARAMS)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda logits: logits.argmax(-1), r"`outputs` of `apply_fn` is int32\[16\]"),
        (lambda logits: logits.mean(), "16 rows on its first axis"),
        (lambda logits: logits[:, :1], "at least 2 classes"),
        (lambda logits: {"scores": jax.nn.softmax(logits)}, r"\['scores'\]` contains probabil"),
        (jnp.log, "`outputs` of `apply_fn` is not finite"),
        (lambda logits: jax.nn.standardize(logits, axis=0), "running statistics for BatchNorm"),
    ],
)
def test_outputs_that_do_not_fit_are_named(transform, message):
    tx = sal.protect_outputs(lambda *x: transform(apply_fn(*x)), REFERENCE[:2], divergence="kl")
    with pytest.raises(ValueError, match=message):
        tx.init(PARAMS)


def test_padding_that_changes_the_outputs_raises():
    batches = [draw_tokens(0, 8, 6), draw_tokens(1, 8, 2)]
    tx = sal.protect_outputs(lambda *x: apply_causal(*x)[:, -1], batches, divergence="kl")
    with pytest.raises(ValueError, match="pad the batches to one shape yourself"):
        tx.init(LANGUAGE_PARAMS)


def test_masked_wrapper_raises_and_names_the_alternative():
    with pytest.raises(TypeError, match="use its `mask`"):
        optax.masked(problems.STAGE, {"hidden": True, "head": False}).init(PARAMS)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "`batches` is empty"),
        ([{"x": REFERENCE[0]}], "the structure of `reference_batches`"),
        ([np.ones((16, 13), "f4")], r"`batches\[0\]` has rows of float32\[13\]"),
    ],
)
def test_add_reference_names_invalid_batches(batches, message):
    with pytest.raises(ValueError, match=message):
        sal.add_reference(problems.STAGE, problems.get_initial_state(), PARAMS, batches)


def test_add_reference_requires_the_stage():
    with pytest.raises(ValueError, match="0 times in `tx`"):
        sal.add_reference(optax.adam(1), problems.get_initial_state(), PARAMS, REFERENCE)


def test_add_reference_matches_each_stage_with_its_own_function():
    negated = sal.protect_outputs(lambda *x: -apply_fn(*x), REFERENCE, divergence="kl")
    tx = optax.named_chain(("second", negated), ("first", problems.STAGE))
    empty = tx.init(jax.eval_shape(lambda: PARAMS))
    assert sal.report(empty)["protect_outputs/references"] == 0
    state = sal.add_reference(tx, empty, PARAMS, REFERENCE)
    chex.assert_trees_all_equal(state["first"], problems.get_initial_state())
