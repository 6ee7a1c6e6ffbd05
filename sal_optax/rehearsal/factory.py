"""Builds the Optax transformation of a replay method: validation, state layout and sharding."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.chain_order import ChainOrderState
from sal_optax._core.checks import check_number, check_size, is_traced, require_argument
from sal_optax._core.numerics import (
    apply_in_float32,
    cast_hyperparameter,
    cast_to_float32,
    compute_tree_norm,
)
from sal_optax._core.sharding import (
    add_varying_axes,
    call_with_output_sharding,
    get_varying_axes,
    replicate_arrays,
)
from sal_optax._core.transformations import make_transformation
from sal_optax._core.trees import (
    check_real_floating,
    check_same_shapes,
    get_fast_params,
    is_floating,
    is_placeholder,
    mask_leaves,
    materialize_shapes,
    unbox_tree,
    unflatten_like,
)
from sal_optax._core.versions import check_version
from sal_optax._core.xla_workarounds import apply_if, prevent_fusion
from sal_optax.rehearsal import shift
from sal_optax.rehearsal.batches import BatchSpec, Columns, convert_to_columns, format_array_types
from sal_optax.rehearsal.clipping import clip_gradients, update_mean_norm
from sal_optax.rehearsal.loss import LossFn
from sal_optax.rehearsal.loss_scale import update_loss_scale
from sal_optax.rehearsal.model import ReplayModel
from sal_optax.rehearsal.replicas import (
    average_over_replicas,
    choose_varying_axes,
    find_replica_axes,
)
from sal_optax.rehearsal.segments import Segments, init_segments
from sal_optax.rehearsal.state import FORMAT_VERSION, RehearseState
from sal_optax.rehearsal.step import ReplayMethod, run_replay_step


@dataclasses.dataclass(frozen=True)
class _StaticConfig:
    """The compile-time arguments of a step. Hashable, for `jax.jit`."""

    method: ReplayMethod
    loss_fn: LossFn = dataclasses.field(hash=False)
    batch_spec: BatchSpec
    capacity: int
    replay_batch_size: float  # before it is rounded up to a size that `loss_fn` accepts

    def make_model(
        self, params: Any, kwargs: Mapping[str, Any], varying_axes: frozenset[Hashable]
    ) -> ReplayModel:
        return ReplayModel(
            *(self.method.name, self.loss_fn, self.batch_spec, self.replay_batch_size),
            *(params, kwargs),
            requires_outputs=self.method.stores_targets,
            varying_axes=varying_axes,
        )

    def make_abstract_state(self, model: ReplayModel) -> RehearseState:
        """Examples and targets are sharded like a batch; the other fields are replicated."""
        row_sharding = self.batch_spec.row_sharding
        replicated = row_sharding and jax.NamedSharding(row_sharding.mesh, jax.P())

        def make_spec(dtype: Any, *shape: int, sharding: Any = replicated) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        outputs = {
            name: make_spec(x.dtype, *x.shape, sharding=None)
            for name, x in model.make_abstract_outputs(1).items()
        }
        one_target = jax.eval_shape(functools.partial(self.method.make_targets, model), outputs)
        examples, targets = jax.tree.map(
            lambda x: make_spec(x.dtype, self.capacity, *x.shape[1:], sharding=row_sharding),
            (self.batch_spec.make_abstract_columns(self.capacity), one_target),
        )
        (statistics, segments), chain_order = jax.tree.map(
            lambda x: make_spec(x.dtype, *x.shape),
            (
                jax.eval_shape(
                    lambda: _init_statistics(model) if self.method.detects_shift else ({}, None)
                ),
                jax.eval_shape(ChainOrderState.unknown),
            ),
        )
        counters = (
            "step_count",
            "seen_count",
            "admitted_count",
            "pinned_seen_count",
            "rejected_count",
        )
        scores = ("forgetting", "replay_scale", "concavity", "loss_scale", "gradient_norm")
        slot_masks = ("is_occupied", "has_targets", "is_pinned")
        return self.method.state_type(
            **dict.fromkeys(("format_version", "read_index", *counters), make_spec(jnp.int32)),
            **dict.fromkeys(slot_masks, make_spec(bool, self.capacity)),
            **{name: make_spec(jnp.float32) for name in scores},
            target_losses=make_spec(jnp.float32, self.capacity),
            chain_order=chain_order,
            examples=examples,
            targets=targets,
            insertion_steps=make_spec(jnp.int32, self.capacity),
            input_statistics=statistics,
            segments=segments,
        )


class _StepInputs(NamedTuple):
    """The run-time arguments of a step, other than the state."""

    grads: list[Any]
    params: Any
    batch: Columns
    kwargs: dict[str, Any]
    hyperparams: dict[str, jax.Array]
    seed: int
    loss_scale: ArrayLike | None


def _init_statistics(model: ReplayModel) -> tuple[shift.InputStatistics, Segments]:
    columns = model.batch_spec.make_abstract_columns(1)
    batch = {name: jnp.zeros(x.shape, x.dtype) for name, x in columns.items()}
    features = shift.extract_features(batch, model.input_names)
    return shift.init_statistics(features), init_segments(features)


def make_replay_transformation(
    method: ReplayMethod,
    loss_fn: LossFn,
    example_batch: Any,
    *,
    capacity: int,
    share: float,
    example_kwargs: Mapping[str, Any] | None,
    seed: int,
    axis_name: Hashable | None,
    **hyperparams: ArrayLike | optax.Schedule,
) -> optax.GradientTransformationExtraArgs:
    """Takes the arguments of `rehearse`. `hyperparams` may be tracers or schedules."""
    caller, example_kwargs = method.name, dict(example_kwargs or {})
    if not callable(loss_fn):
        raise TypeError(
            f"{caller}(): `loss_fn` must be a function, got {loss_fn!r:.60}. "
            "With optax.inject_hyperparams, bind it first with functools.partial."
        )
    if "batch" in example_kwargs:
        raise ValueError(f"{caller}(): `batch` cannot be a key of `example_kwargs`.")
    check_size("capacity", capacity)
    if not isinstance(seed, jax.Array):
        check_size("seed", seed, 0)
    if isinstance(share, jax.Array):
        raise TypeError(
            "`share` determines a shape, so it must be a Python number. "
            "With optax.inject_hyperparams, pass static_args=('share',)."
        )
    check_number("share", share, 0, exclusive=True)
    for name, value in hyperparams.items():
        if not callable(value):
            check_number(name, value, 0)
    batch_spec = BatchSpec.from_batch(caller, example_batch)
    shard_count = batch_spec.shard_count
    if capacity % shard_count:
        raise ValueError(
            f"`capacity` must be a multiple of the {shard_count} shards of `example_batch`, "
            f"got {capacity}."
        )
    replay_batch_size = float(min(share * batch_spec.batch_size, capacity))
    config = _StaticConfig(method, loss_fn, batch_spec, capacity, replay_batch_size)

    def init_fn(params: optax.Params) -> Any:
        if is_placeholder(params):
            placeholder: Any = method.state_type._make(0 for _ in RehearseState._fields)
            chain_order = ChainOrderState._make(0 for _ in ChainOrderState._fields)
            return placeholder._replace(chain_order=chain_order)
        params = get_fast_params(params)
        is_trained = [is_floating(leaf, allow_complex=True) for leaf in jax.tree.leaves(params)]
        check_real_floating(caller, mask_leaves(params, is_trained))
        model = config.make_model(
            params, example_kwargs, get_varying_axes((params, example_kwargs))
        )
        if method.uses_per_example_loss:
            model.check_per_example_loss()
        state = materialize_shapes(config.make_abstract_state(model))
        state = state._replace(format_version=state.format_version + FORMAT_VERSION)
        return _constrain_state_sharding(batch_spec, state)

    def update_fn(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        params = get_fast_params(require_argument(caller, "params", params))
        batch = require_argument(caller, "batch", extra_args.get("batch"))
        kwargs = {
            name: require_argument(caller, name, extra_args.get(name)) for name in example_kwargs
        }
        check_version(caller, state)
        check_same_shapes(caller, "updates", updates, params)
        template = batch_spec.make_abstract_columns(capacity)
        columns = convert_to_columns(caller, "batch", batch, template)
        unboxed = unbox_tree(state)
        values = {
            name: cast_hyperparameter(value(unboxed.step_count) if callable(value) else value)
            for name, value in hyperparams.items()
        }
        # If `loss_fn` takes `loss_scale` itself, its gradient already carries that scale.
        scale = None if "loss_scale" in kwargs else extra_args.get("loss_scale")
        if scale is not None:
            check_number("loss_scale", scale, 1)
        inputs = _StepInputs(jax.tree.leaves(updates), params, columns, kwargs, values, seed, scale)
        replica_axes = find_replica_axes(caller, axis_name, updates, (columns, kwargs))
        # Outside `jit`, the step's `while_loop` would be recompiled on every call.
        is_staged = any(map(is_traced, jax.tree.leaves((unboxed, inputs))))
        run_update = _run_update if is_staged else _run_jitted_update
        grads, new_state = run_update(config, replica_axes, unboxed, inputs)
        return unflatten_like(updates, grads), unflatten_like(state, jax.tree.leaves(new_state))

    return make_transformation(init_fn, update_fn)


def _run_update(
    config: _StaticConfig,
    replica_axes: tuple[Hashable, ...],
    state: RehearseState,
    inputs: _StepInputs,
) -> tuple[list[Any], RehearseState]:
    state = jax.tree.map(jnp.asarray, state)
    state_axes, params_axes = choose_varying_axes(
        replica_axes,
        (inputs.batch, inputs.kwargs),
        (state, inputs.hyperparams, inputs.seed),
        inputs.grads,
    )
    state, batch = add_varying_axes((state, inputs.batch), state_axes)
    model = config.make_model(
        add_varying_axes(inputs.params, params_axes), inputs.kwargs, state_axes
    )
    _check_state_shapes(config.method.name, state, config.make_abstract_state(model))
    weights = jax.tree.leaves(model.params)
    indices = [index for index, weight in enumerate(weights) if is_floating(weight)]
    grads = [inputs.grads[index] for index in indices]
    norm = compute_tree_norm(grads)
    is_finite = prevent_fusion(jnp.isfinite(norm))

    def reduce_gradients(leaves: list[Any]) -> list[jax.Array]:
        leaves = [leaves[index] for index in indices]
        return average_over_replicas(leaves, replica_axes, state_axes, model.loss_type)

    def compute_reference(scale: jax.Array) -> list[jax.Array]:
        return reduce_gradients(model.compute_batch_gradient(batch, scale))

    loss_scale = state.loss_scale
    if inputs.loss_scale is not None:
        loss_scale = jnp.where(is_finite, cast_to_float32(inputs.loss_scale), loss_scale)
    elif model.accepts_batch(batch):
        loss_scale = update_loss_scale(
            loss_scale, state.step_count, is_finite, grads, compute_reference
        )

    old_order = state.chain_order
    should_vote = is_finite & ~old_order.is_final
    order = _update_chain_order(
        should_vote, _observe_params, old_order, [weights[i] for i in indices]
    )
    has_moved = (state.step_count > 0) & jnp.any(order.last_params != old_order.last_params)
    replay_grads, state = run_replay_step(
        config.method,
        model,
        state._replace(chain_order=order, loss_scale=loss_scale),
        batch,
        jax.random.key(inputs.seed),
        is_finite,
        has_moved | (order.vote_count > 0),
        inputs.hyperparams,
    )

    # A stored example must not make the gradient of a finite training batch non-finite.
    for index in indices:
        replay_grads[index] = jnp.where(jnp.isfinite(replay_grads[index]), replay_grads[index], 0)
    pairs = zip(grads, reduce_gradients(replay_grads), strict=True)
    grads = [apply_in_float32(grad, jnp.add, replay_grad) for grad, replay_grad in pairs]
    if config.method.clips_gradient:
        scale = jnp.maximum(state.loss_scale, 1)
        mean_norm = update_mean_norm(state.gradient_norm, norm / scale, state.step_count)
        state = state._replace(gradient_norm=mean_norm)
        grads = clip_gradients(grads, norm, scale * mean_norm)
    order = _update_chain_order(should_vote, ChainOrderState.replace_updates, order, grads)
    leaves = dict(enumerate(inputs.grads)) | dict(zip(indices, grads, strict=True))
    state = _constrain_state_sharding(config.batch_spec, state._replace(chain_order=order))
    return list(leaves.values()), state


_run_jitted_update = jax.jit(_run_update, static_argnums=(0, 1))


def _observe_params(order: ChainOrderState, params: list[jax.Array]) -> ChainOrderState:
    return order.observe(params, params)  # the outgoing gradient is filled in after the step


def _update_chain_order(
    condition: jax.Array,
    update_fn: Callable[..., ChainOrderState],
    order: ChainOrderState,
    tree: Any,
) -> ChainOrderState:
    def update_if(condition: jax.Array, *operands: Any) -> ChainOrderState:
        return apply_if(condition, update_fn, *operands)

    leaves = jax.lax.stop_gradient(list(map(jnp.asarray, jax.tree.leaves(tree))))
    return call_with_output_sharding(order, update_if, condition, order, leaves)


def _constrain_state_sharding(batch_spec: BatchSpec, state: RehearseState) -> RehearseState:
    """Under `jit`, keeps the compiler from choosing other shardings than `init` does."""
    if not is_traced(state.step_count):
        return state
    if batch_spec.row_sharding is None:
        return replicate_arrays(state)
    buffers = state.examples, state.targets
    if batch_spec.row_sharding.mesh.explicit_axes:
        buffers = jax.sharding.reshard(buffers, batch_spec.row_sharding)
    examples, targets = batch_spec.constrain_sharding(buffers)
    state = replicate_arrays(state._replace(examples={}, targets={}))
    return state._replace(examples=examples, targets=targets)


def _check_state_shapes(caller: str, state: RehearseState, template: RehearseState) -> None:
    actual, expected = (
        format_array_types(x.examples | x.targets | x.input_statistics) for x in (state, template)
    )
    for name in sorted(actual | expected):
        if actual.get(name) != expected.get(name):
            raise ValueError(
                f"The state of {caller}() contains {actual.get(name)} for `{name}`, but its "
                f"arguments and `loss_fn` require {expected.get(name)}. After changing either, "
                "use sal.carry_over."
            )
