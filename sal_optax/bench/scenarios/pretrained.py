"""Sequential fine-tuning of published checkpoints: `sal-optax bench pretrained`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sal_optax.bench.runner import Job, JobContext, Result
from sal_optax.bench.training.sequential_config import FinetuningMethod, RunConfig, Sizes
from sal_optax.bench.tuner import climb_log_grid, select_best

TUNING_SEED = 1000
STREAMS = {"text": ("text", "full"), "text-lora": ("text", "lora"), "images": ("images", "full")}
CHECKPOINTS = {"text": "distilbert/distilgpt2", "images": "timm/resnet18.a1_in1k"}
SIZES = {"text": Sizes(16, 4, 16), "images": Sizes(40, 16, 160)}
METHODS = {
    "adam": FinetuningMethod(),
    "adam-bn": FinetuningMethod(use_batch_stats=True, tuning_start=0),
    "adam-tuned": FinetuningMethod(tuning_start=-0.5),
    "lora": FinetuningMethod(parameterization="lora", tuning_start=-0.5),
    "average": FinetuningMethod(average=True, tuning_start=0),
    "replay": FinetuningMethod(kl_weight=1.0, tuning_start=0),
    # For an overconfident checkpoint, whose KL at full weight would dominate the task loss.
    "replay-light": FinetuningMethod(kl_weight=0.03, tuning_start=0),
    "osf": FinetuningMethod(parameterization="osf", tuning_start=0),
    "protect": FinetuningMethod(protect=True),
    "rehearse": FinetuningMethod(rehearse=True),
    "rehearse-protect": FinetuningMethod(rehearse=True, protect=True),
    "joint": FinetuningMethod(joint=True),
}


class StreamSource(NamedTuple):
    """Where a stream's model and data come from."""

    modality: str
    checkpoint: str
    data_directory: Path | None
    input_size: int  # tokens per row, or pixels per side

    def load_stream(self) -> Any:
        """Loads the model and the data."""
        from sal_optax.bench.data import pretrained_streams as streams  # needs the extra

        is_text = self.modality == "text"
        return (streams.build_gpt2_stream if is_text else streams.build_resnet_stream)(*self[1:])


def is_applicable(method_name: str, stream_name: str) -> bool:
    """Returns false for an adapter on an adapter, and for batch statistics on GPT-2."""
    (modality, parameterization), method = STREAMS[stream_name], METHODS[method_name]
    is_nested = method.parameterization and parameterization != "full"
    return not (is_nested or (method.use_batch_stats and modality != "images"))


def make_job(
    stream_name: str,
    method_name: str,
    get_stream: Callable[[], Any],
    sizes: Sizes,
    seeds: Sequence[int],
    rates: Sequence[float] = (),
    settings: Mapping[str, Any] | None = None,
) -> Job:
    """Returns a job that tunes the learning rate, among `rates` if given, and runs each seed."""
    from sal_optax.bench.training import sequential  # needs the extra

    (modality, parameterization), method = STREAMS[stream_name], METHODS[method_name]
    parameterization = method.parameterization or parameterization
    default_rate = 1e-4 if modality == "text" and parameterization != "lora" else 1e-3
    settings_items = tuple(settings.items()) if settings and method.protect else ()
    base = RunConfig(sizes, parameterization, method, settings_items, default_rate)

    def run_job(context: JobContext) -> Iterator[Result]:
        stream, runs = get_stream(), []

        def train(**changes: Any) -> dict[str, Any]:
            run = base._replace(**changes)
            compute = functools.partial(sequential.train_sequentially, stream, run, context.track)
            scores = context.cache.get_or_compute((stream.digest, run), compute)
            runs.append({key: getattr(run, key) for key in changes} | {"scores": scores})
            return scores

        def score_rate(rate: float) -> float:
            scores = train(learning_rate=rate, seed=TUNING_SEED, validation=True)
            return -float(np.mean(scores["final"]))

        rate = select_best(score_rate, rates or [default_rate])
        if not rates and method.tuning_start is not None:
            rate = climb_log_grid(score_rate, default_rate, method.tuning_start)
        scores = [train(learning_rate=rate, seed=seed, validation=False) for seed in seeds]
        labels = {"stream": stream_name, "method": method_name, "rate": rate}
        yield labels | summarize_seeds(scores) | {"runs": runs}

    return Job((stream_name, method_name), run_job)


def summarize_seeds(scores: Sequence[Mapping[str, Any]]) -> Result:
    """Averages the results of `train_sequentially` over seeds."""
    before, learned, final, accuracy, kl = (
        np.array([run[key] for run in scores], float)
        for key in ("before", "learned", "final", "accuracy", "kl")
    )
    tasks, is_new = scores[0]["tasks"], np.array(scores[0]["is_new"], bool)
    return {
        "seeds": len(scores),
        "before": dict(zip(tasks, before.mean(0).tolist(), strict=True)),
        "final": dict(zip(tasks, final.mean(0).tolist(), strict=True)),
        "loss": float(final.mean()),
        "accuracy": float(accuracy[:, is_new].mean()),
        "kl": float(kl.mean()),
        "gain": float((before - learned)[:, is_new].mean()),
        "forgetting": float((final - learned)[:, :-1].mean()),
    }


def add_relative_metrics(results: Sequence[Result]) -> list[Result]:
    """Adds gain and forgetting as fractions of Adam's, and the loss above joint training's."""
    by_key = {(result["stream"], result["method"]): result for result in results}

    def compare(result: Result) -> Result:
        adam, joint = (by_key.get((result["stream"], name), {}) for name in ("adam", "joint"))
        fractions = {
            f"share_of_{key}": result[key] / adam[key]
            if result is not joint and result.get(key) is not None and (adam.get(key) or 0) > 0
            else None
            for key in ("gain", "forgetting")
        }
        losses = result["loss"], joint.get("loss")
        return fractions | {"shortfall": None if None in losses else losses[0] - losses[1]} | result

    return list(map(compare, results))
