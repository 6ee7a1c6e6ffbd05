"""The methods that `sal-optax bench` compares, and their shared training config."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import optax

import sal_optax as sal
from sal_optax import baselines


def _make_restart_schedule(rate: float, step_count: int) -> optax.Schedule:
    # The period is not a whole number of tasks, so restarts do not reveal task boundaries.
    period = max(1, round(0.27 * step_count))
    return lambda step: optax.cosine_decay_schedule(rate, period)(jnp.mod(step, period))


# Each takes the peak learning rate and the number of steps.
SCHEDULES: dict[str, Callable[[float, int], optax.Schedule]] = {
    "constant": lambda rate, step_count: optax.constant_schedule(rate),
    "cosine": optax.cosine_decay_schedule,
    "restarts": _make_restart_schedule,
}
OPTIMIZERS: dict[str, Callable[[optax.Schedule], optax.GradientTransformation]] = {
    "adam": optax.adam,
    "adamw": lambda rate: optax.adamw(rate, weight_decay=0.01),
    "sgd": lambda rate: optax.sgd(rate, momentum=0.9),
}
LEARNING_RATES = {"adam": 1e-3, "adamw": 1e-3, "sgd": 0.02}
IMPORTANCE_FLOOR = 0.1  # relative to a mean importance of 1


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The training settings that are static under `jit`."""

    model: str
    batch_size: int
    total_steps: int
    optimizer: str = "adam"
    learning_rate: float = 1e-3
    schedule: str = "constant"
    warmup: int = 0
    clip: float | None = None
    loss_scale: float = 1.0
    settings: tuple[tuple[str, Any], ...] = ()  # keyword arguments of protect()
    capacity: int = 256  # of a replay buffer

    def build_base_optimizer(self) -> optax.GradientTransformation:
        """Returns the optimizer without any continual learning method."""
        rate = SCHEDULES[self.schedule](self.learning_rate, self.total_steps)
        if not self.warmup:
            return OPTIMIZERS[self.optimizer](rate)
        ramp = optax.linear_schedule(0, 1, self.warmup)
        return OPTIMIZERS[self.optimizer](lambda step: ramp(step) * rate(step))


class ReplayInputs(NamedTuple):
    """The arguments that a replay method needs besides its capacity and strength."""

    loss_fn: Callable[[Any, Any], Any]
    example_batch: Any
    seed: Any
    apply_fn: Any = None  # from the weights and a batch of inputs to logits


type OptimizerBuilder = Callable[[TrainingConfig, Any], optax.GradientTransformation]


def _build_unregularized(config: TrainingConfig, strength: Any) -> optax.GradientTransformation:
    return config.build_base_optimizer()


class Method(NamedTuple):
    """How one method is built and run."""

    build: OptimizerBuilder = _build_unregularized  # takes a traced strength
    strength: float | None = None  # the default, or the center of the tuning grid
    is_tuned: bool = False
    needs_boundaries: bool = False
    detects_boundaries: bool = False
    is_joint: bool = False
    adds_reference: bool = False  # when a task ends
    importance: Literal["fisher", "sensitivity"] | None = None  # estimated when a task ends
    # Chained before `build`, and receives the strength instead of it.
    build_replay: Callable[[ReplayInputs, int, Any], optax.GradientTransformation] | None = None
    variant: str = ""
    # Also tried by tuning. One without a strength is evaluated at the best strength so far.
    other_variants: tuple[Method, ...] = ()

    def get_variants(self) -> dict[str, Method]:
        """Returns every variant by name, the published one first."""
        return {method.variant: method for method in (self, *self.other_variants)}


def _chain_protect(**overrides: Any) -> OptimizerBuilder:
    return lambda config, strength: optax.chain(
        sal.protect(strength, **(dict(config.settings) | overrides)), config.build_base_optimizer()
    )


def _make_baseline(factory: Callable[[Any], Any], strength: float, **fields: Any) -> Method:
    def build(config: TrainingConfig, value: Any) -> optax.GradientTransformation:
        return optax.chain(factory(value), config.build_base_optimizer())

    return Method(build, strength, is_tuned=True, needs_boundaries=True)._replace(**fields)


def _make_importance_baseline(factory: Any, strength: float, **fields: Any) -> Method:
    floored = functools.partial(factory, floor=IMPORTANCE_FLOOR)
    normalised = _make_baseline(floored, 1.0, variant="normalised", **fields)
    paper = _make_baseline(factory, strength, variant="paper", **fields)
    return paper._replace(other_variants=(normalised,))


def _make_replay_method(factory: Any, strength: float | None, **fields: Any) -> Method:
    def build_replay(inputs: ReplayInputs, capacity: int, value: Any) -> Any:
        loss_fn, example_batch, seed, _ = inputs
        return factory(loss_fn, example_batch, capacity, seed=seed, strength=value)

    return Method(strength=strength, build_replay=build_replay, **fields)


def _make_der(share: float) -> Method:
    def make_variant(label_weight: float, strength: float | None = None) -> Method:
        factory = functools.partial(baselines.der, share=share, label_weight=label_weight)
        variant = f"labels-{label_weight:g}"
        return _make_replay_method(factory, strength, is_tuned=True, variant=variant)

    return make_variant(1.0, 0.3)._replace(other_variants=(make_variant(0.3), make_variant(3.0)))


def _build_protect_outputs(inputs: ReplayInputs, capacity: int, strength: Any) -> Any:
    example = inputs.example_batch[0]
    starts = range(0, capacity, batch_size := example.shape[0])
    shapes = [
        example.update(shape=(min(batch_size, capacity - start), *example.shape[1:]))
        for start in starts
    ]
    return sal.protect_outputs(inputs.apply_fn, shapes, divergence="kl", strength=strength)


METHODS = {
    "adam": Method(),
    "joint": Method(is_joint=True),
    "protect": Method(_chain_protect(), 1.0, detects_boundaries=True),
    "protect-told": Method(_chain_protect(detect=False), 1.0, needs_boundaries=True),
    "online-ewc": _make_importance_baseline(baselines.online_ewc, 100.0, importance="fisher"),
    "running-ewc": _make_importance_baseline(baselines.online_ewc, 1e4),
    "si": _make_importance_baseline(baselines.synaptic_intelligence, 100.0),
    "mas": _make_importance_baseline(baselines.mas, 0.1, importance="sensitivity"),
    "l2": _make_baseline(baselines.l2_anchor, 0.1),
    "streaming-ewc": _make_importance_baseline(
        baselines.streaming_ewc, 1e3, needs_boundaries=False
    ),
    "upgd": Method(lambda c, value: baselines.upgd(c.build_base_optimizer(), value), 10.0, True),
    # These two baselines replay a quarter of a batch, twice as much as rehearse().
    "replay": _make_replay_method(baselines.replay, 1.0, is_tuned=True),
    "der": _make_der(0.25),
    "der-eighth": _make_der(0.125),  # as many replayed examples as rehearse()
    "rehearse": _make_replay_method(sal.rehearse, 1.0),
    "protect-outputs": Method(
        strength=1.0, build_replay=_build_protect_outputs, adds_reference=True
    ),
    "protect-rehearse": _make_replay_method(
        sal.rehearse, 1.0, build=_chain_protect(), detects_boundaries=True
    ),
}


def build_optimizer(
    method: Method, config: TrainingConfig, strength: Any, replay_inputs: ReplayInputs | None = None
) -> Any:
    """Returns the whole chain, with gradient clipping first."""
    clipping = [] if config.clip is None else [optax.clip_by_global_norm(config.clip)]
    if method.build_replay is None or replay_inputs is None:
        return optax.chain(*clipping, method.build(config, strength))
    replay = method.build_replay(replay_inputs, config.capacity, strength)
    return optax.chain(*clipping, replay, method.build(config, 1.0))
