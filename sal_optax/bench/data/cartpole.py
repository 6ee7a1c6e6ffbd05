"""A vectorized CartPole environment. Every step has a reward of 1."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

MAX_EPISODE_LENGTH = 500
_GRAVITY, _FORCE, _TIME_STEP = 9.8, 10.0, 0.02
_POLE_MASS, _TOTAL_MASS, _HALF_LENGTH = 0.1, 1.1, 0.5
_MAX_POSITION, _MAX_ANGLE = 2.4, 0.2095


class Environments(NamedTuple):
    """The episodes in progress."""

    states: jax.Array  # (count, 4): position, velocity, angle, angular velocity
    step_counts: jax.Array


class Transition(NamedTuple):
    """One step of each environment."""

    states: jax.Array
    actions: jax.Array
    next_states: jax.Array
    terminated: jax.Array
    done: jax.Array  # terminated or truncated


def reset_environments(key: jax.Array, count: int) -> Environments:
    """Starts `count` episodes near the equilibrium."""
    states = jax.random.uniform(key, (count, 4), minval=-0.05, maxval=0.05)
    return Environments(states, jnp.zeros(count, jnp.int32))


def _simulate_step(states: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, velocity, angle, angular_velocity = states.T
    cos, sin, moment = jnp.cos(angle), jnp.sin(angle), _POLE_MASS * _HALF_LENGTH
    thrust = (_FORCE * (2 * actions - 1) + moment * angular_velocity**2 * sin) / _TOTAL_MASS
    inertia = _HALF_LENGTH * (4 / 3 - _POLE_MASS * cos**2 / _TOTAL_MASS)
    angular_acceleration = (_GRAVITY * sin - cos * thrust) / inertia
    acceleration = thrust - moment * angular_acceleration * cos / _TOTAL_MASS
    rates = jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration], -1)
    states = states + _TIME_STEP * rates
    return states, (abs(states[:, 0]) > _MAX_POSITION) | (abs(states[:, 2]) > _MAX_ANGLE)


def step_environments(
    key: jax.Array, environments: Environments, actions: jax.Array
) -> tuple[Environments, Transition]:
    """Takes one step, and resets the environments whose episode has ended."""
    states, terminated = _simulate_step(environments.states, actions)
    step_counts = environments.step_counts + 1
    done = terminated | (step_counts >= MAX_EPISODE_LENGTH)
    next_states = jnp.where(done[:, None], reset_environments(key, len(actions)).states, states)
    transition = Transition(environments.states, actions, states, terminated, done)
    return Environments(next_states, jnp.where(done, 0, step_counts)), transition


def evaluate_policy(policy: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """Returns the mean return of `policy(key, states)` over 16 fixed episodes."""

    def step(carry: tuple[jax.Array, jax.Array], key: jax.Array) -> tuple[tuple, jax.Array]:
        states, is_running = carry
        states, terminated = _simulate_step(states, policy(key, states))
        return (states, is_running & ~terminated), is_running

    carry = reset_environments(jax.random.key(0), 16).states, jnp.ones(16, bool)
    _, rewards = jax.lax.scan(step, carry, jax.random.split(jax.random.key(1), MAX_EPISODE_LENGTH))
    return rewards.sum(0).mean()
