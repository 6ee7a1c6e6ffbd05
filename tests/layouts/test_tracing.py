"""`trace_layouts` on plain JAX programs, with JAX's upgrade flags off and on."""

import functools
import warnings

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import sal_optax as sal

from .notation import format_inferred, format_traced, make_array, make_tokens

pytestmark = pytest.mark.usefixtures("upgrade_flags")

X, SQUARE, STACK, IMAGES = (
    make_array(5, 6),
    make_array(6, 6),
    make_array(6, 6, 6),
    make_array(2, 6, 8, 8),
)
ROWS = np.array([0, 2])
CONSTANT_INPUT = np.ones((5, 6), "f4")


def apply_dense(w, x):
    """Transposed and square, so that neither shapes nor defaults determine the layout."""
    return x @ w.T


def apply_custom_jvp(w, x):
    layer = jax.custom_jvp(apply_dense)
    layer.defjvp(lambda primals, tangents: jax.jvp(apply_dense, primals, tangents))
    return layer(w, x)


def apply_custom_vjp(w, x):
    layer = jax.custom_vjp(apply_dense)
    layer.defvjp(lambda w, x: jax.vjp(apply_dense, w, x), lambda vjp, g: vjp(g))
    return layer(w, x)


def shard_weight(function, *spec, device_count=2):
    """Runs `function(w, x)` in a `shard_map` that shards `w` by `spec`."""
    mesh = jax.sharding.AbstractMesh((device_count,), ("model",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(*spec), jax.P()), "out_specs": jax.P("model")}
    return jax.shard_map(function, mesh=mesh, **specs)


def apply_all_gather(w, x):
    return apply_dense(lax.all_gather(w, "model", axis=1, tiled=True), x)


def apply_untiled_all_gather(w, x):
    return apply_dense(lax.all_gather(w, "model").reshape(6, 6), x)


def apply_all_to_all(w, x):
    return apply_dense(lax.all_to_all(w, "model", 0, 1, tiled=True), x)


def apply_reduce_scatter(w, x):
    return apply_dense(lax.psum_scatter(w, "model", tiled=True), x)


def apply_scaled_matmul(w, x):
    scales = (jnp.ones((1, len(operand), 1), jnp.float8_e8m0fnu) for operand in (x, w))
    operands = (operand[None].astype(jnp.float8_e4m3fn) for operand in (x, w))
    return jax.nn.scaled_matmul(*operands, *scales)


def apply_scaled_dot(w, x):
    return lax.scaled_dot(x, w, dimension_numbers=(((1,), (1,)), ((), ())))


def apply_from_ref(w, x):
    ref = jax.new_ref(jnp.zeros((2, 6, 6)))
    ref[1] = w.T
    return x @ ref[1]


def accumulate_loss(w, x):
    return lax.fori_loop(0, 5, lambda i, total: total + apply_dense(w, x[i]).sum(), 0.0)


def fake_quantize(w):
    blocks = w.reshape(6, 2, 3)
    step = jnp.abs(blocks).max(-1, keepdims=True) / 7
    return w + lax.stop_gradient((jnp.round(blocks / step) * step).reshape(6, 6) - w)


def reshape_in_loop(w):
    return lax.fori_loop(0, 3, lambda _, w: w.reshape(6, 6).reshape(6, 1, 6), w[:, None])[:, 0]


def apply_in_while_loop(w, x):
    def body(carry):
        return carry[0] + 1, carry[1], apply_dense(carry[1], carry[2])

    return lax.while_loop(lambda carry: carry[0] < 3, body, (0, w, x))[2]


TRANSPOSED = {
    "plain": apply_dense,
    "from the left": lambda w, x: w @ x.T,
    "cast": lambda w, x: apply_dense(w.astype(jnp.bfloat16), x),
    "scaled": lambda w, x: apply_dense(0.5 * w / jnp.linalg.norm(w, axis=1, keepdims=True), x),
    "scaled by the data": lambda w, x: apply_dense(w * x.std(), x),
    "masked": lambda w, x: apply_dense(jnp.tril(w), x),
    "with a row set": lambda w, x: apply_dense(w.at[0].set(0), x),
    "quantized": lambda w, x: apply_dense(fake_quantize(w), x),
    "reshaped": lambda w, x: jnp.einsum("hdi,bi->bhd", w.reshape(2, 3, 6), x),
    "flattened and restored": lambda w, x: apply_dense(w.ravel().reshape(6, 6), x),
    "split": lambda w, x: [apply_dense(part, x) for part in jnp.split(w, 3)],
    "sliced": lambda w, x: apply_dense(w[:, :2], x[:, :2]) + apply_dense(w[:, 2:], x[:, 2:]),
    "joined": lambda w, x: apply_dense(jnp.concatenate([w, -w]), x),
    "stacked": lambda w, x: jnp.einsum("soi,bi->sbo", jnp.stack([w, -w]), x),
    "padded": lambda w, x: apply_dense(jnp.pad(w, ((0, 2), (0, 0))), x),
    "permuted": lambda w, x: apply_dense(w[np.array([1, 0, 3, 2, 5, 4])], x),
    "repeated": lambda w, x: apply_dense(jnp.repeat(w, 2, axis=0), x),
    "tiled": lambda w, x: apply_dense(jnp.tile(w, (2, 1)), x),
    "behind a barrier": lambda w, x: apply_dense(*lax.optimization_barrier((w, x))),
    "reshaped in a loop": lambda w, x: apply_dense(reshape_in_loop(w), x),
    "jit": jax.jit(apply_dense),
    "returned from jit": lambda w, x: x @ jax.jit(jnp.transpose)(w),
    "remat": jax.checkpoint(apply_dense),
    "checkpoint_name": lambda w, x: apply_dense(checkpoint_name(w, "weight"), x),
    "scan in remat": jax.checkpoint(accumulate_loss),
    "vmap": jax.vmap(apply_dense, (None, 0)),
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: x, lambda: apply_dense(w, x)),
    "scan": lambda w, x: lax.scan(lambda h, row: (apply_dense(w, h + row), h), jnp.zeros(6), x),
    "while": apply_in_while_loop,
    "custom_jvp": apply_custom_jvp,
    "custom_vjp": apply_custom_vjp,
    "shard_map": shard_weight(apply_dense, "model"),
    "one output per device": shard_weight(apply_dense, "model", device_count=6),
    "all_gather": shard_weight(apply_all_gather, None, "model"),
    "all_gather of single inputs": shard_weight(apply_all_gather, None, "model", device_count=6),
    "untiled all_gather": shard_weight(apply_untiled_all_gather, "model"),
    "all_to_all": shard_weight(apply_all_to_all, None, "model"),
    "reduce_scatter": shard_weight(apply_reduce_scatter),
    "loss in fori_loop": accumulate_loss,
    "loss in lax.map": lambda w, x: lax.map(lambda row: apply_dense(w, row).sum(), x, batch_size=2),
    "scatter-add into the weight": lambda w, x: apply_dense(w.at[ROWS].add(1.0), x),
    "scatter-add of data": lambda w, x: apply_dense(w.at[ROWS].add(x[:2]), x),
    "scatter-add of the weight": lambda w, x: apply_dense(
        jnp.zeros((9, 6)).at[np.arange(6) + 1].add(w), x
    ),
    "dynamic_update_slice": lambda w, x: apply_dense(
        lax.dynamic_update_slice(jnp.zeros((9, 6)), w, (1, 0)), x
    ),
    "scaled_matmul": apply_scaled_matmul,
    "scaled_dot": apply_scaled_dot,
    "ref": apply_from_ref,
    "first output alone": lambda w, x: (x @ w[0], apply_dense(w[1:], jnp.tanh(x))),
    "two outputs": lambda w, x: (x @ w[0], jnp.exp(x @ w[1])),
    "one output": lambda w, x: x @ w[0],
    "outputs by take": lambda w, x: [x @ jnp.take(w, i, axis=0) for i in range(2)],
    "subset of outputs": lambda w, x: apply_dense(w[ROWS], x),
    "subset of inputs": lambda w, x: apply_dense(w[:, ROWS], x[:, ROWS]),
    "outputs of size 1": lambda w, x: [apply_dense(part, x) for part in jnp.split(w, 6)],
    "outputs in lax.map": lambda w, x: lax.map(lambda row: x @ row, w),
    "outputs in fori_loop": lambda w, x: lax.fori_loop(0, 6, lambda i, y: y + x @ w[i], x[:, 0]),
    "first input alone": lambda w, x: x[:, :1] @ w.T[:1] + x[:, 1:] @ w.T[1:],
    "rows stacked again": lambda w, x: apply_dense(jnp.stack(list(w)), x),
    "columns stacked again": lambda w, x: x @ jnp.stack(list(w.T)),
    "columns mapped": lambda w, x: x @ lax.map(jnp.tanh, w.T),
    "data closed over": lambda w, _: apply_dense(w, CONSTANT_INPUT),
    "loss": lambda w, x: jnp.mean(apply_dense(w, x) ** 2) + jnp.sum(w**2) + jnp.sum((w @ w.T) ** 2),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_transposed_matrix(name):
    assert format_traced(TRANSPOSED[name], SQUARE, X) == "oi"


def apply_layers(layers, x):
    return functools.reduce(lambda x, w: apply_dense(w, x), layers, x)


def apply_convolution(w, x, **settings):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", **settings)


def apply_ensemble(p, x):
    return jax.vmap(lambda w, b, x: apply_dense(w, x) + b)(*p, x)


def apply_rnn(p, x):
    return lax.scan(lambda h, row: (jnp.tanh(apply_dense(p[1], h) + row), None), p[0], x)


def apply_with_class_token(p, x):
    token = jnp.broadcast_to(p[0], (len(x), 1, 6))
    return apply_dense(p[2], jnp.concatenate([token, x], 1) + p[1])


def apply_fused_block(w, b, x):
    """Three projections of one input, stored along the first axis of `w` and `b`."""
    query, key, value = (apply_dense(w[i], x.astype(jnp.bfloat16)) + b[i] for i in range(3))
    return query * key + value


def scan_fused_blocks(p, x):
    return lax.scan(lambda x, layer: (apply_fused_block(*layer, x), None), x, p)


def unroll_fused_blocks(p, x):
    return functools.reduce(lambda x, i: apply_fused_block(p[0][i], p[1][i], x), range(2), x)


def scan_with_shared_input(w, x):
    return lax.scan(lambda h, w: (h + apply_dense(w, x), None), x, w)


def scan_scores(w, x):
    return lax.scan(lambda h, w: (h * (h @ w)[:, None], None), x, w)


def apply_blockwise_base(p, x):
    base = (p[0].reshape(6, 2, 3) * p[1][..., None]).reshape(6, 6)
    return apply_dense(base + p[3] @ p[2], x)


INT8, FUSED = make_array(6, 6, dtype=jnp.int8), (make_array(2, 3, 6, 6), make_array(2, 3, 6))
LORA = (SQUARE, make_array(2, 6), make_array(6, 2))
PROGRAMS = {
    "scanned": (
        lambda w, x: lax.scan(lambda x, w: (apply_dense(w, x), None), x, w),
        STACK,
        X,
        "boi",
    ),
    "unstacked": (lambda w, x: apply_layers(jnp.unstack(w, axis=1), x), STACK, X, "obi"),
    "indexed": (lambda w, x: apply_layers([w[:, :, 0], w[:, :, 1]], x), STACK, X, "oib"),
    "fori": (
        lambda w, x: lax.fori_loop(0, 6, lambda i, x: apply_dense(w[i], x), x),
        STACK,
        X,
        "boi",
    ),
    "ensemble": (apply_ensemble, (STACK, SQUARE), make_array(6, 5, 6), "boi bo"),
    "shared input": (jax.vmap(apply_dense, (0, None)), STACK, X, "ooi"),
    "batched experts": (functools.partial(jnp.einsum, "eoi,eti->eto"), STACK, STACK, "boi"),
    "ragged experts": (
        lambda w, x: lax.ragged_dot(x[0], w.mT, x[1]),
        STACK,
        (X, make_tokens(6)),
        "boi",
    ),
    "gathered experts": (
        lambda p, x: jnp.einsum("toi,ti->to", p[1][apply_dense(p[0], x).argmax(-1)], x),
        (SQUARE, STACK),
        X,
        "oi boi",
    ),
    "one expert": (lambda w, x: apply_dense(w[x.argmax()], x), STACK, X, "boi"),
    "LoRA": (lambda p, x: apply_dense(p[0], x) + apply_layers(p[1:], x), LORA, X, "oi oi oi"),
    "merged LoRA": (lambda p, x: apply_dense(p[0] + 2 * p[2] @ p[1], x), LORA, X, "oi oi oi"),
    "LoRA on a constant": (
        lambda p, x: apply_dense(np.eye(6) + p[1] @ p[0], x),
        LORA[1:],
        X,
        "oi oi",
    ),
    "LoRA on an argument": (
        lambda p, x: apply_dense(x[0] + p[1] @ p[0], x[1]),
        LORA[1:],
        (SQUARE, X),
        "oi oi",
    ),
    "LoRA on a embedding": (lambda p, x: (p[0] + p[2] @ p[1])[x], LORA, make_tokens(5), "eo io eo"),
    "three factors": (lambda p, x: apply_dense(p[0] @ p[1] @ p[2], x), [SQUARE] * 3, X, "oi oi oi"),
    "DoRA": (
        lambda p, x: apply_dense(p[0][:, None] * p[1] / jnp.linalg.norm(p[1], axis=1)[:, None], x),
        (make_array(6), SQUARE),
        X,
        "o oi",
    ),
    "mask as an argument": (lambda w, x: apply_dense(w * x[0], x[1]), SQUARE, (SQUARE, X), "oi"),
    "noise": (
        lambda p, x: apply_dense(p[0] + p[1] * jax.random.normal(x[0], (6, 6)), x[1]),
        (SQUARE, SQUARE),
        (jax.random.key(0), X),
        "oi oi",
    ),
    "convolution": (apply_convolution, make_array(6, 6, 3, 3), IMAGES, "oiii"),
    "groups": (
        functools.partial(apply_convolution, feature_group_count=2),
        make_array(6, 3, 3, 3),
        IMAGES,
        "oiii",
    ),
    "transposed convolution": (
        lambda w, x: apply_convolution(jnp.flip(w, (2, 3)).swapaxes(0, 1), x),
        make_array(6, 6, 3, 3),
        IMAGES,
        "ioii",
    ),
    "mapped convolution": (
        jax.vmap(apply_convolution),
        make_array(4, 6, 6, 3, 3),
        make_array(4, 2, 6, 8, 8),
        "boiii",
    ),
    "patches": (lambda w, x: x @ w.reshape(6, -1), make_array(2, 3, 1, 7), X, "iiio"),
    "embedding": (lambda w, x: w[x], SQUARE, make_tokens(5), "eo"),
    "embedding of columns": (lambda w, x: jnp.take(w, x, axis=1), SQUARE, make_tokens(5), "oe"),
    "tied embedding": (lambda w, x: apply_dense(w, w[x]), SQUARE, make_tokens(5), "eo"),
    "mapped embeddings": (jax.vmap(lambda w, x: w[x]), STACK, make_tokens(6, 5), "beo"),
    "matrix embedding": (
        lambda p, x: apply_dense(p[1], p[0][x]),
        (STACK, SQUARE),
        make_tokens(5),
        "eoo oi",
    ),
    "two towers": (lambda p, x: p[0][x] @ p[1][x].T, (SQUARE, SQUARE), make_tokens(5), "eo eo"),
    "sliced positions": (
        lambda p, x: apply_dense(p[1], x + p[0][:5]),
        (SQUARE, SQUARE),
        X,
        "eo oi",
    ),
    "class token": (
        apply_with_class_token,
        (make_array(1, 1, 6), make_array(1, 5, 6), SQUARE),
        make_array(2, 4, 6),
        "ooo eeo oi",
    ),
    "learned state": (apply_rnn, (make_array(6), SQUARE), X, "o oi"),
    "scaled input": (lambda p, x: apply_dense(p[1], x * p[0]), (make_array(6), SQUARE), X, "o oi"),
    "scale by einsum": (functools.partial(jnp.einsum, "d,td->td"), make_array(6), X, "o"),
    "fused projections": (
        lambda p, x: apply_fused_block(*p, x),
        (make_array(3, 6, 6), make_array(3, 6)),
        X,
        "ooi oo",
    ),
    "scanned fused projections": (scan_fused_blocks, FUSED, X, "booi boo"),
    "unrolled fused projections": (unroll_fused_blocks, FUSED, X, "booi boo"),
    "unstacked projections": (
        lambda w, x: [x @ part for part in jnp.unstack(w, axis=1)],
        STACK,
        X,
        "ioo",
    ),
    "mean and scale": (
        lambda p, x: [x @ p[0][:, i] + p[1][i] for i in range(2)],
        (make_array(6, 2), make_array(2)),
        X,
        "io o",
    ),
    "parts of an embedding": (lambda w, x: (w[0][x], w[1][x]), STACK, make_tokens(5), "oeo"),
    "slices with different inputs": (lambda w, x: (x @ w[0], jnp.tanh(x) @ w[1]), STACK, X, "bio"),
    "first layer only": (lambda w, x: x @ w[0], STACK, X, "bio"),
    "stack with a shared input": (scan_with_shared_input, STACK, X, "boi"),
    "stack of scoring vectors": (scan_scores, SQUARE, X, "bi"),
    "mapped stack": (lambda w, x: apply_layers(lax.map(jnp.tanh, w), x), STACK, X, "boi"),
    "sparse update": (
        lambda p, x: apply_dense(p[0].at[x[0]].add(p[1]), x[1]),
        (SQUARE, make_array(2, 6)),
        (make_tokens(2), X),
        "oi oi",
    ),
    "sparse values": (
        lambda p, x: apply_dense(p[0].at[ROWS, ROWS].add(p[1]), x),
        (SQUARE, make_array(2)),
        X,
        "oi o",
    ),
    "subset of classes": (
        lambda p, x: x @ p[0][:, ROWS] + p[1][ROWS],
        (SQUARE, make_array(6)),
        X,
        "io o",
    ),
    "gathered positions": (
        lambda p, x: apply_dense(p[1], x + p[0][np.arange(5)]),
        (SQUARE, SQUARE),
        X,
        "eo oi",
    ),
    "scattered experts": (
        lambda p, x: apply_dense(p[1], x.at[ROWS].add(apply_dense(p[0], x[ROWS]))),
        (SQUARE, SQUARE),
        X,
        "oi oi",
    ),
    "int8 base": (
        lambda p, x: apply_dense(p[0] / 30, x) + apply_layers(p[1:], x),
        (INT8, *LORA[1:]),
        X,
        "- oi oi",
    ),
    "int8 base with block scales": (
        apply_blockwise_base,
        (INT8, make_array(6, 2), *LORA[1:]),
        X,
        "- oo oi oi",
    ),
    "codebook base": (
        lambda p, x: x @ (p[1][p[0]] + p[3] @ p[2]),
        (INT8, make_array(16), *LORA[1:]),
        X,
        "- e io io",
    ),
    "rotated int8 base": (
        lambda p, x: x @ (np.eye(6, dtype="f4") @ p[0] + p[2] @ p[1]),
        (INT8, *LORA[1:]),
        X,
        "- io io",
    ),
    "positions before an int8 base": (lambda p, x: (x + p[1]) @ p[0], (INT8, X), X, "- eo"),
    "LoRA with a frozen factor": (
        lambda p, x: x @ (p[0] + CONSTANT_INPUT.T @ p[1]),
        (SQUARE, X),
        X,
        "io io",
    ),
    "regression": (lambda w, x: x @ w, make_array(6), X, "i"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_layouts_of_program(name):
    apply_fn, params, x, expected = PROGRAMS[name]
    assert format_traced(apply_fn, params, x) == expected


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.data())
def test_contracted_axes_after_any_transpose_and_reshape(data):
    shape = data.draw(st.lists(st.sampled_from([2, 3, 4, 6]), min_size=2, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    count = data.draw(st.integers(1, len(shape) - 1))
    rows = int(np.prod([shape[axis] for axis in order[:count]]))

    def apply_fn(w, x):
        return x @ w.transpose(order).ravel().reshape(rows, -1)

    expected = "".join("i" if axis in order[:count] else "o" for axis in range(len(shape)))
    assert format_traced(apply_fn, make_array(*shape), make_array(rows)) == expected


UNDETERMINED = {
    "is not used by any layer": lambda w, x: x + jnp.sum(w**2),
    "is an operand .* `pure_callback`": lambda w, x: jax.pure_callback(apply_dense, X, w, x),
    "is an operand .* `mul`": lambda w, x: jnp.sum(x[:, None] * w, -1),
    "is contracted along different axes": lambda w, x: apply_dense(w, x) @ w,
    "is reshaped so that": lambda w, x: x[:, :4] @ w.reshape(4, 9),
}


@pytest.mark.parametrize("reason", UNDETERMINED)
def test_undetermined_layout_warns_and_is_none(reason):
    params = {"good.weight": SQUARE, "odd.weight": SQUARE}

    def apply_fn(params, x):
        return UNDETERMINED[reason](params["odd.weight"], apply_dense(params["good.weight"], x))

    with pytest.warns(UserWarning, match=rf"weights:\n  `odd.weight` \(6, 6\) {reason}.*\nprotect"):
        layouts = sal.trace_layouts(apply_fn, params, X)
    with pytest.raises(ValueError, match=r"`odd\.weight`.*ambiguous"):
        format_inferred(params, layouts)
    assert format_inferred(params, layouts | {"odd.weight": "embedding"}) == "oi eo"
    assert format_inferred(params, layouts, {"good.weight": True, "odd.weight": False}) == "oi -"


def test_merged_adapter_in_unsupported_primitive_warns():
    with pytest.warns(UserWarning, match="`1` .* `pure_callback`\n  `0` .* `pure_callback`"):
        sal.trace_layouts(
            lambda p, x: jax.pure_callback(apply_dense, X, p[1] @ p[0], x), LORA[1:], X
        )


def test_weights_in_pinned_host_memory():
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    weight = jax.device_put(np.ones((6, 6), "f4"), host)

    def apply_offloaded(w, x):
        return apply_dense(jax.device_put(w, jax.memory.Space.Device), x)

    assert format_traced(apply_dense, weight, CONSTANT_INPUT) == "oi"
    assert format_traced(apply_offloaded, weight, CONSTANT_INPUT) == "oi"


def test_nnx_ref_variables():
    with nnx.var_defaults(ref=True):
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Embed(6, 6, rngs=rngs),
            nnx.Linear(6, 6, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        graph, params, rest = nnx.split(nnx.Sequential(*layers), nnx.Param, ...)

        def apply_fn(params, rest, x):
            return nnx.merge(graph, params, rest)(x), params

        assert format_traced(apply_fn, params, rest, make_tokens(5)) == "eo o io"
    assert rest["layers"][2]["rngs"]["count"][...] == 0


@pytest.mark.parametrize("transform", [jax.jit, lambda function: shard_weight(function, "model")])
def test_arguments_and_closures_may_be_tracers(transform):
    results = []

    def trace_inside(w, x):
        results.append(format_traced(lambda w, y: apply_dense(w * x.std(), y), w, x))
        return w

    jax.eval_shape(transform(trace_inside), SQUARE, X)
    assert results == ["oi"]


def test_kronecker_product_warns_for_both_factors():
    with pytest.warns(UserWarning, match="`0` .* `mul`\n  `1` .* `mul`"):
        sal.trace_layouts(lambda p, x: x @ jnp.kron(*p), [make_array(2, 2), make_array(3, 3)], X)


def test_matrix_in_flat_vector_warns():
    with pytest.warns(UserWarning, match="`params` .* both inputs and outputs"):
        sal.trace_layouts(lambda w, x: apply_dense(w[:36].reshape(6, 6), x), make_array(42), X)


def test_non_array_leaves_are_static():
    params = {
        "activation": jnp.tanh,
        "count": make_tokens(),
        "gain": 2.0,
        "unused": make_array(6),
        "w": SQUARE,
    }

    def apply_fn(p, x, mode, depth):
        return mode, p["activation"](p["gain"] * apply_layers([p["w"]] * depth, x))

    with warnings.catch_warnings(action="error"):
        layouts = sal.trace_layouts(apply_fn, params, np.ones((5, 6)), "train", 2)
    assert list(layouts) == ["gain", "unused", "w"]
    assert format_inferred(params, layouts) == "- -  o oi"  # a scalar has no axes


def test_traced_layouts_inside_optax_wrappers():
    params = {"frozen.weight": SQUARE, "trained.weight": make_array(7, 6)}
    layouts = sal.trace_layouts(lambda p, x: apply_layers(p.values(), x), params, X)
    protection = optax.inject_hyperparams(sal.protect)(dimension_numbers=layouts)
    tx = optax.masked(protection, {"frozen.weight": False, "trained.weight": True})
    usage = optax.tree.get(jax.eval_shape(tx.init, params), "input_diagonal")
    assert usage["trained.weight"].shape == (1, 6)


def test_invalid_argument_raises():
    with pytest.raises(TypeError, match="`apply_fn` must be a function, got dict"):
        sal.trace_layouts({"w": SQUARE}, apply_dense, X)
    with pytest.raises(ValueError, match="no floating-point weight in `params`"):
        sal.trace_layouts(apply_dense, make_tokens(6, 6), X)
