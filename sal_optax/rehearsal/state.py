"""The optimizer state of the replay methods."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.chain_order import CHAIN_ORDER_LABELS, ChainOrderState
from sal_optax._core.states import Metrics
from sal_optax._core.stored import StoredState
from sal_optax._core.trees import unbox_tree, unflatten_like
from sal_optax.rehearsal.batches import Columns, format_array_types
from sal_optax.rehearsal.legacy_formats import LEGACY_FORMATS, convert_format_1
from sal_optax.rehearsal.segments import FinishedSegments, Segments
from sal_optax.rehearsal.shift import InputStatistics
from sal_optax.rehearsal.targets import Target

FORMAT_VERSION = 2

# A policy gradient maximizes some of its terms, so a tenth or more of its curvature is negative,
# and off-policy replay biases it. A supervised loss has almost no negative curvature.
MAX_CONCAVITY = 0.05

_PER_SLOT_FIELDS = (
    "is_occupied",
    "has_targets",
    "is_pinned",
    "examples",
    "targets",
    "target_losses",
    "insertion_steps",
)


class RehearseState(NamedTuple):
    """State of :func:`rehearse`. It contains training examples, and no copy of the parameters.

    Attributes:
        format_version: The version of this checkpoint format.
        step_count: The number of updates with a finite gradient.
        seen_count: The number of finite training examples so far.
        admitted_count: How many of them count in reservoir sampling; see `segments`.
        pinned_seen_count: The number of examples passed to :func:`remember`.
        rejected_count: The number of examples rejected or evicted for a non-finite value.
        read_index: The rank, among the stored examples, of the next one to replay.
        forgetting: The mean excess of the last replay batch's losses over those of its targets.
        replay_scale: The distribution-shift score, from 0 to 1, which scales the replay gradient.
        concavity: A moving average of the fraction of the loss's curvature, between outputs and
            targets, that is negative.
        loss_scale: The factor that the incoming gradients carry, or 0 before it is measured.
        gradient_norm: The geometric mean of the incoming gradients' norm, without `loss_scale`.
        chain_order: The evidence for whether the transformation precedes the optimizer.
        is_occupied: Which slots contain an example.
        has_targets: Which slots also contain its targets.
        is_pinned: Which slots :func:`remember` has filled.
        examples: For each array of the batch, one row per slot.
        targets: For each array of outputs, its stored form, with one row per slot.
        target_losses: The loss at each slot's targets when they were stored. It is used only if
            parameters reach the loss other than through the outputs.
        insertion_steps: The `step_count` at which each slot was filled.
        input_statistics: Running statistics of the batches, which determine `replay_scale`.
        segments: The stretches of the stream between shifts, or None without detection.
    """

    format_version: jax.Array
    step_count: jax.Array
    seen_count: jax.Array
    admitted_count: jax.Array
    pinned_seen_count: jax.Array
    rejected_count: jax.Array
    read_index: jax.Array
    forgetting: jax.Array
    replay_scale: jax.Array
    concavity: jax.Array
    loss_scale: jax.Array
    gradient_norm: jax.Array
    chain_order: ChainOrderState
    is_occupied: jax.Array
    has_targets: jax.Array
    is_pinned: jax.Array
    examples: Columns
    targets: dict[str, Target]
    target_losses: jax.Array
    insertion_steps: jax.Array
    input_statistics: InputStatistics
    segments: Segments | None

    newest_format = FORMAT_VERSION
    legacy_formats = LEGACY_FORMATS

    def get_metrics(self) -> Metrics:
        """Returns the metrics for :func:`sal_optax.report`."""
        metrics = {
            "need": self.replay_scale,
            "forgetting": self.forgetting,
            "loss": (self.concavity > MAX_CONCAVITY).astype(jnp.int32),
            "order": self.chain_order.after_optimizer.astype(jnp.int32),
        }
        loss_labels = ("convex", "not convex, as in a policy gradient: a shift starts no replay")
        labels = {"loss": loss_labels, "order": CHAIN_ORDER_LABELS}
        return Metrics("rehearse", self.get_buffer_metrics() | metrics, {}, None, labels)

    def get_buffer_metrics(self) -> dict[str, jax.Array]:
        """Returns the metrics that all replay methods report."""
        return {
            "stored": jnp.sum(self.is_occupied, -1, jnp.int32),
            "remembered": jnp.sum(self.is_pinned, -1, jnp.int32),
            "offered": self.seen_count,
            "rejected": self.rejected_count,
            "loss_scale": jnp.maximum(self.loss_scale, 1),
        }

    def without_examples(self) -> Self:
        """Returns the state after :func:`sal_optax.forget_examples`."""
        return jax.tree.map(jnp.zeros_like, self)._replace(format_version=self.format_version)

    def migrate_from(self, stored: StoredState) -> Self:
        """Fills this fresh state from a stored one, whose capacity or output shapes may differ.

        A smaller buffer keeps the pinned examples first. Targets whose shape has changed are
        recomputed by the next update.
        """
        new = unbox_tree(self)
        old = convert_format_1(stored.fields) if stored.version == 1 else stored.fields
        actual, expected = format_array_types((old["examples"], new.examples), first_axis=1)
        if actual != expected:
            raise ValueError(
                f"The examples in the old replay buffer are {actual}, but `example_batch` has "
                f"{expected}. To start with an empty buffer, remove it from `old`."
            )
        is_occupied, is_pinned = np.asarray(old["is_occupied"]), np.asarray(old["is_pinned"])
        capacity, slots = len(new.is_occupied), np.arange(len(is_occupied))
        if len(slots) > capacity:
            tiebreaks = np.random.default_rng(0).random(len(slots))
            slots = np.lexsort((tiebreaks, ~is_pinned, ~is_occupied))[:capacity]

        def resize_column(column: Any) -> np.ndarray:
            rows = np.asarray(column)[slots]
            return np.pad(rows, [(0, capacity - len(rows))] + [(0, 0)] * (rows.ndim - 1))

        def put_like(template: jax.Array, value: Any) -> jax.Array:
            sharding = template.sharding if template.committed else None
            return jax.device_put(np.asarray(value, template.dtype), sharding)

        def has_same_types(name: str) -> bool:
            return format_array_types(fields[name]) == format_array_types(getattr(new, name))

        fields = {"targets": {}, "input_statistics": {}, **old}
        fields |= {name: jax.tree.map(resize_column, fields[name]) for name in _PER_SLOT_FIELDS}
        del fields["format_version"]
        fields.pop("chain_order", None)  # the chain may have changed
        if not new.targets or not has_same_types("targets"):
            del fields["targets"], fields["has_targets"]
        if not has_same_types("input_statistics"):
            del fields["input_statistics"]
        segments = fields.pop("segments", None)
        if segments and new.segments and "input_statistics" in fields:
            fields["segments"] = Segments(
                **segments | {"finished": FinishedSegments(**segments["finished"])}
            )
        fields = {name: jax.tree.map(put_like, getattr(new, name), x) for name, x in fields.items()}
        return unflatten_like(self, jax.tree.leaves(new._replace(**fields)))
