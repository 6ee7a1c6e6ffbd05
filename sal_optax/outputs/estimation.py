"""Adds one reference to a state: its rows, its curvature, and a new anchor."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sal_optax._core.numerics import compute_tree_norm, incremental_update, safe_sqrt
from sal_optax._core.sharding import call_with_output_sharding, cast_to_varying, shard_large_arrays
from sal_optax._core.trees import get_parameter_names, unflatten_like
from sal_optax.curvature import subspace_iteration
from sal_optax.layouts.views import make_sign_matrix
from sal_optax.outputs.batches import ReferenceBatches
from sal_optax.outputs.buffer import Rows, gather_rows
from sal_optax.outputs.model import ByName, Model
from sal_optax.outputs.progress import scan_with_progress
from sal_optax.outputs.state import ProtectOutputsState, get_held_out_count
from sal_optax.outputs.targets import encode_reference

_MIN_SAMPLE_COUNT = 32  # gradient samples; a small reference is read several times
_FIRST_PASS_FRACTION = 4  # the pass that only finds probes reads one sample in four
_ZERO_WEIGHT_NOISE = 0.01  # about the size of a trained LoRA factor


def estimate_reference(
    model: Model, reference: ReferenceBatches, state: ProtectOutputsState, params: ByName
) -> ProtectOutputsState:
    """Returns the unboxed `state` with `reference` added, anchored at `params`."""
    estimate = functools.partial(_estimate_reference, model, reference)
    return call_with_output_sharding(state, estimate, state, params)


def _estimate_reference(
    model: Model,
    reference: ReferenceBatches,
    state: ProtectOutputsState,
    params: dict[str, jax.Array],
) -> ProtectOutputsState:
    # Only the anchor is differentiable: eigenvectors have no derivative at equal eigenvalues.
    anchors, params = params, jax.lax.stop_gradient(params)
    rows, nats_per_unit = jax.lax.stop_gradient(encode_reference(model, params, reference))
    nats_per_unit = jnp.where(state.reference_count > 0, state.nats_per_unit, nats_per_unit)
    state = state._replace(nats_per_unit=nats_per_unit)

    # Held-out rows stay out of the curvature too, or they would under-report the divergence.
    row_count, batch_size = sum(reference.row_counts), model.config.batch_size
    training_rows = np.arange(get_held_out_count(row_count), row_count)
    sample_count = max(-(-len(training_rows) // batch_size), _MIN_SAMPLE_COUNT)
    indices = np.resize(training_rows, (sample_count, batch_size))
    params = cast_to_varying(params, (params, rows))
    noisy_params = params | _perturb_zero_weights(model.select_protected(params))

    probes, curvature = _make_probes(state.curvature), state.curvature
    for number, count in enumerate((sample_count // _FIRST_PASS_FRACTION, sample_count), 1):
        add_sample = functools.partial(
            _add_sample, model, noisy_params, rows, nats_per_unit, probes
        )
        seeds = np.arange(count, dtype=np.uint32) + number * sample_count
        sums, _ = scan_with_progress(
            f"protect_outputs: curvature {number}/2",
            add_sample,
            cast_to_varying(_make_zero_sums(state.curvature, probes), params),
            (indices[:count], seeds),
        )
        curvature, probes = _decompose_sums(state.curvature, state.reference_count, probes, *sums)
    return _store_reference(model, state._replace(curvature=curvature), anchors, rows)


@jax.jit
def _perturb_zero_weights(weights: ByName) -> dict[str, jax.Array]:
    """An all-zero factor, such as LoRA's B, would hide the curvature of its partner."""

    def perturb(weight: jax.Array) -> jax.Array:
        signs = make_sign_matrix(weight.size, 1).reshape(weight.shape)
        return jnp.where(jnp.any(weight), weight, (_ZERO_WEIGHT_NOISE * signs).astype(weight.dtype))

    return {name: perturb(weight) for name, weight in weights.items()}


@jax.jit
def _make_probes(curvature: Any) -> Any:
    probes = {name: subspace_iteration.make_initial_probes(x) for name, x in curvature.items()}
    return shard_large_arrays(probes)


def _sketch_curvatures(curvature: Any, probes: Any) -> Any:
    return {
        name: subspace_iteration.sketch_curvature(x, probes[name]) for name, x in curvature.items()
    }


@jax.jit
def _make_zero_sums(curvature: Any, probes: Any) -> Any:
    sketches = optax.tree.zeros_like(_sketch_curvatures(curvature, probes))
    return shard_large_arrays((sketches, jnp.zeros((), jnp.float32)))


@functools.partial(jax.jit, static_argnums=0, donate_argnames="sums")
def _add_sample(
    model: Model,
    params: ByName,
    rows: Rows,
    nats_per_unit: jax.Array,
    probes: Any,
    sums: Any,
    batch: Any,
) -> tuple[Any, None]:
    """Adds one gradient whose covariance is the Hessian of the batch's divergence in nats."""
    indices, seed = batch
    inputs, _, masks = gather_rows(rows, indices)

    def compute_outputs(protected: ByName) -> Any:
        leaves = model.apply({**params, **protected}, inputs)
        return [
            term.mask_outputs(leaves, mask) for term, mask in zip(model.terms, masks, strict=True)
        ]

    outputs, pull_back = jax.vjp(compute_outputs, model.select_protected(params))
    keys = jax.random.split(jax.random.key(seed), len(model.terms))
    cotangents = [
        optax.tree.scale(
            safe_sqrt(nats_per_unit[i]),
            term.divergence.sample_cotangent(outputs[i], masks[i], keys[i]),
        )
        for i, term in enumerate(model.terms)
    ]
    (gradients,) = pull_back(cotangents)
    sketches = {
        name: subspace_iteration.sketch_gradient(
            factorization.to_matrices(gradients[name]), probes[name]
        )
        for name, factorization in model.factorizations.items()
    }
    added = optax.tree.add(sums, (sketches, jnp.ones((), jnp.float32)))
    is_finite = jnp.isfinite(compute_tree_norm(gradients))
    return shard_large_arrays(optax.tree.where(is_finite, added, sums)), None


@jax.jit
def _decompose_sums(
    earlier: Any, earlier_count: jax.Array, probes: Any, sketches: Any, sample_count: jax.Array
) -> tuple[Any, Any]:
    """Returns the mean curvature of all references, and its eigenvectors as the next probes."""
    sketches = optax.tree.scale(1 / jnp.maximum(sample_count, 1), sketches)
    step_size = 1 / (earlier_count.astype(jnp.float32) + 1)
    sketches = incremental_update(sketches, _sketch_curvatures(earlier, probes), step_size)
    curvature = shard_large_arrays(subspace_iteration.decompose_sketches(sketches, probes))
    return curvature, {
        name: (x.left.eigenvectors, x.right.eigenvectors) for name, x in curvature.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _store_reference(
    model: Model, state: ProtectOutputsState, params: ByName, rows: Rows
) -> ProtectOutputsState:
    held_out_count = get_held_out_count(len(rows.masks[0]))
    anchor = [jnp.copy(params[name]) for name in get_parameter_names(state.anchor)]
    state = state._replace(
        anchor=unflatten_like(state.anchor, anchor),
        held_out=state.held_out.add_rows(gather_rows(rows, slice(held_out_count))),
        replay=state.replay.add_rows(gather_rows(rows, slice(held_out_count, None))),
        reference_count=state.reference_count + 1,
        gradient_norms=jnp.zeros_like(state.gradient_norms),
        statistics=optax.tree.zeros_like(state.statistics),
    )
    return state.with_sharded_arrays()
