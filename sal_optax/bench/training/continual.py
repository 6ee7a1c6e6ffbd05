"""Trains one method from scratch on an on-device task stream.

Seed, strength, task and data are traced, so each method compiles once. Several runs can share
the device in a `vmap`.
"""

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal
from sal_optax import baselines
from sal_optax.bench.data.streams import Stream, sample_batch
from sal_optax.bench.models import MODELS
from sal_optax.bench.training.methods import Method, ReplayInputs, TrainingConfig, build_optimizer

MAX_SCAN_LENGTH = 100
MAX_CURVE_TASKS, CURVE_POINT_COUNT = 10, 64
IMPORTANCE_BATCH_COUNT = 4  # for a Fisher diagonal or an output sensitivity


class _Program(NamedTuple):
    """The static arguments of the compiled functions."""

    method: Method
    config: TrainingConfig
    vmap_size: int


class _TrainState(NamedTuple):
    params: Any
    opt_state: Any
    key: jax.Array
    strength: jax.Array
    seed: jax.Array  # of the replay buffer
    extra_args: dict[str, Any]


class StreamPosition(NamedTuple):
    """Where a scan starts."""

    task: int
    step: int  # within the task
    task_length: int
    is_joint: bool
    is_boundary: bool


class RunResult(NamedTuple):
    """The outcome of one seed at one strength."""

    final_scores: np.ndarray  # by task, at the end of the run
    task_end_scores: np.ndarray  # by task, at the end of that task
    detection_steps: list[int]
    step_ms: float  # of the whole vmap
    curve_steps: list[int]
    curves: dict[int, list[float]]  # by task, on one evaluation batch


def _map_runs(function: Callable[..., Any], vmap_size: int) -> Callable[..., Any]:
    # Even a vmap of size 1 would evaluate both branches of every cond.
    return jax.vmap(function) if vmap_size > 1 else function


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init_params(model: str, vmap_size: int, stream: Stream, seeds: Any) -> tuple[Any, jax.Array]:
    def init(seed: jax.Array) -> tuple[Any, jax.Array]:
        params_key, key = jax.random.split(jax.random.key(seed))
        return MODELS[model].init(params_key, stream.get_evaluation_batch(0, 0)[0][:1]), key

    return _map_runs(init, vmap_size)(seeds)


def _make_replay_inputs(config: TrainingConfig, stream: Stream, seed: jax.Array) -> ReplayInputs:
    def loss_fn(params: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        outputs: Any = MODELS[config.model].apply(params, batch[0])
        return config.loss_scale * stream.objective.loss(outputs, batch[1]).mean(), outputs

    rows = jax.ShapeDtypeStruct((config.batch_size,), jnp.int32)
    return ReplayInputs(
        loss_fn, jax.eval_shape(stream.get_examples, rows, rows), seed, MODELS[config.model].apply
    )


@functools.partial(jax.jit, static_argnums=0)
def _init_states(program: _Program, stream: Stream, *run_arguments: Any) -> _TrainState:
    method, config, vmap_size = program

    def init(params: Any, key: jax.Array, strength: jax.Array, seed: jax.Array) -> _TrainState:
        extra_args = {method.importance: optax.tree.zeros_like(params)} if method.importance else {}
        tx = build_optimizer(method, config, strength, _make_replay_inputs(config, stream, seed))
        return _TrainState(params, tx.init(params), key, strength, seed, extra_args)

    return _map_runs(init, vmap_size)(*run_arguments)


def sample_task_indices(
    stream: Stream, key: jax.Array, position: StreamPosition, shape: tuple[int, int]
) -> jax.Array:
    """Returns the task of each example of a scan, with `shape` (steps, batch size)."""
    uniform, task_count = jax.random.uniform(key, shape), len(stream.spans)
    progress = (position.step + jnp.arange(shape[0])[:, None]) / position.task_length
    nearby = position.task + jnp.floor(progress + stream.blur * (2 * uniform - 1))
    tasks = jnp.where(position.is_joint, uniform * task_count, nearby)
    return jnp.clip(tasks.astype(jnp.int32), 0, task_count - 1)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _train_steps(
    program: _Program, count: int, states: _TrainState, stream: Stream, position: StreamPosition
) -> tuple[_TrainState, jax.Array]:
    method, config, vmap_size = program

    def train_step(state: _TrainState, key_and_tasks: Any) -> tuple[_TrainState, Any]:
        params, opt_state, _, strength, seed, extra_args = state
        replay_inputs = _make_replay_inputs(config, stream, seed)
        batch = sample_batch(stream, *key_and_tasks)
        grads, _ = jax.grad(replay_inputs.loss_fn, has_aux=True)(params, batch)
        tx = build_optimizer(method, config, strength, replay_inputs)
        updates, opt_state = tx.update(grads, opt_state, params, batch=batch, **extra_args)
        state = state._replace(params=optax.apply_updates(params, updates), opt_state=opt_state)
        if method.detects_boundaries:
            return state, sal.report(opt_state)["protect/consolidations"]
        return state, 0

    def scan_steps(state: _TrainState) -> tuple[_TrainState, jax.Array]:
        key, task_key, row_key = jax.random.split(state.key, 3)
        opt_state = state.opt_state
        if method.needs_boundaries:
            opt_state = jax.lax.cond(position.is_boundary, sal.consolidate, lambda s: s, opt_state)
        tasks = sample_task_indices(stream, task_key, position, (count, config.batch_size))
        state = state._replace(key=key, opt_state=opt_state)
        return jax.lax.scan(train_step, state, (jax.random.split(row_key, count), tasks))

    return _map_runs(scan_steps, vmap_size)(states)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _estimate_importance(
    name: str, config: TrainingConfig, vmap_size: int, states: Any, stream: Stream, task: int
) -> dict[str, Any]:
    def apply_fn(params: Any, single_input: jax.Array) -> Any:
        return MODELS[config.model].apply(params, single_input[None])

    def compute_sampled_loss(params: Any, example: Any) -> jax.Array:
        outputs = apply_fn(params, example[0])
        targets = stream.objective.sample_targets(example[1], jax.lax.stop_gradient(outputs))
        return stream.objective.loss(outputs, targets)[0]

    def estimate(state: _TrainState) -> dict[str, Any]:
        count = IMPORTANCE_BATCH_COUNT * config.batch_size
        row_key, label_key = jax.random.split(jax.random.fold_in(state.key, 3))
        inputs, _ = sample_batch(stream, row_key, jnp.full(count, task))
        if name == "sensitivity":
            return {name: baselines.output_sensitivity(apply_fn, state.params, inputs)}
        examples = (inputs, jax.random.split(label_key, count))
        return {name: baselines.fisher_diagonal(compute_sampled_loss, state.params, examples)}

    return _map_runs(estimate, vmap_size)(states)


@functools.partial(jax.jit, static_argnums=0)
def _add_reference(program: _Program, states: Any, stream: Stream, task: int) -> _TrainState:
    method, config, vmap_size = program

    def add(state: _TrainState) -> _TrainState:
        tasks = jnp.full(IMPORTANCE_BATCH_COUNT * config.batch_size, task)
        inputs, _ = sample_batch(stream, jax.random.fold_in(state.key, 3), tasks)
        tx = build_optimizer(
            method, config, state.strength, _make_replay_inputs(config, stream, state.seed)
        )
        return state._replace(
            opt_state=sal.add_reference(tx, state.opt_state, state.params, [inputs])
        )

    return _map_runs(add, vmap_size)(states)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate_task(
    model: str, vmap_size: int, params: Any, stream: Stream, task: int, batch_count: int
) -> Any:
    def evaluate(weights: Any) -> jax.Array:
        def add_batch(index: jax.Array, sums: jax.Array) -> jax.Array:
            inputs, targets, mask = stream.get_evaluation_batch(index, task)
            outputs: Any = MODELS[model].apply(weights, inputs)
            scores = stream.objective.score(outputs, targets)
            return sums + jnp.array([jnp.sum(scores, where=mask), mask.sum()])

        total, count = jax.lax.fori_loop(0, batch_count, add_batch, jnp.zeros(2))
        return total / count

    return _map_runs(evaluate, vmap_size)(params)


def train_on_stream(
    method: Method,
    config: TrainingConfig,
    stream: Stream,
    task_lengths: Sequence[int],
    trials: Sequence[tuple[int, float]],
    *,
    record_curves: bool = False,
    max_scan_length: int = MAX_SCAN_LENGTH,
    on_steps: Callable[[int], None] = lambda step_count: None,
) -> list[RunResult]:
    """Runs each (seed, strength) of `trials` as one element of a `vmap`."""
    size, common_length = len(trials), math.gcd(*task_lengths)
    scan_length = max(n for n in range(1, max_scan_length + 1) if common_length % n == 0)
    program = _Program(method._replace(is_joint=False), config, size)  # joint shares Adam's program
    seeds, strengths = (np.squeeze(column) for column in zip(*trials, strict=True))
    seeds, strengths = seeds.astype(np.uint32), strengths.astype(np.float32)
    params, keys = _init_params(config.model, size, stream, seeds)
    states = _init_states(program, stream, params, keys, strengths, seeds)

    def evaluate(tasks: Iterable[int], batch_count: int = len(stream.held_out)) -> np.ndarray:
        arguments = config.model, size, states.params, stream
        return np.reshape([_evaluate_task(*arguments, t, batch_count) for t in tasks], (-1, size))

    plotted = np.unique(np.linspace(0, len(task_lengths) - 1, MAX_CURVE_TASKS).astype(int)).tolist()
    points = {0: evaluate(plotted, 1)} if record_curves else {}
    consolidations, seconds, task_end_scores = [], [], []
    for task, length in enumerate(task_lengths):
        if task and method.importance:
            extra = _estimate_importance(method.importance, config, size, states, stream, task - 1)
            states = jax.block_until_ready(states._replace(extra_args=extra))
        if task and method.adds_reference:
            states = jax.block_until_ready(_add_reference(program, states, stream, task - 1))
        for step in range(0, length, scan_length):
            position = StreamPosition(task, step, length, method.is_joint, task > 0 and step == 0)
            start_time = time.perf_counter()
            states, counts = _train_steps(program, scan_length, states, stream, position)
            consolidations.append(np.reshape(np.asarray(counts), (size, scan_length)))
            seconds.append(time.perf_counter() - start_time)
            steps_done = scan_length * len(seconds)
            if record_curves and len(points) <= CURVE_POINT_COUNT * steps_done / sum(task_lengths):
                points[steps_done] = evaluate(plotted, 1)
            on_steps(scan_length)
        task_end_scores.append(evaluate([task]))

    final_scores = evaluate(range(len(task_lengths)))
    detections = np.diff(np.concatenate(consolidations, 1), prepend=0)
    step_ms = 1000 * float(np.mean(seconds[1:] or seconds)) / scan_length  # the first scan compiles
    return [
        RunResult(
            final_scores[:, run],
            np.concatenate(task_end_scores)[:, run],
            np.flatnonzero(detections[run]).tolist(),
            step_ms,
            list(points),
            {task: [float(p[i, run]) for p in points.values()] for i, task in enumerate(plotted)},
        )
        for run in range(size)
    ]
