"""`PulseCascade`: configuration, validation and public methods."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax._core.checks import check_choice, check_number, check_size
from sal_optax._core.patterns import (
    drop_explicit_sharding,
    get_pattern_shape,
    validate_static_floats,
)
from sal_optax._core.placement import load_arrays
from sal_optax._core.sharding import cast_to_varying
from sal_optax._core.versions import FORMAT_VERSION, check_version
from sal_optax.cascade.callbacks import EvolveFn, MeasureFn, evolve_embeddings, measure_embeddings
from sal_optax.cascade.selection import CascadeConfig, compute_next_population
from sal_optax.cascade.state import NO_PULSE, CascadeInfo, CascadeState, Pulse


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PulseCascade:
    r"""Gradient-free population search for an embedding with a higher score.

    Each step evolves and evaluates a population of candidates, the pulses, in one batch:

    .. math:: \text{fitness} = \text{coherence} \cdot (\text{novelty} + \text{resonance}) / 2.

    Pulses with low fitness expire, and similar pulses merge into the best one, their leader.
    Leaders split into children :math:`\lVert x \rVert \operatorname{unit}(\hat x + \sigma
    \varepsilon)`, with :math:`\varepsilon` a random unit vector orthogonal to :math:`x`. Children
    have their parent's norm, so only ``evolve_fn`` can change it. The concepts are from
    Self-Alignment Learning (SAL); :doc:`/cascade` describes the algorithm.

    Args:
        max_pulses: The population size, which is also the callbacks' batch size.
        max_generations: The generation at which a pulse no longer splits. Increase it to search
            for more steps.
        split_threshold: The minimum fitness at which a leader other than the best one splits.
        merge_threshold: The cosine similarity above which a pulse merges into a leader.
        expire_threshold: The fitness below which a pulse expires, unless it is the step's best.
        survivors: The number of leaders that survive a step.
        step_size: :math:`\sigma`, a child's distance from its parent relative to the norm.
        adapt: Whether each family's best leader takes a Newton step fitted to the family's
            fitness, and :math:`\sigma` adapts to that step. If false, only merging moves a leader.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, sal_optax as sal
        >>> target = jnp.sin(jnp.arange(64.0))
        >>> def measure_fn(x):
        ...     return optax.cosine_similarity(x, target), 1.0, 1.0
        >>> cascade = sal.PulseCascade()
        >>> state = cascade.initiate(jnp.ones(64))
        >>> state, info = cascade.run(state, jax.random.key(0), None, measure_fn, num_steps=10)
        >>> bool(cascade.emerge(state).fitness > 0.9), int(info.measured.sum())
        (True, 289)
    """

    max_pulses: int = 32
    max_generations: int = 10
    split_threshold: float = 0.6
    merge_threshold: float = 0.8
    expire_threshold: float = 0.3
    survivors: int = 2
    step_size: float = 0.48
    adapt: bool = True

    def __post_init__(self) -> None:
        check_size("max_pulses", self.max_pulses)
        check_size("max_generations", self.max_generations, 0)
        check_size("survivors", self.survivors)
        check_choice("adapt", self.adapt, (True, False))
        unbounded = (-math.inf, math.inf)  # `measure_fn` determines the range of the fitness.
        validate_static_floats(
            self,
            split_threshold=unbounded,
            merge_threshold=(-1, 1),
            expire_threshold=unbounded,
            step_size=unbounded,
        )
        check_number("step_size", self.step_size, 0, exclusive=True)

    def initiate(self, embedding: Any) -> CascadeState:
        """Returns a state with one pulse, the root.

        Args:
            embedding: The root, a pytree of real arrays. Integer leaves are cast to float32.
        """
        embedding = load_arrays(embedding)
        size = get_pattern_shape("embedding", embedding).size
        if size < 2:
            raise ValueError(f"`embedding` must have at least 2 elements, got {size}.")
        root, slot_count = jax.tree.map(_cast_to_floating, embedding), self.max_pulses
        slots = jnp.arange(slot_count, dtype=jnp.int32)
        # Each field has its own buffer, so that the state can be donated.
        field_dtypes = [jnp.float32] * 4 + [jnp.int32] * 2 + [jnp.bool]
        state = CascadeState(
            format_version=jnp.full((), FORMAT_VERSION, jnp.int32),
            next_id=jnp.ones((), jnp.int32),
            best=Pulse(root, *(jnp.zeros((), dtype) for dtype in field_dtypes)),
            embeddings=jax.tree.map(lambda x: jnp.broadcast_to(x, (slot_count, *x.shape)), root),
            alive=slots == 0,
            ids=jnp.where(slots == 0, slots, NO_PULSE),
            parents=jnp.full(slot_count, NO_PULSE, jnp.int32),
            generations=jnp.zeros(slot_count, jnp.int32),
            families=slots,
            step_scales=jnp.ones(slot_count, jnp.float32),
            last_leaps=jnp.zeros(slot_count, jnp.float32),
            last_fitness=jnp.zeros(slot_count, jnp.float32),
        )
        return cast_to_varying(state, root)

    def step(
        self, state: CascadeState, key: jax.Array, evolve_fn: EvolveFn | None, measure_fn: MeasureFn
    ) -> tuple[CascadeState, CascadeInfo]:
        """Evolves and measures the live pulses, then expires, merges and splits them.

        Args:
            state: The result of :meth:`initiate` or of an earlier step.
            key: A new PRNG key.
            evolve_fn: Maps one embedding to another of the same structure and shapes. If it has
                a parameter named ``key``, each pulse gets its own key. ``None`` is the
                identity.
            measure_fn: Maps one embedding to the scalars ``(coherence, novelty, resonance)``,
                or to a :class:`FieldReading`.
        """
        state = self._load_state(state)
        # The callbacks run outside the internal `jit`, which would cache their closures' values.
        state = state._replace(embeddings=evolve_embeddings(evolve_fn, key, state.embeddings))
        scores = measure_embeddings(measure_fn, state.embeddings)
        return compute_next_population(CascadeConfig(**vars(self)), state, key, scores)

    def run(
        self,
        state: CascadeState,
        key: jax.Array,
        evolve_fn: EvolveFn | None,
        measure_fn: MeasureFn,
        num_steps: int,
    ) -> tuple[CascadeState, CascadeInfo]:
        """Scans :meth:`step` and stacks the :class:`CascadeInfo` of each step.

        Args:
            state: As in :meth:`step`.
            key: A PRNG key. The steps use ``jax.random.split(key, num_steps)``.
            evolve_fn: As in :meth:`step`.
            measure_fn: As in :meth:`step`.
            num_steps: The number of steps.
        """
        check_size("num_steps", num_steps, 0)
        state = self._load_state(state)  # Inside the scan, `format_version` is a tracer.

        def step(state: CascadeState, key: jax.Array) -> tuple[CascadeState, CascadeInfo]:
            return self.step(state, key, evolve_fn, measure_fn)

        if jax.sharding.get_abstract_mesh().manual_axes:
            # The carry must vary over the axes of `key` and of the callbacks' closures. XLA
            # eliminates this step, since only its output types are used.
            state = cast_to_varying(state, step(state, key))
        return jax.lax.scan(step, state, jax.random.split(key, num_steps))

    def emerge(self, state: CascadeState) -> Pulse:
        """Returns the best pulse measured so far, or the root if there is none.

        Args:
            state: The result of :meth:`initiate`, :meth:`step` or :meth:`run`.
        """
        return self._load_state(state).best

    def _load_state(self, state: Any) -> CascadeState:
        """Validates `state` and reads it from refs or host memory."""
        if not isinstance(state, CascadeState):
            raise TypeError(f"`state` must be a CascadeState, got {type(state).__name__}.")
        state = load_arrays(state)
        check_version("PulseCascade", state)
        if state.alive.shape[-1:] != (self.max_pulses,):
            raise ValueError(
                f"`state` has a population of shape {state.alive.shape}, "
                f"but this cascade has max_pulses={self.max_pulses}."
            )
        return state


def _cast_to_floating(leaf: Any) -> jax.Array:
    leaf = drop_explicit_sharding(leaf)
    return jnp.array(leaf, leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.float32)
