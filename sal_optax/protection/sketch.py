"""Accumulates the input covariance of the current task from its gradients.

A layer's gradient is G = Xᵀδ, so C = Σ G Gᵀ / ‖G‖² spans its inputs X without access to them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax._core.numerics import cast_to_float32, safe_divide, safe_sqrt
from sal_optax.curvature.lowrank import make_test_matrix
from sal_optax.protection.groups import Group, ParameterGroups
from sal_optax.protection.settings import Settings

SAMPLE_INTERVAL = 8  # The mean number of steps between samples. It only trades cost for variance.
_GOLDEN_RATIO_HASH = 0x9E3779B9  # 2³² divided by the golden ratio.


class CovarianceSketch(NamedTuple):
    """The running sums of one group."""

    product: jax.Array | None  # (layers, rows, rank) CΩ.
    diagonal: jax.Array  # (layers, rows) the diagonal of C.
    gradient_rms: jax.Array  # (layers,) the mean of rms(G).

    @property
    def trace(self) -> jax.Array:
        """The total weight of each layer's nonzero samples."""
        return jnp.sum(self.diagonal, axis=-1)


class TaskStatistics(NamedTuple):
    """The statistics of a task that has not been consolidated."""

    step_count: jax.Array
    spike_norm: jax.Array  # The largest gradient norm that two consecutive early steps reached.
    sketches: tuple[CovarianceSketch, ...]  # One for each group.

    def count_step(self, norm: jax.Array, last_norm: jax.Array) -> TaskStatistics:
        """Updates `step_count` and `spike_norm` for a step whose gradient has this norm."""
        is_early = (self.step_count > 0) & (self.step_count < SAMPLE_INTERVAL)
        sustained_norm = jnp.where(is_early, jnp.minimum(norm, last_norm), 0)
        spike_norm = jnp.where(self.step_count > 0, jnp.maximum(self.spike_norm, sustained_norm), 0)
        return TaskStatistics(optax.safe_increment(self.step_count), spike_norm, self.sketches)


def init_sketch(group: Group) -> CovarianceSketch:
    shape = (group.layer_count, group.input_size)
    return CovarianceSketch(
        product=jnp.zeros((*shape, group.rank), jnp.float32) if group.rank else None,
        diagonal=jnp.zeros(shape, jnp.float32),
        gradient_rms=jnp.zeros(group.layer_count, jnp.float32),
    )


def init_task_statistics(groups: ParameterGroups) -> TaskStatistics:
    step_count, spike_norm = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
    return TaskStatistics(step_count, spike_norm, tuple(map(init_sketch, groups)))


def merge_sketches(first: CovarianceSketch, second: CovarianceSketch) -> CovarianceSketch:
    """Returns the sketch of the union of two sets of samples."""
    fraction = safe_divide(second.trace, first.trace + second.trace)
    gradient_rms = first.gradient_rms + fraction * (second.gradient_rms - first.gradient_rms)
    return optax.tree.add(first, second)._replace(gradient_rms=gradient_rms)


def get_sample_weight(settings: Settings, step: jax.Array) -> jax.Array:
    """Returns the weight of the gradient at a task's `step`; 0 if it is not sampled.

    All of the first steps are sampled, for very short tasks. Later samples follow a golden-ratio
    sequence, which does not alias with periodic data.
    """
    step_hash = step.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO_HASH)
    is_sampled = step_hash < np.uint32(2**32 // SAMPLE_INTERVAL)
    bonus = settings.early_weight / jnp.square(1 + cast_to_float32(step) / settings.early_steps)
    weight = jnp.where(step < SAMPLE_INTERVAL, 1, SAMPLE_INTERVAL * cast_to_float32(is_sampled))
    return weight * (1 + bonus)


def get_params_ema_step_size(settings: Settings, step: jax.Array) -> jax.Array:
    """Returns a step size for which the EMA spans at most a fifth of the task."""
    step_size = 5 * SAMPLE_INTERVAL / cast_to_float32(jnp.maximum(step, 1))
    return jnp.clip(step_size, settings.average_rate, 1)


def sketch_gradient(
    groups: ParameterGroups, grads: Mapping[str, jax.Array]
) -> list[CovarianceSketch]:
    """Returns each group's sketch of a single gradient."""

    def sketch_group(group: Group, row_energy: jax.Array) -> CovarianceSketch:
        energy, product = jnp.sum(row_energy, axis=-1), None
        if group.rank:
            test_matrix = make_test_matrix(group.input_size, group.rank)
            products = [
                groups.view_by_name[name].multiply_gram(cast_to_float32(grads[name]), test_matrix)
                for name in group.names
            ]
            product = safe_divide(jnp.concatenate(products), energy[:, None, None])
        diagonal = safe_divide(row_energy, energy[:, None])
        return CovarianceSketch(product, diagonal, safe_sqrt(energy / group.layer_sizes))

    return list(map(sketch_group, groups, groups.compute_row_energies(grads), strict=True))


def add_sample(
    settings: Settings, task: TaskStatistics, sample: Sequence[CovarianceSketch], weight: jax.Array
) -> tuple[CovarianceSketch, ...]:
    """Returns the task's sketches with `sample` added. The task's first step resets them."""

    def add_to_group(old: CovarianceSketch, new: CovarianceSketch) -> CovarianceSketch:
        old = optax.tree.scale(cast_to_float32(task.step_count > 0), old)
        max_rms = jnp.where(old.gradient_rms > 0, settings.outlier * old.gradient_rms, jnp.inf)
        clipped_rms = jnp.minimum(new.gradient_rms, max_rms)
        return merge_sketches(old, optax.tree.scale(weight, new)._replace(gradient_rms=clipped_rms))

    return tuple(map(add_to_group, task.sketches, sample, strict=True))
