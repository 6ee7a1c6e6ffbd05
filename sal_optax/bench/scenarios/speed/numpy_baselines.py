"""`EmergenceField` and `PulseCascade` as NumPy loops: speed baselines and test oracles.

No direction or distance is computed twice, so that the comparison is fair.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from sal_optax import EmergenceField, PulseCascade


def normalize_vector(x: np.ndarray) -> np.ndarray:
    """Scales a vector to length 1."""
    return x / np.linalg.norm(x)


class LoopField:
    """A field that loops over its history. It takes finite, non-constant vectors only."""

    def __init__(self, settings: EmergenceField) -> None:
        self.length = settings.history_length
        self.history: list[np.ndarray] = []
        self.centred: list[np.ndarray] = []
        self.pairs = np.zeros((0, 0))

    def observe(self, pattern: np.ndarray) -> tuple[float, float, float]:
        """Coherence, novelty and resonance; the pattern is then appended to the history."""
        u = normalize_vector(pattern)
        z = normalize_vector(u - u.mean())
        distances = np.array([1 - u @ h for h in self.history])
        scores = (
            self._compute_coherence(z),
            self._compute_novelty(distances),
            self._compute_resonance(u),
        )
        self.history.append(u)
        self.centred.append(z)
        self.pairs = np.pad(self.pairs, (0, 1))
        self.pairs[-1, :-1] = self.pairs[:-1, -1] = distances
        if len(self.history) > self.length:
            del self.history[0], self.centred[0]
            self.pairs = self.pairs[1:, 1:]
        return scores

    def _compute_coherence(self, z: np.ndarray) -> float:
        d = len(z)
        smoothness = np.clip(1 - d / (2 * (d - 1)) * np.sum(np.diff(z) ** 2), 0, 1)
        chunks = np.array_split(z, min(8, max(2, d // 8)))
        between = sum(len(chunk) * chunk.mean() ** 2 for chunk in chunks)
        blockiness = np.clip(1 - (1 - between) * (d - 1) / (d - len(chunks)), 0, 1)
        closest = np.clip(max((float(z @ h) for h in self.centred), default=0), 0, 1 - 1e-6)
        evidence = max(0, -(d - 2) / 2 * np.log(1 - closest**2) - np.log(len(self.history) or 1))
        return max(1 - (1 - smoothness) * (1 - blockiness), evidence / (evidence + 2))

    def _compute_novelty(self, distances: np.ndarray) -> float:
        if not self.history:
            return 1.0
        typical_distance = 0.25
        if len(self.history) >= 3 and self.pairs[0].max() > 1e-10:
            neighbours = np.min(self.pairs, axis=1, where=self.pairs > 1e-4, initial=np.inf)
            typical_distance = 1e-4 + np.percentile(np.nan_to_num(neighbours, posinf=0), 75)
        nearest = max(0, distances.min())
        return float(nearest**2 / (nearest**2 + 1.5 * typical_distance**2))

    def _compute_resonance(self, u: np.ndarray) -> float:
        n = len(self.history)
        if n < 3:
            return 0.0
        mean = np.mean(self.history, axis=0)
        radii = [np.linalg.norm(h - mean) for h in self.history]
        radius = 1e-4 + np.percentile(radii, 95) * n / (n - 1)
        return float(radius**2 / (radius**2 + np.sum((u - mean) ** 2)))


@dataclasses.dataclass
class LoopPulse:
    """One pulse of `step_cascade`."""

    embedding: np.ndarray
    generation: int = 0
    fitness: float = 0.0


def step_cascade(
    settings: PulseCascade,
    pulses: list[LoopPulse],
    rng: np.random.Generator,
    measure_fn: Callable[[np.ndarray], Any],
) -> list[LoopPulse]:
    """One step of a cascade with `adapt=False`: the surviving leaders, then their children."""
    for pulse in pulses:
        coherence, novelty, resonance = measure_fn(pulse.embedding)
        pulse.fitness = coherence * (novelty + resonance) / 2
    best, *rest = sorted(pulses, key=lambda pulse: -pulse.fitness)
    active = [best, *(pulse for pulse in rest if pulse.fitness >= settings.expire_threshold)]
    leaders = _merge_pulses(active, settings.merge_threshold)[: settings.survivors]
    parents = [
        leader
        for leader in leaders
        if (leader is leaders[0] or leader.fitness >= settings.split_threshold)
        and leader.generation < settings.max_generations
    ]
    round_robin = itertools.islice(itertools.cycle(parents), settings.max_pulses - len(leaders))
    return leaders + [_sample_child(parent, settings.step_size, rng) for parent in round_robin]


def _merge_pulses(pulses: list[LoopPulse], threshold: float) -> list[LoopPulse]:
    norms = np.array([np.linalg.norm(pulse.embedding) for pulse in pulses])
    directions = [pulse.embedding / norm for pulse, norm in zip(pulses, norms, strict=True)]
    pairs = itertools.combinations(range(len(pulses)), 2)
    close = {(i, j) for i, j in pairs if directions[i] @ directions[j] > threshold}
    unassigned, leaders = list(range(len(pulses))), []
    while unassigned:
        members = [j for j in unassigned if j == unassigned[0] or (unassigned[0], j) in close]
        unassigned = sorted(set(unassigned) - set(members))
        leader = pulses[members[0]]
        if len(members) > 1:
            ranks = np.arange(1, len(members) + 1)
            weights = np.maximum(0, np.log((len(members) + 1) / 2 / ranks))
            weights = (weights / weights.sum()).astype(norms.dtype)
            direction = normalize_vector(weights @ np.array([directions[j] for j in members]))
            generation = max(pulses[j].generation for j in members)
            leader = LoopPulse(direction * (weights @ norms[members]), generation, leader.fitness)
        leaders.append(leader)
    return leaders


def _sample_child(parent: LoopPulse, step_size: float, rng: np.random.Generator) -> LoopPulse:
    norm = np.linalg.norm(parent.embedding)
    centre = parent.embedding / norm
    noise = rng.standard_normal(len(centre), np.float32)
    noise = normalize_vector(noise - (noise @ centre) * centre)
    return LoopPulse(norm * normalize_vector(centre + step_size * noise), parent.generation + 1)
