"""The update rule G' = G - P (G - k (W - A)), and the cached P and k."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import compute_squared_norms, safe_divide, safe_sqrt
from sal_optax._core.sharding import replicate_arrays
from sal_optax._core.xla_workarounds import make_scheduling_dependency, multiply_add
from sal_optax.curvature import lowrank
from sal_optax.layouts.views import MatrixView
from sal_optax.protection.consolidated import ConsolidatedState
from sal_optax.protection.groups import Group, ParameterGroups
from sal_optax.protection.regularization import compute_coefficients, compute_reference_norm
from sal_optax.protection.settings import Settings
from sal_optax.protection.sketch import init_sketch

INVALID_STRENGTH = -1.0  # It equals no `strength`, so the next update rebuilds the cache.


class Projection(NamedTuple):
    """One group's P = diag(s) + B Bᵀ, whose eigenvalues lie in [0, 1), and its k."""

    basis: jax.Array | None  # (layers, rows, rank) B.
    transposed_basis: jax.Array | None  # Stored because a CPU's fast matmuls cannot transpose.
    diagonal: jax.Array  # (layers, rows) s.
    penalty_coefficient: jax.Array  # (layers,) k.
    capacity: jax.Array  # (layers,) the mean eigenvalue of I - P.


class ProjectionCache(NamedTuple):
    """Values derived from the consolidated state and the settings."""

    cached_strength: jax.Array
    reference_norm: jax.Array
    projections: tuple[Projection, ...]  # One for each group.


def init_cache(groups: ParameterGroups) -> ProjectionCache:
    """Returns P = 0 for every layer."""

    def init_projection(group: Group) -> Projection:
        basis, diagonal, zeros = init_sketch(group)
        if basis is None:
            return Projection(None, None, diagonal, zeros, zeros + 1)
        uses_bf16 = all(groups.view_by_name[name].is_large for name in group.names)
        basis = basis.astype(jnp.bfloat16 if uses_bf16 else jnp.float32)
        return Projection(basis, basis.mT, diagonal, zeros, zeros + 1)

    strength, norm = (jnp.zeros((), jnp.float32) for _ in range(2))
    return ProjectionCache(strength, norm, tuple(map(init_projection, groups)))


def rebuild_projections(
    groups: ParameterGroups,
    settings: Settings,
    cache: ProjectionCache,
    consolidated: ConsolidatedState,
    strength: jax.Array,
) -> ProjectionCache:
    """Computes P = I - (I + λH)⁻¹ and k. A layer whose factorization fails keeps its old ones."""
    consolidated = jax.lax.stop_gradient(consolidated)
    covariances = consolidated.get_covariances(groups)
    anchor = groups.key_by_name(consolidated.anchor)
    coefficients = compute_coefficients(groups, settings, covariances, anchor)
    diagonals, inverse_diagonals, factors = [], [], []
    for covariance, (layer_strength, _) in zip(covariances, coefficients, strict=True):
        layer_strength = strength * layer_strength[:, None]
        residual = layer_strength * covariance.residual_diagonal
        if covariance.factor is not None:
            residual *= settings.missed_share
            inverse_diagonals.append(1 / (1 + residual))
            factors.append(safe_sqrt(layer_strength)[..., None] * covariance.factor)
        diagonals.append(residual / (1 + residual))
    bases, projections = iter(lowrank.compute_woodbury_factors(inverse_diagonals, factors)), []
    for old, diagonal, (_, penalty) in zip(cache.projections, diagonals, coefficients, strict=True):
        basis, transposed, full_diagonal = None, None, diagonal
        if old.basis is not None:
            basis = next(bases)
            full_diagonal += jnp.sum(jnp.square(basis), axis=-1)
            basis, transposed = (x.astype(old.basis.dtype) for x in (basis, basis.mT))
        new = Projection(
            basis, transposed, diagonal, strength * penalty, 1 - jnp.mean(full_diagonal, axis=-1)
        )
        projections.append(lowrank.select_finite_layers(new, old))
    reference_norm = compute_reference_norm(groups, covariances)
    return ProjectionCache(strength, reference_norm, tuple(projections))


def project_gradients(
    groups: ParameterGroups,
    grads: Mapping[str, jax.Array],
    cache: ProjectionCache,
    penalty_scale: jax.Array,
    params: Mapping[str, jax.Array],
    anchor: Mapping[str, jax.Array],
    output_scale: jax.Array,
) -> dict[str, jax.Array]:
    """Returns `output_scale` (G - P (G - `penalty_scale` k (W - A))) for each parameter."""
    projections = [
        projection._replace(penalty_coefficient=penalty_scale * projection.penalty_coefficient)
        for projection in cache.projections
    ]
    results, dependency = {}, jnp.zeros((), jnp.float32)
    for name, projection in groups.split(projections).items():
        arrays = grads[name], params[name], anchor[name]
        results[name], dependency = _project_gradient(
            groups.view_by_name[name],
            replicate_arrays(projection),
            output_scale,
            dependency,
            *arrays,
        )
    return results


def measure_effects(
    groups: ParameterGroups,
    grads: Mapping[str, jax.Array],
    cache: ProjectionCache,
    penalty_scale: jax.Array,
    params: Mapping[str, jax.Array],
    anchor: Mapping[str, jax.Array],
) -> jax.Array:
    """Returns ‖P (W - A)‖ / ‖A‖, 1 - ‖(I - P) G‖ / ‖G‖ and ‖k P (W - A)‖ / ‖(I - P) G‖.

    The first parameter of each group represents it, so the cost does not grow with depth.
    """
    one, totals = jnp.ones((), jnp.float32), jnp.zeros(5, jnp.float32)
    for group, projection in zip(groups, cache.projections, strict=True):
        name, view = group.names[0], groups.view_by_name[group.names[0]]
        own = replicate_arrays(jax.tree.map(lambda x, n=view.layer_count: x[:n], projection))

        def project(
            grad: jax.Array, coefficient: float, name=name, view=view, own=own
        ) -> jax.Array:
            constant = jnp.full_like(own.penalty_coefficient, coefficient)
            arrays = one, 0 * one, grad, params[name], anchor[name]
            return _project_gradient(view, own._replace(penalty_coefficient=constant), *arrays)[0]

        drift, damped = (
            project(jnp.zeros_like(grads[name], jnp.float32), 1),
            project(grads[name], 0),
        )
        penalty = view.broadcast_to_parameter(penalty_scale * own.penalty_coefficient) * drift
        squared_norms = compute_squared_norms([drift, anchor[name], damped, grads[name], penalty])
        totals += np.float32(group.layer_sizes.sum() / np.prod(view.shape)) * squared_norms
    drift, size, damped, gradient, penalty = safe_sqrt(totals)
    removed = 1 - safe_divide(damped, gradient, default=1.0)
    return jnp.stack([safe_divide(drift, size), removed, safe_divide(penalty, damped)])


@functools.partial(jax.jit, static_argnums=0)
def _project_gradient(
    view: MatrixView,
    projection: Projection,
    output_scale: jax.Array,
    dependency: jax.Array,
    grad: jax.Array,
    param: jax.Array,
    anchor: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns one parameter's result, and the scheduling `dependency` for the next parameter."""
    dtype = jnp.float64 if grad.dtype == jnp.float64 else jnp.float32
    coefficient, diagonal = (
        view.broadcast_to_parameter(x).astype(dtype)
        for x in (projection.penalty_coefficient, projection.diagonal)
    )
    is_serialized = projection.basis is not None and view.is_large
    coefficient += dependency.astype(dtype) if is_serialized else 0
    displacement = anchor.astype(dtype) - param.astype(dtype)
    residual = multiply_add(displacement, coefficient, grad.astype(dtype))
    if projection.basis is None or projection.transposed_basis is None:
        correction = diagonal * residual
    else:  # The diagonal term reads the cast copy too, which saves a pass over W and A.
        residual = view.cast_for_matmul(residual)
        coordinates = view.project(projection.transposed_basis, residual).astype(residual.dtype)
        low_rank_term = view.lift(projection.basis, coordinates)
        correction = diagonal * residual.astype(dtype) + low_rank_term
        dependency = make_scheduling_dependency(low_rank_term) if is_serialized else dependency
    result = output_scale.astype(dtype) * (grad.astype(dtype) - correction)
    return result.astype(grad.dtype), dependency
