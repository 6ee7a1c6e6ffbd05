import jax
import numpy as np
import optax
import pytest

import sal_optax as sal

from .linear_models import classification_loss, cross_entropy, make_batch, sample_normal

BATCH, PARAMS = make_batch(0), sample_normal(0, 4, 3)


@pytest.mark.parametrize(
    ("extra_args", "message"),
    [
        ({}, r"rehearse\(\) needs `batch`"),
        ({"batch": {"x": BATCH["x"]}}, r"`batch` must have .*batch\.y"),
        ({"batch": BATCH | {"x": BATCH["x"][:, :2]}}, r"`batch\.x` must be float32\[4\]"),
        ({"batch": BATCH | {"y": BATCH["y"].astype("f4")}}, r"`batch\.y` must be int32"),
        ({"batch": BATCH | {"y": BATCH["y"][:5]}}, "same number of rows"),
        ({"batch": BATCH | {"y": 3}}, r"`batch\.y`.*example_kwargs"),
        ({"batch": BATCH | {"y": np.array(["a"] * 8)}}, r"`batch\.y`.*numeric"),
    ],
)
def test_invalid_batch_raises_with_column_name(extra_args, message):
    tx = sal.rehearse(classification_loss, BATCH)
    with pytest.raises(ValueError, match=message):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, **extra_args)


def log_likelihood_loss(params, batch):
    log_probs = jax.nn.log_softmax(batch["x"] @ params)
    return -(log_probs * jax.nn.one_hot(batch["y"], 3)).mean(), log_probs


def contrastive_loss(params, batch):
    embeddings = batch["x"] @ params
    return cross_entropy(
        embeddings @ batch["x"][:, :3].T, np.arange(len(embeddings))
    ).mean(), embeddings


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda p, b: classification_loss(p, b)[0], r"returns \(loss, outputs\)"),
        (lambda p, b: classification_loss(p, b)[::-1], "scalar loss"),
        (lambda p, b: (classification_loss(p, b)[0], None), "no outputs"),
        (lambda p, b: (classification_loss(p, b)[0], b["x"] @ p), "the very array"),
        (log_likelihood_loss, "log-probabilities"),
        (contrastive_loss, "compares the examples"),
        (lambda p, b: classification_loss(p, b | {"x": b["x"].reshape(8, 4)}), "batch of any size"),
    ],
)
def test_unsupported_loss_fn_raises(loss_fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sal.rehearse(loss_fn, BATCH).init(PARAMS)


def test_square_logits_are_not_mistaken_for_contrastive_loss():
    state = sal.rehearse(classification_loss, BATCH, 8, share=1.0).init(sample_normal(0, 4, 8))
    assert state.targets["outputs"]["values"].shape == (8, 8)


@pytest.mark.parametrize(
    ("name", "value"),
    [("capacity", 0), ("share", 0.0), ("classes", 0), ("strength", -1.0), ("seed", 0.5)],
)
def test_invalid_argument_raises_with_its_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        sal.rehearse(classification_loss, BATCH, **{name: value})


def test_update_requires_every_key_of_example_kwargs():
    tx = sal.rehearse(lambda p, b, key: classification_loss(p, b), BATCH, example_kwargs={"key": 0})
    with pytest.raises(ValueError, match="needs `key`"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, batch=BATCH)


def test_incompatible_state_raises():
    state = sal.rehearse(classification_loss, BATCH, 16).init(PARAMS)
    with pytest.raises(ValueError, match="carry_over"):
        sal.rehearse(classification_loss, BATCH, 32).update(PARAMS, state, PARAMS, batch=BATCH)
    with pytest.raises(ValueError, match="old replay buffer"):
        sal.carry_over(sal.rehearse(classification_loss, make_batch(0, tokens=(2,))), PARAMS, state)


@pytest.mark.parametrize(
    ("batches", "slots", "message"),
    [
        (BATCH, None, r"pass \[batch\]"),
        ((BATCH["x"], BATCH["y"]), None, r"`batches\[i\]` must have"),
        ([], None, "no `batches`"),
        ([BATCH], 17, "`slots`"),
    ],
)
def test_remember_rejects_invalid_arguments(batches, slots, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sal.remember(
            sal.rehearse(classification_loss, BATCH, 16).init(PARAMS), batches, slots=slots
        )


def test_remember_requires_replay_buffer():
    with pytest.raises(ValueError, match="no stored examples"):
        sal.remember(optax.adam(0.1).init(PARAMS), [BATCH])
