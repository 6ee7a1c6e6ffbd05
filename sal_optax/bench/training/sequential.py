"""Fine-tunes a pretrained model on its stream's tasks in sequence, and evaluates it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal
from sal_optax.bench.data.pretrained_streams import Batch, PretrainedStream
from sal_optax.bench.models import Weights, adapters
from sal_optax.bench.training.sequential_config import RunConfig, Sizes

type Track = Callable[[Sequence[Any], str], Iterable[Any]]  # shows progress with a description
type Items = tuple[tuple[str, Any], ...]  # a hashable dict
type ReplayTerm = tuple[Batch, jax.Array, float]  # rows, their target log-probabilities, weight

_REPLAY_FRACTION = 0.25  # of a batch
_REPLAY_ROWS_PER_TASK = 64
_EVALUATION_TARGET_COUNT = 512  # per batch; each target has logits for the whole vocabulary


def _apply_model(
    stream: PretrainedStream, weights: Weights, batch: Batch, use_batch_stats: bool = False
) -> tuple[jax.Array, Weights]:
    with adapters.attach_adapters(weights) as base_weights:
        return stream.forward(base_weights, batch, use_batch_stats)


@functools.partial(jax.jit, static_argnums=0)
def predict_log_probs(stream: PretrainedStream, weights: Weights, batch: Batch) -> jax.Array:
    """Returns the model's log-probabilities, with any adapters in `weights` applied."""
    return jax.nn.log_softmax(_apply_model(stream, weights, batch)[0])


def _compute_cross_entropy(logits: jax.Array, batch: Batch) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


@jax.jit
def _compute_kl(logits: jax.Array, target_log_probs: jax.Array) -> jax.Array:
    log_probs = jax.nn.log_softmax(logits)
    return optax.losses.kl_divergence_with_log_targets(log_probs, target_log_probs).mean()


def _compute_loss(stream: Any, params: Weights, batch: Batch, frozen: Weights) -> tuple[Any, Any]:
    logits, _ = _apply_model(stream, params | frozen, batch)
    return _compute_cross_entropy(logits, batch), logits


def _take_rows(batch: Batch, rows: slice | np.ndarray) -> Batch:
    return {name: column[rows] for name, column in batch.items()}


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *columns: np.concatenate(columns), *batches)


def _split_batch(batch: Batch, size: int) -> list[Batch]:
    return [_take_rows(batch, slice(i, i + size)) for i in range(0, len(batch["targets"]), size)]


def _average_in_chunks(metric_fn: Callable[[Batch], Any], batch: Batch) -> Any:
    chunks = _split_batch(batch, max(_EVALUATION_TARGET_COUNT // batch["targets"][0].size, 1))
    row_counts = [len(chunk["targets"]) for chunk in chunks]
    return np.average([metric_fn(chunk) for chunk in chunks], 0, row_counts).tolist()


@functools.partial(jax.jit, static_argnums=0)
def _compute_metrics(stream: PretrainedStream, weights: Weights, batch: Batch) -> jax.Array:
    loss, logits = _compute_loss(stream, weights, batch, {})
    return jnp.stack([loss, 100 * jnp.mean(logits.argmax(-1) == batch["targets"])])


def _evaluate_loss_and_accuracy(stream: Any, weights: Weights, batch: Batch) -> list[float]:
    return _average_in_chunks(functools.partial(_compute_metrics, stream, weights), batch)


def evaluate_kl(stream: PretrainedStream, weights: Weights, batch: Batch) -> float:
    """Returns the mean KL divergence from the checkpoint's predictions."""

    def compute_chunk_kl(chunk: Batch) -> float:
        log_probs = (predict_log_probs(stream, w, chunk) for w in (weights, stream.weights))
        return float(_compute_kl(*log_probs))

    return _average_in_chunks(compute_chunk_kl, batch)


_init_osf_once = functools.lru_cache(maxsize=1)(
    lambda stream, layers: adapters.init_osf(stream.weights, layers)
)


def split_weights(
    stream: PretrainedStream, parameterization: str, rng: np.random.Generator
) -> tuple[Weights, Weights]:
    """Returns the trainable and the frozen arrays for "full", "lora" or "osf" fine-tuning."""
    frozen = dict(stream.weights)
    if parameterization == "full":
        return {name: frozen.pop(name) for name in stream.trainable_names}, frozen
    params = {name: frozen.pop(name) for name in stream.new_names}
    kernels = [name for name in stream.trainable_names if name.endswith(".kernel")]
    layers = tuple(name.removesuffix(".kernel") for name in kernels if name not in params)
    if parameterization == "lora":
        adapter_params, adapter_frozen = adapters.init_lora(stream.weights, layers, rng)
    else:
        adapter_params, adapter_frozen = _init_osf_once(stream, layers)
    return params | adapter_params, frozen | adapter_frozen


class _SeedData(NamedTuple):
    """The data that all methods share for one seed."""

    reference: Batch
    training: list[Batch]  # by task
    held_out: list[Batch]
    held_out_reference: Batch
    initial_scores: list[list[float]]


@functools.lru_cache(maxsize=4)
def _sample_data(stream: PretrainedStream, sizes: Sizes, seed: int, validation: bool) -> _SeedData:
    reference_rng, training_rng, held_out_rng = np.random.default_rng([seed, 0]).spawn(3)
    split, tasks = "validation" if validation else "test", range(len(stream.tasks))
    held_out = [stream.sample_task(held_out_rng, split, task, sizes.scored) for task in tasks]
    row_count = sizes.steps * sizes.batch_size
    return _SeedData(
        stream.sample_reference(reference_rng, "train", sizes.calibration * sizes.batch_size),
        [stream.sample_task(training_rng, "train", task, row_count) for task in tasks],
        held_out,
        stream.sample_reference(held_out_rng, split, sizes.scored),
        [_evaluate_loss_and_accuracy(stream, stream.weights, batch) for batch in held_out],
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_gradient(
    stream: PretrainedStream,
    use_batch_stats: bool,
    params: Weights,
    frozen: Weights,
    batch: Batch,
    replay: ReplayTerm | None,
) -> tuple[Weights, Weights]:
    def loss_fn(params: Weights) -> tuple[jax.Array, Weights]:
        rows = jax.tree.map(lambda *x: jnp.concatenate(x), batch, replay[0]) if replay else batch
        logits, batch_stats = _apply_model(stream, params | frozen, rows, use_batch_stats)
        new_logits, replay_logits = jnp.split(logits, [len(batch["targets"])])
        penalty = replay[2] * _compute_kl(replay_logits, replay[1]) if replay else 0
        return _compute_cross_entropy(new_logits, batch) + penalty, batch_stats

    grads, batch_stats = jax.grad(loss_fn, has_aux=True)(params)
    return adapters.project_osf_gradients(grads, frozen), batch_stats


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _apply_update(
    tx: Any, params: Weights, opt_state: Any, grads: Weights, rate: float, **extra_args: Any
) -> tuple[Weights, Any]:
    updates, opt_state = tx.update(grads, opt_state, params, **extra_args)
    return optax.tree.add_scale(params, -rate, updates), opt_state


@functools.cache  # runs that differ only in learning rate or seed share a compiled update
def _build_optimizer(
    stream: Any, rehearse: bool, protect: bool, settings: Items, batch: Items, frozen: Items
) -> optax.GradientTransformation:
    transforms = []
    if rehearse:
        loss_fn, kwargs = functools.partial(_compute_loss, stream), {"frozen": dict(frozen)}
        transforms.append(sal.rehearse(loss_fn, dict(batch), example_kwargs=kwargs))
    if protect:
        transforms.append(sal.protect(**dict(settings)))
    return optax.chain(*transforms, optax.scale_by_adam())


class _Trainer:
    """The weights, optimizer state and replay buffer of one run."""

    def __init__(self, stream: PretrainedStream, run: RunConfig, reference: Batch, track: Track):
        self.stream, self.run, self.track, self.buffer = stream, run, track, reference
        self.rng, method = np.random.default_rng([run.seed, 1]), run.method
        params, self.frozen = split_weights(stream, run.parameterization, self.rng)
        self.params = jax.tree.map(jnp.copy, params)  # updates donate them
        batches = _split_batch(reference, run.sizes.batch_size)
        shapes = jax.eval_shape(lambda *trees: trees, batches[0], self.frozen)
        shapes = (tuple(tree.items()) for tree in shapes)
        self.tx = _build_optimizer(stream, method.rehearse, method.protect, run.settings, *shapes)
        self.opt_state = self.tx.init(self.params)
        if method.protect:
            arguments = self.tx, self.opt_state, self.params, track(batches, "calibrating")
            loss_fn = functools.partial(_compute_loss, stream)
            self.opt_state = sal.calibrate(*arguments, loss_fn=loss_fn, frozen=self.frozen)
        if method.rehearse:
            self.opt_state = sal.remember(self.opt_state, batches)

    def train_task(self, name: str, examples: Batch) -> None:
        """Trains for one pass over `examples`, then applies the method's end-of-task step."""
        method, needs_copy = self.run.method, self.run.method.average or self.run.method.kl_weight
        initial = jax.tree.map(jnp.copy, self.params) if needs_copy else {}
        for batch in self.track(_split_batch(examples, self.run.sizes.batch_size), name):
            self._train_step(batch, self._sample_replay(initial) if method.kl_weight else None)
        if method.average:  # new heads have no pretrained value to average with
            initial |= {name: self.params[name] for name in self.stream.new_names}
            self.params = {name: (x + initial[name]) / 2 for name, x in self.params.items()}
        if method.kl_weight:
            new_rows = _take_rows(examples, slice(_REPLAY_ROWS_PER_TASK))
            self.buffer = _concatenate_batches([self.buffer, new_rows])
        if method.protect:
            self.opt_state = sal.consolidate(self.opt_state)

    def _sample_replay(self, teacher_params: Weights) -> ReplayTerm:
        count = max(round(_REPLAY_FRACTION * self.run.sizes.batch_size), 1)
        batch = _take_rows(self.buffer, self.rng.choice(len(self.buffer["targets"]), count))
        log_probs = predict_log_probs(self.stream, teacher_params | self.frozen, batch)
        return batch, log_probs, self.run.method.kl_weight

    def _train_step(self, batch: Batch, replay: ReplayTerm | None) -> None:
        grads, batch_stats = _compute_gradient(
            self.stream, self.run.method.use_batch_stats, self.params, self.frozen, batch, replay
        )
        self.frozen = self.frozen | batch_stats
        arguments = self.tx, self.params, self.opt_state, grads, self.run.learning_rate
        self.params, self.opt_state = _apply_update(*arguments, batch=batch, frozen=self.frozen)
        jax.block_until_ready(self.params)  # keeps the progress bar accurate


def train_sequentially(stream: PretrainedStream, run: RunConfig, track: Track) -> dict[str, Any]:
    """Returns each task's loss before the run, at the end of that task, and after the run."""
    data = _sample_data(stream, run.sizes, run.seed, run.validation)
    trainer, tasks = _Trainer(stream, run, data.reference, track), range(len(stream.tasks))

    def evaluate(task: int) -> list[float]:
        weights = trainer.params | trainer.frozen
        return _evaluate_loss_and_accuracy(stream, weights, data.held_out[task])

    if run.method.joint:
        examples = _concatenate_batches(data.training)
        order = trainer.rng.permutation(len(examples["targets"]))
        trainer.train_task("all tasks", _take_rows(examples, order))
        learned = final = list(map(evaluate, tasks))
    else:
        learned = data.initial_scores[: stream.known_task_count]
        for task in tasks[stream.known_task_count :]:
            trainer.train_task(stream.tasks[task], data.training[task])
            learned.append(evaluate(task))
        final = [*map(evaluate, tasks[:-1]), learned[-1]]
    return {
        "tasks": stream.tasks,
        "is_new": [task >= stream.known_task_count for task in tasks],
        "before": [loss for loss, _ in data.initial_scores],
        "learned": [loss for loss, _ in learned],
        "final": [loss for loss, _ in final],
        "accuracy": [accuracy for _, accuracy in final],
        "kl": evaluate_kl(stream, trainer.params | trainer.frozen, data.held_out_reference),
    }
