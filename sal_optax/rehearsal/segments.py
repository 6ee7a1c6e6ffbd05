"""Splits the stream at shifts, so that neither a long task nor a burst takes over the buffer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.numerics import safe_divide
from sal_optax.rehearsal import shift
from sal_optax.rehearsal.batches import Columns
from sal_optax.rehearsal.shift import InputStatistics

_DEPTH = 4  # how many finished segments can be resumed
_MIN_STEPS = 16  # of a segment, so that its noise is known; also the delay of a clear detection
_SETTLED_STEPS = round(4 / shift.EMA_STEP_SIZE)  # after these, the recent mean has its full window
_MAX_EXCURSION = 0.4  # of the data around it, so that equally long tasks A, B, A keep B


class FinishedSegments(NamedTuple):
    """The latest segments, and the buffer's statistics at their ends. Arrays are (_DEPTH, ...)."""

    length: jax.Array  # in steps; 0 for an empty entry
    total_length: jax.Array  # with that of all earlier segments
    segment_count: jax.Array  # up to this one
    end_step: jax.Array
    admitted_count: jax.Array
    means: InputStatistics  # only `overall_mean` and `overall_weight`
    buffer_means: InputStatistics


class Segments(NamedTuple):
    """The present segment, and those before it."""

    length: jax.Array  # in steps, with the segments that it has resumed
    step_count: jax.Array  # since the last shift
    statistics: InputStatistics
    finished: FinishedSegments

    @property
    def earlier_ratio(self) -> jax.Array:
        """The length of all finished segments over that of the present one, at most 1."""
        total = self.finished.total_length[0]
        return jnp.where(total > 0, jnp.minimum(safe_divide(total, self.length, 1.0), 1), 1)

    @property
    def admission_rate(self) -> jax.Array:
        """The probability that a batch is sampled, which bounds a segment's part of the buffer.

        Its sum over a segment stays below twice the mean sum of the finished ones.
        """
        weight = next(iter(self.finished.buffer_means.values()))["overall_weight"][0]
        mean_weight = safe_divide(weight, self.finished.segment_count[0])
        return jnp.where(
            mean_weight > 0, jnp.minimum(safe_divide(mean_weight, self.length, 1.0), 1) ** 2, 1
        )


def init_segments(features: Columns) -> Segments:
    statistics, zero = shift.init_means(features), jnp.zeros((), jnp.float32)
    index, means = jnp.zeros((), jnp.int32), _select_overall(statistics)
    entry = FinishedSegments(zero, zero, zero, index, index, means, means)
    return Segments(zero, index, statistics, jax.tree.map(lambda x: jnp.stack([x] * _DEPTH), entry))


def update_segments(
    segments: Segments,
    buffer_statistics: InputStatistics,
    admitted_count: jax.Array,
    step: jax.Array,
    insertion_steps: jax.Array,
) -> tuple[Segments, InputStatistics, jax.Array, jax.Array]:
    """Adds the last batch of `buffer_statistics`, and finishes or resumes a segment.

    Returns:
        The first three arguments, updated, and which slots hold examples of a short excursion.
    """
    finished, length = segments.finished, segments.length + 1
    step_count = optax.safe_increment(segments.step_count)
    statistics = {
        name: shift.update_means(old, buffer_statistics[name]["last_mean"])
        for name, old in segments.statistics.items()
    }
    references = _push_entry(_select_overall(statistics), finished.means)
    scores = jax.vmap(shift.compute_shift_score, (None, 0))(statistics, references)
    excursions = jnp.cumsum(finished.length) - finished.length
    is_match = (scores[1:] == 0) & (finished.length > 0) & (step_count >= _SETTLED_STEPS)
    is_match &= excursions <= _MAX_EXCURSION * (finished.length + length)
    is_resumed, index = is_match.any(), jnp.argmax(is_match).astype(jnp.int32)
    is_finished = (scores[0] == 1) & (step_count >= _MIN_STEPS) & ~is_resumed

    resumed = jax.tree.map(lambda x: x[index], finished)
    is_evicted = is_resumed & (insertion_steps >= resumed.end_step - _MIN_STEPS)
    is_evicted &= insertion_steps < step - step_count + _MIN_STEPS
    entry = FinishedSegments(
        length,
        finished.total_length[0] + length,
        finished.segment_count[0] + 1,
        step,
        admitted_count,
        *map(_select_overall, (statistics, buffer_statistics)),
    )
    offset = jnp.where(is_resumed, index + 2, 1 - is_finished.astype(jnp.int32))
    indices = offset + jnp.arange(_DEPTH, dtype=jnp.int32)
    finished = jax.tree.map(
        lambda x: jnp.take(x, indices, axis=0, fill_value=0), _push_entry(entry, finished)
    )

    def restore_overall(new: InputStatistics, old: InputStatistics) -> InputStatistics:
        return optax.tree.where(is_resumed, {name: new[name] | old[name] for name in new}, new)

    # An extreme burst would stay in the buffer's moving averages for thousands of steps.
    restored = {
        name: means | {key: statistics[name][key] for key in ("recent_mean", "batch_variance")}
        for name, means in resumed.buffer_means.items()
    }
    length += jnp.where(is_resumed, resumed.length, 0)
    present = length, step_count, restore_overall(statistics, resumed.means)
    present = optax.tree.where(is_finished, optax.tree.zeros_like(present), present)
    return (
        Segments._make((*present, finished)),
        restore_overall(buffer_statistics, restored),
        jnp.where(is_resumed, resumed.admitted_count, admitted_count),
        is_evicted,
    )


def _select_overall(statistics: InputStatistics) -> InputStatistics:
    keys = "overall_mean", "overall_weight"
    return {name: {key: feature[key] for key in keys} for name, feature in statistics.items()}


def _push_entry[T](entry: T, stack: T) -> T:
    return jax.tree.map(lambda new, old: jnp.concatenate([new[None], old]), entry, stack)
