"""The fine-tuning methods. Each has one traced `strength` beside the learning rate."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sal_optax as sal
from sal_optax.bench.finetuning.problem import Problem
from sal_optax.bench.models import Weights

_LORA_RANK = 8
_REPLAY_FRACTION = 1 / 4  # of a batch: at least the rows that protect_outputs replays


@dataclasses.dataclass(frozen=True, eq=False)
class AdamW:
    """Trains every weight."""

    problem: Problem

    def init_params(self, seed: int) -> Any:
        return self.problem.weights

    def get_weights(self, params: Any) -> Weights:
        return params

    def start_task(self, state: Any, params: Any, task: int) -> Any:
        """Returns the regularizer's state at the start of a task."""
        return None

    def regularize(self, grads: Any, state: Any, params: Any, strength: Any) -> tuple[Any, Any]:
        return grads, state

    def constrain(self, updates: Any, state: Any, strength: Any) -> Any:
        """Applies to the optimizer's updates."""
        return updates


class L2(AdamW):
    """Penalizes the squared distance from the weights at the start of the task."""

    def start_task(self, state: Any, params: Any, task: int) -> Any:
        return params

    def regularize(self, grads: Any, state: Any, params: Any, strength: Any) -> tuple[Any, Any]:
        return optax.tree.add_scale(grads, strength, optax.tree.sub(params, state)), state


class LoRA(AdamW):
    """Trains an adapter of rank 8 on every matrix."""

    def init_params(self, seed: int) -> Any:
        weights, rng = self.problem.weights, np.random.default_rng(seed)
        params: dict[str, Any] = {name: weights[name] for name in self.problem.always_trained}
        for name in self.problem.matrices:
            *layers, inputs, outputs = weights[name].shape
            down = jnp.asarray(rng.normal(0, inputs**-0.5, (*layers, inputs, _LORA_RANK)), "f4")
            params[name] = down, jnp.zeros((*layers, _LORA_RANK, outputs))
        return params

    def get_weights(self, params: Any) -> Weights:
        weights = self.problem.weights
        adapted = {
            name: weights[name] + 2 * jnp.matmul(*params[name]) for name in self.problem.matrices
        }
        return weights | params | adapted


class OSF(AdamW):
    """Keeps updates out of the leading singular directions. `strength` is their fraction."""

    def init_params(self, seed: int) -> Any:
        names = self.problem.matrices + self.problem.always_trained
        return {name: self.problem.weights[name] for name in names}

    def get_weights(self, params: Any) -> Weights:
        return self.problem.weights | params

    def start_task(self, state: Any, params: Any, task: int) -> Any:
        svd = functools.partial(np.linalg.svd, full_matrices=False)
        return {
            name: tuple(map(jnp.asarray, svd(params[name])[::2])) for name in self.problem.matrices
        }

    def regularize(self, grads: Any, state: Any, params: Any, strength: Any) -> tuple[Any, Any]:
        return self.constrain(grads, state, strength), state

    def constrain(self, updates: Any, state: Any, strength: Any) -> Any:
        def project(update: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
            is_frozen = jnp.arange(left.shape[-1]) < strength * left.shape[-1]
            update -= (left * is_frozen) @ (left.mT @ update)
            return update - (update @ right.mT * is_frozen) @ right

        return updates | {name: project(updates[name], *bases) for name, bases in state.items()}


class Replay(AdamW):
    """Adds the exact divergence from each reference's own teacher, on rows of that reference."""

    def start_task(self, state: Any, params: Any, task: int) -> Any:
        teachers = (
            state[1]
            if task
            else jax.tree.map(lambda x: jnp.stack([x] * len(self.problem.references)), params)
        )
        return (
            jnp.zeros((), int),
            jax.tree.map(lambda x, new: x.at[task].set(new), teachers, params),
            jnp.array(task + 1),
        )

    def regularize(self, grads: Any, state: Any, params: Any, strength: Any) -> tuple[Any, Any]:
        (step, teachers, reference_count), problem = state, self.problem
        references = jnp.stack(problem.references)
        row_count = int(np.ceil(_REPLAY_FRACTION * references.shape[2]))
        chunks = references.reshape(len(references), -1, row_count, *references.shape[3:])
        index = step % reference_count
        inputs = chunks[index, step // reference_count % chunks.shape[1]]
        targets = problem.apply_fn(jax.tree.map(lambda x: x[index], teachers), inputs)

        def compute_divergence(params: Weights) -> jax.Array:
            outputs = problem.apply_fn(params, inputs)
            if problem.divergence == "cosine":
                return optax.losses.cosine_distance(outputs, targets).mean()
            return optax.losses.kl_divergence_with_log_targets(
                jax.nn.log_softmax(outputs), jax.nn.log_softmax(targets)
            ).mean()

        grads = optax.tree.add_scale(
            grads, strength * reference_count, jax.grad(compute_divergence)(params)
        )
        return grads, (step + 1, teachers, reference_count)


class Protect(AdamW):
    """`sal.protect`, calibrated on a language model's own samples."""

    def make_transformation(self, strength: Any = 1.0) -> optax.GradientTransformation:
        problem = self.problem
        layouts = sal.trace_layouts(problem.apply_fn, problem.weights, problem.references[0][0])
        return sal.protect(strength, detect=False, dimension_numbers=layouts)

    def start_task(self, state: Any, params: Any, task: int) -> Any:
        if task:
            return sal.consolidate(state)
        tx, problem = self.make_transformation(), self.problem
        batches = problem.references[0]
        return sal.calibrate(tx, tx.init(params), params, batches, loss_fn=problem.loss_fn)

    def regularize(self, grads: Any, state: Any, params: Any, strength: Any) -> tuple[Any, Any]:
        return self.make_transformation(strength).update(grads, state, params)


class ProtectOutputs(AdamW):
    def make_transformation(self, **settings: Any) -> optax.GradientTransformationExtraArgs:
        problem = self.problem
        return sal.protect_outputs(
            problem.apply_fn, problem.references[0], divergence=problem.divergence, **settings
        )

    @functools.cached_property
    def _initial(self) -> tuple[Any, Any]:
        tx = self.make_transformation()
        return tx, tx.init(self.problem.weights)

    def start_task(self, state: Any, params: Any, task: int) -> Any:
        tx, initial_state = self._initial
        return (
            sal.add_reference(tx, state, params, self.problem.references[task])
            if task
            else initial_state
        )

    def regularize(self, grads: Any, state: Any, params: Any, strength: Any) -> tuple[Any, Any]:
        return self.make_transformation(strength=strength).update(grads, state, params)


class Budget(ProtectOutputs):
    """`strength` is `max_divergence`."""

    def regularize(self, grads: Any, state: Any, params: Any, strength: Any) -> tuple[Any, Any]:
        return self.make_transformation(max_divergence=strength).update(grads, state, params)
