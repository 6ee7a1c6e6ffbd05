"""Maps `evolve_fn` and `measure_fn` over all slots, and validates their outputs at trace time."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import cast_to_float32
from sal_optax._core.patterns import check_pattern_shape, drop_explicit_sharding, get_pattern_shape

type EvolveFn = Callable[..., Any]
type MeasureFn = Callable[[Any], Any]

_SCORE_NAMES = ("coherence", "novelty", "resonance")


def evolve_embeddings(evolve_fn: EvolveFn | None, key: jax.Array, embeddings: Any) -> Any:
    """Applies `evolve_fn` to each embedding, and preserves the dtypes."""
    if evolve_fn is None:
        return embeddings
    call_evolve_fn = _bind_evolve_fn(evolve_fn)

    def evolve_one(key: jax.Array, embedding: Any) -> Any:
        evolved = call_evolve_fn(key, embedding)
        check_pattern_shape(
            "evolve_fn(embedding)", evolved, get_pattern_shape("embedding", embedding)
        )
        return jax.tree.map(
            lambda new, old: drop_explicit_sharding(new).astype(old.dtype), evolved, embedding
        )

    slot_count = len(jax.tree.leaves(embeddings)[0])
    return jax.vmap(evolve_one)(
        jax.random.split(jax.random.fold_in(key, 1), slot_count), embeddings
    )


def _bind_evolve_fn(evolve_fn: EvolveFn) -> Callable[[jax.Array, Any], Any]:
    _check_callable("evolve_fn", evolve_fn)
    signature = inspect.signature(evolve_fn)
    parameter_names = list(signature.parameters)

    def make_arguments(key: Any, embedding: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if parameter_names[:1] == ["key"]:
            return (key, embedding), {}
        return (embedding,), ({"key": key} if "key" in parameter_names else {})

    def call_evolve_fn(key: jax.Array, embedding: Any) -> Any:
        args, kwargs = make_arguments(key, embedding)
        return evolve_fn(*args, **kwargs)

    try:
        args, kwargs = make_arguments(None, None)
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            "`evolve_fn` must take an embedding and, if it needs a random key, a parameter "
            f"named `key`. Its signature is {signature}."
        ) from error
    return call_evolve_fn


def measure_embeddings(measure_fn: MeasureFn, embeddings: Any) -> tuple[jax.Array, ...]:
    """Returns coherence, novelty and resonance, as float32 vectors with one element per slot."""
    _check_callable("measure_fn", measure_fn)
    return jax.vmap(lambda embedding: _extract_scores(measure_fn(embedding)))(embeddings)


def _extract_scores(result: Any) -> tuple[jax.Array, ...]:
    if all(hasattr(result, name) for name in _SCORE_NAMES):
        result = [getattr(result, name) for name in _SCORE_NAMES]
    elif getattr(result, "shape", None) == (len(_SCORE_NAMES),):
        result = list(result)
    if not isinstance(result, tuple | list) or len(result) != len(_SCORE_NAMES):
        raise ValueError(
            "`measure_fn` must return (coherence, novelty, resonance) or a FieldReading, "
            f"got {type(result).__name__} with the shapes {jax.tree.map(jnp.shape, result)}."
        )
    for name, score in zip(_SCORE_NAMES, result, strict=True):
        check_pattern_shape(f"measure_fn(embedding).{name}", score, get_pattern_shape(name, 0.0))
    return tuple(map(cast_to_float32, result))


def _check_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, got {type(function).__name__}.")
