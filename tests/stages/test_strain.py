"""Compares continuity_tax, strain_bonus and protective_strain with a NumPy reference."""

import chex
import jax
import numpy as np
import optax
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

import sal_optax as sal

RNG = np.random.default_rng(1)
GRADS = np.float32((1 + RNG.normal(size=(150, 6))) * np.geomspace(5, 0.1, 150)[:, None])
HIDDEN = np.float32(1 + 0.3 * RNG.normal(size=(150, 5)))
LOSS = np.float32(np.linspace(1.4, -0.2, 150))
STRAIN = np.arange(150) % 3 > 0
EXTRA_ARGS = {"h": HIDDEN, "value": LOSS, "under_strain": STRAIN}
HIDDEN_SIGNAL = {"signal": "hidden", "hidden_size": 5}


def compute_salience(signal="gradient", bonus=0.0, decay=0.0, strain=STRAIN):
    m, retention, fatigue, mean_norm, peak, trace = 0.0, 0.9, 0.0, 0.0, 0.0, []
    for t, h in enumerate(np.float64(HIDDEN if signal == "hidden" else GRADS)):
        if signal == "hidden":
            d, payoff = norm(h - m) / (np.sqrt(5) + 1e-6), 1 - LOSS[t]
        else:
            mean_norm = 0.95 * mean_norm + 0.05 * norm(h)
            peak = max(peak, mean_norm)
            d, payoff = norm(h - m) / (norm(h) + norm(m)), 1 - norm(h) / peak
        m = m + 0.05 * (h - m)
        retention = 0.9 * retention + 0.1 * np.exp(-d)
        fatigue = 0.85 * fatigue + 0.15 * d
        c = np.exp(-0.4 * d)
        s = 0.6 * (1 - np.exp(-d)) + 0.25 * retention + 0.15 * np.clip(payoff, 0, 1)
        s *= c * np.exp(-decay * (t + 1)) * (1 - 0.6 * np.tanh(fatigue))
        trace.append(np.clip(s + strain[t] * bonus * retention * c, 1e-4, 1.5))
    return np.array(trace)


def chain_stages(bonus, **options):
    return optax.chain(sal.strain_bonus(bonus, **options), sal.continuity_tax(**options))


def apply_tax(tax, salience):
    return GRADS / (1 + tax * salience[:, None])


@pytest.mark.parametrize(("tax", "decay"), [(15.0, 0.0), (35.0, 0.1)])
@pytest.mark.parametrize("options", [{"signal": "gradient"}, HIDDEN_SIGNAL])
def test_tax_matches_numpy(run_stage, options, tax, decay):
    updates, history, _ = run_stage(
        sal.continuity_tax, GRADS, None, EXTRA_ARGS, tax=tax, decay=decay, **options
    )
    salience = compute_salience(options["signal"], decay=decay)
    assert_allclose(history["continuity_tax/salience"], salience, rtol=1e-4)
    assert_allclose(updates, apply_tax(tax, salience), rtol=1e-4)


def test_bonus_applies_ratio_of_divisors_and_defaults_to_strain(run_stage):
    updates, _, _ = run_stage(sal.strain_bonus, GRADS, bonus=0.3, tax=7.0)
    strained = compute_salience(bonus=0.3, strain=np.ones(150))
    assert_allclose(
        updates, apply_tax(7, strained) * (1 + 7 * compute_salience()[:, None]), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "bonus", "tolerance"),
    [(HIDDEN_SIGNAL, 0.5, 1e-4), (HIDDEN_SIGNAL, 3.0, 1e-4), ({"signal": "gradient"}, 0.5, 0.1)],
)
def test_chained_stages_apply_tax_at_increased_salience(run_stage, options, bonus, tolerance):
    updates, _, _ = run_stage(chain_stages, GRADS, None, EXTRA_ARGS, bonus=bonus, **options)
    assert_allclose(
        updates, apply_tax(3, compute_salience(options["signal"], bonus)), rtol=tolerance
    )


@pytest.mark.parametrize(
    ("preset", "tax", "bonus"),
    [
        ((), 15, 0.5),
        (("strong",), 35, 0.5),
        (("moderate",), 35, 0.3),
        (("modest",), 35, 0.2),
        (("slight",), 35, 0.1),
    ],
)
def test_presets_match_numpy(run_stage, preset, tax, bonus):
    updates, _, _ = run_stage(lambda: sal.protective_strain(*preset), GRADS, None, EXTRA_ARGS)
    assert_allclose(updates, apply_tax(tax, compute_salience(bonus=bonus)), rtol=1e-4)


def test_hidden_signal_averages_batch(run_stage):
    batch = np.stack([HIDDEN - 2, HIDDEN + 2], axis=1)
    extra_args = {"h": batch, "value": LOSS}
    updates, _, _ = run_stage(sal.continuity_tax, GRADS, None, extra_args, **HIDDEN_SIGNAL)
    assert_allclose(updates, apply_tax(3, compute_salience("hidden")), rtol=1e-4)


@pytest.mark.parametrize(
    ("argument", "invalid_value"),
    [("h", None), ("value", None), ("h", np.ones(4)), ("value", LOSS), ("under_strain", STRAIN)],
)
def test_missing_or_misshapen_extra_argument_raises(argument, invalid_value):
    tx = sal.strain_bonus(**HIDDEN_SIGNAL)
    with pytest.raises(ValueError, match=f"`{argument}`"):
        tx.update(
            GRADS[0], tx.init(GRADS[0]), **{"h": HIDDEN[0], "value": 1.0, argument: invalid_value}
        )


def test_hidden_signal_skips_nonfinite_step():
    tx = sal.continuity_tax(**HIDDEN_SIGNAL)
    arguments = {"updates": GRADS[0], "h": HIDDEN[0], "value": LOSS[0]}
    update = jax.jit(tx.update)
    _, state = update(state=tx.init(GRADS[0]), **arguments)
    for name, value in arguments.items():
        _, new_state = update(state=state, **arguments | {name: value * np.float32(np.inf)})
        chex.assert_trees_all_equal(new_state, state)
