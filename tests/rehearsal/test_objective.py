"""The replay gradient, compared with `jax.grad` of the documented objective."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal
from sal_optax import baselines
from sal_optax.rehearsal.objective import MAX_MARGIN, MIN_DRIFT_VARIANCE, MIN_UNCERTAINTY

from .linear_models import (
    classification_loss,
    cross_entropy,
    get_replay_gradients,
    make_batch,
    regression_loss,
    sample_normal,
)

DEFAULTS = {name: p.default for name, p in inspect.signature(sal.rehearse).parameters.items()}
BATCH, OLD_PARAMS, NEW_PARAMS = make_batch(0), sample_normal(1, 4, 3), sample_normal(2, 4, 3)
assert_close = functools.partial(chex.assert_trees_all_close, atol=1e-5, rtol=1e-4)


def make_full_replay(loss_fn, batch=BATCH, factory=sal.rehearse, **settings):
    """Pins exactly one batch and replays all of it, so no training batch is stored."""
    if factory is sal.rehearse:
        settings["detect"] = False  # pinned examples ignore the detector, so skip compiling it
    tx = factory(loss_fn, batch, len(batch["y"]), share=1.0, **settings)
    init = lambda params: sal.remember(tx.init(params), [batch], slots=len(batch["y"]))  # noqa: E731
    return optax.GradientTransformationExtraArgs(init, tx.update)


def get_last_gradient(loss_fn, batch=BATCH, weights=(OLD_PARAMS, NEW_PARAMS), **settings):
    tx = make_full_replay(loss_fn, batch, **settings)
    return get_replay_gradients(tx, batch, *weights)[0][-1]


@functools.cache
def get_default_gradient():
    return get_last_gradient(classification_loss, strength=2.0) / 2


def compute_objective(losses, target_losses, distances, margin=0):
    forgotten_fractions = jax.lax.stop_gradient(jnp.maximum(1 - target_losses / losses, 0))
    distillation = distances + DEFAULTS["label_weight"] * forgotten_fractions * losses
    distillation = jnp.where(losses > target_losses - margin, distillation, 0)
    return distillation + DEFAULTS["replay_weight"] * losses


def compute_drift_scale(logits, targets):
    agreement = (jax.nn.softmax(logits) * jax.nn.softmax(targets)).sum(-1).mean()
    return jax.lax.stop_gradient(0.3 * agreement**2 / (1 + MIN_UNCERTAINTY - agreement))


def compute_logit_distance(logits, targets):
    kl = optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(targets))
    variance = jnp.log(MIN_DRIFT_VARIANCE + (logits - targets).var(-1))
    variance *= compute_drift_scale(logits, targets)
    return DEFAULTS["divergence_weight"] * kl + DEFAULTS["logit_weight"] * variance


def test_logit_gradient_matches_objective():
    def reference_objective(params):
        logits, targets = BATCH["x"] @ params, BATCH["x"] @ OLD_PARAMS
        losses = (cross_entropy(z, BATCH["y"]) for z in (logits, targets))
        return compute_objective(
            *losses,
            compute_logit_distance(logits, targets),
            jnp.minimum(compute_drift_scale(logits, targets), MAX_MARGIN),
        ).mean()

    assert_close(
        get_default_gradient(),
        jax.grad(reference_objective)(NEW_PARAMS),
    )


def test_regression_uses_squared_distance():
    def reference_objective(params):
        outputs, targets = ((BATCH["x"] @ weights).sum(-1) for weights in (params, OLD_PARAMS))
        distances = DEFAULTS["divergence_weight"] * (outputs - targets) ** 2
        return compute_objective(
            (outputs - BATCH["y"]) ** 2, (targets - BATCH["y"]) ** 2, distances
        ).mean()

    assert_close(get_last_gradient(regression_loss), jax.grad(reference_objective)(NEW_PARAMS))


def test_targets_are_the_lowest_loss_outputs():
    weights = [sample_normal(seed, 4, 3) for seed in range(5)]
    _, state = get_replay_gradients(make_full_replay(regression_loss), BATCH, *weights)
    logits = np.stack([BATCH["x"] @ params for params in weights])
    losses = (logits.sum(-1) - BATCH["y"]) ** 2
    assert_close(state.targets["outputs"]["values"], logits[losses.argmin(0), range(8)])
    assert_close(sal.report(state)["rehearse/forgetting"], (losses[-1] - losses.min(0)).mean())


def test_confident_target_is_kept_within_margin():
    batch = BATCH | {"y": (BATCH["x"] @ OLD_PARAMS).argmax(-1).astype("i4")}
    _, state = get_replay_gradients(
        make_full_replay(classification_loss, batch), batch, 100 * OLD_PARAMS, 200 * OLD_PARAMS
    )
    assert_close(state.targets["outputs"]["values"], BATCH["x"] @ (100 * OLD_PARAMS))


def test_confidently_wrong_target_is_replaced():
    batch = BATCH | {"y": (BATCH["x"] @ OLD_PARAMS).argmax(-1).astype("i4")}
    tx = make_full_replay(classification_loss, batch)
    _, state = get_replay_gradients(tx, batch, -100 * OLD_PARAMS, OLD_PARAMS)
    assert_close(state.targets["outputs"]["values"], BATCH["x"] @ OLD_PARAMS)


def test_pinned_examples_get_targets_in_first_update():
    tx = sal.rehearse(classification_loss, BATCH, 16)
    state = sal.remember(tx.init(OLD_PARAMS), [BATCH])
    _, state = tx.update(OLD_PARAMS, state, OLD_PARAMS, batch=make_batch(1, batch_size=3))
    assert state.has_targets.sum() == 11
    assert_close(state.targets["outputs"]["values"][:8], BATCH["x"] @ OLD_PARAMS)


def test_padding_gets_no_gradient():
    def masked_loss(params, batch):
        logits = batch["x"] @ params
        return cross_entropy(logits, batch["y"]).mean(where=batch["y"] >= 0), logits

    batch = make_batch(0, tokens=(5,))
    padded = batch | {"y": np.where(np.arange(5) < 3, batch["y"], -1).astype("i4")}
    short = jax.tree.map(lambda x: x[:, :3], batch)
    assert_close(
        get_last_gradient(masked_loss, padded), get_last_gradient(classification_loss, short)
    )


@jax.default_matmul_precision("highest")  # a GPU would round these wider products
def test_top_k_targets_give_kl_of_top_classes_and_tail():
    batch, weights = make_batch(0, classes=40), (sample_normal(1, 4, 40), sample_normal(2, 4, 40))
    targets = batch["x"] @ weights[0]
    batch["y"] = targets.argmax(-1).astype("i4")  # so that every example gets worse
    is_top_k = targets >= np.sort(targets)[:, [-4]]

    def reference_objective(params):
        p, q = jax.nn.softmax(targets), jax.nn.softmax(batch["x"] @ params)
        tail_p, tail_q = (x.sum(-1, where=~is_top_k) for x in (p, q))
        return jnp.mean((p * jnp.log(p / q)).sum(-1, where=is_top_k) - tail_p * jnp.log(tail_q))

    only_kl = {
        "divergence_weight": 1.0,
        "logit_weight": 0.0,
        "label_weight": 0.0,
        "replay_weight": 0.0,
    }
    actual = get_last_gradient(classification_loss, batch, weights, classes=4, **only_kl)
    assert_close(actual, jax.grad(reference_objective)(weights[1]))


@jax.default_matmul_precision("highest")
def test_top_k_drift_gradient_matches_objective():
    batch, weights = (
        make_batch(0, classes=40),
        (3 * sample_normal(1, 4, 40), sample_normal(2, 4, 40)),
    )
    targets = batch["x"] @ weights[0]
    batch["y"] = targets.argmax(-1).astype("i4")
    is_top_k = targets >= np.sort(targets)[:, [-4]]

    def compute_tail_logsumexp(logits):
        return jax.nn.logsumexp(logits, -1, where=~is_top_k, keepdims=True)

    def reference_objective(params):
        outputs = batch["x"] @ params
        drift = jnp.where(
            is_top_k,
            outputs - targets,
            compute_tail_logsumexp(outputs) - compute_tail_logsumexp(targets),
        )
        scale = compute_drift_scale(outputs, outputs - drift)
        return jnp.mean(scale * jnp.log(MIN_DRIFT_VARIANCE + drift.var(-1)))

    only_drift = dict.fromkeys(("divergence_weight", "label_weight", "replay_weight"), 0.0)
    actual = get_last_gradient(classification_loss, batch, weights, classes=4, **only_drift)
    assert_close(actual, jax.grad(reference_objective)(weights[1]))


def test_negligible_class_gets_no_gradient():
    """Adam normalizes any constant gradient, so the logit would diverge."""

    def suppressed_class_loss(params, batch):
        logits = (batch["x"] @ params).at[:, -1].add(-50)
        return cross_entropy(logits, batch["y"]).mean(), logits

    batch, weights = (
        make_batch(0, classes=39),
        (3 * sample_normal(1, 4, 40), sample_normal(2, 4, 40)),
    )
    gradient = np.abs(get_last_gradient(suppressed_class_loss, batch, weights, classes=4))
    assert gradient[:, -1].max() < 1e-10 * gradient.max()


def test_wide_regression_outputs_are_not_compressed():
    state = sal.rehearse(regression_loss, BATCH, 8).init(sample_normal(0, 4, 100))
    assert state.targets["outputs"]["values"].shape == (8, 100)


def regularized_loss(params, batch):
    loss, logits = classification_loss(params, batch)
    return loss + 100 * jnp.sum(params**2), logits


def test_regularizer_does_not_affect_targets():
    states = (
        get_replay_gradients(make_full_replay(f), BATCH, OLD_PARAMS, 2 * NEW_PARAMS)[1]
        for f in (regularized_loss, classification_loss)
    )
    assert_close(*(state.targets for state in states))


def test_gradient_is_linear_in_the_loss():
    def scaled_loss(params, batch):
        loss, logits = classification_loss(params, batch)
        return 1024 * loss, logits

    assert_close(get_last_gradient(scaled_loss) / 1024, get_default_gradient())


def test_infinite_class_mask_does_not_evict_examples():
    def masked_loss(params, batch):
        logits = jnp.pad(batch["x"] @ params, ((0, 0), (0, 1)), constant_values=-jnp.inf)
        return cross_entropy(logits, batch["y"]).mean(), logits

    assert_close(
        get_last_gradient(masked_loss, logit_weight=0.0),
        get_last_gradient(classification_loss, logit_weight=0.0),
    )


def test_replay_and_der_match_their_objectives():
    def der_objective(params):
        loss, logits = classification_loss(params, BATCH)
        return 0.7 * loss + 0.2 * jnp.mean((logits - BATCH["x"] @ OLD_PARAMS) ** 2)

    # The second step must not replace the targets.
    weights = OLD_PARAMS, sample_normal(3, 4, 3), NEW_PARAMS
    actual = get_last_gradient(
        classification_loss, BATCH, weights, factory=baselines.der, strength=0.2, label_weight=0.7
    )
    assert_close(actual, jax.grad(der_objective)(NEW_PARAMS))
    actual = get_last_gradient(classification_loss, factory=baselines.replay, strength=3.0)
    assert_close(actual, 3 * jax.grad(classification_loss, has_aux=True)(NEW_PARAMS, BATCH)[0])
