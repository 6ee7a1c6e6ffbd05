"""`EmergenceField`: configuration, validation and public methods."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sal_optax._core.checks import check_size
from sal_optax._core.patterns import (
    PatternShape,
    check_pattern_shape,
    flatten_patterns,
    get_pattern_shape,
    validate_static_floats,
)
from sal_optax._core.placement import load_arrays
from sal_optax._core.sharding import cast_to_varying
from sal_optax._core.versions import check_version
from sal_optax.field import scores
from sal_optax.field.history import FieldState, append_pattern, init_history, make_query

_RESONANCE_THRESHOLD = 0.5
_MAX_HISTORY = 16_384  # The distance matrix then takes 1 GiB.


class FieldReading(NamedTuple):
    """The scores of one pattern, each from 0 to 1. All are 0 for an invalid pattern.

    Attributes:
        coherence: How much the pattern differs from white noise.
        novelty: The distance to its nearest neighbor in the history, scaled so that the 75th
            percentile of the history's own nearest-neighbor distances scores 0.4.
        resonance: Its proximity to the history's centroid, scaled so that the 95th percentile of
            the history's own distances to the centroid scores 0.5.
        intensity: ``coherence * novelty * (1 + resonance) / 2``.
        emergent: Whether coherence, novelty and resonance all reach their thresholds.
        valid: False for a zero or non-finite pattern, which is not stored.
    """

    coherence: jax.Array
    novelty: jax.Array
    resonance: jax.Array
    intensity: jax.Array
    emergent: jax.Array
    valid: jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class EmergenceField:
    r"""Detects patterns that are structured and novel, but within the recent distribution.

    A pattern is an array or a pytree of arrays, and is normalized to a unit vector :math:`u`. With
    :math:`h_i` the stored unit vectors, :math:`\mu` their mean and
    :math:`\delta = 1 - \max_i u \cdot h_i`,

    .. math::
        \text{novelty} = \frac{\delta^2}{\delta^2 + 1.5 q^2}, \qquad
        \text{resonance} = \frac{p^2}{p^2 + \lVert u - \mu \rVert^2},

    where :math:`q` and :math:`p` are quantiles of the same distances within the history. Coherence
    is the maximum of the pattern's smoothness and the significance of its correlation with the
    history. The concepts are from Self-Alignment Learning (SAL); :doc:`/field` has every formula.

    Args:
        dimensions: The total number of elements in a pattern's leaves. At least 3; coherence is
            unreliable below 32.
        history_length: The number of stored patterns, from 3 to 16,384.
        coherence_threshold: The minimum coherence of an emergent pattern.
        novelty_threshold: The minimum novelty of an emergent pattern.
        layout: The required tree structure and leaf shapes. :meth:`like` sets it.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> field = sal.EmergenceField(dimensions=64)
        >>> wave = jnp.sin(jnp.arange(64) / 8)
        >>> state, first = field.observe(field.init(), wave)
        >>> state, second = field.observe(state, 3 * wave)
        >>> float(first.novelty), float(second.novelty), bool(second.coherence > 0.9)
        (1.0, 0.0, True)
    """

    dimensions: int = 768
    history_length: int = 100
    coherence_threshold: float = 0.6
    novelty_threshold: float = 0.4
    layout: PatternShape | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        check_size("dimensions", self.dimensions, 3)
        check_size("history_length", self.history_length, scores.MIN_HISTORY)
        if self.history_length > _MAX_HISTORY:
            raise ValueError(
                f"`history_length` must be at most {_MAX_HISTORY}, got {self.history_length}: "
                "the state stores all pairwise distances."
            )
        validate_static_floats(self, coherence_threshold=(0, 1), novelty_threshold=(0, 1))

    @classmethod
    def like(cls, pattern: Any, **settings: Any) -> Self:
        """Creates a field that accepts only patterns of one tree structure and leaf shapes.

        Args:
            pattern: An example pattern.
            **settings: Constructor arguments other than ``dimensions`` and ``layout``.
        """
        layout = get_pattern_shape("pattern", pattern)
        return cls(dimensions=layout.size, layout=layout, **settings)

    def init(self) -> FieldState:
        """Returns a state with an empty history."""
        return init_history(self.history_length, self.dimensions)

    def measure(self, state: FieldState, pattern: Any) -> FieldReading:
        """Scores a pattern without storing it. Use ``jax.vmap`` to score a batch.

        Args:
            state: The result of :meth:`init` or of an earlier observation.
            pattern: A pytree of real arrays with ``dimensions`` elements in total.
        """
        return _measure_pattern(self, _load_state(state), load_arrays(pattern))

    def observe(self, state: FieldState, pattern: Any) -> tuple[FieldState, FieldReading]:
        """Scores a pattern, then stores it. A full history drops its oldest pattern.

        Args:
            state: The result of :meth:`init` or of an earlier observation.
            pattern: A pytree of real arrays with ``dimensions`` elements in total.
        """
        return _observe_pattern(self, _load_state(state), load_arrays(pattern))

    def observe_batch(self, state: FieldState, patterns: Any) -> tuple[FieldState, FieldReading]:
        """Applies :meth:`observe` to each pattern in order, and stacks the readings.

        Args:
            state: The result of :meth:`init` or of an earlier observation.
            patterns: Patterns stacked along the first axis of each leaf.
        """
        return _observe_batch(self, _load_state(state), load_arrays(patterns))

    def detect_emergence(
        self, coherence: ArrayLike, novelty: ArrayLike, resonance: ArrayLike = 1.0
    ) -> jax.Array:
        """Returns whether the scores are those of an emergent pattern.

        Args:
            coherence: Must reach ``coherence_threshold``.
            novelty: Must reach ``novelty_threshold`` and be positive, which excludes duplicates.
            resonance: Must reach 0.5.
        """
        return (
            jnp.greater_equal(coherence, self.coherence_threshold)
            & jnp.greater_equal(novelty, self.novelty_threshold)
            & jnp.greater(novelty, 0)
            & jnp.greater_equal(resonance, _RESONANCE_THRESHOLD)
        )


def _load_state(state: Any) -> FieldState:
    """Validates `state` and reads it from refs or host memory. Call it outside `jit`."""
    if not isinstance(state, FieldState):
        raise TypeError(f"`state` must be a FieldState, got {type(state).__name__}.")
    state = load_arrays(state)
    check_version("EmergenceField", state)
    return state


@functools.partial(jax.jit, static_argnums=0)
def _measure_pattern(field: EmergenceField, state: FieldState, pattern: Any) -> FieldReading:
    return _observe_pattern(field, state, pattern)[1]  # XLA eliminates the unused state update.


@functools.partial(jax.jit, static_argnums=0)
def _observe_pattern(
    field: EmergenceField, state: FieldState, pattern: Any
) -> tuple[FieldState, FieldReading]:
    _check_shapes(field, state, "pattern", pattern, batch_axes=0)
    vector = flatten_patterns(jax.tree.map(lambda leaf: leaf[None], pattern))[0]
    return _observe_vector(field, state, vector)


@functools.partial(jax.jit, static_argnums=0)
def _observe_batch(
    field: EmergenceField, state: FieldState, patterns: Any
) -> tuple[FieldState, FieldReading]:
    lengths = {
        jax.tree_util.keystr(path): leaf.shape[:1]
        for path, leaf in jax.tree.leaves_with_path(patterns)
    }
    if len(set(lengths.values())) > 1 or () in lengths.values():
        actual = ", ".join(f"patterns{path}: {length}" for path, length in lengths.items())
        raise ValueError(f"The leaves of `patterns` must have an equal first axis, got {actual}.")
    _check_shapes(field, state, "patterns", patterns, batch_axes=1)
    vectors = flatten_patterns(patterns)
    state = cast_to_varying(state, (state, vectors))
    return jax.lax.scan(functools.partial(_observe_vector, field), state, vectors)


def _observe_vector(
    field: EmergenceField, state: FieldState, vector: jax.Array
) -> tuple[FieldState, FieldReading]:
    query = make_query(state, vector)
    coherence, novelty, resonance = (
        jnp.where(query.is_valid, score_fn(state, query), 0)
        for score_fn in (scores.compute_coherence, scores.compute_novelty, scores.compute_resonance)
    )
    intensity = coherence * novelty * (1 + resonance) / 2
    is_emergent = field.detect_emergence(coherence, novelty, resonance)
    reading = FieldReading(coherence, novelty, resonance, intensity, is_emergent, query.is_valid)
    # A data dependency on the scores lets XLA update the history in place, without a copy.
    query = query._replace(is_valid=query.is_valid & (intensity >= 0))
    return append_pattern(state, query), reading


def _check_shapes(
    field: EmergenceField, state: FieldState, name: str, tree: Any, batch_axes: int
) -> None:
    if state.history.shape != (field.history_length, field.dimensions):
        raise ValueError(
            f"`state` has a history of shape {state.history.shape}, but this field has "
            f"history_length={field.history_length} and dimensions={field.dimensions}."
        )
    if field.layout is not None:
        check_pattern_shape(name, tree, field.layout, batch_axes)
    layout = get_pattern_shape(name, tree, batch_axes)
    if layout.size != field.dimensions:
        raise ValueError(
            f"`{name}` must have dimensions={field.dimensions} elements per pattern, got "
            f"{layout.size} with shapes {list(layout.shapes)}. "
            "`observe` and `measure` take one pattern; `observe_batch` takes a batch."
        )
