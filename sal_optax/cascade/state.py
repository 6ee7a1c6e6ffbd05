"""The state and the outputs of a `PulseCascade`."""

import enum
from typing import Any, NamedTuple

import jax

NO_PULSE = -1  # The id of an empty slot, and of the root's parent.


class Pulse(NamedTuple):
    """An embedding and its scores.

    Attributes:
        embedding: The exact input of ``measure_fn``.
        coherence: The first score.
        novelty: The second score.
        resonance: The third score.
        fitness: ``coherence * (novelty + resonance) / 2``.
        generation: The number of splits between it and the root.
        id: Its id in :class:`CascadeInfo`. The root has 0.
        measured: False for the root until some pulse has finite scores. Its scores are then 0.
    """

    embedding: Any
    coherence: jax.Array
    novelty: jax.Array
    resonance: jax.Array
    fitness: jax.Array
    generation: jax.Array
    id: jax.Array
    measured: jax.Array


class CascadeState(NamedTuple):
    """A population in ``max_pulses`` slots. Fields from ``embeddings`` on have one row per slot.

    Attributes:
        format_version: The version of the checkpoint format.
        next_id: The id of the next child.
        best: The best measured pulse so far.
        embeddings: A pytree structured like the root. An empty slot contains a copy of slot 0.
        alive: Whether each slot contains a pulse.
        ids: Each pulse's id, or -1.
        parents: The id of each pulse's parent, or -1.
        generations: The number of splits between each pulse and the root.
        families: For a child of the last step, its parent's slot; else the pulse's own.
        step_scales: The multiplier of ``step_size`` for each pulse's children.
        last_leaps: The angle of the Newton step that produced each pulse or its parent, or 0.
        last_fitness: The fitness at the start of that Newton step.
    """

    format_version: jax.Array
    next_id: jax.Array
    best: Pulse
    embeddings: Any
    alive: jax.Array
    ids: jax.Array
    parents: jax.Array
    generations: jax.Array
    families: jax.Array
    step_scales: jax.Array
    last_leaps: jax.Array
    last_fitness: jax.Array


class PulseFate(enum.IntEnum):
    """The outcome of a step for the pulse in one slot."""

    EMPTY = 0  #: The slot was empty.
    SURVIVED = 1  #: It was one of the best leaders.
    SPLIT = 2  #: It survived and had children.
    MERGED = 3  #: It was merged into a surviving leader.
    EXPIRED = 4  #: Its fitness was below ``expire_threshold``.
    PRUNED = 5  #: It was neither a surviving leader nor close to one.
    DIED = 6  #: Its embedding or a score was not finite.


class CascadeInfo(NamedTuple):
    """Metrics of one step. Fields from ``ids`` on describe each slot at the start of the step.

    Attributes:
        best_fitness: The best fitness so far.
        measured: The number of measured pulses.
        alive: The number of pulses after the step.
        splits: The number of leaders that had children.
        births: The number of children.
        merges: The number of pulses merged into a leader.
        expiries: The number of pulses below ``expire_threshold``.
        pruned: The number of pulses outside the surviving leaders' clusters.
        deaths: The number of non-finite pulses.
        ids: Each pulse's id, or -1 for an empty slot.
        parents: The id of each pulse's parent, or -1.
        generations: Each pulse's generation.
        fitness: Each pulse's fitness; 0 if the slot was empty or the pulse died.
        fates: Each pulse's :class:`PulseFate`.
        merged_into: The id of the leader that each pulse merged into, or -1.
    """

    best_fitness: jax.Array
    measured: jax.Array
    alive: jax.Array
    splits: jax.Array
    births: jax.Array
    merges: jax.Array
    expiries: jax.Array
    pruned: jax.Array
    deaths: jax.Array
    ids: jax.Array
    parents: jax.Array
    generations: jax.Array
    fitness: jax.Array
    fates: jax.Array
    merged_into: jax.Array
