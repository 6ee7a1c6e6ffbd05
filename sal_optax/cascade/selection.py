"""Selection and reproduction: computes the next population from an evaluated one."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.numerics import cast_to_float32
from sal_optax._core.patterns import (
    flatten_patterns,
    matmul_highest,
    split_direction_and_norm,
    unflatten_patterns,
)
from sal_optax.cascade import operators
from sal_optax.cascade.operators import Clusters
from sal_optax.cascade.state import NO_PULSE, CascadeInfo, CascadeState, Pulse, PulseFate

_MIN_STEP_SCALE = 0.01  # Relative to `step_size`.


class CascadeConfig(NamedTuple):
    """The fields of a `PulseCascade`."""

    max_pulses: int
    max_generations: int
    split_threshold: float
    merge_threshold: float
    expire_threshold: float
    survivors: int
    step_size: float
    adapt: bool


class _Population(NamedTuple):
    """The evaluated pulses, with one row per slot."""

    vectors: jax.Array
    directions: jax.Array
    norms: jax.Array
    fitness: jax.Array
    is_valid: jax.Array  # Alive, with a finite embedding and fitness.


class _Leaders(NamedTuple):
    """The surviving pulses, with one row per cluster."""

    directions: jax.Array
    has_moved: jax.Array
    step_scales: jax.Array
    newton_angles: jax.Array
    parent_fitness: jax.Array


@functools.partial(jax.jit, static_argnums=0)
def compute_next_population(
    config: CascadeConfig, state: CascadeState, key: jax.Array, scores: tuple[jax.Array, ...]
) -> tuple[CascadeState, CascadeInfo]:
    """Completes a step, given the `scores` of the embeddings in `state`."""
    population = _make_population(state, scores)
    fitness = population.fitness
    best_index = jnp.argmax(jnp.where(population.is_valid, fitness, -jnp.inf))
    is_best = jnp.arange(config.max_pulses) == best_index
    is_eligible = population.is_valid & ((fitness >= config.expire_threshold) | is_best)
    cluster_count = min(config.survivors, config.max_pulses)
    clusters = operators.cluster_pulses(
        population.directions, fitness, is_eligible, cluster_count, config.merge_threshold
    )
    leaders = _merge_clusters(state, population, clusters)
    if config.adapt:
        leaders = _apply_newton_steps(config, state, population, clusters, leaders)
    can_split = ((fitness >= config.split_threshold) | is_best)[clusters.leaders]
    new_state, child_mask = _split_leaders(
        config, state, jax.random.fold_in(key, 0), population, clusters, leaders, can_split
    )
    new_state = new_state._replace(best=_update_best_pulse(state, scores, population, best_index))
    return new_state, _make_info(state, new_state, population, is_eligible, clusters, child_mask)


def _make_population(state: CascadeState, scores: tuple[jax.Array, ...]) -> _Population:
    coherence, novelty, resonance = scores
    fitness = coherence * (novelty + resonance) / 2
    vectors = flatten_patterns(state.embeddings)
    directions, norms = split_direction_and_norm(vectors)
    is_valid = state.alive & jnp.isfinite(norms) & jnp.isfinite(fitness)
    norms, fitness = jnp.where(is_valid, norms, 0), jnp.where(is_valid, fitness, 0)
    return _Population(vectors, directions, norms, fitness, is_valid)


def _update_best_pulse(
    state: CascadeState, scores: tuple[jax.Array, ...], population: _Population, index: jax.Array
) -> Pulse:
    fields: Any = (state.embeddings, *scores, population.fitness, state.generations, state.ids)
    pulse = Pulse(*jax.tree.map(lambda x: x[index], fields), measured=population.is_valid[index])
    is_better = pulse.measured & (~state.best.measured | (pulse.fitness > state.best.fitness))
    return optax.tree.where(is_better, pulse, state.best)


def _merge_clusters(state: CascadeState, population: _Population, clusters: Clusters) -> _Leaders:
    zeros = jnp.zeros(len(clusters.leaders), jnp.float32)
    weights = clusters.weights.astype(population.vectors.dtype)
    return _Leaders(
        directions=operators.normalize_vectors(matmul_highest(weights, population.directions)),
        has_moved=jnp.sum(clusters.weights > 0, axis=1) > 1,
        step_scales=state.step_scales[clusters.leaders],
        newton_angles=zeros,
        parent_fitness=zeros,
    )


def _apply_newton_steps(
    config: CascadeConfig,
    state: CascadeState,
    population: _Population,
    clusters: Clusters,
    leaders: _Leaders,
) -> _Leaders:
    """Moves the best leader of each family to the maximum of that family's local model."""
    parents = state.families[clusters.leaders]
    is_duplicate = jnp.any(jnp.tril(parents[:, None] == parents[None], k=-1), axis=1)
    can_step = clusters.is_nonempty & population.is_valid[parents] & ~is_duplicate
    # Expired children are included, since they are samples of the fitness too.
    slots = jnp.arange(config.max_pulses, dtype=jnp.int32)
    is_child = population.is_valid & (state.families != slots)
    child_mask = is_child[None] & (state.families[None] == parents[:, None]) & can_step[:, None]
    has_improved = population.fitness >= state.last_fitness
    trust_radii = operators.compute_trust_radius(state.last_leaps, has_improved)[parents]
    directions, angles = jax.vmap(operators.compute_newton_step, (None, None, 0, 0, 0))(
        population.directions, population.fitness, child_mask, parents, trust_radii
    )
    has_stepped, angles = angles > 0, cast_to_float32(angles)
    min_step_scales = jnp.maximum(leaders.step_scales / 2, _MIN_STEP_SCALE)
    step_scales = jnp.clip(angles / config.step_size, min_step_scales, 1)
    return _Leaders(
        directions=jnp.where(has_stepped[:, None], directions, leaders.directions),
        has_moved=has_stepped | leaders.has_moved,
        step_scales=jnp.where(has_stepped, step_scales, leaders.step_scales),
        newton_angles=angles,
        parent_fitness=population.fitness[parents],
    )


def _split_leaders(
    config: CascadeConfig,
    state: CascadeState,
    key: jax.Array,
    population: _Population,
    clusters: Clusters,
    leaders: _Leaders,
    can_split: jax.Array,
) -> tuple[CascadeState, jax.Array]:
    """Returns the next state, with leaders before children, and each leader's child mask."""
    slots = jnp.arange(config.max_pulses, dtype=jnp.int32)
    ranks = slots[: len(can_split)]
    generations = jnp.max(jnp.where(clusters.member_mask, state.generations[None], 0), axis=1)
    can_split &= clusters.is_nonempty & (generations < config.max_generations)
    # A Newton step's accuracy grows with the family's size, so the best leader gets most slots.
    exponent = 2 if config.adapt else 0
    slot_weights = cast_to_float32(can_split) / cast_to_float32(ranks + 1) ** exponent
    leader_count = jnp.sum(clusters.is_nonempty, dtype=jnp.int32)
    leader_indices, is_child = operators.allocate_slots(
        slot_weights, leader_count, config.max_pulses
    )
    child_mask = is_child[None] & (leader_indices[None] == ranks[:, None])
    is_alive = is_child | (slots < leader_count)

    norms = matmul_highest(clusters.weights.astype(population.vectors.dtype), population.norms)
    moved_vectors = leaders.directions * norms[:, None]
    leader_vectors = jnp.where(
        (leaders.has_moved | ~clusters.is_nonempty)[:, None],
        moved_vectors,
        population.vectors[clusters.leaders],
    )
    step_sizes = config.step_size * leaders.step_scales
    children = operators.sample_children(key, leaders.directions, step_sizes, child_mask)
    children *= jnp.where(norms > 0, norms, 1)[leader_indices, None]  # Norm 1 for a zero parent.
    source_slots = clusters.leaders[leader_indices]
    ids = jnp.where(is_child, state.next_id + slots - leader_count, state.ids[source_slots])
    parents = jnp.where(is_child, state.ids[source_slots], state.parents[source_slots])
    new_state = state._replace(
        next_id=state.next_id + jnp.sum(is_child, dtype=jnp.int32),
        embeddings=unflatten_patterns(
            jnp.where(is_child[:, None], children, leader_vectors[leader_indices]), state.embeddings
        ),
        alive=is_alive,
        ids=jnp.where(is_alive, ids, NO_PULSE),
        parents=jnp.where(is_alive, parents, NO_PULSE),
        generations=jnp.where(
            is_alive, generations[leader_indices] + is_child.astype(jnp.int32), 0
        ),
        families=jnp.where(is_child, leader_indices, slots).astype(jnp.int32),
        step_scales=leaders.step_scales[leader_indices],
        last_leaps=leaders.newton_angles[leader_indices],
        last_fitness=leaders.parent_fitness[leader_indices],
    )
    return new_state, child_mask


def _make_info(
    state: CascadeState,
    new_state: CascadeState,
    population: _Population,
    is_eligible: jax.Array,
    clusters: Clusters,
    child_mask: jax.Array,
) -> CascadeInfo:
    slot_count = len(is_eligible)
    leader_mask = clusters.member_mask & (clusters.leaders[:, None] == jnp.arange(slot_count)[None])
    merged_mask = clusters.member_mask & ~leader_mask
    conditions = {  # The first true condition determines the fate.
        PulseFate.EMPTY: ~state.alive,
        PulseFate.DIED: ~population.is_valid,
        PulseFate.EXPIRED: ~is_eligible,
        PulseFate.MERGED: jnp.any(merged_mask, axis=0),
        PulseFate.SPLIT: jnp.any(leader_mask & jnp.any(child_mask, axis=1, keepdims=True), axis=0),
        PulseFate.SURVIVED: jnp.any(leader_mask, axis=0),
    }
    fates = jnp.full(slot_count, PulseFate.PRUNED, jnp.int32)
    for fate, condition in reversed(conditions.items()):
        fates = jnp.where(condition, fate.value, fates)
    count_true = functools.partial(jnp.sum, dtype=jnp.int32)
    return CascadeInfo(
        best_fitness=new_state.best.fitness,
        measured=count_true(state.alive),
        alive=count_true(new_state.alive),
        splits=count_true(fates == PulseFate.SPLIT.value),
        births=new_state.next_id - state.next_id,
        merges=count_true(fates == PulseFate.MERGED.value),
        expiries=count_true(fates == PulseFate.EXPIRED.value),
        pruned=count_true(fates == PulseFate.PRUNED.value),
        deaths=count_true(fates == PulseFate.DIED.value),
        ids=state.ids,
        parents=state.parents,
        generations=state.generations,
        fitness=population.fitness,
        fates=fates,
        merged_into=jnp.max(
            jnp.where(merged_mask, state.ids[clusters.leaders, None], NO_PULSE), axis=0
        ),
    )
