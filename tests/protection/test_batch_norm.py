"""BatchNorm is protected in inference mode, and `calibrate` rejects it in training mode."""

import contextlib

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from sklearn.datasets import load_digits

import sal_optax as sal
from sal_optax.protection.batch_statistics import check_no_batch_statistics

from ..layouts.conftest import upgrade_flags  # noqa: F401

PIXELS, LABELS = load_digits(return_X_y=True)
UPRIGHT = np.float32(PIXELS / 16)
ROTATED = np.rot90(UPRIGHT.reshape(-1, 8, 8), axes=(1, 2)).reshape(-1, 64)
TEST_SIZE = 400


def make_linen_model():
    """Returns params, statistics and `apply(params, statistics, x, train)`."""

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(64)(x))
            return nn.Dense(10)(nn.relu(x))

    def apply(params, rest, x, train):
        return Network().apply({"params": params, **rest}, x, train, mutable="batch_stats")

    rest = jax.jit(Network().init, static_argnums=2)(jax.random.key(0), UPRIGHT[:1], False)
    return rest.pop("params"), rest, apply


def make_nnx_model():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
    layers = nnx.Linear(64, 64, rngs=rngs), norm, nnx.relu, nnx.Linear(64, 10, rngs=rngs)
    graphdef, params, rest = nnx.split(nnx.Sequential(*layers), nnx.Param, ...)

    def apply(params, rest, x, train):
        model = nnx.merge(graphdef, params, rest, copy=True)
        model.train() if train else model.eval()
        return model(x), nnx.state(model, nnx.BatchStat)

    return params, rest, apply


def sample_batches(images, count):
    rows = np.random.default_rng(0).integers(TEST_SIZE, len(images), (count, 32))
    return images[rows], LABELS[rows]


def test_inference_mode_retains_accuracy_and_training_mode_raises():
    params, rest, apply = make_linen_model()

    def loss_fn(params, batch, rest, train=False):
        logits, rest = apply(params, rest, batch[0], train)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), rest

    def train_model(tx, params, rest, opt_state, images, train):
        def step(carry, batch):
            params, rest, opt_state = carry
            grads, rest = jax.grad(loss_fn, has_aux=True)(params, batch, rest, train)
            updates, opt_state = tx.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), rest, opt_state), None

        return jax.lax.scan(step, (params, rest, opt_state), sample_batches(images, 400))[0][:2]

    def compute_accuracy(model, images):
        return np.mean(apply(*model, images[:TEST_SIZE], False)[0].argmax(-1) == LABELS[:TEST_SIZE])

    adam = optax.adam(3e-3)
    tx = optax.chain(sal.protect(detect=False), adam)
    params, rest = train_model(adam, params, rest, adam.init(params), UPRIGHT, True)
    old_batches = zip(*sample_batches(UPRIGHT, 30), strict=True)
    opt_state = sal.calibrate(tx, tx.init(params), params, old_batches, loss_fn=loss_fn, rest=rest)
    with pytest.raises(ValueError, match="statistics of its batch"):
        batches = [(UPRIGHT[:32], LABELS[:32])]
        sal.calibrate(tx, tx.init(params), params, batches, loss_fn=loss_fn, rest=rest, train=True)
    protected = train_model(tx, params, rest, opt_state, ROTATED, False)
    unprotected = train_model(adam, params, rest, adam.init(params), ROTATED, True)

    assert compute_accuracy(unprotected, UPRIGHT) < 0.6
    assert compute_accuracy(protected, UPRIGHT) > compute_accuracy((params, rest), UPRIGHT) - 0.05
    assert compute_accuracy(protected, ROTATED) > 0.75


def expect_rejection(is_rejected):
    if is_rejected:
        return pytest.raises(ValueError, match="statistics of its batch")
    return contextlib.nullcontext()


def make_array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


NORMS = {
    "batch": nn.BatchNorm(use_running_average=False),
    "batch without affine": nn.BatchNorm(False, use_scale=False, use_bias=False),
    "batch with two passes": nn.BatchNorm(False, use_fast_variance=False),
    "frozen": nn.BatchNorm(use_running_average=True),
    "group": nn.GroupNorm(2),
    "instance": nn.InstanceNorm(),
    "layer": nn.LayerNorm(),
    "rms": nn.RMSNorm(),
    "weight": nn.WeightNorm(nn.Dense(4)),
}


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", NORMS)
def test_only_batch_norm_is_rejected_among_linen_norms(name, batch_size):
    model, images = (
        nn.Sequential([nn.Conv(4, (3, 3)), NORMS[name]]),
        make_array(batch_size, 4, 4, 4),
    )
    variables = jax.eval_shape(model.init, jax.random.key(0), images)

    def compute_loss(params, batch, rest):  # the first term sums each channel over the examples
        outputs, _ = model.apply({"params": params} | rest, batch, mutable="batch_stats")
        return outputs.mean((0, 1, 2)).var() + outputs.std()

    with expect_rejection(name.startswith("batch")):
        check_no_batch_statistics(compute_loss, variables.pop("params"), images, variables)


def test_batch_norm_of_single_channel_input_is_rejected():
    model, images = nn.Sequential([NORMS["batch"], nn.Conv(4, (3, 3))]), make_array(4, 4, 4, 1)
    variables = jax.eval_shape(model.init, jax.random.key(0), images)

    def compute_loss(params, batch, rest):
        return model.apply({"params": params} | rest, batch, mutable="batch_stats")[0].sum()

    with expect_rejection(True):
        check_no_batch_statistics(compute_loss, variables.pop("params"), images, variables)


@pytest.mark.parametrize("is_training", [False, True])
def test_nnx_batch_norm(is_training):
    params, rest, apply = make_nnx_model()

    def compute_loss(params, x, rest):
        return apply(params, rest, x, is_training)[0].sum()

    with expect_rejection(is_training):
        check_no_batch_statistics(compute_loss, params, UPRIGHT[:8], rest)


@pytest.mark.parametrize("is_training", [False, True])
def test_haiku_batch_norm(is_training):
    model = hk.transform_with_state(
        lambda x, mode: hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(x), mode)
    )
    params, state = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.ones((8, 8)), True))

    def compute_loss(params, x, state):
        return model.apply(params, state, None, x, is_training)[0].sum()

    with expect_rejection(is_training):
        check_no_batch_statistics(compute_loss, params, make_array(8, 8), state)


@pytest.mark.parametrize("inference", [False, True])
def test_equinox_norms_under_vmap(inference):
    """`vmap` moves the examples to axis 1, so LayerNorm reduces axis 0 and BatchNorm does not."""
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")

    def apply_example(params, x):
        hidden = eqx.nn.LayerNorm(8)(params["first"] @ x)
        return params["second"] @ norm(params["first"] @ hidden, state, inference=inference)[0]

    def compute_loss(params, x):
        return jax.vmap(apply_example, (None, 0), axis_name="batch")(params, x).sum()

    with expect_rejection(not inference):
        check_no_batch_statistics(compute_loss, PARAMS, make_array(8, 8))


# All sizes are equal, so that shapes do not identify the example axis.
PARAMS = {"first": make_array(8, 8), "second": make_array(8, 8)}
BATCH = {"x": make_array(8, 8), "y": make_array(8, dtype=jnp.int32)}


def standardize_batch(x):
    return (x - x.mean(0)) / (x.std(0) + 1e-5)


def compute_balance_loss(hidden):
    probabilities = jax.nn.softmax(hidden)
    load = jax.nn.one_hot(probabilities.argmax(-1), 8).mean(0)
    importance = probabilities.sum(0)
    return jnp.sum(load * importance) + importance.std() / importance.mean()


def compute_correlation_loss(hidden):
    standardized = standardize_batch(hidden)
    return jnp.sum((standardized.T @ standardized - jnp.eye(8)) ** 2)


AUXILIARY_LOSSES = {
    "balance": compute_balance_loss,
    "variance": lambda hidden: jax.nn.relu(1 - jnp.sqrt(hidden.var(0) + 1e-4)).mean(),
    "correlation": compute_correlation_loss,
    "kurtosis": lambda hidden: jnp.mean(standardize_batch(hidden) ** 4),
    "advantage": lambda hidden: jnp.mean(standardize_batch(hidden[:, 0]) * hidden[:, 1]),
}


def make_loss(normalize_fn, auxiliary_fn=compute_balance_loss):
    def compute_loss(params, batch):
        hidden = batch["x"] @ params["first"]
        logits = jax.nn.relu(normalize_fn(hidden)) @ params["second"]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
        return loss + auxiliary_fn(hidden)

    return compute_loss


@pytest.mark.parametrize("name", AUXILIARY_LOSSES)
def test_auxiliary_loss_neither_triggers_nor_hides_rejection(name):
    check_no_batch_statistics(make_loss(jax.nn.standardize, AUXILIARY_LOSSES[name]), PARAMS, BATCH)
    with expect_rejection(True):
        check_no_batch_statistics(
            make_loss(standardize_batch, AUXILIARY_LOSSES[name]), PARAMS, BATCH
        )


def test_standardized_inputs_and_targets_are_accepted():
    def compute_loss(params, x):
        return jnp.mean((standardize_batch(x) @ params["first"] - standardize_batch(x)) ** 2)

    check_no_batch_statistics(compute_loss, PARAMS, BATCH["x"])


def split_batch(batch):
    return jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), batch)


def run_in_scan(loss, params, batch):
    return lax.scan(
        lambda total, part: (total + loss(params, part), None), 0.0, split_batch(batch)
    )[0]


def run_in_while_loop(loss, params, batch):
    def add_loss(carry):
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, 4 * carry[0], 4), batch)
        return carry[0] + 1, carry[1] + loss(params, part)

    return lax.while_loop(lambda carry: carry[0] < 2, add_loss, (0, 0.0))[1]


def run_in_shard_map(loss, params, batch):
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.shard_map(lambda *args: lax.pmean(loss(*args), "data"), mesh=mesh, **specs)(
        params, batch
    )


def run_in_custom_vjp(loss, params, batch):
    wrapped = jax.custom_vjp(loss)
    wrapped.defvjp(lambda *args: jax.vjp(loss, *args), lambda vjp, cotangent: vjp(cotangent))
    return wrapped(params, batch)


TRANSFORMS = {
    "remat": lambda loss, *args: jax.checkpoint(loss)(*args),
    "custom_vjp": run_in_custom_vjp,
    "scan": run_in_scan,
    "while_loop": run_in_while_loop,
    "fori_loop": lambda loss, *args: lax.fori_loop(0, 2, lambda _, total: total + loss(*args), 0.0),
    "map": lambda loss, params, batch: lax.map(
        lambda part: loss(params, part), split_batch(batch)
    ).sum(),
    "vmap": lambda loss, params, batch: jax.vmap(loss, (None, 0))(params, split_batch(batch)).sum(),
    "cond": lambda loss, params, batch: lax.cond(
        batch["y"][0] > 0, loss, lambda *_: 0.0, params, batch
    ),
    "shard_map": run_in_shard_map,
}


@pytest.mark.usefixtures("upgrade_flags")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_check_inside_transformation(name):
    def check_loss(normalize_fn):
        loss = make_loss(normalize_fn)
        check_no_batch_statistics(lambda *args: TRANSFORMS[name](loss, *args), PARAMS, BATCH)

    check_loss(jax.nn.standardize)
    with expect_rejection(True):
        check_loss(standardize_batch)


@pytest.mark.usefixtures("upgrade_flags")
@pytest.mark.parametrize(
    "normalize_fn",
    [
        lambda h: lax.scan(lambda h, _: (standardize_batch(jnp.tanh(h)), None), h, length=2)[0],
        lambda h: standardize_batch(lax.map(jnp.tanh, h)),
        lambda h: standardize_batch(h[np.arange(8)[::-1]]),
        lambda h: standardize_batch(np.ones((8, 8), "f4") @ h),
        lambda h: jax.nn.standardize(h.T, 1).T,
        lambda h: h * (jnp.einsum("bi,bi->i", h, h) ** -0.5),
    ],
    ids=["scanned layers", "after map", "shuffled", "graph", "transposed", "einsum"],
)
def test_example_axis_is_tracked(normalize_fn):
    with expect_rejection(True):
        check_no_batch_statistics(make_loss(normalize_fn), PARAMS, BATCH)


def test_stacked_microbatches():
    batch = jax.eval_shape(split_batch, BATCH)

    def check_loss(normalize_fn):
        def compute_loss(params, batch):
            return lax.map(lambda part: make_loss(normalize_fn)(params, part), batch).sum()

        check_no_batch_statistics(compute_loss, PARAMS, batch)

    check_loss(jax.nn.standardize)
    with expect_rejection(True):
        check_loss(standardize_batch)
