"""The measurements that `--part` selects, each as one or more jobs."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import sal_optax as sal
from sal_optax.bench.models import GPT
from sal_optax.bench.runner import Job, JobContext, Result
from sal_optax.bench.scenarios.speed import calls, machines, timing
from sal_optax.bench.scenarios.speed.deviceless import compile_for_h100
from sal_optax.bench.scenarios.speed.instructions import count_instructions
from sal_optax.bench.scenarios.speed.timing import count_bytes
from sal_optax.bench.scenarios.speed.workloads import FRAMEWORKS, LINEN, WORKLOADS, Workload

TRANSFORMS = (
    "nothing",  # AdamW again, whose overhead measures the noise
    "protect",
    "protect-idle",  # before any consolidation
    "protect-told",  # with detect=False
    "protect_outputs",
    "rehearse",
    "stability_score",
    "soft_protect",
    "continuity_tax",
    "strain_bonus",
    "s_controlled_lr",
)
PROTECT_TRANSFORMS = ("protect", "protect-idle", "protect-told")
LARGEST_MODEL = "gpt-124m"
_ACCELERATOR_MODELS = ("distilgpt2", LARGEST_MODEL)
_MODELS_BY_DEVICE_COUNT = {1: GPT(768, 12, 12, 50304, tied=True), 64: GPT(8192, 86, 64, 32000)}


@dataclasses.dataclass(frozen=True)
class SpeedOptions:
    """The options of `sal-optax bench speed`."""

    transform: Sequence[str]
    model: Sequence[str] | None
    loop: Sequence[str]
    framework: Sequence[str]
    rounds: int
    round_steps: int | None
    depths: Sequence[int]
    settings: Sequence[tuple[str, Any]]
    quick: bool
    cpu_time: bool


def _build_optimizers(
    options: SpeedOptions, workload: Workload, framework: str = "linen"
) -> dict[str, optax.GradientTransformation]:
    """Returns AdamW alone, then AdamW with each transformation."""
    adamw, freezing, settings = optax.adamw(3e-4), [], dict(options.settings)
    if workload.blocks_only:
        adamw = optax.masked(adamw, workload.get_trainable_mask)
        freezing = [optax.masked(optax.set_to_zero(), workload.get_frozen_mask)]
        settings.setdefault("mask", workload.get_trainable_mask)

    def build_chain(name: str) -> optax.GradientTransformation:
        if name == "rehearse":
            loss_fn = FRAMEWORKS[framework].make_loss_fn(workload)
            transform = sal.rehearse(loss_fn, workload.get_batch_shapes())
        elif name == "protect_outputs":
            forward = FRAMEWORKS[framework].make_forward(workload)
            reference = list(workload.make_batches(calls.REFERENCE_BATCH_COUNT)[0])
            mask = workload.get_trainable_mask
            transform = sal.protect_outputs(forward, reference, divergence="kl", mask=mask)
        elif name in PROTECT_TRANSFORMS:
            defaults: dict[str, Any] = {"detect": name != "protect-told"}
            transform = sal.protect(**defaults | settings)
        else:
            transform = optax.identity() if name in ("adamw", "nothing") else getattr(sal, name)()
        parts = [adamw, transform] if name == "s_controlled_lr" else [transform, adamw]
        return optax.chain(*freezing, *parts)

    return {name: build_chain(name) for name in ("adamw", *options.transform)}


def _time_steps(options: SpeedOptions, model: str, framework: str, loop: str) -> Iterator[Result]:
    workload = WORKLOADS[model]
    step_count = options.round_steps or (16 if loop == "vmap" else workload.round_steps)
    counts = (2, 4) if options.quick else (options.rounds, step_count)
    clock = time.process_time if options.cpu_time else time.perf_counter
    arguments = workload, _build_optimizers(options, workload, framework), FRAMEWORKS[framework]
    for row in timing.time_optimizers(*arguments, loop, *counts, clock):
        yield {"model": model, "loop": f"{framework} {loop}"} | row


def _get_state_shapes(workload: Workload, tx: optax.GradientTransformation) -> Any:
    return jax.eval_shape(lambda: LINEN.init_state(workload, tx, 0))


def _time_compilation(options: SpeedOptions, layer_count: int) -> Iterator[Result]:
    base = WORKLOADS["gpt-0.5m" if options.quick else LARGEST_MODEL]

    def compile_step(workload: Workload, tx: optax.GradientTransformation) -> tuple[Any, float]:
        shapes = _get_state_shapes(workload, tx), workload.get_batch_shapes()
        return timing.time_compilation(LINEN.train_step, *shapes)

    # Autotune the model's kernels first, so that this is not counted for AdamW alone.
    compile_step(base.resize_model(layer_count=1), optax.sgd(1.0))
    workload, baseline_seconds = base.resize_model(layer_count=layer_count), None
    for name, tx in _build_optimizers(options, workload).items():
        executable, seconds = compile_step(workload, tx)
        baseline_seconds = baseline_seconds or seconds
        times = {"compile_s": seconds, "compile_ratio": seconds / baseline_seconds}
        labels = {"transform": name, "layers": layer_count}
        yield labels | times | count_instructions(executable.as_text())


def _count_h100_work(options: SpeedOptions) -> Iterator[Result]:
    workload = WORKLOADS["mlp" if options.quick else LARGEST_MODEL]
    for name, tx in _build_optimizers(options, workload).items():
        shapes = _get_state_shapes(workload, tx), workload.get_batch_shapes()
        executable = compile_for_h100(LINEN.train_step, *shapes)
        yield {"transform": name} | count_instructions(executable.as_text())


def _measure_state(options: SpeedOptions) -> Iterator[Result]:
    base = WORKLOADS[LARGEST_MODEL]
    larger = base.resize_model(width=2048, layer_count=23, head_count=16)
    for workload in [base] if options.quick else [base, larger]:
        optimizers = _build_optimizers(options, workload)
        states = {name: _get_state_shapes(workload, tx) for name, tx in optimizers.items()}
        baseline = states.pop("adamw")
        weight_bytes = count_bytes(baseline.params)
        for name, state in states.items():
            extra = (count_bytes(state) - count_bytes(baseline)) / weight_bytes
            yield {"transform": name, "million_weights": weight_bytes / 4e6, "extra_state": extra}


def _count_device_bytes(leaves: Iterable[Any]) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in leaves
    )


def _measure_sharded_state(options: SpeedOptions, device_count: int) -> Iterator[Result]:
    model = _MODELS_BY_DEVICE_COUNT[device_count]
    model = model.clone(layer_count=1) if options.quick else model
    shapes = jax.eval_shape(model.init, jax.random.key(0), jax.ShapeDtypeStruct((1, 1024), "i4"))
    mesh = jax.sharding.AbstractMesh((device_count,), ("data",), (jax.sharding.AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    params = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16, sharding=sharding), shapes)
    weights, weight_bytes = jax.tree.leaves(params), count_bytes(params)
    largest_shape = max((x.shape for x in weights), key=math.prod)

    def count_largest_bytes(tree: Any) -> int:
        return count_bytes([x for x in jax.tree.leaves(tree) if x.shape == largest_shape])

    for detect in (True, False):
        settings: dict[str, Any] = {"detect": detect, **dict(options.settings)}
        tx = sal.protect(**settings)
        with jax.sharding.use_abstract_mesh(mesh):
            state = jax.eval_shape(tx.init, params)
        # Only copies of the weights have the largest weight's shape.
        copy_count = count_largest_bytes(state) / count_largest_bytes(params)
        copy_bytes = copy_count * _count_device_bytes(weights)
        factor_bytes = _count_device_bytes(jax.tree.leaves(state)) - copy_bytes
        yield {
            "million_weights": weight_bytes / 2e6,
            "devices": device_count,
            "detect": detect,
            "extra_state": count_bytes(state) / weight_bytes,
            "directions_percent": 100 * factor_bytes / weight_bytes,
        }


def _time_calls(options: SpeedOptions, model: str, framework: str) -> Iterator[Result]:
    for row in calls.time_calls(WORKLOADS[model], FRAMEWORKS[framework], dict(options.settings)):
        yield {"model": model, "framework": framework} | row


def _list_call_cases(options: SpeedOptions) -> Iterable[tuple]:
    models = options.model or ["mlp", "gpt-5m"][: 2 - options.quick]
    return itertools.product(models, options.framework)


def _list_step_cases(options: SpeedOptions) -> Iterable[tuple]:
    is_cpu = jax.default_backend() == "cpu"
    default = [name for name in WORKLOADS if not (is_cpu and name in _ACCELERATOR_MODELS)]
    models = options.model or (["mlp"] if options.quick else default)
    return itertools.product(models, options.framework, options.loop)


class Part(NamedTuple):
    """`measure(options, *case)` yields the rows of each case from `list_cases(options)`."""

    title: str
    measure: Callable[..., Iterable[Result]]
    list_cases: Callable[[SpeedOptions], Iterable[tuple]] = lambda options: [()]


PARTS = {
    "steps": Part("Training steps, after a consolidation", _time_steps, _list_step_cases),
    "sweep": Part(
        f"{timing.SWEEP_SEED_COUNT} seeds in one vmap",
        _time_steps,
        lambda options: [("mlp", "linen", "vmap")],
    ),
    "compile": Part(
        "Tracing and compiling a transformer's step",
        _time_compilation,
        lambda options: [(depth,) for depth in ([1] if options.quick else options.depths)],
    ),
    "h100": Part("The GPT's step, compiled for an H100 without one", _count_h100_work),
    "state": Part("State on the GPT, and on one ten times as large", _measure_state),
    "large": Part(
        "State of protect() for sharded bf16 weights",
        _measure_sharded_state,
        lambda options: [(count,) for count in _MODELS_BY_DEVICE_COUNT],
    ),
    "calls": Part("Calls outside the step", _time_calls, _list_call_cases),
    "machines": Part(
        "EmergenceField and PulseCascade", lambda options: machines.time_machines(options.quick)
    ),
}
DEFAULT_PARTS = [name for name in PARTS if name != "h100"]  # which needs the CUDA plugin


def make_jobs(part_names: Iterable[str], options: SpeedOptions) -> list[Job]:
    """Returns one job for each case of each part. Its rows are timed, and cached, together."""

    def run_job(name: str, case: tuple, context: JobContext) -> Iterator[Result]:
        context.start_phase("measuring")
        rows = context.cache.get_or_compute(
            (name, case, options), lambda: list(PARTS[name].measure(options, *case))
        )
        return ({"part": name} | row for row in rows)

    return [
        Job((name, *map(str, case)), functools.partial(run_job, name, case))
        for name in dict.fromkeys(part_names)
        for case in PARTS[name].list_cases(options)
    ]
