"""Earlier values of H, which make a detected boundary revocable and a given one permanent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from sal_optax._core.numerics import cast_to_float32
from sal_optax.detection.interface import MAX_REVOKED
from sal_optax.protection.cost import CostState
from sal_optax.protection.covariance import LowRankCovariance, add_covariances, estimate_covariances
from sal_optax.protection.groups import ParameterGroups
from sal_optax.protection.settings import Settings
from sal_optax.protection.sketch import TaskStatistics, init_sketch

SNAPSHOT_COUNT = MAX_REVOKED + 1


class Revision(NamedTuple):
    """How one step changes H."""

    consolidates: jax.Array
    is_given: jax.Array
    revoked: jax.Array  # The number of detections to undo first.
    retained: jax.Array  # The factor on all detected tasks. A consolidation ignores it.

    @property
    def releases(self) -> jax.Array:
        return (self.revoked > 0) | (self.retained < 1) & ~self.consolidates

    @property
    def is_needed(self) -> jax.Array:
        return self.consolidates | self.releases


class History(NamedTuple):
    """H before each of the last detections, newest first, and then at the last given boundary."""

    snapshots: tuple[LowRankCovariance, ...]  # Of each group, as (layers, SNAPSHOT_COUNT, ...).
    weights: jax.Array  # (MAX_REVOKED,) the factor on each one's detected tasks since it was taken.
    spike_norms: jax.Array  # (MAX_REVOKED,) of the task that each detection consolidated.
    # The length of the tasks detected since the last given boundary: in H, then in each snapshot.
    detected_steps: jax.Array  # (SNAPSHOT_COUNT,)
    has_detections: jax.Array  # 1 or 0, since that boundary. If 0, `snapshots` are unused.
    cost: CostState

    def get_spike_norm(self, revision: Revision) -> jax.Array:
        """Returns the spike norm of the task that `revision` resumes."""
        return self.spike_norms[jnp.clip(revision.revoked, 1, MAX_REVOKED).astype(jnp.int32) - 1]


class PackedHistory(NamedTuple):
    """The stored form of `History`. Without a detector, every leaf is `None`."""

    snapshots: Any
    scalars: jax.Array | None

    def unpack(self) -> History | None:
        if self.scalars is None:
            return None
        unravel = ravel_pytree(_make_initial_history())[1]
        return unravel(self.scalars)._replace(snapshots=self.snapshots)


def _make_initial_history() -> History:
    sizes = MAX_REVOKED, MAX_REVOKED, SNAPSHOT_COUNT, ()
    arrays = (jnp.zeros(size, jnp.float32) for size in sizes)
    return History._make(((), *arrays, CostState.make_zeros()))


def pack_history(history: History) -> PackedHistory:
    return PackedHistory(history.snapshots, ravel_pytree(history._replace(snapshots=()))[0])


def init_history(groups: ParameterGroups, has_detector: bool) -> PackedHistory:
    """Both cases have one structure, so a checkpoint of either restores into the other."""
    if not has_detector:
        none: Any = None
        return PackedHistory(tuple(LowRankCovariance(none, none, none) for _ in groups), None)

    def init_snapshots(array: jax.Array) -> jax.Array:
        return jnp.stack([array] * SNAPSHOT_COUNT, axis=1)

    snapshots = (LowRankCovariance(*jax.tree.map(init_snapshots, init_sketch(x))) for x in groups)
    return pack_history(_make_initial_history()._replace(snapshots=tuple(snapshots)))


def revise_covariances(
    settings: Settings,
    covariances: Sequence[LowRankCovariance],
    history: History | None,
    task: TaskStatistics,
    revision: Revision,
) -> tuple[list[LowRankCovariance], History | None]:
    """Adds `task` to H, or releases detected tasks. One factorization serves both."""
    added = estimate_covariances(task.sketches)
    if history is None:
        return add_covariances(_decay_covariances(settings, covariances, added), added), None

    def stack_current(snapshots: jax.Array, current: jax.Array) -> jax.Array:
        snapshots = jnp.where(history.has_detections > 0, snapshots, current[:, None])
        return jnp.concatenate([current[:, None], snapshots], axis=1)

    # Entry n is H with n detections undone. Beyond the oldest, it is the given part alone.
    stack = jax.tree.map(stack_current, list(history.snapshots), list(covariances))
    revoked = jnp.clip(revision.revoked, 0, MAX_REVOKED).astype(jnp.int32)
    base, given = (jax.tree.map(lambda x, i=i: x[:, i], stack) for i in (revoked, -1))
    retained = jnp.where(revision.consolidates, 1, jnp.clip(revision.retained, 0, 1))
    weights = retained * jnp.concatenate([jnp.ones(1, jnp.float32), history.weights])
    weight = weights[revoked]
    result = add_covariances(
        *optax.tree.where(
            revision.consolidates,
            (_decay_covariances(settings, base, added), added),
            ([x.scale(weight) for x in base], [x.scale(1 - weight) for x in given]),
        )
    )

    # A consolidation pushes `base`, and a revocation pops it.
    indices = (
        revoked
        + (~revision.consolidates).astype(jnp.int32)
        + jnp.arange(MAX_REVOKED, dtype=jnp.int32)
    )
    snapshot_indices = jnp.append(indices, SNAPSHOT_COUNT)
    spike_norms = jnp.concatenate([history.spike_norms, jnp.zeros(1, jnp.float32)])
    spike_norms = spike_norms.at[jnp.maximum(indices - 1, 0)].get(mode="clip")
    added_steps = jnp.where(revision.consolidates, task.step_count, 0)
    steps = jnp.where((retained > 0) & (history.has_detections > 0), history.detected_steps, 0)
    steps = (
        jnp.take(steps, jnp.append(revoked, indices), fill_value=0)
        .at[0]
        .add(cast_to_float32(added_steps))
    )
    return result, history._replace(
        detected_steps=jnp.where(revision.is_given, 0, steps),
        snapshots=tuple(
            jax.tree.map(lambda x: jnp.take(x, snapshot_indices, axis=1, mode="clip"), stack)
        ),
        weights=jnp.take(weights, indices, mode="clip"),
        spike_norms=spike_norms.at[0].set(
            jnp.where(revision.consolidates, task.spike_norm, spike_norms[0])
        ),
        has_detections=cast_to_float32(~revision.is_given),
    )


def _decay_covariances(
    settings: Settings, old: Sequence[LowRankCovariance], added: Sequence[LowRankCovariance]
) -> list[LowRankCovariance]:
    """A layer that had no gradient in the added task does not decay."""
    retention = cast_to_float32(settings.retention)
    return [
        x.scale(jnp.where(new.task_count > 0, retention, 1))
        for x, new in zip(old, added, strict=True)
    ]
