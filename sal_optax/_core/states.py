"""Finds this library's states in a nested optimizer state, and defines their protocols."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from sal_optax._core.placement import is_offloaded, is_ref, load_arrays, store_like


class Metrics(NamedTuple):
    """One transformation's part of a report. Every value is a scalar."""

    name: str
    model_metrics: Mapping[str, jax.Array]
    parameter_metrics: Mapping[str, Mapping[str, jax.Array]]  # By parameter name, then by metric.
    get_text_columns: Callable[[str], Mapping[str, str]] | None = None  # Takes a parameter name.
    value_labels: Mapping[str, tuple[str, ...]] = {}  # Printed for a model metric's 0, 1, ...


@runtime_checkable
class Reportable(Protocol):
    """A state that `sal.report` includes. `get_metrics` is called on the unboxed state."""

    def get_metrics(self) -> Metrics: ...


@runtime_checkable
class Consolidating(Protocol):
    """A state in which `sal.consolidate` can mark a task boundary. Its fields may be boxed."""

    def with_boundary(self) -> Any: ...


@runtime_checkable
class StoringExamples(Protocol):
    """A state that holds user data, which `sal.forget_examples` erases.

    `without_examples` is called on the unboxed state and must keep its structure, shapes and
    dtypes. The caller restores the variable wrappers and the shardings.
    """

    def without_examples(self) -> Any: ...


def find_states(opt_state: Any, state_class: type) -> list[Any]:
    """Returns every instance of `state_class`, in the order of the chain."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, state_class))
    return [node for node in nodes if isinstance(node, state_class)]


def map_states(
    update_fn: Callable[[Any], Any], opt_state: Any, state_class: type, *, lazily: bool = False
) -> Any:
    """Applies `update_fn` to every instance of `state_class`.

    `update_fn` receives plain arrays, as from `load_arrays(state, lazily=lazily)`. The arrays that
    it replaces are written back to the refs or the host memory that they came from.
    """

    def update_node(node: Any) -> Any:
        if not isinstance(node, state_class):
            return node
        if not any(is_ref(leaf) or is_offloaded(leaf) for leaf in jax.tree.leaves(node)):
            return update_fn(node)
        loaded = load_arrays(node, lazily=lazily)
        return jax.tree.map(
            lambda original, old, new: original if new is old else store_like(original, new),
            *(node, loaded, update_fn(loaded)),
        )

    return jax.tree.map(update_node, opt_state, is_leaf=lambda node: isinstance(node, state_class))


def is_nnx_optimizer(value: Any) -> bool:
    """Checks for the attributes of `nnx.Optimizer`, so that Flax need not be imported."""
    return hasattr(value, "opt_state") and hasattr(value, "wrt")


def require_state(opt_state: Any, state_class: type) -> None:
    """Raises if `opt_state` contains no `state_class`, or is an `nnx.Optimizer`."""
    if is_nnx_optimizer(opt_state):
        raise TypeError(
            "An nnx.Optimizer would not change in place. Pass its state and assign the result, "
            "as in `optimizer.opt_state = sal.consolidate(optimizer.opt_state)`."
        )
    if not find_states(opt_state, state_class):
        raise ValueError(
            "`opt_state` contains no state of sal.protect(). Pass what tx.init or tx.update "
            "returned, for a chain that includes it."
        )
