"""Deep Q-learning on CartPole, with gradient clipping."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax.bench.data import cartpole
from sal_optax.bench.data.cartpole import Environments, Transition
from sal_optax.bench.models.mlp import make_he_mlp
from sal_optax.bench.training.transforms import Outcome, TransformSpec

ENVIRONMENT_COUNT, BUFFER_SIZE, BATCH_SIZE, DISCOUNT = 8, 10_000, 64, 0.99
SCAN_LENGTH = 200  # also the evaluation period
_NETWORK: Any = make_he_mlp((64, 64, 2))


class DQNRun(NamedTuple):
    """The settings of a run. They are traced, so all runs share a compilation."""

    step_count: int = 12_000
    learning_rate: float = 1e-3
    clip: float = 10.0
    target_update_period: int = 500

    def __call__(self, spec: TransformSpec, seed: int, sources: Any = None) -> Outcome:
        state, returns = _init_state(spec, self, seed), []
        for first_step in range(0, self.step_count, SCAN_LENGTH):
            state = _train_steps(spec, self, state, first_step)
            if first_step + SCAN_LENGTH > 0.7 * self.step_count:
                returns.append(float(_evaluate_greedy_policy(state.params)))
        return Outcome(sum(returns) / len(returns), state.opt_state)


class _State(NamedTuple):
    key: jax.Array
    params: Any
    target_params: Any
    opt_state: Any
    environments: Environments
    buffer: Transition


def _compute_loss(params: Any, batch: Transition, target: Any) -> tuple[jax.Array, jax.Array]:
    next_values = jnp.where(batch.terminated, 0, _NETWORK.apply(target, batch.next_states).max(-1))
    values = _NETWORK.apply(params, batch.states)[jnp.arange(len(next_values)), batch.actions]
    return jnp.square(values - 1 - DISCOUNT * next_values).mean(), values


def _build_chain(spec: TransformSpec, run: DQNRun, buffer: Transition, target: Any) -> Any:
    batch = jax.tree.map(lambda column: column[:BATCH_SIZE], buffer)
    transform = spec.build(_compute_loss, batch, target=target)
    clipping = optax.clip_by_global_norm(run.clip)
    return optax.chain(clipping, transform, optax.adam(run.learning_rate))


@functools.partial(jax.jit, static_argnums=0)
def _init_state(spec: TransformSpec, run: DQNRun, seed: int) -> _State:
    key, params_key, reset_key = jax.random.split(jax.random.key(seed), 3)
    environments = cartpole.reset_environments(reset_key, ENVIRONMENT_COUNT)
    params = _NETWORK.init(params_key, environments.states)
    _, example = cartpole.step_environments(key, environments, jnp.zeros(ENVIRONMENT_COUNT, "i4"))
    buffer = jax.tree.map(lambda x: jnp.zeros((BUFFER_SIZE, *x.shape[1:]), x.dtype), example)
    opt_state = _build_chain(spec, run, buffer, params).init(params)
    return _State(key, params, params, opt_state, environments, buffer)


@functools.partial(jax.jit, static_argnums=0)
def _train_steps(spec: TransformSpec, run: DQNRun, state: _State, first_step: int) -> _State:
    def train_step(state: _State, step: jax.Array) -> tuple[_State, None]:
        key, params, target, opt_state, environments, buffer = state
        key, explore_key, action_key, reset_key, batch_key = jax.random.split(key, 5)
        epsilon = jnp.maximum(0.05, 1 - step / (0.4 * run.step_count))
        actions = jnp.where(
            jax.random.uniform(explore_key, (ENVIRONMENT_COUNT,)) < epsilon,
            jax.random.randint(action_key, (ENVIRONMENT_COUNT,), 0, 2),
            _NETWORK.apply(params, environments.states).argmax(-1),
        )
        environments, transition = cartpole.step_environments(reset_key, environments, actions)
        offset = ENVIRONMENT_COUNT * step % BUFFER_SIZE
        store = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
        buffer = jax.tree.map(store, buffer, transition)

        stored_count = jnp.minimum(ENVIRONMENT_COUNT * (step + 1), BUFFER_SIZE)
        rows = jax.random.randint(batch_key, (BATCH_SIZE,), 0, stored_count)
        batch = jax.tree.map(lambda column: column[rows], buffer)
        grads, _ = jax.grad(_compute_loss, has_aux=True)(params, batch, target)
        tx = _build_chain(spec, run, buffer, target)
        updates, opt_state = tx.update(grads, opt_state, params, batch=batch, target=target)
        params = optax.apply_updates(params, updates)
        target = optax.tree.where(step % run.target_update_period == 0, params, target)
        return _State(key, params, target, opt_state, environments, buffer), None

    return jax.lax.scan(train_step, state, first_step + jnp.arange(SCAN_LENGTH))[0]


@jax.jit
def _evaluate_greedy_policy(params: Any) -> jax.Array:
    return cartpole.evaluate_policy(lambda key, states: _NETWORK.apply(params, states).argmax(-1))
