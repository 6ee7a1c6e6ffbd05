"""Proximal policy optimization on CartPole."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax.bench.data import cartpole
from sal_optax.bench.data.cartpole import Environments, Transition
from sal_optax.bench.models.mlp import ActorCritic
from sal_optax.bench.training.transforms import Outcome, TransformSpec

ENVIRONMENT_COUNT, HORIZON, EPOCH_COUNT, BATCH_SIZE = 16, 64, 4, 128
DISCOUNT, GAE_LAMBDA, RATIO_CLIP, ENTROPY_BONUS, GRADIENT_CLIP = 0.99, 0.95, 0.2, 0.01, 0.5
_REWARD = 0.1  # scaled so that the critic's gradient does not dominate the shared clipping
_NETWORK: Any = ActorCritic()


class PPORun(NamedTuple):
    """The settings of a run. An iteration is one rollout and 32 updates."""

    iteration_count: int = 80
    learning_rate: float = 3e-4
    anneal: bool = False  # decays the learning rate linearly to zero

    def __call__(self, spec: TransformSpec, seed: int, sources: Any = None) -> Outcome:
        state, returns = _init_state(spec, seed), []
        for iteration in range(self.iteration_count):
            rate = self.learning_rate * (1 - self.anneal * iteration / self.iteration_count)
            state = _train_iteration(spec, state, rate)
            if iteration + 1 > 0.8 * self.iteration_count:
                returns.append(float(_evaluate_stochastic_policy(state.params)))
        return Outcome(sum(returns) / len(returns), state.opt_state)


class _State(NamedTuple):
    key: jax.Array
    params: Any
    opt_state: Any
    environments: Environments


class _Rollout(NamedTuple):
    states: jax.Array
    actions: jax.Array
    log_probs: jax.Array  # under the policy that collected the rollout
    advantages: jax.Array
    returns: jax.Array


def _build_chain(spec: TransformSpec, rate: Any, batch: _Rollout) -> Any:
    clipping = optax.clip_by_global_norm(GRADIENT_CLIP)
    return optax.chain(clipping, spec.build(_compute_loss, batch), optax.adam(rate, eps=1e-5))


@functools.partial(jax.jit, static_argnums=0)
def _init_state(spec: TransformSpec, seed: int) -> _State:
    key, params_key, reset_key = jax.random.split(jax.random.key(seed), 3)
    environments = cartpole.reset_environments(reset_key, ENVIRONMENT_COUNT)
    params = _NETWORK.init(params_key, environments.states)
    _, rollout = jax.eval_shape(_collect_rollout, key, params, environments)
    batch = jax.tree.map(lambda x: x.update(shape=(BATCH_SIZE, *x.shape[1:])), rollout)
    return _State(key, params, _build_chain(spec, 0.0, batch).init(params), environments)


def _sample_actions(params: Any, key: jax.Array, states: jax.Array) -> jax.Array:
    return jax.random.categorical(key, _NETWORK.apply(params, states)[0])


def _compute_log_probs(logits: jax.Array, actions: jax.Array) -> jax.Array:
    return -optax.softmax_cross_entropy_with_integer_labels(logits, actions)


def _collect_rollout(
    key: jax.Array, params: Any, environments: Environments
) -> tuple[Environments, _Rollout]:
    def step(environments: Environments, keys: jax.Array) -> tuple[Environments, Transition]:
        actions = _sample_actions(params, keys[1], environments.states)
        return cartpole.step_environments(keys[0], environments, actions)

    def accumulate_gae(next_advantage: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
        td_error, done = inputs
        advantage = td_error + DISCOUNT * GAE_LAMBDA * jnp.where(done, 0, next_advantage)
        return advantage, advantage

    environments, steps = jax.lax.scan(step, environments, jax.random.split(key, (HORIZON, 2)))
    apply_fn = jax.vmap(functools.partial(_NETWORK.apply, params))
    logits, values = apply_fn(steps.states)
    next_values = jnp.where(steps.terminated, 0, apply_fn(steps.next_states)[1])
    inputs = _REWARD + DISCOUNT * next_values - values, steps.done
    _, advantages = jax.lax.scan(accumulate_gae, jnp.zeros(ENVIRONMENT_COUNT), inputs, reverse=True)
    log_probs = _compute_log_probs(logits, steps.actions)
    rollout = _Rollout(steps.states, steps.actions, log_probs, advantages, advantages + values)
    return environments, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rollout)


def _compute_loss(params: Any, batch: _Rollout) -> tuple[jax.Array, Any]:
    logits, values = _NETWORK.apply(params, batch.states)
    ratios = jnp.exp(_compute_log_probs(logits, batch.actions) - batch.log_probs)
    advantages = jax.nn.standardize(batch.advantages, epsilon=1e-8)
    clipped = jnp.clip(ratios, 1 - RATIO_CLIP, 1 + RATIO_CLIP)
    surrogate = jnp.minimum(ratios * advantages, clipped * advantages)
    entropy = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))
    losses = optax.l2_loss(values, batch.returns) - surrogate - ENTROPY_BONUS * entropy
    return losses.mean(), (logits, values)


@functools.partial(jax.jit, static_argnums=0)
def _train_iteration(spec: TransformSpec, state: _State, rate: float) -> _State:
    key, rollout_key, shuffle_key = jax.random.split(state.key, 3)
    environments, rollout = _collect_rollout(rollout_key, state.params, state.environments)

    def train_step(carry: tuple[Any, Any], rows: jax.Array) -> tuple[tuple[Any, Any], None]:
        params, opt_state = carry
        batch = jax.tree.map(lambda column: column[rows], rollout)
        grads, _ = jax.grad(_compute_loss, has_aux=True)(params, batch)
        tx = _build_chain(spec, rate, batch)
        updates, opt_state = tx.update(grads, opt_state, params, batch=batch)
        return (optax.apply_updates(params, updates), opt_state), None

    epochs = jnp.tile(jnp.arange(ENVIRONMENT_COUNT * HORIZON), (EPOCH_COUNT, 1))
    rows = jax.random.permutation(shuffle_key, epochs, axis=1, independent=True)
    carry = state.params, state.opt_state
    carry, _ = jax.lax.scan(train_step, carry, rows.reshape(-1, BATCH_SIZE))
    return _State(key, *carry, environments)


@jax.jit
def _evaluate_stochastic_policy(params: Any) -> jax.Array:
    return cartpole.evaluate_policy(functools.partial(_sample_actions, params))
