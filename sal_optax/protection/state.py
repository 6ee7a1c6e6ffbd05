"""The state of `protect`, as checkpoints store it."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.chain_order import CHAIN_ORDER_LABELS, ChainOrderState
from sal_optax._core.checks import is_traced
from sal_optax._core.sharding import shard_large_arrays
from sal_optax._core.states import Metrics
from sal_optax._core.versions import check_version
from sal_optax.detection.interface import Detector, DetectorState, init_detector_state
from sal_optax.protection.anchors import AnchorPolicy
from sal_optax.protection.consolidated import (
    BATCH_AXIS,
    INPUT_AXIS,
    ConsolidatedState,
    infer_groups,
    init_consolidated_state,
)
from sal_optax.protection.groups import ParameterGroups
from sal_optax.protection.history import SNAPSHOT_COUNT, PackedHistory, init_history
from sal_optax.protection.legacy_formats import LEGACY_FORMATS
from sal_optax.protection.projection import ProjectionCache, init_cache
from sal_optax.protection.sketch import TaskStatistics, init_task_statistics

FORMAT_VERSION = 3


class Phase(enum.IntEnum):
    """What the next update does."""

    TRAIN = 0
    CONSOLIDATE = 1  # Consolidates the current task, then trains.
    CALIBRATE = 2  # Samples the gradient at every step.
    END_CALIBRATION = 3  # Consolidates, and ignores the gradient.


class BoundaryStatus(enum.IntEnum):
    """Status of the most recent task boundary. Reports print these names."""

    FIRST = 0  # There has been no boundary.
    PROVISIONAL = 1
    CONFIRMED = 2
    WITHDRAWN = 3


class Counters(NamedTuple):
    """Event counts and the latest metrics."""

    steps_seen: jax.Array  # The argument of a `strength` schedule.
    consolidation_count: jax.Array
    detection_count: jax.Array
    withdrawal_count: jax.Array
    release_count: jax.Array
    boundary_status: jax.Array
    detector_metrics: jax.Array  # Convergence, surprise and novelty.
    effects: jax.Array  # See `measure_effects`.


class Accumulators(NamedTuple):
    """Statistics of the data since the last consolidation."""

    params_ema: Any  # It becomes the next anchor. None if `AnchorPolicy` omits it.
    task: TaskStatistics
    candidate_task: TaskStatistics  # Since a provisional boundary; 0 steps without one.
    last_gradient_norm: jax.Array
    chain_order: ChainOrderState


class ProtectState(NamedTuple):
    """State of :func:`protect`. See :func:`report` and :func:`carry_over`."""

    format_version: jax.Array
    phase: jax.Array
    counters: Counters
    consolidated: ConsolidatedState
    accumulators: Accumulators
    detector: DetectorState
    cache: ProjectionCache
    history: PackedHistory

    newest_format = FORMAT_VERSION  # pyright: ignore[reportGeneralTypeIssues]
    legacy_formats = LEGACY_FORMATS  # pyright: ignore[reportGeneralTypeIssues]

    def with_boundary(self) -> ProtectState:
        """Returns the state with a task boundary marked; see :func:`consolidate`."""
        return set_phase(self, Phase.CONSOLIDATE)

    def get_metrics(self) -> Metrics:
        """Returns this state's part of :func:`report`."""
        batch_shape, counters = jnp.shape(self.phase), self.counters  # From `vmap` or `pmap`.
        groups = infer_groups(self.consolidated, len(batch_shape))
        group_capacities = [projection.capacity for projection in self.cache.projections]
        capacities = groups.split(group_capacities, axis=len(batch_shape))
        sizes = groups.layer_sizes
        fractions = np.broadcast_to(sizes / sizes.sum(), (*batch_shape, len(sizes)))
        parameter_bytes = _count_parameter_bytes(groups, self)
        total_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

        def get_axis_columns(name: str) -> Mapping[str, str]:
            if is_traced(roles := self.consolidated.axis_roles[name]):
                return {}
            roles = np.asarray(roles)[(0,) * len(batch_shape)]
            masks = {"input axes": roles == INPUT_AXIS, "stack axes": roles == BATCH_AXIS}
            return {key: ",".join(map(str, np.flatnonzero(x))) or "-" for key, x in masks.items()}

        model_metrics = {
            "regime": counters.boundary_status,
            "order": self.accumulators.chain_order.after_optimizer.astype(jnp.int32),
            "consolidations": counters.consolidation_count,
            "detections": counters.detection_count,
            "withdrawals": counters.withdrawal_count,
            "releases": counters.release_count,
            "drift": counters.effects[..., 0],
            "removed_fraction": counters.effects[..., 1],
            "penalty_ratio": counters.effects[..., 2],
            "regime_steps": self.accumulators.task.step_count,
            "convergence": counters.detector_metrics[..., 0],
            "surprise": counters.detector_metrics[..., 1],
            "novelty": counters.detector_metrics[..., 2],
            "capacity": jnp.sum(jnp.concatenate(group_capacities, axis=-1) * fractions, axis=-1),
            "state_bytes": jnp.full(batch_shape, total_bytes / np.prod(batch_shape), jnp.float32),
        }
        parameter_metrics = {
            name: {
                "rank": jnp.full(batch_shape, groups.get_rank(name), jnp.int32),
                "state_bytes": jnp.full(batch_shape, parameter_bytes[name], jnp.float32),
                "capacity": jnp.mean(capacities[name], axis=-1),
            }
            for name in groups.names
        }
        labels = {
            "regime": tuple(status.name.lower() for status in BoundaryStatus),
            "order": CHAIN_ORDER_LABELS,
        }
        return Metrics("protect", model_metrics, parameter_metrics, get_axis_columns, labels)


def set_phase(state: ProtectState, phase: Phase | jax.Array) -> ProtectState:
    """Replaces `phase`, and keeps its variable wrapper and its sharding."""
    check_version("protect", state)
    value = int(phase) if isinstance(phase, Phase) else phase
    return state._replace(phase=jax.tree.map(lambda old: old * 0 + value, state.phase))


def init_state(
    groups: ParameterGroups,
    detector: Detector | None,
    params: Any,
    all_names: Sequence[str],
    policy: AnchorPolicy,
) -> ProtectState:
    """Returns the initial state, in which P = 0 and updates pass through."""
    counts = (jnp.zeros((), jnp.int32) for _ in Counters._fields[:-2])
    state = ProtectState(
        format_version=jnp.array(FORMAT_VERSION, jnp.int32),
        phase=jnp.array(Phase.TRAIN, jnp.int32),
        counters=Counters(*counts, *(jnp.zeros(3, jnp.float32) for _ in range(2))),
        consolidated=init_consolidated_state(groups, all_names),
        accumulators=Accumulators(
            params_ema=None,
            task=init_task_statistics(groups),
            candidate_task=init_task_statistics(groups),
            last_gradient_norm=jnp.zeros((), jnp.float32),
            chain_order=ChainOrderState.unknown(),
        ),
        detector=init_detector_state(detector, groups.layer_count),
        cache=init_cache(groups),
        history=init_history(groups, detector is not None),
    )
    params_ema = policy.make_copy(params) if policy.needs_ema(params) else None
    return replace_parameter_copies(shard_large_arrays(state), policy.make_copy(params), params_ema)


def make_placeholder_state(placeholder: Any) -> ProtectState:
    """Returns the state for `optax.tree.map_params`, in which each 0 matches any subtree."""
    zero: Any = 0
    return ProtectState(
        format_version=zero,
        phase=zero,
        counters=Counters(*[zero] * len(Counters._fields)),
        consolidated=ConsolidatedState(placeholder, zero, zero, zero, zero),
        accumulators=Accumulators(
            placeholder,
            TaskStatistics(zero, zero, zero),
            TaskStatistics(zero, zero, zero),
            zero,
            ChainOrderState(zero, zero, zero, zero),
        ),
        detector=DetectorState(zero, zero),
        cache=ProjectionCache(zero, zero, zero),
        history=PackedHistory(zero, zero),
    )


def replace_parameter_copies(state: ProtectState, anchor: Any, params_ema: Any) -> ProtectState:
    """Replaces the two fields that are shaped and sharded like the parameters."""
    return state._replace(
        consolidated=state.consolidated._replace(anchor=anchor),
        accumulators=state.accumulators._replace(params_ema=params_ema),
    )


def _count_parameter_bytes(groups: ParameterGroups, state: ProtectState) -> dict[str, float]:
    """Counts a parameter's copies, float32 factors and diagonals, and cached projection."""
    copy_count = 1 if state.accumulators.params_ema is None else 2
    factor_count = 3 if state.history.scalars is None else 3 + SNAPSHOT_COUNT
    anchor, offsets = groups.key_by_name(state.consolidated.anchor), groups.get_offsets()

    def count_row_bytes(name: str, output_size: int) -> int:
        basis = state.cache.projections[offsets[name][0]].basis
        rank, itemsize = (0, 0) if basis is None else (basis.shape[-1], basis.dtype.itemsize)
        factor_bytes = 4 * factor_count * (rank + 1) + 2 * itemsize * rank + 4
        return copy_count * anchor[name].dtype.itemsize * output_size + factor_bytes

    return {
        name: float(view.layer_count * view.input_size * count_row_bytes(name, view.output_size))
        for name, view in groups.view_by_name.items()
    }
