"""The state of `protect_outputs`, as users' checkpoints store it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sal_optax._core.chain_order import ChainOrderState
from sal_optax._core.numerics import safe_divide
from sal_optax._core.sharding import shard_large_arrays
from sal_optax._core.states import Metrics
from sal_optax._core.stored import StoredState
from sal_optax._core.trees import get_parameter_names, mask_leaves
from sal_optax._core.versions import FORMAT_VERSION, check_version
from sal_optax.curvature.kronecker import Curvature, make_zero_curvature
from sal_optax.outputs.batches import MIN_ROW_COUNT
from sal_optax.outputs.buffer import Buffer, Rows, make_empty_buffer
from sal_optax.outputs.migration import migrate_state
from sal_optax.outputs.model import Model


class Statistics(NamedTuple):
    """Running measurements since the anchor was set. All but `age` are float32."""

    age: jax.Array  # in steps
    measured_ema: jax.Array  # (terms,) the held-out divergence
    predicted_ema: jax.Array  # the quadratic model's divergence in nats, at the same steps
    predicted: jax.Array  # its latest value
    budget_integral: jax.Array  # the log of the factor on `strength` that the budget has built up
    clipped_fraction: jax.Array  # of the entries, at the latest step

    @property
    def divergence(self) -> jax.Array:
        """The held-out divergence. The noise-free prediction corrects the lag of its average."""
        growth = safe_divide(self.predicted, self.predicted_ema, default=1.0)
        return jnp.maximum(jnp.sum(self.measured_ema, axis=-1), 0) * growth


class ProtectOutputsState(NamedTuple):
    """The state of :func:`protect_outputs`. It contains the reference inputs."""

    format_version: jax.Array
    step_count: jax.Array
    reference_count: jax.Array
    anchor: Any  # like the protected parameters
    curvature: dict[str, Curvature]  # by parameter name
    axis_sides: dict[str, jax.Array]  # for each axis: 0 for layers, 1 for left, 2 for right
    gradient_norms: jax.Array  # (parameters,) running means, sorted by name
    nats_per_unit: jax.Array  # (terms,) converts a mean divergence to nats per batch
    replay: Buffer
    held_out: Buffer
    statistics: Statistics
    chain_order: ChainOrderState

    def get_anchors(self) -> dict[str, jax.Array]:
        names = get_parameter_names(self.anchor)
        return dict(zip(names, jax.tree.leaves(self.anchor), strict=True))

    def with_sharded_arrays(self) -> ProtectOutputsState:
        """Shards the large factors and rows. The anchor keeps the sharding of the parameters."""
        return shard_large_arrays(self._replace(anchor=None))._replace(anchor=self.anchor)

    def without_examples(self) -> ProtectOutputsState:
        """Implements :func:`forget_examples`."""
        return self._replace(replay=self.replay.clear(), held_out=self.held_out.clear())

    def migrate_from(self, stored: StoredState) -> ProtectOutputsState:
        """Implements :func:`carry_over`."""
        return migrate_state(self, stored)

    def get_metrics(self) -> Metrics:
        """Implements :func:`report`."""
        statistics, vmap_shape = self.statistics, jnp.shape(self.reference_count)
        byte_count = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))
        overall = {
            "divergence": statistics.divergence,
            "references": self.reference_count,
            "stored": self.replay.row_count + self.held_out.row_count,
            "clipped_fraction": statistics.clipped_fraction,
            "state_bytes": jnp.full(vmap_shape, byte_count / math.prod(vmap_shape), jnp.float32),
        }
        return Metrics("protect_outputs", overall, {})


def get_held_out_count(row_count: int) -> int:
    return row_count // MIN_ROW_COUNT


def make_empty_state(model: Model, params: Any, abstract_rows: Rows) -> ProtectOutputsState:
    """Returns a state without a reference, which passes gradients through."""
    capacity = sum(model.config.reference.row_counts)
    held_out_count = get_held_out_count(capacity)
    protected = mask_leaves(params, [name in model.factorizations for name in model.names])

    def make_scalar(dtype: Any = jnp.float32) -> jax.Array:
        return jnp.zeros((), dtype)

    statistics = Statistics(
        make_scalar(jnp.int32), *(make_scalar() for _ in Statistics._fields[1:])
    )
    state = ProtectOutputsState(
        format_version=jnp.array(FORMAT_VERSION, jnp.int32),
        step_count=make_scalar(jnp.int32),
        reference_count=make_scalar(jnp.int32),
        anchor=jax.tree.map(jnp.copy, protected),
        curvature={name: make_zero_curvature(x) for name, x in model.factorizations.items()},
        axis_sides={name: jnp.array(x.axis_sides) for name, x in model.factorizations.items()},
        gradient_norms=jnp.zeros(len(model.factorizations), jnp.float32),
        nats_per_unit=jnp.zeros(len(model.terms), jnp.float32),
        replay=make_empty_buffer(abstract_rows, capacity - held_out_count),
        held_out=make_empty_buffer(abstract_rows, held_out_count),
        statistics=statistics._replace(measured_ema=jnp.zeros(len(model.terms), jnp.float32)),
        chain_order=ChainOrderState.unknown(),
    )
    return state.with_sharded_arrays()


def make_placeholder_state(placeholder: Any) -> ProtectOutputsState:
    """Returns the state for `optax.tree.map_params`, where each 0 stands for a whole subtree."""
    return ProtectOutputsState._make([0] * len(ProtectOutputsState._fields))._replace(
        anchor=placeholder
    )


def check_state_matches(model: Model, state: ProtectOutputsState) -> None:
    """Raises for a state of another model, which msgpack restores without any check."""
    check_version("protect_outputs", state)
    advice = "To move a state to another model or `mask`, use sal.carry_over(tx, params, old)."
    if jnp.ndim(state.reference_count):
        raise ValueError(
            "This state of protect_outputs() is stacked by pmap or vmap. Make this call inside the "
            "same transformation."
        )
    if names := sorted(set(get_parameter_names(state.anchor)) ^ model.factorizations.keys()):
        raise ValueError(
            f"`params` and the state of protect_outputs() disagree on whether `{names[0]}` is "
            f"protected. {advice}"
        )
    for name, anchor in state.get_anchors().items():
        if anchor.shape != (shape := model.factorizations[name].shape):
            raise ValueError(
                f"`{name}` has shape {shape}, but {anchor.shape} in the state of "
                f"protect_outputs(). {advice}"
            )
