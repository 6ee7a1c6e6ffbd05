"""The catalog of transformations, and the short training run that the ecosystem tests share.

A new transformation is one entry in `ENTRIES`. Checks that need only tracing run once per entry.
Checks that compile run once per family, on all its members together.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal
from sal_optax import baselines
from sal_optax._core.states import Consolidating, find_states

BATCH = np.linspace([-1, 0.5], [1, 2], 4, dtype="f4")
SHIFTED_BATCH = BATCH + 2
STEP_COUNT, BOUNDARY_INDEX = 12, 6
SHAPES = {"hidden": {"bias": (6,), "kernel": (6, 6)}, "out": {"bias": (2,), "kernel": (6, 2)}}


def model_fn(params, batch):
    """A model of any parameter tree. It ignores the leaves whose path contains "frozen"."""
    leaves = [x for path, x in jax.tree.leaves_with_path(params) if "frozen" not in str(path)]
    total = sum(jnp.sum(jnp.asarray(leaf, jnp.float32)) for leaf in leaves)
    return batch * jnp.tanh(total / 30)


def unsaturated_model_fn(params, batch):
    """`model_fn`, scaled for trees larger than `SHAPES`, on which it would saturate."""
    sizes = [x.size for path, x in jax.tree.leaves_with_path(params) if "frozen" not in str(path)]
    scale = (56 / max(sum(sizes), 56)) ** 0.5
    return model_fn(jax.tree.map(lambda x: scale * jnp.asarray(x, jnp.float32), params), batch)


def loss_fn(params, batch):
    """The loss is small, so that its gradient barely moves the minimum of another loss."""
    outputs = model_fn(params, batch)
    return jnp.mean(jnp.square(outputs - 1)) / 20, outputs


@dataclasses.dataclass(frozen=True)
class Entry:
    """A transformation and its expected properties.

    Attributes:
        family: The group with which it is compiled.
        factory: Builds it without arguments. Bind functions and data with `functools.partial`.
        static_args: The numeric arguments that `optax.inject_hyperparams` must not trace.
        required_argument: The first extra argument that `update` requires.
        buffer_count: The number of parameter-shaped buffers, or None if the shapes determine it.
        changes_updates: Whether it changes the updates within `STEP_COUNT` steps.
        checks_shapes: Whether its state records the parameter shapes.
        accepts_schedule: Whether `strength` can be a schedule, if it has that argument.
        needs_values: Whether `init` uses parameter values, so that shapes are not a substitute.
        detection_metric: A report key that becomes positive when it detects a distribution shift.
        edge_settings: Valid settings that round to or past a bound in bf16 or fp16.
        checkpoint_file: The released checkpoint that contains its state.
    """

    family: str
    factory: Callable
    _: dataclasses.KW_ONLY
    static_args: tuple[str, ...] = ()
    required_argument: str | None = None
    buffer_count: int | None = 0
    changes_updates: bool = True
    checks_shapes: bool = True
    accepts_schedule: bool = True
    needs_values: bool = False
    detection_metric: str | None = None
    edge_settings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    checkpoint_file: str | None = None

    @property
    def has_strength(self):
        return "strength" in inspect.signature(self.factory).parameters


def make_released_entry(family, factory, settings=None, **properties):
    """Returns the entry of a transformation that `format_1.msgpack` contains."""
    factory = functools.partial(factory, **settings or {})
    return Entry(family, factory, checkpoint_file="format_1.msgpack", **properties)


def make_replay_entry(factory, settings=None, **properties):
    """Returns the entry of a transformation with a replay buffer."""
    factory = functools.partial(factory, loss_fn, BATCH, capacity=8, share=0.5, **settings or {})
    static_args = {"capacity", "share", "classes", "detect"} & set(
        inspect.signature(factory).parameters
    )
    defaults = {"checkpoint_file": "reservoirs_1.msgpack", "static_args": tuple(static_args)}
    return Entry(
        "rehearsal",
        factory,
        required_argument="batch",
        checks_shapes=False,
        **defaults | properties,
    )


# A transformation has several entries if a setting changes the structure of its state.
ENTRIES = {
    "protect": make_released_entry(
        "protection",
        sal.protect,
        {"rank": 4},
        static_args=("rank", "detect"),
        buffer_count=None,
        detection_metric="protect/detections",
    ),
    "protect_outputs": Entry(
        "outputs",
        functools.partial(
            sal.protect_outputs,
            unsaturated_model_fn,
            [BATCH, SHIFTED_BATCH],
            divergence="squared_error",
            rank=4,
        ),
        static_args=("rank",),
        buffer_count=None,
        needs_values=True,
    ),
    "rehearse_detect": make_replay_entry(
        sal.rehearse, detection_metric="rehearse/need", checkpoint_file=None
    ),
    "rehearse": make_replay_entry(sal.rehearse, {"detect": False}),
    "replay": make_replay_entry(baselines.replay),
    "der": make_replay_entry(baselines.der),
    "stability_score": make_released_entry(
        "stages",
        sal.stability_score,
        changes_updates=False,
        edge_settings={"protected_threshold": 0.5001, "volatile_threshold": 0.5},
    ),
    "soft_protect": make_released_entry(
        "stages", sal.soft_protect, edge_settings={"threshold": 0.1}
    ),
    "soft_protect_analyzer": make_released_entry(
        "stages", sal.soft_protect, {"score": "analyzer", "exact": True}, buffer_count=2
    ),
    "continuity_tax": make_released_entry("stages", sal.continuity_tax),
    "strain_bonus": make_released_entry(
        "stages",
        sal.strain_bonus,
        {"signal": "hidden", "hidden_size": 3},
        static_args=("hidden_size",),
        required_argument="h",
        checks_shapes=False,
    ),
    "protective_strain": make_released_entry("stages", sal.protective_strain),
    "s_controlled_lr": make_released_entry(
        "stages",
        sal.s_controlled_lr,
        {"window": 2},
        edge_settings={"min_rate": 1e-9, "crash_threshold": -9.9999},
    ),
    "s_controlled_lr_published": make_released_entry(
        "stages",
        sal.s_controlled_lr,
        {"rule": "published"},
        changes_updates=False,
        checks_shapes=False,
    ),
    "l2_anchor": make_released_entry(
        "baselines", baselines.l2_anchor, buffer_count=1, accepts_schedule=False
    ),
    "online_ewc": make_released_entry(
        "baselines", baselines.online_ewc, {"strength": 1.0}, buffer_count=3, accepts_schedule=False
    ),
    "streaming_ewc": make_released_entry(
        "baselines",
        baselines.streaming_ewc,
        {"strength": 1.0},
        buffer_count=2,
        edge_settings={"anchor_decay": 0.9999, "fisher_decay": 0.9999},
    ),
    "synaptic_intelligence": make_released_entry(
        "baselines",
        baselines.synaptic_intelligence,
        buffer_count=5,
        accepts_schedule=False,
        edge_settings={"damping": 1e-9},
    ),
    "mas": make_released_entry(
        "baselines",
        baselines.mas,
        required_argument="sensitivity",
        buffer_count=2,
        accepts_schedule=False,
    ),
    "upgd": make_released_entry(
        "baselines",
        functools.partial(baselines.upgd, optax.identity()),
        buffer_count=1,
        edge_settings={"decay": 0.9999},
    ),
}
FAMILIES = list(dict.fromkeys(entry.family for entry in ENTRIES.values()))


def get_members(group):
    """Returns the entry names of `group`, which is a family, an entry name or "all"."""
    return [name for name, entry in ENTRIES.items() if group in (name, entry.family, "all")]


def make_transformation(name, **settings):
    return ENTRIES[name].factory(**settings)


def make_injected(name, **settings):
    """Returns the transformation with its numeric settings stored in the state."""
    entry = ENTRIES[name]
    return optax.inject_hyperparams(entry.factory, static_args=entry.static_args)(**settings)


@functools.cache
def make_jitted(name):
    """Returns the transformation with `init` and `update` compiled once for all tests."""
    return optax.GradientTransformationExtraArgs(*map(jax.jit, make_transformation(name)))


def average_transformations(members):
    """Gives each member the same gradients, and averages their outputs.

    In a chain, each penalty would enter the next member's statistics, and the run would diverge.
    """

    def init_fn(params):
        return tuple(member.init(params) for member in members)

    def update_fn(grads, state, params=None, **extra_args):
        results = [
            member.update(grads, member_state, params, **extra_args)
            for member, member_state in zip(members, state, strict=True)
        ]
        outputs, state = zip(*results, strict=True)
        chex.assert_trees_all_equal_shapes_and_dtypes(grads, *outputs)
        return jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *outputs), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def make_optimizer(group, make_member=make_transformation):
    """Chains the members of `group` with SGD, which adds no state."""
    members = [make_member(name) for name in get_members(group)]
    tx = average_transformations(members) if len(members) > 1 else members[0]
    return optax.chain(tx, optax.sgd(0.1))


def sample_like(tree, seed):
    rng = np.random.RandomState(seed)
    return jax.tree.map(lambda x: np.asarray(rng.normal(size=x.shape), x.dtype), tree)


def make_params(shapes=SHAPES):
    zeros = jax.tree.map(lambda s: np.zeros(s, "f4"), shapes, is_leaf=lambda s: type(s) is tuple)
    return sample_like(zeros, seed=1000)


def make_gradients(params):
    return [sample_like(params, seed) for seed in range(STEP_COUNT)]


def make_extra_args(grads, batch=BATCH):
    """Returns every extra argument that a transformation uses, and one that none uses."""
    extra_args = {"value": 0.5, "h": np.arange(3, dtype="f4"), "sensitivity": grads, "batch": batch}
    return extra_args | {"unused_argument": 1}


def get_types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), jax.eval_shape(lambda: tree))


def make_shape_structs(tree, dtype=None, sharding=None):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, dtype or x.dtype, sharding=sharding), tree
    )


def make_eager_step(tx):
    def step(params, state, grads, batch=BATCH):
        updates, state = tx.update(grads, state, params, **make_extra_args(grads, batch))
        return optax.apply_updates(params, updates), state

    return step


def make_step(tx):
    return jax.jit(make_eager_step(tx), donate_argnums=(0, 1))


def mark_boundary(state):
    """Calls `sal.consolidate` if any transformation in `state` accepts task boundaries."""
    return sal.consolidate(state) if find_states(state, Consolidating) else state


def run_steps(
    step,
    params,
    state,
    gradients,
    *,
    start_index=0,
    boundary_index=BOUNDARY_INDEX,
    shift_index=BOUNDARY_INDEX,
):
    """Runs one step per gradient. The batch shifts at `shift_index`."""
    for index, grads in enumerate(gradients, start_index):
        state = mark_boundary(state) if index == boundary_index else state
        params, state = step(params, state, grads, BATCH if index < shift_index else SHIFTED_BATCH)
        jax.block_until_ready(state)  # Queued steps can deadlock the collectives of CPU devices.
    return params, state


def make_reference_step(group):
    """Returns a step for `SHAPES` that reuses each member's compiled `update`."""
    return make_eager_step(make_optimizer(group, make_jitted))


def init_reference_state(group):
    return make_optimizer(group, make_jitted).init(make_params())


@functools.cache
def run_reference(group, step_count=STEP_COUNT, shift_index=BOUNDARY_INDEX):
    """Returns the parameters and the state that every other training setup must reproduce."""
    step, params = make_reference_step(group), make_params()
    gradients = make_gradients(params)[:step_count]
    state = init_reference_state(group)
    return jax.device_get(run_steps(step, params, state, gradients, shift_index=shift_index))


def assert_runs_close(actual, expected, atol=1e-4):
    """Compares the parameters and the reported metrics of two (params, state) pairs."""
    chex.assert_trees_all_close(
        *(jax.tree.leaves(jax.device_get(params)) for params, _ in (actual, expected)), atol=atol
    )
    reports = [jax.device_get(sal.report(state)) for _, state in (actual, expected)]
    for (key, value), expected_value in zip(reports[0].items(), reports[1].values(), strict=True):
        if not key.endswith("bytes"):
            np.testing.assert_allclose(value, expected_value, rtol=1e-3, atol=1e-3, err_msg=key)


@contextlib.contextmanager
def record_compilations():
    """Yields a list that receives the name of each program that XLA compiles."""
    names = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            names.append(metadata.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
