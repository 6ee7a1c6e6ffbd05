"""The settings of `training.sequential`, importable without the `pretrained` extra."""

from typing import Any, NamedTuple


class Sizes(NamedTuple):
    """How much is trained and evaluated. The fields are named after the command's options."""

    steps: int  # per task
    batch_size: int
    scored: int  # held-out rows per task
    calibration: int = 16  # batches of reference examples


class FinetuningMethod(NamedTuple):
    """What a method adds to Adam."""

    protect: bool = False
    rehearse: bool = False
    average: bool = False  # averages the weights from before and after each task
    kl_weight: float = 0.0  # of a KL loss on replayed rows
    use_batch_stats: bool = False
    joint: bool = False
    parameterization: str | None = None  # overrides the stream's
    tuning_start: float | None = None  # in decades from the default rate; None disables tuning


class RunConfig(NamedTuple):
    """All settings of one run."""

    sizes: Sizes
    parameterization: str
    method: FinetuningMethod
    settings: tuple[tuple[str, Any], ...]  # keyword arguments of protect()
    learning_rate: float
    seed: int = 0
    validation: bool = False
