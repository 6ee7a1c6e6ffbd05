"""Passes calibration gradients through a whole optimizer, eagerly or inside a JAX transformation.

Eagerly, the loops are Python loops and keep one gradient in memory. With tracers they become
`scan` and `while_loop`, so that the program's size does not depend on the number of batches.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.checks import check_values, is_traced
from sal_optax._core.numerics import compute_tree_norm
from sal_optax._core.sharding import cast_to_varying
from sal_optax._core.states import find_states, map_states
from sal_optax._core.trees import get_fast_params, get_parameter_names, is_floating
from sal_optax.protection.loss import Kwargs, partition_kwargs
from sal_optax.protection.state import Phase, ProtectState, set_phase
from sal_optax.protection.zero_factors import find_zero_leaves

type GradientFn = Callable[[Any, Any], tuple[Any, Kwargs]]  # From an index and an item.

_MAX_MICRO_STEPS = 10_000  # How long to wait for `optax.MultiSteps` to call its inner optimizer.


class _Progress(NamedTuple):
    opt_state: Any
    item_count: Any
    unusable_count: Any
    has_no_gradient: Any  # For each leaf of the parameters.
    was_reset: Any


class CalibrationRunner:
    """Runs `tx.update` at fixed parameters, and discards the updates."""

    def __init__(self, tx: optax.GradientTransformation, params: Any, extra_args: Kwargs) -> None:
        self._params = params
        self._arrays, static_kwargs = partition_kwargs(extra_args)
        update_fn = functools.partial(tx.update, **static_kwargs) if static_kwargs else tx.update
        self._step_fn = _compile_step(update_fn)

    def consolidate_if_marked(self, opt_state: Any, kwargs: Kwargs) -> Any:
        """Consolidates now if `sal.consolidate` has marked a boundary."""
        is_marked = _is_in_phase(opt_state, Phase.CONSOLIDATE)
        if not is_traced(is_marked) and not is_marked:
            return opt_state
        phase = jnp.where(is_marked, int(Phase.END_CALIBRATION), int(Phase.TRAIN))
        return self.consolidate(opt_state, kwargs, phase)

    def consolidate(
        self, opt_state: Any, kwargs: Kwargs, phase: Any = Phase.END_CALIBRATION
    ) -> Any:
        """Passes zero gradients until every `protect` has consolidated."""
        zeros = optax.tree.zeros_like(get_fast_params(self._params))

        def is_pending(carry: tuple[Any, Any]) -> Any:
            return _is_in_phase(carry[0], Phase.END_CALIBRATION) & (carry[1] < _MAX_MICRO_STEPS)

        def run_step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            return self._update_state(carry[0], zeros, kwargs)[0], carry[1] + 1

        carry = _set_phases(opt_state, phase), 0
        while not is_traced(should_continue := is_pending(carry)) and should_continue:
            carry = run_step(carry)
        if is_traced(should_continue):
            carry = cast_to_varying(carry, (carry, self._params, kwargs, self._arrays))
            carry = jax.lax.while_loop(is_pending, run_step, carry)
        check_values(_check_consolidated, _is_in_phase(carry[0], Phase.END_CALIBRATION))
        return carry[0]

    def accumulate(
        self, opt_state: Any, items: Iterable[Any], gradient_fn: GradientFn, argument_name: str
    ) -> tuple[Any, Any]:
        """Returns the state after all usable gradients, and which leaves had no gradient."""

        def add_item(progress: _Progress, item: Any) -> _Progress:
            grads, kwargs = gradient_fn(progress.item_count, item)
            new_state, norm = self._update_state(progress.opt_state, grads, kwargs)
            # An earlier transformation may have repaired a bad gradient. If none has, the gradient
            # must not corrupt an accumulation.
            is_usable = jnp.all(jnp.isfinite(norm) & (norm > 0))
            is_usable |= _has_new_steps(new_state, progress.opt_state)
            return _Progress(
                opt_state=_select_tree(is_usable, new_state, progress.opt_state),
                item_count=progress.item_count + 1,
                unusable_count=progress.unusable_count + jnp.where(is_usable, 0, 1),
                has_no_gradient=progress.has_no_gradient & (find_zero_leaves(grads) | ~is_usable),
                was_reset=progress.was_reset | _is_in_phase(new_state, Phase.TRAIN),
            )

        leaf_count = len(jax.tree.leaves(get_fast_params(self._params)))
        progress = _Progress(
            _set_phases(opt_state, Phase.CALIBRATE), 0, 0, jnp.ones(leaf_count, bool), False
        )
        progress = _reduce_items(add_item, progress, items, (self._params, self._arrays))
        check_values(
            functools.partial(_check_progress, argument_name),
            *(progress.item_count, progress.unusable_count, progress.was_reset),
            _has_new_steps(progress.opt_state, opt_state),
        )
        return progress.opt_state, progress.has_no_gradient

    def _update_state(self, opt_state: Any, grads: Any, kwargs: Kwargs) -> tuple[Any, jax.Array]:
        # Many queued computations can stall the collectives of CPU devices.
        return jax.block_until_ready(
            self._step_fn(opt_state, grads, self._params, kwargs | self._arrays)
        )


def get_stacked_axis(state: ProtectState, tree: Any) -> int | None:
    """Returns 0 if `pmap` or `vmap` has stacked both `state` and a tree like the parameters."""
    if not jnp.ndim(state.phase):
        return None
    tree, anchor = get_fast_params(tree), state.consolidated.anchor
    shapes = dict(
        zip(get_parameter_names(tree), map(jnp.shape, jax.tree.leaves(tree)), strict=True)
    )
    name = get_parameter_names(anchor)[0]
    if name in shapes:
        return 0 if len(shapes[name]) == jax.tree.leaves(anchor)[0].ndim else None
    # A wrapper such as `optax.flatten` has changed the names.
    return 0 if all(shape[:1] == state.phase.shape for shape in shapes.values()) else None


@functools.lru_cache(maxsize=1)  # Calibrating again, for the next task, then compiles nothing.
def _compile_step(update_fn: Callable[..., Any]) -> Callable[..., tuple[Any, jax.Array]]:
    def update_one(opt_state: Any, grads: Any, params: Any, kwargs: Kwargs) -> tuple[Any, Any]:
        new_state = update_fn(grads, opt_state, params, **kwargs)[1]
        # A loop needs constant dtypes, but Adam's moments, for one, take those of the gradients.
        new_state = jax.tree.map(_cast_like, new_state, opt_state)
        leaves = [jnp.abs(x) for x in jax.tree.leaves(grads) if is_floating(x, allow_complex=True)]
        return new_state, compute_tree_norm(leaves)

    @jax.jit
    def run_step(opt_state: Any, grads: Any, params: Any, kwargs: Kwargs) -> tuple[Any, Any]:
        state = find_states(opt_state, ProtectState)[0]
        if not jnp.ndim(state.phase):
            return update_one(opt_state, grads, params, kwargs)
        in_axes = (0, get_stacked_axis(state, grads), get_stacked_axis(state, params), None)
        return jax.vmap(update_one, in_axes)(opt_state, grads, params, kwargs)

    return run_step


def _cast_like(new: Any, old: Any) -> Any:
    return new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype)


def _reduce_items[T](
    step_fn: Callable[[T, Any], T], carry: T, items: Iterable[Any], constants: Any
) -> T:
    """`functools.reduce`, which scans over consecutive items of one shape if anything is traced."""

    def get_signature(item: Any) -> Any:
        leaves, structure = jax.tree.flatten(item)
        return structure, list(map(jax.typeof, leaves))

    if not any(map(is_traced, jax.tree.leaves((carry, constants)))):
        return functools.reduce(step_fn, items, carry)
    for _, equal_items in itertools.groupby(items, get_signature):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *equal_items)
        carry = cast_to_varying(carry, (carry, stacked, constants))
        carry, _ = jax.lax.scan(lambda carry, item: (step_fn(carry, item), None), carry, stacked)
    return carry


def _select_tree[T](condition: Any, on_true: T, on_false: T) -> T:
    if is_traced(condition):
        return optax.tree.where(condition, on_true, on_false)
    return on_true if condition else on_false


def _set_phases(opt_state: Any, phase: Any) -> Any:
    return map_states(lambda state: set_phase(state, phase), opt_state, ProtectState)


def _is_in_phase(opt_state: Any, phase: Phase) -> jax.Array:
    """Whether any state of `protect` is in `phase`."""
    phases = [state.phase for state in find_states(opt_state, ProtectState)]
    return jnp.any(jnp.stack(phases) == int(phase))


def _has_new_steps(new_state: Any, old_state: Any) -> jax.Array:
    """Whether any state of `protect` has recorded a gradient since `old_state`."""
    new_counts, old_counts = (
        jnp.stack([x.accumulators.task.step_count for x in find_states(tree, ProtectState)])
        for tree in (new_state, old_state)
    )
    return jnp.any(new_counts > old_counts)


def _check_consolidated(is_pending: Any) -> None:
    if is_pending:
        raise ValueError("`tx` never updates the state of protect() in `opt_state`.")


def _check_progress(
    argument_name: str, item_count: Any, unusable_count: Any, was_reset: Any, has_new_steps: Any
) -> None:
    if was_reset:
        raise ValueError(
            "`tx` resets the state of protect(), as optax.lookahead(reset_state=True) does. "
            "Move protect() out of that wrapper: optax.chain(sal.protect(), wrapper)."
        )
    if 2 * unusable_count > item_count:
        raise ValueError(
            f"{unusable_count} of the {item_count} gradients in `{argument_name}` are all zero or "
            "not finite, so they would protect little. Check the loss, and any loss scaling."
        )
    if not has_new_steps:
        raise ValueError(
            f"No gradient in `{argument_name}` reached protect(): they are zero for every "
            "protected parameter, or fewer than one step of optax.MultiSteps."
        )
