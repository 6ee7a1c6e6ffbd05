"""Losses that are written differently but mean the same get the same replay gradient."""

import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import sal_optax as sal
from sal_optax import baselines
from sal_optax.rehearsal.batches import BatchSpec, convert_to_columns
from sal_optax.rehearsal.model import ReplayModel

from .linear_models import cross_entropy, get_replay_gradients, make_batch, sample_normal

BATCH_SIZE, LENGTH, CLASSES = 4, 6, 5
PARAMS = {"body": sample_normal(1, 4, 8), "head": sample_normal(2, 8, CLASSES)}
BATCH = make_batch(0, BATCH_SIZE, CLASSES, (LENGTH,))
BATCH["mask"] = np.float32(np.arange(LENGTH) < np.array([[6], [2], [3], [5]]))
OTHER_LOGITS = sample_normal(3, BATCH_SIZE, LENGTH, CLASSES)
UPGRADE_FLAGS = ("jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_scan3")
assert_close = functools.partial(chex.assert_trees_all_close, atol=1e-5, rtol=1e-4)


def apply_model(params, x):
    return jnp.tanh(x @ params["body"]) @ params["head"]


def sum_losses(logits, batch):
    return jnp.sum(batch["mask"] * cross_entropy(logits, batch["y"]))


def plain_loss(params, batch):
    logits = apply_model(params, batch["x"])
    return sum_losses(logits, batch) / batch["mask"].sum(), logits


def rearrange_batch(function):
    return lambda params, batch: plain_loss(params, jax.tree.map(function, batch))


def merge_leading_axes(x):
    return x.reshape(-1, *x.shape[2:])


def scan_over_time(params, batch):
    def add_step(total, step):
        logits = apply_model(params, step["x"])
        return total + sum_losses(logits, step), logits

    total, logits = jax.lax.scan(add_step, 0.0, jax.tree.map(lambda x: x.swapaxes(0, 1), batch))
    return total / batch["mask"].sum(), logits.swapaxes(0, 1)


def scan_over_inputs(params, batch):
    """`jax_scan3` has no reverse-mode rule yet, so a scan needs a custom one."""
    negate = jax.custom_vjp(lambda xs: jax.lax.scan(lambda carry, x: (carry, -x), 0.0, xs)[1])
    negate.defvjp(lambda xs: (negate(xs), None), lambda _, grad: (-grad,))
    return plain_loss(params, batch | {"x": -negate(batch["x"])})


def map_over_micro_batches(params, batch):
    def run_micro_batch(part):
        logits = apply_model(params, part["x"])
        return sum_losses(logits, part), logits

    parts = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batch)
    totals, logits = jax.lax.map(run_micro_batch, parts)
    return totals.sum() / batch["mask"].sum(), merge_leading_axes(logits)


def fill_buffer_in_loop(params, batch):
    def add_step(index, carry):
        step = jax.tree.map(lambda x: x[:, index], batch)
        logits = apply_model(params, step["x"])
        return carry[0] + sum_losses(logits, step), carry[1].at[:, index].set(logits)

    buffer = jnp.zeros((*batch["y"].shape, CLASSES))
    total, logits = jax.lax.fori_loop(0, LENGTH, add_step, (0.0, buffer))
    return total / batch["mask"].sum(), logits


def accumulate_in_ref(params, batch):
    total, chunks = jax.new_ref(0.0), []
    for part in (slice(0, 2), slice(2, None)):
        chunk = jax.tree.map(lambda x, part=part: x[:, part], batch)
        chunks.append(apply_model(params, chunk["x"]))
        total[...] += sum_losses(chunks[-1], chunk)
    return total[...] / batch["mask"].sum(), jnp.concatenate(chunks, 1)


def select_branch(params, batch):
    branches = plain_loss, lambda params, batch: plain_loss(params, batch | {"x": -batch["x"]})
    return jax.lax.cond(batch["mask"].sum() > 0, *branches, params, batch)


def fuse_cross_entropy(params, batch):
    @jax.custom_vjp
    def compute_normalizer(logits):
        return jnp.log(jnp.exp(logits).sum(-1))

    compute_normalizer.defvjp(
        lambda logits: (compute_normalizer(logits), jax.nn.softmax(logits)),
        lambda probs, grad: (probs * grad[..., None],),
    )
    logits = apply_model(params, batch["x"])
    losses = compute_normalizer(logits) - (logits * jax.nn.one_hot(batch["y"], CLASSES)).sum(-1)
    return (losses * batch["mask"]).sum() / batch["mask"].sum(), logits


def return_metrics_too(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["body"])
    logits = hidden @ params["head"]
    losses = batch["mask"] * cross_entropy(logits, batch["y"])
    aux = [hidden, losses, losses.mean(), logits.argmax(-1), params, jax.nn.softmax(logits), logits]
    return losses.sum() / batch["mask"].sum(), aux


def route_tokens_by_sorting(params, batch):
    order = jnp.argsort(batch["x"][..., 0].ravel())
    logits = apply_model(params, merge_leading_axes(batch["x"])[order])[jnp.argsort(order)]
    logits = logits.reshape(*batch["y"].shape, CLASSES)
    return sum_losses(logits, batch) / batch["mask"].sum(), logits


def make_model(loss_fn, params=PARAMS):
    spec = BatchSpec.from_batch("rehearse", BATCH)
    return ReplayModel("rehearse", loss_fn, spec, BATCH_SIZE, params, {}, requires_outputs=True)


def evaluate_model(loss_fn):
    """Returns all that a replay step reads from `loss_fn`, with positions in their first order."""
    model = make_model(loss_fn)
    model.check_per_example_loss()
    ((name, spec),) = model.output_specs.items()
    assert spec.is_logits
    assert not model.head_indices
    assert "batch.x" in model.input_names

    @jax.jit
    def evaluate(batch):
        examples = convert_to_columns(
            "test", "batch", batch, model.batch_spec.make_abstract_columns(1)
        )
        outputs, vjp_fn = jax.vjp(lambda params: model.compute_outputs(params, examples), PARAMS)
        targets = {name: OTHER_LOGITS.reshape(outputs[name].shape)}
        output_grads = model.compute_output_gradient(targets, examples)
        losses = model.compute_example_losses(targets, examples)
        return outputs[name].reshape(OTHER_LOGITS.shape), losses, vjp_fn(output_grads)[0]

    return evaluate(BATCH)


@functools.cache
def compute_expected():
    logits, vjp_fn = jax.vjp(lambda params: apply_model(params, BATCH["x"]), PARAMS)
    losses = jax.vmap(sum_losses)(OTHER_LOGITS, BATCH) / BATCH["mask"].sum(1)
    return (
        logits,
        losses,
        vjp_fn(jax.grad(sum_losses)(OTHER_LOGITS, BATCH) / BATCH["mask"].sum())[0],
    )


EQUIVALENT_LOSSES = {
    "plain": plain_loss,
    "jit": jax.jit(plain_loss),
    "checkpoint": lambda *args: jax.checkpoint(plain_loss)(*args),
    "metrics": return_metrics_too,
    "flattened": rearrange_batch(merge_leading_axes),
    "time_major": rearrange_batch(lambda x: x.swapaxes(0, 1)),
    "time_major_flattened": rearrange_batch(lambda x: merge_leading_axes(x.swapaxes(0, 1))),
    "concatenated": rearrange_batch(lambda x: jnp.concatenate([x[:, :3], x[:, 3:]])),
    "interleaved": rearrange_batch(lambda x: x.reshape(-1, 3, *x.shape[2:])),
    "scan": scan_over_time,
    "input_scan": scan_over_inputs,
    "micro_batches": map_over_micro_batches,
    "fori_loop": fill_buffer_in_loop,
    "ref": accumulate_in_ref,
    "cond": select_branch,
    "custom_vjp": fuse_cross_entropy,
    "sorted_tokens": route_tokens_by_sorting,
}


@pytest.mark.parametrize("name", EQUIVALENT_LOSSES)
def test_equivalent_losses_give_equal_outputs_losses_and_gradients(name):
    assert_close(evaluate_model(EQUIVALENT_LOSSES[name]), compute_expected())


@contextlib.contextmanager
def enable_flags(*flags):
    try:
        for flag in flags:
            jax.config.update(flag, True)
        yield
    finally:
        for flag in flags:
            jax.config.update(flag, False)


@pytest.mark.parametrize("name", ["checkpoint", "custom_vjp", "input_scan"])
def test_upgrade_flags_change_nothing(name):
    expected = compute_expected()
    with enable_flags(*UPGRADE_FLAGS):
        assert_close(evaluate_model(EQUIVALENT_LOSSES[name]), expected)


@pytest.mark.parametrize(
    "reorder",
    [
        lambda x, batch: x[::-1],
        lambda x, batch: x[jnp.argsort(batch["mask"].sum(1))],
        lambda x, batch: jnp.concatenate([merge_leading_axes(x[:, s]) for s in np.s_[:2, 2:]]),
    ],
    ids=["reversed", "sorted_by_length", "unequal_blocks"],
)
def test_outputs_in_unknown_order_raise(reorder):
    def loss_fn(params, batch):
        return plain_loss(params, jax.tree.map(lambda x: reorder(x, batch), batch))

    with pytest.raises(ValueError, match="one row per example, in the order of the batch"):
        sal.rehearse(loss_fn, BATCH).init(PARAMS)


@pytest.mark.parametrize(
    ("compute_loss", "expected"),
    [
        (lambda z: jax.nn.log_softmax(jnp.tanh(z[:, :-1]) / 2).mean(), True),
        (lambda z: jax.nn.log_softmax(z[..., :4]).mean(), True),
        (lambda z: jax.nn.log_softmax(z[..., :4]).mean() + jnp.mean(z[..., 4:] ** 2), False),
        (lambda z: jax.nn.log_softmax(z @ jnp.eye(CLASSES)).mean(), False),
        (lambda z: jax.nn.log_softmax(z.swapaxes(1, 2)).mean(), False),
        (lambda z: jnp.mean(jnp.exp(z).sum(-1) - z.max(-1)), False),
        (lambda z: optax.sigmoid_binary_cross_entropy(z, 1.0).sum(-1).mean(), False),
    ],
    ids=["softcap", "padded", "actor_critic", "hidden", "other_axis", "poisson", "sigmoid"],
)
def test_only_inputs_of_a_softmax_are_logits(compute_loss, expected):
    def loss_fn(params, batch):
        outputs = apply_model(params, batch["x"])
        return compute_loss(outputs), outputs

    assert make_model(loss_fn).output_specs["outputs"].is_logits == expected


def get_pinned_gradient(factory, loss_fn, *weights, **settings):
    tx = factory(loss_fn, BATCH, BATCH_SIZE, share=1.0, **settings)
    state = sal.remember(tx.init(weights[0]), [BATCH], slots=BATCH_SIZE)
    pinned = optax.GradientTransformationExtraArgs(lambda _: state, tx.update)
    return get_replay_gradients(pinned, BATCH, *weights)[0][-1]


def test_concatenated_preference_pairs_equal_stacked_ones():
    def make_dpo_loss(join, split):
        def loss_fn(params, batch):
            pairs = jax.tree.map(lambda x: join([x[:, :3], x[:, 3:]]), batch)
            logits = apply_model(params, pairs["x"])
            chosen, rejected = split(-cross_entropy(logits, pairs["y"]).sum(-1))
            return -jax.nn.log_sigmoid(0.3 * (chosen - rejected)).mean(), logits

        return loss_fn

    stacked = make_dpo_loss(lambda pair: jnp.stack(pair, 1), jnp.transpose)
    concatenated = make_dpo_loss(jnp.concatenate, lambda scores: jnp.split(scores, 2))
    weights = PARAMS, optax.tree.add(PARAMS, jax.tree.map(np.flip, PARAMS))
    assert_close(*(get_pinned_gradient(sal.rehearse, f, *weights) for f in (concatenated, stacked)))


def tiled_loss(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["body"])
    tiles = jax.tree.map(lambda x: x.swapaxes(0, 1), batch | {"x": hidden})
    totals = jax.lax.map(jax.checkpoint(lambda t: sum_losses(t["x"] @ params["head"], t)), tiles)
    return totals.sum() / batch["mask"].sum(), hidden


def test_drifted_head_after_the_outputs_gets_the_label_and_replay_terms():
    drifted = PARAMS | {"head": 3 * PARAMS["head"]}
    old_losses, losses = (
        jax.vmap(sum_losses)(apply_model(params, BATCH["x"]), BATCH) for params in (PARAMS, drifted)
    )
    weight = np.mean(0.1 + np.maximum(1 - old_losses / losses, 0))
    expected = weight * jax.grad(plain_loss, has_aux=True)(drifted, BATCH)[0]["head"]
    assert weight > 0.5
    assert_close(get_pinned_gradient(sal.rehearse, tiled_loss, PARAMS, drifted)["head"], expected)


@pytest.mark.parametrize(
    "loss_fn", [tiled_loss, lambda *args: (plain_loss(*args)[0], None)], ids=["hidden", "none"]
)
def test_replay_without_logits_adds_the_whole_gradient(loss_fn):
    expected, _ = jax.grad(plain_loss, has_aux=True)(PARAMS, BATCH)
    assert_close(get_pinned_gradient(baselines.replay, loss_fn, PARAMS), expected)


def test_effects_run_once_per_step_and_external_refs_are_not_modified():
    calls, counter = [], jax.new_ref(0)

    @jax.jit
    def loss_fn(params, batch):
        counter[...] += 1
        loss, logits = plain_loss(params, batch)
        jax.debug.callback(calls.append, loss)
        return loss, logits

    get_pinned_gradient(sal.rehearse, loss_fn, PARAMS, PARAMS)
    jax.effects_barrier()
    assert_close(np.array(calls), np.full(2, plain_loss(PARAMS, BATCH)[0]))
    assert counter[...] == 0


def test_checks_in_the_loss_apply_to_replayed_examples():
    def loss_fn(params, batch):
        checkify.check(jnp.all(batch["y"] >= 0), "negative label")
        return plain_loss(params, batch)

    def run_forward_pass(batch):
        model = make_model(loss_fn)
        examples = {f"batch.{name}": column for name, column in batch.items()}
        return model.compute_outputs(PARAMS, examples, run_effects=True)

    error, _ = jax.jit(checkify.checkify(run_forward_pass))(BATCH | {"y": -1 - BATCH["y"]})
    assert "negative label" in error.get()
