"""Whole training steps on random data, written in the usual Linen and NNX style."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

import sal_optax as sal
from sal_optax.bench.data.objectives import TEXT_LOSS
from sal_optax.bench.models import CNN, GPT, MLP, OUTPUT_SIZE

type Batch = tuple[jax.Array, jax.Array]


class Workload(NamedTuple):
    """A model and its input shape."""

    model: nn.Module
    shape: tuple[int, ...]
    round_steps: int = 32
    blocks_only: bool = False  # trains only the kernels of the transformer blocks

    def get_trainable_mask(self, params: Any) -> Any:
        """Returns a boolean for each weight."""

        def is_trainable(path: Any, _: Any) -> bool:
            name = jax.tree_util.keystr(path)
            return not self.blocks_only or ("Block" in name and "kernel" in name)

        return jax.tree.map_with_path(is_trainable, params)

    def get_frozen_mask(self, params: Any) -> Any:
        """Returns the complement of `get_trainable_mask`."""
        return jax.tree.map(operator.not_, self.get_trainable_mask(params))

    def make_batches(self, step_count: int) -> Batch:
        """Returns random inputs and labels, stacked by step."""
        input_key, label_key = jax.random.split(jax.random.key(0))
        shape = (step_count, *self.shape)
        if isinstance(self.model, GPT):
            tokens = jax.random.randint(input_key, shape, 0, self.model.vocabulary_size)
            return tokens, jnp.roll(tokens, -1, -1)
        labels = jax.random.randint(label_key, shape[:2], 0, OUTPUT_SIZE)
        return jax.random.uniform(input_key, shape), labels

    def get_batch_shapes(self) -> Batch:
        """Returns one abstract batch."""
        return jax.eval_shape(lambda: tuple(column[0] for column in self.make_batches(1)))

    def resize_model(self, **sizes: Any) -> Workload:
        """Returns a copy with these fields of the model replaced."""
        return self._replace(model=self.model.clone(**sizes))


WORKLOADS = {
    "mlp": Workload(MLP(), (128, 28, 28), 200),
    "cnn": Workload(CNN(), (128, 28, 28), 200),
    "gpt-0.5m": Workload(GPT(128, 2), (24, 128)),
    "gpt-1.5m": Workload(GPT(192, 3), (32, 128)),
    "gpt-5m": Workload(GPT(256, 6), (24, 128)),
    "distilgpt2": Workload(GPT(768, 6, 12, 50257, tied=True), (4, 64), 8, blocks_only=True),
    "gpt-124m": Workload(GPT(768, 12, 12, 50304, tied=True, dtype=jnp.bfloat16), (8, 1024)),
}


class Framework(NamedTuple):
    """How a Flax API stores a model and its optimizer in one pytree, and trains it."""

    init_state: Callable[[Workload, optax.GradientTransformation, Any], Any]  # takes a seed
    compute_gradient: Callable[[Any, Batch], Any]
    apply_gradient: Callable[[Any, Any, Batch], Any]
    get_params: Callable[[Any], Any]
    get_opt_state: Callable[[Any], Any]
    consolidate: Callable[[Any], Any]
    make_forward: Callable[[Workload], Callable[[Any, jax.Array], Any]]  # of params and inputs

    def train_step(self, state: Any, batch: Batch) -> Any:
        """Applies one update."""
        return self.apply_gradient(state, self.compute_gradient(state, batch), batch)

    def scan_steps(self, state: Any, batches: Batch) -> Any:
        """Applies one update for each of the stacked `batches`."""
        return jax.lax.scan(lambda s, batch: (self.train_step(s, batch), None), state, batches)[0]

    def accumulate_step(self, state: Any, batches: Batch) -> Any:
        """Applies one update from the mean gradient of the stacked `batches`."""

        def add_gradient(total: Any, batch: Batch) -> tuple[Any, None]:
            grads = self.compute_gradient(state, batch)
            return optax.tree.add_scale(total, 1 / len(batches[0]), grads), None

        last = batches[0][-1], batches[1][-1]
        zeros = optax.tree.zeros_like(jax.eval_shape(self.compute_gradient, state, last))
        return self.apply_gradient(state, jax.lax.scan(add_gradient, zeros, batches)[0], last)

    def make_loss_fn(self, workload: Workload) -> Callable[[Any, Batch], tuple[jax.Array, Any]]:
        """Returns a function from the optimizer's params and a batch to the loss and logits."""
        forward = self.make_forward(workload)

        def loss_fn(params: Any, batch: Batch) -> tuple[jax.Array, Any]:
            logits = forward(params, batch[0])
            return _compute_loss(logits, batch[1]), logits

        return loss_fn


def _compute_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return TEXT_LOSS.loss(logits, labels).mean()


def _init_linen(workload: Workload, tx: optax.GradientTransformation, seed: Any) -> TrainState:
    params = workload.model.lazy_init(jax.random.key(seed), workload.get_batch_shapes()[0])
    state = TrainState.create(apply_fn=workload.model.apply, params=params, tx=tx)
    return state.replace(step=jnp.zeros((), jnp.int32))


def _compute_linen_gradient(state: TrainState, batch: Batch) -> Any:
    return jax.grad(lambda p: _compute_loss(state.apply_fn(p, batch[0]), batch[1]))(state.params)


def _apply_linen_gradient(state: TrainState, grads: Any, batch: Batch) -> TrainState:
    tx = optax.with_extra_args_support(state.tx)  # `apply_gradients` cannot pass the batch
    updates, opt_state = tx.update(grads, state.opt_state, state.params, batch=batch)
    params = optax.apply_updates(state.params, updates)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state)


def _init_nnx(workload: Workload, tx: optax.GradientTransformation, seed: Any) -> Any:
    model = nnx.bridge.ToNNX(workload.model)
    model.lazy_init(workload.make_batches(1)[0][0, :1], rngs=nnx.Rngs(seed))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def _compute_nnx_gradient(state: Any, batch: Batch) -> Any:
    return nnx.grad(lambda model: _compute_loss(model(batch[0]), batch[1]))(nnx.clone(state[0]))


def _apply_nnx_gradient(state: Any, grads: Any, batch: Batch) -> Any:
    model, optimizer = state
    optimizer.update(model, grads, batch=batch)
    return model, optimizer


def _make_nnx_forward(workload: Workload) -> Callable[[Any, jax.Array], Any]:
    graph = nnx.graphdef(nnx.eval_shape(lambda: _init_nnx(workload, optax.identity(), 0)[0]))
    return lambda params, inputs: nnx.merge(graph, params, copy=True)(inputs)


def _consolidate_nnx(state: Any) -> Any:
    state[1].opt_state = sal.consolidate(state[1].opt_state)
    return state


LINEN = Framework(
    _init_linen,
    _compute_linen_gradient,
    _apply_linen_gradient,
    lambda state: state.params,
    lambda state: state.opt_state,
    lambda state: state.replace(opt_state=sal.consolidate(state.opt_state)),
    lambda workload: workload.model.apply,
)
NNX = Framework(
    _init_nnx,
    _compute_nnx_gradient,
    _apply_nnx_gradient,
    lambda state: nnx.state(state[0], nnx.Param),
    lambda state: state[1].opt_state,
    _consolidate_nnx,
    _make_nnx_forward,
)
FRAMEWORKS = {"linen": LINEN, "nnx": NNX}
