"""`carry_over`: matches each state of a new optimizer with the stored state that it continues."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
import optax

from sal_optax._core.placement import is_offloaded, is_ref, load_arrays, store_like
from sal_optax._core.states import find_states, is_nnx_optimizer
from sal_optax._core.stored import (
    ArraysByPath,
    Migratable,
    StoredState,
    check_not_shrunk,
    copy_into,
    flatten_by_path,
    is_dropped,
    normalize_path,
    select_subtree,
)
from sal_optax._core.trees import format_path, get_fast_params, get_parameter_names, unflatten_like
from sal_optax.migration import formats
from sal_optax.migration.protection import migrate_protect_state
from sal_optax.migration.schema import StoredTree, check_same_parameters, is_state_class
from sal_optax.outputs.template_mode import init_for_migration
from sal_optax.protection import ProtectState

_CONSOLIDATION_COUNT = "counters/consolidation_count"


def carry_over(
    tx: Any,
    params: optax.Params,
    old: Any,
    *,
    dropped: Collection[str] = (),
) -> Any:
    """Returns ``tx.init(params)``, filled with everything in an old state that still applies.

    Use it to grow a model, to change a setting or the optimizer, to add :func:`protect` to a
    run, or to open a checkpoint of an earlier release. Parameters are matched by name. If one has
    grown, its old entries must come first on each axis. New parameters and new inputs start
    unconstrained. New outputs are constrained on the inputs of earlier tasks, or they would
    dominate the old outputs there. Any other state, such as Adam's, is copied to a state with the
    same fields. Call it outside ``jit``.

    Args:
        tx: The new optimizer, or a new ``nnx.Optimizer``, whose ``opt_state`` takes the result.
        params: The current parameters.
        old: An optimizer state, or the nested dict that msgpack or Orbax restores without a
            template, of any format version. It is not modified.
        dropped: Names of parameters or modules, such as ``"params/head"``, whose state may be
            discarded.

    Returns:
        A state for ``tx`` and ``params``. It is in host memory wherever ``old`` is.

    Raises:
        ValueError: If a parameter has shrunk, or a protected one is missing, and it is not in
            ``dropped``; or if a stored state of this library has an unknown or missing field.

    Examples:
        >>> import jax.numpy as jnp, optax, sal_optax as sal
        >>> params, tx = {"kernel": jnp.ones((4, 2))}, optax.chain(sal.protect(), optax.adam(1e-3))
        >>> old = sal.calibrate(tx, tx.init(params), params, [params])
        >>> opt_state = sal.carry_over(tx, {"kernel": jnp.ones((4, 3))}, old)
        >>> int(sal.report(opt_state)["protect/consolidations"])
        1
    """
    if isinstance(dropped, str) or not all(isinstance(name, str) for name in dropped):
        raise TypeError(f"`dropped` must be a list of names, got {dropped!r}.")
    params = load_arrays(params)
    # An nnx.Optimizer wraps the arrays of its state in variables.
    template = tx.opt_state if is_nnx_optimizer(tx) else init_for_migration(tx, params, old)
    initial_state = load_arrays(template)
    names = tuple(map(normalize_path, get_parameter_names(get_fast_params(params))))
    stored = load_arrays(old, lazily=True)
    migration = _Migration(stored, initial_state, names, dropped)
    opt_state = migration.fill_tree(initial_state)
    if not migration.used_nodes:
        raise ValueError(
            "`old` contains no state that `tx` can continue. Pass an optimizer state, or what "
            "msgpack or Orbax restored of one; to start from scratch, call tx.init(params)."
        )
    return _offload_like(old, jax.tree.map(store_like, template, opt_state))


def _offload_like(old: Any, opt_state: Any) -> Any:
    """Offloads each array if its path is offloaded in `old`, or else if most of `old` is."""
    old_arrays = {path: x for path, x in flatten_by_path(old).items() if isinstance(x, jax.Array)}
    offloaded_size = sum(x.size for x in old_arrays.values() if is_offloaded(x))
    is_mostly_offloaded = 2 * offloaded_size > sum(x.size for x in old_arrays.values())

    def offload_leaf(path: Any, leaf: Any) -> Any:
        old_array = old_arrays.get(normalize_path(format_path(path)))
        should_offload = is_mostly_offloaded if old_array is None else is_offloaded(old_array)
        if should_offload and isinstance(leaf, jax.Array) and not is_ref(leaf):
            return jax.device_put(leaf, jax.memory.Space.Host)
        return leaf

    return jax.tree.map_with_path(offload_leaf, opt_state)


def _is_record(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _is_inner_state(field: str) -> bool:
    """Optax's wrappers store the wrapped state in a field such as `inner_state`."""
    return field.endswith(("state", "states"))


def _find_state_classes(opt_state: Any) -> list[type]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: is_state_class(type(node)))
    return [cls for cls in dict.fromkeys(map(type, nodes)) if is_state_class(cls)]


class _Migration:
    """The stored states, and which of them the new optimizer has used."""

    def __init__(
        self,
        old: Any,
        initial_state: Any,
        parameter_names: tuple[str, ...],
        dropped: Collection[str],
    ) -> None:
        self.used_nodes: set[str] = set()
        self._arrays, self._tree = flatten_by_path(old), StoredTree(old)
        self._parameter_names, self._dropped = parameter_names, dropped
        self._fields = self._tree.get_nonempty_fields()
        self._classes_by_node = self._tree.identify_states(_find_state_classes(initial_state))
        self._protect_states = {
            node: formats.read_protect_state(select_subtree(self._arrays, node), parameter_names)
            for node, classes in self._classes_by_node.items()
            if ProtectState in classes
        }
        self._check_protection_is_kept(find_states(initial_state, ProtectState))

    def fill_tree(self, tree: Any) -> Any:
        """Returns `tree` with each state in it filled from its stored counterpart."""
        return jax.tree.map(
            lambda node: self._fill_record(node) if _is_record(node) else node,
            tree,
            is_leaf=_is_record,
        )

    def _check_protection_is_kept(self, new_states: list[ProtectState]) -> None:
        protected = {name for state in self._protect_states.values() for name in state.parameters}
        # A wrapper such as `optax.flatten` passes `protect` other names than those of `params`.
        inner_names = {normalize_path(x) for new in new_states for x in new.consolidated.axis_roles}
        lost = protected - inner_names - set(self._parameter_names) if new_states else protected
        if lost := sorted(name for name in lost if not is_dropped(name, self._dropped)):
            cause = "`params` lacks them" if new_states else "`tx` has no protect()"
            raise ValueError(
                f"`old` protects {len(lost)} parameters such as `{lost[0]}`, and {cause}. "
                f"To discard their state, pass dropped={lost}."
            )

    def _fill_record(self, state: Any) -> Any:
        if isinstance(state, ProtectState):
            return self._fill_protect_state(state)
        inner_states = {
            field: self.fill_tree(value)
            for field, value in state._asdict().items()
            if _is_inner_state(field)
        }
        state = state._replace(**dict.fromkeys(inner_states))
        initial = flatten_by_path(state)
        candidates = {
            node: select_subtree(self._arrays, node) for node in self._find_nodes(state, initial)
        }
        nodes = self._rank_by_overlap(candidates, initial)
        if nodes and isinstance(state, Migratable):
            version = self._tree.get_version(nodes[0])
            assert version is not None
            stored = StoredState(
                version, candidates[nodes[0]], self._parameter_names, self._dropped
            )
            state = state.migrate_from(stored)
        elif nodes:
            state = self._copy_arrays(state, initial, [candidates[node] for node in nodes])
        return state._replace(**inner_states)  # pyright: ignore[reportAttributeAccessIssue]

    def _find_nodes(self, state: Any, initial: ArraysByPath) -> list[str]:
        """Returns the stored nodes that `state` can continue."""
        if is_state_class(type(state)):
            return [node for node, found in self._classes_by_node.items() if type(state) in found]
        fields = {path.partition("/")[0] for path in initial}
        return [
            node
            for node, stored_fields in self._fields.items()
            if fields and fields == {x for x in stored_fields if not _is_inner_state(x)}
        ]

    def _rank_by_overlap(
        self, candidates: Mapping[str, Collection[str]], names: Collection[str]
    ) -> list[str]:
        """Sorts nodes by the number of shared names, and ties by their order in the chain."""
        nodes = sorted(
            candidates,
            key=lambda node: (-len({*candidates[node]} & {*names}), node in self.used_nodes),
        )
        self.used_nodes.update(nodes[:1])
        return nodes

    def _fill_protect_state(self, state: ProtectState) -> ProtectState:
        stored = self._protect_states
        names = list(map(normalize_path, get_parameter_names(state.consolidated.anchor)))
        nodes = self._rank_by_overlap({node: x.parameters for node, x in stored.items()}, names)
        if not nodes:
            return state
        parameters = {
            name: parameter
            for node in reversed(nodes)
            for name, parameter in stored[node].parameters.items()
            if not is_dropped(name, self._dropped)
        }
        self._check_flat_vector(state, parameters)
        # The penalty is applied only if the consolidation count is positive.
        count = max(stored[node].shared[_CONSOLIDATION_COUNT] for node in nodes)
        return migrate_protect_state(
            state, parameters, stored[nodes[0]].shared | {_CONSOLIDATION_COUNT: count}
        )

    def _check_flat_vector(
        self, state: ProtectState, parameters: Mapping[str, formats.StoredParameter]
    ) -> None:
        """In a concatenation of parameters, the old entries do not stay first when one grows."""
        if "params" not in parameters or "params" in self._parameter_names:
            return
        shapes = [np.shape(anchor) for anchor in jax.tree.leaves(state.consolidated.anchor)]
        if shapes != [parameters["params"].view.shape]:
            raise ValueError(
                "`old` protects one flat vector, as inside optax.flatten, whose entries cannot be "
                "matched with those of `params`. To discard its state, pass dropped=['params']."
            )

    def _copy_arrays(self, state: Any, initial: ArraysByPath, sources: list[ArraysByPath]) -> Any:
        """Copies each array by path, from the first of `sources` that has it."""
        names = {path: path.partition("/")[2] or "params" for path in initial}
        is_positional = any(
            np.ndim(array) and names[path] not in self._parameter_names
            for path, array in initial.items()
        )
        if is_positional and _get_shapes(initial) != _get_shapes(sources[0]):
            return state  # Without names, its entries cannot be matched with parameters.
        if is_state_class(type(state)) and not is_positional:
            check_same_parameters(sources[0], {p.partition("/")[0] for p in initial if "/" in p})
        stored = {path: array for source in reversed(sources) for path, array in source.items()}

        def copy_leaf(path: str, leaf: Any) -> Any:
            is_hyperparameter = path.startswith("hyperparams/")  # The new optimizer's apply.
            if is_hyperparameter or path not in stored or not isinstance(leaf, jax.Array):
                return leaf
            if not is_positional and is_dropped(names[path], self._dropped):
                return leaf
            check_not_shrunk(names[path], np.shape(stored[path]), leaf.shape)
            return copy_into(leaf, stored[path])

        leaves = jax.tree.leaves_with_path(state)
        return unflatten_like(
            state, [copy_leaf(normalize_path(format_path(path)), leaf) for path, leaf in leaves]
        )


def _get_shapes(arrays: ArraysByPath) -> dict[str, tuple[int, ...]]:
    return {
        path: np.shape(array)
        for path, array in arrays.items()
        if not _is_inner_state(path.partition("/")[0])
    }
