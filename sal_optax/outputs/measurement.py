"""Measures the scales of the regularization: the divergence, the loss's unit, and the budget."""

import math

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.numerics import get_ema_step_size, incremental_update, safe_divide, safe_sqrt
from sal_optax.curvature.kronecker import compute_quadratic_form
from sal_optax.outputs.model import ByName, Model
from sal_optax.outputs.stacks import concatenate_by_name
from sal_optax.outputs.state import ProtectOutputsState, Statistics

MEASUREMENT_INTERVAL = 4
_HELD_OUT_FRACTION = 1 / 2  # of a batch, in each measurement
_MEASUREMENT_STEP_SIZE = 0.25
_MAX_CORRECTION = 1000.0
_NORM_STEP_SIZE = 0.01
_MAX_NORM_GROWTH = 10.0  # one gradient counts for at most this many running means
_BUDGET_SETPOINT = 0.85  # of `max_divergence`, since the measurement is noisy
_BUDGET_PROPORTIONAL_GAIN = 2.0
_BUDGET_INTEGRAL_GAIN = 0.1


def measure_divergence(
    model: Model, state: ProtectOutputsState, params: ByName, anchors: ByName
) -> Statistics:
    """Updates the running means of the held-out divergence and of its quadratic prediction."""
    statistics = state.statistics
    index = statistics.age // MEASUREMENT_INTERVAL
    quadratic_forms = [
        compute_quadratic_form(
            stack.get_curvature(state.curvature),
            stack.to_matrices(params) - stack.to_matrices(anchors),
        )
        for stack in model.stacks
    ]
    predicted = jnp.sum(jnp.stack(quadratic_forms)) / 2
    rows = state.held_out.read_rows(index, model.config.get_row_count(_HELD_OUT_FRACTION))
    measured = model.compute_divergences(model.apply(params, rows.inputs), rows.targets, rows.masks)
    # After `forget_examples` nothing can be measured, so the last ratio stays in force.
    uncorrected = safe_divide(predicted / len(model.terms), state.nats_per_unit)
    extrapolated = statistics.measured_ema * safe_divide(predicted, statistics.predicted_ema)
    extrapolated = jnp.where(statistics.predicted_ema > 0, extrapolated, uncorrected)
    measured = jnp.where(state.held_out.row_count > 0, measured, extrapolated)
    step_size = get_ema_step_size(_MEASUREMENT_STEP_SIZE, index + 1)
    updated = statistics._replace(
        measured_ema=incremental_update(measured, statistics.measured_ema, step_size),
        predicted_ema=incremental_update(predicted, statistics.predicted_ema, step_size),
        predicted=predicted,
    )
    return optax.tree.where(jnp.isfinite(jnp.sum(measured) + predicted), updated, statistics)


def compute_curvature_correction(state: ProtectOutputsState) -> jax.Array:
    """Returns measured over predicted divergence: the factors miss what layers do together."""
    measured = jnp.sum(state.nats_per_unit * state.statistics.measured_ema)
    ratio = safe_divide(measured, state.statistics.predicted_ema, default=1.0)
    return jnp.clip(ratio, 1 / _MAX_CORRECTION, _MAX_CORRECTION)


def update_gradient_norms(mean_norms: jax.Array, norms: jax.Array, age: jax.Array) -> jax.Array:
    norms = jnp.where(mean_norms > 0, jnp.minimum(norms, _MAX_NORM_GROWTH * mean_norms), norms)
    return incremental_update(norms, mean_norms, get_ema_step_size(_NORM_STEP_SIZE, age + 1))


def compute_loss_scale(
    model: Model, state: ProtectOutputsState, mean_norms: jax.Array
) -> jax.Array:
    """Returns the loss's units per nat, as the training gradient's norm over a sampled one's.

    It is 1 / N for a mean cross-entropy over N positions of data like the reference. A parameter
    that the outputs do not depend on, such as a new head or a critic, does not count.
    """
    traces = [
        stack.sum_by_parameter(stack.get_curvature(state.curvature).mean_eigenvalue)
        * float(math.prod(stack.factorization.matrix_shape[1:]))
        for stack in model.stacks
    ]
    traces = concatenate_by_name(model.stacks, traces)
    return safe_divide(
        safe_sqrt(jnp.sum(jnp.square(mean_norms), where=traces > 0)), safe_sqrt(jnp.sum(traces))
    )


def update_budget(
    statistics: Statistics, max_divergence: jax.Array
) -> tuple[Statistics, jax.Array]:
    """Returns the factor on `strength`, from a PI controller on the log of the divergence.

    The optimizer's step noise adds divergence that no penalty removes, so the integral stops
    growing while most of the update is already clipped.
    """
    error = jnp.log(
        jnp.clip(statistics.divergence / (_BUDGET_SETPOINT * max_divergence), 1 / jnp.e, jnp.e)
    )
    is_saturated = (error > 0) & (statistics.clipped_fraction > 0.5)
    integral = statistics.budget_integral + jnp.where(
        is_saturated, 0, _BUDGET_INTEGRAL_GAIN * error
    )
    integral = jnp.clip(integral, 0, jnp.log(_MAX_CORRECTION))
    factor = jnp.exp(integral + _BUDGET_PROPORTIONAL_GAIN * error)
    return statistics._replace(budget_integral=integral), factor
