"""Runs the model on reference inputs, validates its outputs and encodes them as targets."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.checks import is_traced
from sal_optax._core.sharding import gather_to_host
from sal_optax.outputs.batches import ReferenceBatches, check_same_in_all_processes
from sal_optax.outputs.buffer import Rows, gather_rows
from sal_optax.outputs.divergences import Arrays, KLDivergence, expand_mask
from sal_optax.outputs.model import ByName, Model
from sal_optax.outputs.progress import scan_with_progress
from sal_optax.outputs.terms import Term

_MAX_CONTEXT_EFFECT = 0.1  # of the divergence between different rows; far above bf16 rounding


class Statistics(NamedTuple):
    """What one batch shows about each term. Each field has one entry per term."""

    nats_per_unit: jax.Array
    spread: jax.Array  # the divergence between different rows
    self_divergence: jax.Array
    position_count: jax.Array
    is_valid: jax.Array
    is_probability: jax.Array


def encode_reference(
    model: Model, params: ByName, reference: ReferenceBatches
) -> tuple[Rows, jax.Array]:
    """Returns the reference's rows in a fixed random order, and each term's nats per unit."""
    inputs = reference.join_rows(model.config.row_types)
    check_same_in_all_processes(reference.argument, inputs, params)
    row_count, batch_size = len(inputs[0]), model.config.batch_size
    order = np.random.default_rng(0).permutation(row_count)
    indices = np.resize(order, (-(-row_count // batch_size), batch_size))
    extents = _get_position_extents(model, reference)
    batches = *gather_rows((inputs, extents), indices), np.arange(len(indices), dtype=np.uint32)
    _, (rows, statistics) = scan_with_progress(
        "protect_outputs: targets",
        lambda _, x: (None, encode_batch(model, params, *x)),
        None,
        batches,
    )
    rows, nats_per_unit = _join_batches(row_count, rows, statistics)
    if not is_traced(nats_per_unit):
        statistics = gather_to_host(statistics)
        _check_statistics(model, reference.argument, statistics)
        _check_rows_independent(model, params, reference, rows, order, statistics.spread.mean(0))
    return rows, nats_per_unit


@functools.partial(jax.jit, static_argnums=0)
def _join_batches(row_count: int, rows: Rows, statistics: Statistics) -> tuple[Rows, jax.Array]:
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:row_count], rows)
    return rows, jnp.mean(statistics.nats_per_unit, axis=0)


def get_abstract_rows(model: Model) -> Rows:
    """Returns the type of one encoded batch."""
    extents = (None,) * len(model.terms)
    return model.evaluate_shape(lambda *arrays: encode_batch(model, *arrays, extents, 0)[0])


def _get_position_extents(model: Model, reference: ReferenceBatches) -> tuple[Any, ...]:
    """For each term, the position shape that each row's outputs have without our padding."""
    padded_shapes = tuple(row.shape for row in model.config.row_types)
    if set(reference.row_shapes) == {padded_shapes}:
        return (None,) * len(model.terms)
    outputs = {
        shapes: model.get_abstract_outputs(shapes)
        for shapes in {padded_shapes, *reference.row_shapes}
    }

    def get_extents(term: Term) -> np.ndarray:
        shapes = {key: term.get_position_shape(leaves) for key, leaves in outputs.items()}
        feature_shapes = {
            term.select_outputs(outputs[key])[0].shape[len(shape) :]
            for key, shape in shapes.items()
        }
        if len(feature_shapes) > 1:
            raise ValueError(
                f"The last axis of `{term.name}` changes with the shape of the batches in "
                f"`{reference.argument}`. Pad them to one shape."
            )
        return np.repeat(
            [shapes[key] for key in reference.row_shapes], reference.row_counts, axis=0
        ).astype(np.int32)

    return tuple(map(get_extents, model.terms))


def _make_mask(term: Term, shape: tuple[int, ...], extents: Any, user_mask: Any) -> jax.Array:
    mask = jnp.ones(shape, bool)
    if extents is not None:
        for axis in range(1, len(shape)):
            positions = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
            mask &= positions < expand_mask(extents[:, axis], len(shape))
    if user_mask is None:
        return mask
    user_mask = jnp.asarray(user_mask)
    if not user_mask.ndim or user_mask.shape != shape[: user_mask.ndim]:
        raise ValueError(
            f"`output_mask` returns the shape {user_mask.shape} for `{term.name}`, whose positions "
            f"have the shape {shape}. It must cover their leading axes, or be None for that output."
        )
    return mask & expand_mask(user_mask.astype(bool), len(shape))


@functools.partial(jax.jit, static_argnums=0)
def encode_batch(
    model: Model, params: ByName, inputs: Arrays, extents: tuple[Any, ...], seed: Any
) -> tuple[Rows, Statistics]:
    user_masks = model.compute_user_masks(inputs)
    leaves, results = model.apply(params, inputs), []
    for index, term in enumerate(model.terms):
        target_key, probe_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        shape, divergence = term.get_position_shape(leaves), term.divergence
        mask = _make_mask(term, shape, extents[index], user_masks[term.leaf_indices[0]])
        is_valid = divergence.is_valid(term.mask_outputs(leaves, mask))
        mask &= expand_mask(is_valid, mask.ndim)
        outputs = term.mask_outputs(leaves, mask)
        targets = divergence.encode_targets(outputs, target_key)
        other_targets, other_mask = jax.tree.map(lambda x: jnp.roll(x, 1, 0), (targets, mask))
        spread = jnp.nan_to_num(divergence.compute_mean(outputs, other_targets, mask & other_mask))
        statistics = Statistics(
            nats_per_unit=divergence.compute_nats_per_unit(outputs, mask, probe_key, spread),
            spread=spread,
            self_divergence=divergence.compute_mean(outputs, targets, mask),
            position_count=jnp.sum(mask),
            is_valid=jnp.all(is_valid),
            is_probability=_is_probability(term, outputs[0], mask),
        )
        results.append((targets, mask, statistics))
    targets, masks, statistics = zip(*results, strict=True)
    return Rows(inputs, targets, masks), jax.tree.map(lambda *x: jnp.stack(x), *statistics)


def _is_probability(term: Term, outputs: jax.Array, mask: jax.Array) -> jax.Array:
    if not isinstance(term.divergence, KLDivergence):
        return jnp.array(False)
    is_normalized = jnp.abs(jnp.sum(outputs, axis=-1) - 1) < 0.01
    return jnp.all(is_normalized & jnp.all(outputs >= 0, axis=-1), where=mask)


def _check_statistics(model: Model, argument: str, statistics: Statistics) -> None:
    for index, term in enumerate(model.terms):
        own, name = Statistics(*(field[:, index] for field in statistics)), f"`{term.name}`"
        if not own.is_valid.all():
            raise ValueError(
                f"{name} of `apply_fn` is not finite on `{argument}`. Check `params`, and exclude "
                "padding with `output_mask`."
            )
        if not own.position_count.any():
            raise ValueError(f"`output_mask` excludes every position of {name} in `{argument}`.")
        if own.is_probability.all():
            raise ValueError(f"{name} contains probabilities, but `divergence='kl'` takes logits.")
        is_minimal = np.abs(own.self_divergence).mean() <= 0.01 * own.spread.mean() + 1e-5
        if not (is_minimal and own.nats_per_unit.mean() > 0):
            raise ValueError(
                f"The `divergence` of {name} must be 0 with positive curvature where both its "
                f"arguments are equal. On `{argument}` it is {own.self_divergence.mean():.3g} "
                f"there, with {'some' if own.nats_per_unit.mean() > 0 else 'no'} curvature."
            )


def _check_rows_independent(
    model: Model,
    params: ByName,
    reference: ReferenceBatches,
    rows: Rows,
    order: np.ndarray,
    spread: np.ndarray,
) -> None:
    """Recomputes one row of the shortest batch, without padding and beside copies of itself."""
    shortest = int(np.argmin([sum(map(np.prod, shapes)) for shapes in reference.row_shapes]))
    row_index = np.argmax(order == sum(reference.row_counts[:shortest]))
    effects = _recompute_row(model, reference.row_shapes[shortest], params, rows, row_index)
    for term, effect, scale in zip(model.terms, gather_to_host(effects), spread, strict=True):
        if effect > _MAX_CONTEXT_EFFECT * scale + 1e-5:
            raise ValueError(
                f"A row of `{term.name}` depends on more than that row of `{reference.argument}`. "
                "`apply_fn` must take whole batches, use running statistics for BatchNorm, and "
                "disable dropout. If zeros at the end of an axis change its outputs, pad the "
                "batches to one shape yourself."
            )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _recompute_row(
    model: Model, row_shapes: Any, params: ByName, rows: Rows, row_index: Any
) -> jax.Array:
    inputs, targets, masks = gather_rows(rows, jnp.full(model.config.batch_size, row_index))
    inputs = tuple(x[:, *map(slice, shape)] for x, shape in zip(inputs, row_shapes, strict=True))
    padded = model.get_abstract_outputs()
    leaves = [
        jnp.pad(leaf, [(0, a - b) for a, b in zip(full.shape, leaf.shape, strict=True)])
        if leaf.ndim
        else leaf
        for leaf, full in zip(model.apply(params, inputs), padded, strict=True)
    ]
    return model.compute_divergences(leaves, targets, masks)
