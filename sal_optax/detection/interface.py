"""The interface between `protect` and a detector, and the stored form of a detector's state."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from sal_optax.layouts.views import MatrixView

MAX_REVOKED = 2


class Verdict(NamedTuple):
    """A detector's result for one step.

    Attributes:
        provisional: Whether this step may belong to a new task.
        confirmed: Whether the old task has ended: where the provisional steps began, or at this
            step if there were none.
        throttle: A factor on the gradient.
        convergence: A metric that is only reported.
        surprise: A metric that is only reported.
        novelty: A metric that is only reported.
        revoked: How many of the latest confirmations to undo, at most two, before ``confirmed``
            applies. If the provisional steps end without a confirmation, they replace the task.
        peak_signal_to_noise: The largest squared mean of the gradient over its variance so far.
            It is the unit of the cost at which detected tasks are weakened. With 0 they never are.
    """

    provisional: ArrayLike = False
    confirmed: ArrayLike = False
    throttle: ArrayLike = 1.0
    convergence: ArrayLike = 0.0
    surprise: ArrayLike = 0.0
    novelty: ArrayLike = 0.0
    revoked: ArrayLike = 0
    peak_signal_to_noise: ArrayLike = 0.0

    def as_arrays(self) -> Any:
        """Returns the verdict with bool and float32 arrays as its fields."""
        flags = (jnp.asarray(flag, bool) for flag in self[:2])
        return Verdict(*flags, *(jnp.asarray(number, jnp.float32) for number in self[2:]))


@runtime_checkable
class Detector(Protocol):
    """Detects task boundaries. It must be hashable, like a frozen dataclass.

    Its state is a pair of float32 pytrees: one for the model, and one for each layer, stacked
    along a leading axis. Both are zeros initially and after a boundary that the user gives.
    """

    def blank(self) -> tuple[Any, Any]:
        """Returns zeros for the model and for one layer."""
        ...

    def update(
        self, views: Sequence[MatrixView], grads: Sequence[jax.Array], norm: jax.Array, state: Any
    ) -> tuple[Verdict, Any]:
        """Processes one step, and returns the verdict and the next state.

        Args:
            views: The shape and layout of each protected parameter, sorted by name.
            grads: Their gradients.
            norm: The global norm of ``grads``, which is finite and positive.
            state: The states of the model and of the layers.
        """
        ...


class DetectorState(NamedTuple):
    """Any detector's state, flattened so that checkpoint fields do not depend on the detector."""

    model_state: jax.Array | None = None  # (size,)
    layer_states: jax.Array | None = None  # (layers, size)


def init_detector_state(detector: Detector | None, layer_count: int) -> DetectorState:
    """Returns the initial state. Orbax cannot store an empty array, so an empty part is `None`."""
    if detector is None:
        return DetectorState()
    model_size, layer_size = (
        sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in detector.blank()
    )
    return DetectorState(
        jnp.zeros(model_size, jnp.float32) if model_size else None,
        jnp.zeros((layer_count, layer_size), jnp.float32) if layer_size else None,
    )


def reset_if_incompatible(
    detector: Detector | None, layer_count: int, state: DetectorState
) -> DetectorState:
    """Returns `state`, or an initial one if it was stored by another detector or by none."""
    initial = init_detector_state(detector, layer_count)
    is_compatible = jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, initial)
    return state if is_compatible or detector is None else initial


def update_detector(
    detector: Detector,
    views: Sequence[MatrixView],
    grads: Sequence[jax.Array],
    norm: jax.Array,
    state: DetectorState,
) -> tuple[Any, DetectorState]:
    """Runs `detector.update` on a flattened state."""
    model, layers = detector.blank()
    if state.model_state is not None:
        model = ravel_pytree(model)[1](state.model_state)
    if state.layer_states is not None:
        layers = jax.vmap(ravel_pytree(layers)[1])(state.layer_states)
    verdict, (model, layers) = detector.update(views, grads, norm, (model, layers))
    return verdict.as_arrays(), DetectorState(
        None if state.model_state is None else _ravel_tree(model),
        None if state.layer_states is None else jax.vmap(_ravel_tree)(layers),
    )


def _ravel_tree(tree: Any) -> jax.Array:
    return ravel_pytree(tree)[0]
