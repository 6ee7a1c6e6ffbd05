"""Each layer's regularization strength λ and penalty coefficient k.

Neither λ nor k/G depends on the scale of the loss.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.numerics import cast_to_float32, safe_divide, safe_sqrt
from sal_optax.protection.covariance import LowRankCovariance
from sal_optax.protection.groups import ParameterGroups
from sal_optax.protection.settings import Settings

_MIN_EIGENVALUE = 0.001  # Keeps the logarithm finite for an unused direction.
_MIN_ANCHOR_RMS = 0.01  # Keeps k finite for a parameter that is initialized to zero.


def compute_coefficients(
    groups: ParameterGroups,
    settings: Settings,
    covariances: Sequence[LowRankCovariance],
    anchor: Mapping[str, jax.Array],
) -> list[tuple[jax.Array, jax.Array]]:
    """Returns each group's λ and k at `strength=1` and a penalty scale of 1."""
    energy = jnp.concatenate([jnp.sum(x, axis=-1) for x in groups.compute_row_energies(anchor)])
    anchor_rms = jnp.sqrt(energy / groups.layer_sizes + _MIN_ANCHOR_RMS**2)
    gradient_rms = jnp.concatenate([covariance.gradient_rms for covariance in covariances])
    is_saturated = np.concatenate([x.is_convolution | (x.input_size == 1) for x in groups])
    strengths = (
        settings.stiffness
        * jnp.where(is_saturated, cast_to_float32(settings.crowded_stiffness), 1)
        * _normalize_sensitivities(groups, gradient_rms * anchor_rms) ** settings.sensitivity_power
        * (0.02 / _compute_flatness(groups, settings, covariances)) ** settings.flatness_power
    )
    coefficients = settings.pull * gradient_rms / anchor_rms
    counts = [group.layer_count for group in groups]
    by_group = jax.lax.split(strengths, counts), jax.lax.split(coefficients, counts)
    return list(zip(*by_group, strict=True))


def compute_reference_norm(
    groups: ParameterGroups, covariances: Sequence[LowRankCovariance]
) -> jax.Array:
    """Returns the typical gradient norm of the consolidated tasks."""
    gradient_rms = jnp.concatenate([covariance.gradient_rms for covariance in covariances])
    is_protected = jnp.concatenate([covariance.task_count > 0 for covariance in covariances])
    return safe_sqrt(jnp.sum(groups.layer_sizes * jnp.square(gradient_rms), where=is_protected))


def compute_penalty_scale(
    settings: Settings, spike_norm: jax.Array, reference_norm: jax.Array
) -> jax.Array:
    """Returns the factor on k for the gradient spike at the start of a task.

    A model that fits its data almost perfectly has tiny gradients, and hence a small k, while
    data that it confidently mispredicts produces very large gradients.
    """
    ratio = jax.lax.stop_gradient(safe_divide(spike_norm, settings.usual_shock * reference_norm))
    return jnp.clip(ratio**settings.shock_power, 1, settings.most_shock)


def _compute_log_flatness(covariance: LowRankCovariance) -> jax.Array:
    """Returns each layer's log spectral flatness: the geometric over the mean eigenvalue of H.

    Flatness is 1 if earlier tasks used all directions equally, and near 0 if they used few. With
    few unused directions a penalty blocks learning, so λ decreases with flatness.
    """
    mean = jnp.where(covariance.task_count > 0, covariance.task_count, 1)[:, None]
    diagonal = covariance.residual_diagonal + _MIN_EIGENVALUE * mean
    log_determinant = jnp.sum(jnp.log(diagonal / mean), axis=-1)
    if covariance.factor is not None:  # Its columns are orthogonal, so their terms nearly add.
        squared_norms = jnp.sum(jnp.square(covariance.factor) / diagonal[..., None], axis=1)
        log_determinant += jnp.sum(jnp.log1p(squared_norms), axis=-1)
    return log_determinant / diagonal.shape[-1]


def _compute_flatness(
    groups: ParameterGroups, settings: Settings, covariances: Sequence[LowRankCovariance]
) -> jax.Array:
    """Returns the model's flatness, adjusted towards its own for each dense matrix."""
    layer_logs = jnp.concatenate(list(map(_compute_log_flatness, covariances)))
    task_counts = jnp.concatenate([covariance.task_count for covariance in covariances])
    sizes = jnp.where(task_counts > 0, groups.layer_sizes, 0)
    model_log = safe_divide(jnp.sum(sizes * layer_logs), jnp.sum(sizes))
    is_dense = np.concatenate([~group.is_convolution & (group.rank > 0) for group in groups])
    ratios = jnp.exp(jnp.where(is_dense, layer_logs - model_log, 0))
    ratios = jnp.clip(ratios, *settings.own_flatness)
    return jnp.clip(jnp.exp(model_log), settings.least_flatness, settings.most_flatness) * ratios


def _normalize_sensitivities(groups: ParameterGroups, sensitivities: jax.Array) -> jax.Array:
    """Divides the loss's sensitivity to a relative parameter change by its RMS over the model.

    With this factor, λk grows about as the squared gradient, like the Fisher information: a
    convolution with 9 inputs is constrained far more than a wide dense layer.
    """
    scaled = safe_divide(sensitivities, jnp.max(sensitivities))
    sizes = jnp.where(scaled > 0, groups.layer_sizes, 0)  # Frozen parameters are excluded.
    return safe_divide(scaled, safe_sqrt(safe_divide(jnp.sum(sizes * scaled**2), jnp.sum(sizes))))
