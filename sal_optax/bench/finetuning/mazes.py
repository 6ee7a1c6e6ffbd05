"""PPO learns four of Jumanji's random mazes in turn, with the task boundaries given."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jumanji.environments.routing.maze import generator, types
from jumanji.environments.routing.maze.env import Maze

import sal_optax as sal
from sal_optax import baselines
from sal_optax.bench.models.mlp import MLP

TASK_COUNT, SIDE = 4, 5
_ITERATION_COUNT, _ENVIRONMENT_COUNT, _HORIZON, _BATCH_SIZE = 100, 32, 16, 64
_DISCOUNT, _GAE_LAMBDA, _RATIO_CLIP, _ENTROPY_BONUS = 0.9, 0.9, 0.2, 0.03
_TIME_LIMIT = 20
_REFERENCE_BATCH_COUNT = 8  # the last rollout of a task
_ACTOR: Any = MLP((64, 64, 4))
_CRITIC: Any = MLP((64, 64, 1))


class MazeMethod(NamedTuple):
    build: Callable[[Any], Any]  # from a strength to the stage before Adam
    grid_center: float | None = None  # None for a method that runs with its defaults
    importance: str | None = None  # the keyword that it needs at a boundary


def _compute_logits(params: Any, observations: jax.Array) -> jax.Array:
    return _ACTOR.apply(params["actor"], observations)


def _compute_values(params: Any, observations: jax.Array) -> jax.Array:
    return _CRITIC.apply(params["critic"], observations)[:, 0]


def _build_protect_outputs(strength: Any) -> optax.GradientTransformation:
    shapes = [jax.ShapeDtypeStruct((_BATCH_SIZE, 3 * SIDE**2), jnp.float32)] * 3
    mask = {"actor": True, "critic": False}
    return sal.protect_outputs(
        _compute_logits, shapes, divergence="kl", strength=strength, mask=mask
    )


def _on_actor(factory: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The critic stays free for every method, since only the policy is scored."""
    return lambda strength: optax.masked(factory(strength), {"actor": True, "critic": False})


METHODS = {
    "adamw": MazeMethod(lambda _: optax.identity()),
    "l2": MazeMethod(_on_actor(baselines.l2_anchor), 0.01),
    "online-ewc": MazeMethod(_on_actor(baselines.online_ewc), 10.0, "fisher"),
    "mas": MazeMethod(_on_actor(baselines.mas), 0.01, "sensitivity"),
    "protect-told": MazeMethod(_on_actor(functools.partial(sal.protect, detect=False))),
    "protect-outputs": MazeMethod(_build_protect_outputs),
}


class _Rollout(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    advantages: jax.Array
    returns: jax.Array


@functools.cache
def _get_environment() -> Maze:
    with jax.ensure_compile_time_eval():
        return Maze(generator.RandomGenerator(SIDE, SIDE), time_limit=_TIME_LIMIT)


def _reset_agent(maze: Any, key: jax.Array) -> Any:
    """Keeps the walls and the target, and places the agent on a random free cell."""
    is_free = ~maze.walls.at[*maze.target_position].set(True).ravel()
    position = types.Position(*divmod(jax.random.categorical(key, jnp.log(is_free * 1.0)), SIDE))
    action_mask = _get_environment()._compute_action_mask(maze.walls, position)
    return maze.replace(agent_position=position, action_mask=action_mask)


@jax.vmap
def _observe(state: Any) -> jax.Array:
    cells = (row * SIDE + column for row, column in (state.agent_position, state.target_position))
    return jnp.concatenate(
        [*(jax.nn.one_hot(cell, SIDE**2) for cell in cells), state.walls.ravel()]
    )


def _reset_agents(maze: Any, key: jax.Array, count: int) -> Any:
    return jax.vmap(_reset_agent, (None, 0))(maze, jax.random.split(key, count))


def _collect_rollout(params: Any, maze: Any, states: Any, key: jax.Array) -> tuple[Any, _Rollout]:
    def act(states: Any, keys: jax.Array) -> tuple[Any, Any]:
        observations = _observe(states)
        actions = jax.random.categorical(keys[0], logits := _compute_logits(params, observations))
        states, timestep = jax.vmap(_get_environment().step)(states, actions)
        fresh = _reset_agents(maze, keys[1], _ENVIRONMENT_COUNT)
        states = jax.vmap(optax.tree.where)(timestep.last(), fresh, states)
        log_probs = -optax.losses.softmax_cross_entropy_with_integer_labels(logits, actions)
        values = _compute_values(params, observations)
        return states, (
            observations,
            actions,
            log_probs,
            values,
            timestep.reward,
            timestep.discount,
        )

    states, (*columns, values, rewards, discounts) = jax.lax.scan(
        act, states, jax.random.split(key, (_HORIZON, 2))
    )

    def accumulate_return(following: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        value, reward, discount = step
        lambda_return = reward + _DISCOUNT * discount * following
        return value + _GAE_LAMBDA * (lambda_return - value), lambda_return

    last_values = _compute_values(params, _observe(states))
    _, returns = jax.lax.scan(
        accumulate_return, last_values, (values, rewards, discounts), reverse=True
    )
    rollout = _Rollout(*columns, returns - values, returns)  # pyright: ignore[reportCallIssue]
    return states, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rollout)


def _compute_loss(params: Any, batch: _Rollout) -> jax.Array:
    logits, advantages = (
        _compute_logits(params, batch.observations),
        jax.nn.standardize(batch.advantages),
    )
    ratios = jnp.exp(
        -optax.losses.softmax_cross_entropy_with_integer_labels(logits, batch.actions)
        - batch.log_probs
    )
    surrogate = jnp.minimum(
        ratios * advantages, jnp.clip(ratios, 1 - _RATIO_CLIP, 1 + _RATIO_CLIP) * advantages
    )
    entropy = optax.losses.softmax_cross_entropy(logits, jax.nn.softmax(logits))
    value_loss = optax.losses.l2_loss(_compute_values(params, batch.observations), batch.returns)
    return jnp.mean(value_loss - surrogate - _ENTROPY_BONUS * entropy)


def _compute_success_rate(params: Any, key: jax.Array, maze: Any) -> jax.Array:
    """Returns the percentage of episodes that reach the target within the time limit."""

    def act(states: Any, key: jax.Array) -> tuple[Any, Any]:
        actions = jax.random.categorical(key, _compute_logits(params, _observe(states)))
        states, timestep = jax.vmap(_get_environment().step)(states, actions)
        return states, timestep.reward

    _, rewards = jax.lax.scan(
        act, _reset_agents(maze, key, 256), jax.random.split(key, _TIME_LIMIT)
    )
    return 100 * jnp.mean(jnp.max(rewards, axis=0))


def _estimate_importance(name: str, params: Any, observations: jax.Array, key: jax.Array) -> Any:
    def apply_fn(actor: Any, observation: jax.Array) -> jax.Array:
        return _ACTOR.apply(actor, observation[None])[0]

    def compute_log_prob(actor: Any, example: Any) -> jax.Array:
        return jax.nn.log_softmax(apply_fn(actor, example[0]))[example[1]]

    if name == "sensitivity":
        importance = baselines.output_sensitivity(apply_fn, params["actor"], observations)
    else:
        actions = jax.random.categorical(key, _compute_logits(params, observations))
        importance = baselines.fisher_diagonal(
            compute_log_prob, params["actor"], (observations, actions)
        )
    return {name: {"actor": importance, "critic": None}}


@functools.partial(jax.jit, static_argnums=0)
def train_on_mazes(name: str, strength: Any, seed: Any) -> jax.Array:
    """Returns the success rate on every maze (columns) after each task (rows)."""
    method, (maze_key, actor_key, critic_key, key) = (
        METHODS[name],
        jax.random.split(jax.random.key(seed), 4),
    )
    mazes, _ = jax.vmap(_get_environment().reset)(jax.random.split(maze_key, TASK_COUNT))
    example = _observe(mazes)
    params = {"actor": _ACTOR.init(actor_key, example), "critic": _CRITIC.init(critic_key, example)}
    tx = optax.chain(
        optax.clip_by_global_norm(0.5), method.build(strength), optax.adamw(1e-3, eps=1e-5)
    )

    def estimate_importance(params: Any, observations: jax.Array, key: jax.Array) -> Any:
        return (
            _estimate_importance(method.importance, params, observations, key)
            if method.importance
            else {}
        )

    def train_task(carry: Any, task: Any) -> tuple[Any, jax.Array]:
        (params, opt_state, extra_args), (maze, key) = carry, task

        def train_step(carry: Any, batch: _Rollout) -> tuple[Any, None]:
            params, opt_state = carry
            updates, opt_state = tx.update(
                jax.grad(_compute_loss)(params, batch), opt_state, params, **extra_args
            )
            return (optax.apply_updates(params, updates), opt_state), None

        def run_iteration(carry: Any, keys: jax.Array) -> tuple[Any, None]:
            states, rollout = _collect_rollout(carry[0][0], maze, carry[1], keys[0])
            order = jax.random.permutation(keys[1], _ENVIRONMENT_COUNT * _HORIZON)
            batches = jax.tree.map(lambda x: x[order.reshape(-1, _BATCH_SIZE)], rollout)
            return (
                jax.lax.scan(train_step, carry[0], batches)[0],
                states,
                batches.observations,
            ), None

        observations = jnp.zeros((_REFERENCE_BATCH_COUNT, _BATCH_SIZE, example.shape[-1]))
        start = (params, opt_state), _reset_agents(maze, key, _ENVIRONMENT_COUNT), observations
        ((params, opt_state), _, observations), _ = jax.lax.scan(
            run_iteration, start, jax.random.split(key, (_ITERATION_COUNT, 2))
        )
        if name == "protect-outputs":
            opt_state = sal.add_reference(tx, opt_state, params, observations)
        elif name != "adamw":
            opt_state = sal.consolidate(opt_state)
        extra_args = estimate_importance(params, jnp.concatenate(observations), key)
        return (params, opt_state, extra_args), jax.vmap(
            functools.partial(_compute_success_rate, params, key)
        )(mazes)

    carry = params, tx.init(params), estimate_importance(params, example, key)
    return jax.lax.scan(train_task, carry, (mazes, jax.random.split(key, TASK_COUNT)))[1]
