"""The fine-tuning scenarios, their sizes, and the grid of each method."""

import importlib
from pathlib import Path
from typing import NamedTuple

from sal_optax.bench.finetuning.problem import Problem, Size

type Grid = dict[str, list[tuple[float, float]]]  # (factor on the learning rate, strength)

FULL_GRID: Grid = {
    "adamw": [(0.3, 0), (1, 0), (3, 0)],
    "protect-outputs": [(1, 1), (3, 1), (3, 0.3), (3, 3)],
    "replay": [(1, 0.3), (1, 1), (1, 3), (3, 1)],
    "l2": [(1, 0.3), (3, 3)],
    "protect": [(1, 1), (1, 10)],
    "lora": [(10, 0), (30, 0)],
    "osf": [(3, 0.25), (3, 0.5)],
}
# For large models on a CPU: the methods that lead on the smallest one.
_REDUCED_GRID: Grid = {
    "adamw": [(1, 0), (3, 0)],
    "protect-outputs": [(1, 1), (3, 1)],
    "replay": [(1, 0.5), (1, 2), (3, 1)],
}
_ADAMW_GRID: Grid = {
    "adamw": [(0.3, 0), (1, 0), (3, 0), (10, 0)],
    "protect-outputs": [(3, 1), (10, 1)],
}


class Scenario(NamedTuple):
    checkpoint: str
    module: str  # imported on use, since it needs the `pretrained` extra
    learning_rate: float  # the center of the grid
    size: Size  # for two CPU cores
    full_size: Size  # for a GPU
    grid: Grid
    full_grid: Grid = FULL_GRID
    seed_count: int = 3
    tasks: tuple[str, ...] = ("german",)  # the new corpora of a language model

    def make_problem(self, size: Size, directory: Path | None) -> Problem:
        module = importlib.import_module(f"sal_optax.bench.finetuning.{self.module}")
        options = {"tasks": self.tasks} if self.module == "language" else {}
        return module.make_problem(self.checkpoint, size, directory, **options)


_FULL_TEXT = Size(400, 16, 128, 64, 8)
_PYTHIA = "EleutherAI/pythia-14m"
SCENARIOS = {
    "pythia-14m": Scenario(
        _PYTHIA, "language", 1e-4, Size(200, 8, 64, 32, 3, 8192), _FULL_TEXT, FULL_GRID
    ),
    "pythia-70m": Scenario(
        "EleutherAI/pythia-70m",
        "language",
        3e-5,
        Size(100, 4, 64, 32, 4, 8192),
        _FULL_TEXT,
        _REDUCED_GRID,
    ),
    "smollm2": Scenario(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "language",
        1e-4,
        Size(80, 4, 32, 32, 5, 8192),
        _FULL_TEXT,
        _REDUCED_GRID,
        seed_count=1,
    ),
    "three-domains": Scenario(
        _PYTHIA,
        "language",
        1e-4,
        Size(70, 8, 64, 32, 2, 4096),
        _FULL_TEXT,
        _REDUCED_GRID,
        tasks=("german", "dictionary", "c"),
    ),
    "minilm": Scenario(
        "sentence-transformers/all-MiniLM-L6-v2",
        "retrieval",
        3e-5,
        Size(50, 16, 16, 32, 3),
        Size(300, 64, 32, 64, 8),
        _ADAMW_GRID,
        _ADAMW_GRID,
    ),
    "resnet18": Scenario(
        "timm/resnet18.a1_in1k",
        "vision",
        1e-4,
        Size(50, 16, 48, 32, 3),
        Size(300, 64, 128, 64, 16),
        _ADAMW_GRID,
        _ADAMW_GRID,
    ),
}
