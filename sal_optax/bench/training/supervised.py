"""Supervised training on batches from a host-side sampler."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import sal_optax as sal
from sal_optax.bench.data.objectives import ACCURACY, Objective
from sal_optax.bench.data.samplers import DataSources, Examples, Sampler, SamplerFactory
from sal_optax.bench.models.mlp import OUTPUT_SIZE, make_he_mlp
from sal_optax.bench.training.transforms import IDENTITY, Outcome, TransformSpec, get_report

SCAN_LENGTH = 50
MAX_EVALUATIONS = 8  # spread over the last fifth of a run
CALIBRATION_BATCH_COUNT = 30
_PRETRAINING_SEED = 1_000_003
DEFAULT_MLP = make_he_mlp((128, 128, OUTPUT_SIZE))
# Each takes the learning rate and the weight decay. Without decay, AdamW is Adam.
OPTIMIZERS: dict[str, Callable[[Any, Any], optax.GradientTransformation]] = {
    "adam": lambda rate, decay: optax.adamw(rate, weight_decay=decay),
    "sgd": lambda rate, decay: optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, 0.9)),
    "lion": lambda rate, decay: optax.lion(rate, weight_decay=decay),
    "muon": lambda rate, decay: optax.contrib.muon(rate, weight_decay=decay),
}


class Hyperparameters(NamedTuple):
    """Traced optimizer settings, so that runs which differ only in these compile once."""

    learning_rate: Any = 0.0
    weight_decay: Any = 0.0
    clip: Any = math.inf
    is_body_frozen: Any = 0.0  # all but the last layer by name


class TrainState(NamedTuple):
    """Everything that a training step updates."""

    params: Any
    variables: Any  # the model's other collections
    opt_state: Any


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The static part of a supervised run. It compiles once for each `TransformSpec`."""

    model: nn.Module = dataclasses.field(default_factory=lambda: DEFAULT_MLP)
    objective: Objective = ACCURACY
    optimizer: str = "adam"
    wrong_order: bool = False  # chains the transformation after the optimizer

    def build_chain(
        self, spec: TransformSpec, hyper: Hyperparameters, batch: Any = None, variables: Any = None
    ) -> optax.GradientTransformationExtraArgs:
        """Chains clipping, the transformation and the optimizer. Only replay needs a batch."""
        transform = spec.build(self.compute_loss, batch, variables=variables)
        parts = [transform, OPTIMIZERS[self.optimizer](hyper.learning_rate, hyper.weight_decay)]
        ordered = reversed(parts) if self.wrong_order else parts
        return optax.chain(optax.clip_by_global_norm(hyper.clip), *ordered)

    def init_state(self, spec: TransformSpec, seed: int, batch: Examples) -> TrainState:
        """Initializes the weights and the optimizer state."""
        variables = _init_variables(self.model, seed, batch.inputs[:1])
        params = variables.pop("params")
        return TrainState(params, variables, self.init_optimizer(spec, params, batch, variables))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def init_optimizer(self, spec: TransformSpec, params: Any, batch: Any, variables: Any) -> Any:
        """Initializes the optimizer state."""
        return self.build_chain(spec, Hyperparameters(), batch, variables).init(params)

    def compute_loss(self, params: Any, batch: Any, variables: Any) -> tuple[jax.Array, Any]:
        """Returns the loss, then the outputs and the updated variables."""
        variables = {"params": params, **variables}
        outputs, updated = self.model.apply(variables, batch.inputs, mutable=["batch_stats"])
        return self.objective.loss(outputs, batch.targets).mean(), (outputs, updated)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_gradient(self, params: Any, variables: Any, batch: Any) -> tuple[Any, Any, Any]:
        """Returns the gradient, the updated variables and the batch's score."""
        gradient_fn = jax.grad(self.compute_loss, has_aux=True)
        grads, (outputs, updated) = gradient_fn(params, batch, variables)
        return grads, updated, self.objective.score(outputs, batch.targets).mean()

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def train_steps(
        self, spec: TransformSpec, state: TrainState, batches: Examples, hyper: Hyperparameters
    ) -> tuple[TrainState, jax.Array]:
        """Takes one step per batch, and returns each batch's score before its update."""

        def train_step(state: TrainState, inputs: Any) -> tuple[TrainState, jax.Array]:
            (params, variables, opt_state), (batch, hyper) = state, inputs
            grads, updated, score = self.compute_gradient(params, variables, batch)
            head = max(grads)
            grads = optax.tree.scale(1 - hyper.is_body_frozen, grads) | {head: grads[head]}
            updates, opt_state = self.build_chain(spec, hyper, batch, variables).update(
                grads, opt_state, params, batch=batch, variables=variables
            )
            return TrainState(optax.apply_updates(params, updates), updated, opt_state), score

        return jax.lax.scan(train_step, state, (batches, hyper))


@functools.partial(jax.jit, static_argnums=0)
def _init_variables(model: nn.Module, seed: int, inputs: jax.Array) -> Any:
    return model.init(jax.random.key(seed), inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate_model(model: Any, objective: Objective, variables: Any, test: Any) -> jax.Array:
    return objective.score(model.apply(variables, test.inputs), test.targets).mean()


@dataclasses.dataclass(frozen=True)
class SupervisedRun:
    """The data, trainer and optimizer settings of a run. Call it to train and score."""

    sampler: SamplerFactory
    step_count: int
    learning_rate: float | optax.Schedule = 1e-3
    trainer: Trainer = dataclasses.field(default_factory=Trainer)
    weight_decay: float = 0.0
    clip: float = math.inf
    frozen_steps: int = 0  # at the start, in which only the last layer has a gradient
    online_from: int | None = None  # scores the online error from this step, not the test set
    pretraining: SupervisedRun | None = None  # supplies initial weights and calibration data

    def __post_init__(self) -> None:
        if self.step_count <= 0 or self.step_count % SCAN_LENGTH:
            raise ValueError(
                f"`step_count` must be a positive multiple of {SCAN_LENGTH}, got {self.step_count}."
            )

    @functools.cached_property
    def learning_rates(self) -> np.ndarray:
        """The learning rate of every step."""
        if callable(self.learning_rate):
            return np.asarray(jax.jit(jax.vmap(self.learning_rate))(np.arange(self.step_count)))
        return np.full(self.step_count, self.learning_rate)

    def __call__(self, spec: TransformSpec, seed: int, sources: DataSources) -> Outcome:
        if self.pretraining is None:
            state = self.trainer.init_state(spec, seed, self.get_example_batch(sources))
        else:
            state = _pretrain_and_calibrate(self.pretraining, self.trainer, spec, sources)
        score, state = self.fit(spec, state, self.sampler(sources, np.random.default_rng(seed)))
        return Outcome(score, state.opt_state)

    def get_example_batch(self, sources: DataSources) -> Examples:
        """Returns a batch for its shapes, without advancing any run's sampler."""
        return self.sampler(sources, np.random.default_rng(0)).get_batch(0)

    def fit(self, spec: TransformSpec, state: TrainState, sampler: Sampler) -> tuple[float, Any]:
        """Takes every step, and returns the score and the final state."""
        trainer, scan_count = self.trainer, self.step_count // SCAN_LENGTH
        evaluated = set(np.linspace(scan_count - 1, scan_count * 4 // 5, MAX_EVALUATIONS).round())
        is_frozen = np.arange(self.step_count) < self.frozen_steps
        columns = np.broadcast_arrays(self.learning_rates, self.weight_decay, self.clip, is_frozen)
        hyper, online_scores, test_scores = np.array(columns, np.float32), [], []
        for index in range(scan_count):
            steps = range(index * SCAN_LENGTH, (index + 1) * SCAN_LENGTH)
            batches = Examples(*map(np.stack, zip(*map(sampler.get_batch, steps), strict=True)))
            state, scores = trainer.train_steps(
                spec, state, batches, Hyperparameters(*hyper[:, steps])
            )
            online_scores.append(np.asarray(scores))  # blocks, so batches do not queue up
            if index in evaluated and self.online_from is None:
                variables = {"params": state.params, **state.variables}
                score = _evaluate_model(trainer.model, trainer.objective, variables, sampler.test)
                test_scores.append(float(score))
        if self.online_from is None:
            return float(np.mean(test_scores)), state
        score = float(np.concatenate(online_scores)[self.online_from :].mean())
        return 100 - score if trainer.objective.sign > 0 else score, state


@functools.cache  # all seeds share the result, since `calibrate` compiles for each new chain
def _pretrain_and_calibrate(
    run: SupervisedRun, trainer: Trainer, spec: TransformSpec, sources: DataSources
) -> TrainState:
    sampler = run.sampler(sources, np.random.default_rng(_PRETRAINING_SEED))
    example_batch = run.get_example_batch(sources)
    state = run.trainer.init_state(IDENTITY, _PRETRAINING_SEED, example_batch)
    _, (params, variables, _) = run.fit(IDENTITY, state, sampler)
    opt_state = trainer.init_optimizer(spec, params, example_batch, variables)
    if any(name.startswith("protect/") for name in get_report(opt_state)):
        steps = range(run.step_count, run.step_count + CALIBRATION_BATCH_COUNT)
        batches = map(sampler.get_batch, steps)
        grads = (trainer.compute_gradient(params, variables, batch)[0] for batch in batches)
        tx = trainer.build_chain(spec, Hyperparameters())
        opt_state = sal.calibrate(tx, opt_state, params, grads)
    return TrainState(params, variables, opt_state)
