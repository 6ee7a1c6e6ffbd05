"""`calibrate`: initializes `protect` for a pretrained model, from gradients on its data."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import optax

from sal_optax._core.placement import load_arrays
from sal_optax._core.states import find_states, map_states, require_state
from sal_optax._core.trees import get_fast_params, unbox_tree, unflatten_like
from sal_optax.protection.calibration_steps import CalibrationRunner, GradientFn, get_stacked_axis
from sal_optax.protection.loss import CalibrationLoss, Kwargs, filter_kwargs, replace_float0
from sal_optax.protection.state import ProtectState
from sal_optax.protection.stored_views import check_input_axes, get_stored_views
from sal_optax.protection.zero_factors import (
    check_none_blocked,
    compute_unblocked_gradient,
    find_zero_leaves,
)


def calibrate[T](
    tx: optax.GradientTransformation,
    opt_state: T,
    params: optax.Params,
    batches: Iterable[Any] | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    grads: Iterable[optax.Updates] | None = None,
    **extra_args: Any,
) -> T:
    """Protects what a pretrained model has learned, from its loss on representative data.

    The parameters and the states of all other transformations are unchanged. A parameter that
    the loss does not depend on, such as a new head, stays unconstrained.

    Prefer ``loss_fn`` to ``grads``. It also protects a parameter whose gradient is zero only
    because another parameter is, as in a new LoRA adapter, and it checks each matrix's layout.

    It also works inside ``jit``, ``vmap`` and ``scan``. There, an error that depends on the
    gradients' values is raised at run time, by a host callback.

    Args:
        tx: The whole optimizer, so that the gradients reach :func:`protect` as in training.
        opt_state: Its state.
        params: The parameters to protect.
        batches: Data like that of the earlier tasks, in batches of the training size. A few dozen
            are enough. Without ``loss_fn``, this argument is treated as ``grads``.
        loss_fn: ``loss_fn(params, batch)`` returns the loss, or ``(loss, aux)``. It is compiled.
            Batch normalization in it must use the running statistics, as training then must.
        grads: An alternative to both: gradients at ``params``, one tree per batch. A generator
            keeps one in memory at a time.
        **extra_args: What other transformations in ``tx`` need in ``update``. ``loss_fn``
            receives those that it accepts by keyword, such as frozen parameters, and ``update``
            receives each of the ``batches`` as ``batch``.

    Returns:
        The state after one consolidation. Arrays stay in their memory space, and refs are updated
        in place.

    Raises:
        ValueError: If most gradients are all zero or not finite (a few are skipped), if ``grads``
            would leave an adapter unprotected, if ``tx`` resets the state of :func:`protect`, or
            if ``loss_fn`` uses batch statistics or contracts other axes than :func:`protect`.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> def loss_fn(params, batch):
        ...     return jnp.mean((batch @ params["kernel"]) ** 2)
        >>> params, tx = {"kernel": jnp.ones((4, 2))}, sal.protect()
        >>> batches = [jnp.ones((8, 4)), jnp.eye(8, 4)]
        >>> opt_state = sal.calibrate(tx, tx.init(params), params, batches, loss_fn=loss_fn)
        >>> int(sal.report(opt_state)["protect/consolidations"])
        1
    """
    require_state(opt_state, ProtectState)
    items = iter(_select_items(batches, loss_fn, grads))
    argument_name = "grads" if loss_fn is None else "batches"
    if (first_item := next(items, None)) is None:
        raise ValueError(f"`{argument_name}` is empty. Was an iterator already exhausted?")

    params, extra_args = load_arrays((params, extra_args))
    work_state, update_params = _prepare_update_arguments(load_arrays(opt_state), params)
    grad_template = get_fast_params(update_params)
    if loss_fn is None:
        gradient_fn, kwargs = (lambda _, grads: (grads, {})), {}
    else:
        loss, params = CalibrationLoss(loss_fn, extra_args), get_fast_params(params)
        _check_loss(loss, work_state, params, first_item)
        gradient_fn = _make_gradient_fn(tx, loss, params, grad_template)
        kwargs = filter_kwargs(tx.update, {"batch": first_item})
    items = itertools.chain(iter([first_item]), items)
    del first_item  # A gradient is as large as the model.
    if loss_fn is None:
        items = (_convert_gradient(item, grad_template) for item in items)

    runner = CalibrationRunner(tx, update_params, extra_args)
    work_state = runner.consolidate_if_marked(work_state, kwargs)
    work_state, has_no_gradient = runner.accumulate(work_state, items, gradient_fn, argument_name)
    if loss_fn is None:
        check_none_blocked(get_stored_views(work_state), grad_template, has_no_gradient)
    results = iter(find_states(runner.consolidate(work_state, kwargs), ProtectState))
    return map_states(
        lambda old: unflatten_like(old, jax.tree.leaves(next(results))),
        opt_state,
        ProtectState,
        lazily=True,
    )


def _select_items(batches: Any, loss_fn: Any, grads: Any) -> Iterable[Any]:
    if (batches is None) == (grads is None) or (grads is not None and loss_fn is not None):
        raise TypeError("calibrate() takes either `batches` and `loss_fn`, or `grads`.")
    if loss_fn is not None and isinstance(batches, Mapping):
        raise TypeError(
            "calibrate() takes an iterable of `batches`. For one batch, pass [batch]. For n "
            "stacked ones, pass [jax.tree.map(lambda x: x[i], batches) for i in range(n)]."
        )
    return batches if grads is None else grads


def _prepare_update_arguments(opt_state: Any, params: Any) -> tuple[Any, Any]:
    """Returns the state and parameters for `tx.update`, without any partial accumulation."""
    if not jax.tree_util.all_leaves([find_states(opt_state, ProtectState)[0].phase]):
        # Only nnx.Optimizer boxes scalars, and it unboxes everything before an update.
        from flax import nnx

        opt_state, params = nnx.as_pure((opt_state, params))
    has_lookahead = bool(find_states(opt_state, optax.LookaheadState))
    if has_lookahead and not find_states(params, optax.LookaheadParams):
        params = optax.LookaheadParams.init_synced(params)

    def reset_accumulation(state: optax.MultiStepsState) -> optax.MultiStepsState:
        zeros = optax.tree.zeros_like
        return state._replace(mini_step=zeros(state.mini_step), acc_grads=zeros(state.acc_grads))

    return map_states(reset_accumulation, opt_state, optax.MultiStepsState), params


def _check_loss(loss: CalibrationLoss, opt_state: Any, params: Any, batch: Any) -> None:
    if get_stacked_axis(find_states(opt_state, ProtectState)[0], params) is not None:
        raise ValueError(
            "`params` are stacked by pmap or vmap, and `loss_fn` takes those of one model. "
            "Pass one copy of them, pass `grads`, or call calibrate() inside vmap."
        )
    loss.check_batch_norm(params, batch)
    check_input_axes(get_stored_views(opt_state), params, loss.trace_layouts(params, batch))


def _make_gradient_fn(tx: Any, loss: CalibrationLoss, params: Any, template: Any) -> GradientFn:
    is_zero_param = find_zero_leaves(params)

    def compute_gradient(index: Any, batch: Any) -> tuple[Any, Kwargs]:
        gradient_fn = functools.partial(loss.compute_gradient, batch=batch)
        grads = compute_unblocked_gradient(gradient_fn, params, is_zero_param, seed=index)
        grads = unflatten_like(template, jax.tree.leaves(grads))
        return grads, filter_kwargs(tx.update, {"batch": batch})

    return compute_gradient


def _convert_gradient(grads: Any, template: Any) -> Any:
    """Returns a user's gradient as device arrays, in the boxes of `template`."""
    grads = load_arrays(get_fast_params(grads))
    actual, expected = (jax.tree.structure(unbox_tree(tree)) for tree in (grads, template))
    if actual != expected:
        raise ValueError(
            "`grads` must yield trees like `params`; put a single gradient in a list, and "
            f"pass `loss_fn` with batches of data. Expected {expected}, got {actual}."
        )
    return replace_float0(grads, template)
