"""`protect`: validates its arguments, and converts between the user's trees and the step."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from sal_optax._core.checks import (
    check_choice,
    check_number,
    check_size,
    is_traced,
    require_argument,
)
from sal_optax._core.numerics import cast_hyperparameter
from sal_optax._core.sharding import call_with_output_sharding, cast_to_varying, shard_large_arrays
from sal_optax._core.transformations import make_transformation
from sal_optax._core.trees import (
    check_real_floating,
    check_same_shapes,
    get_fast_params,
    get_parameter_names,
    is_placeholder,
    mask_leaves,
    unbox_tree,
    unflatten_like,
)
from sal_optax._core.versions import check_version
from sal_optax.detection.interface import Detector, reset_if_incompatible
from sal_optax.layouts import infer_layouts
from sal_optax.layouts.views import MatrixView
from sal_optax.protection.anchors import AnchorPolicy
from sal_optax.protection.consolidated import CARRY_OVER_HINT, check_compatible
from sal_optax.protection.groups import ParameterGroups
from sal_optax.protection.history import init_history
from sal_optax.protection.settings import Settings
from sal_optax.protection.state import (
    ProtectState,
    init_state,
    make_placeholder_state,
    replace_parameter_copies,
)
from sal_optax.protection.step import apply_step

DEFAULT_RANK = 64
_MAX_RANK = 4096
_FLAT_PARAMS_WARNING = (
    "protect() received `params` as a single vector, which has no input directions and shows no "
    "task boundary. If it is inside optax.flatten, move it out: "
    "optax.chain(sal.protect(), optax.flatten(optimizer))."
)


def protect(
    strength: optax.ScalarOrSchedule = 1.0,
    *,
    rank: int | None = None,
    detect: bool | Detector = True,
    mask: Any = None,
    dimension_numbers: Any = None,
    anchor_dtype: DTypeLike | None = None,
    settings: Settings | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Reduces catastrophic forgetting by penalizing changes that affect earlier tasks.

    Put it before the optimizer. It estimates each layer's input covariance from the gradients,
    and detects task boundaries. After a boundary, for each weight :math:`W` with gradient
    :math:`G`,

    .. math:: G' = G - P\,(G - k\,(W - A)), \qquad P = I - (I + \lambda H)^{-1},

    where :math:`H` sums the input covariances of earlier tasks and the anchor :math:`A` is the
    weight at the last boundary. Nothing is protected before the first boundary, so a pretrained
    model needs :func:`calibrate`.

    Args:
        strength: Above 1 retains more, below 1 adapts more freely, and 0 disables the penalty.
            Try factors of 3. It may be a schedule, but each step on which it changes costs one
            factorization.
        rank: The maximum rank of each matrix's covariance, which also has a diagonal. It bounds
            memory and time. ``None`` means 64.
        detect: Whether to detect task boundaries. If not, call :func:`consolidate`.
            It may also be a :class:`~sal_optax.detection.Detector` of your own.
        mask: Which parameters to protect: a tree of bools, a prefix of one, or a function from
            the parameters to either.
        dimension_numbers: Input and output axes for parameters whose layout cannot be inferred:
            the result of :func:`trace_layouts`, or ``optax.contrib.MuonDimensionNumbers``, as
            one, a tree, or a function.
        anchor_dtype: ``"float32"`` or ``"bfloat16"``, for the two stored copies of the
            parameters. ``None`` means bf16 for a bf16 parameter, and float32 for any other. With
            ``None`` and ``detect=False``, a bf16 model stores only one copy.
        settings: The remaining hyperparameters, for experiments on the method itself.

    Returns:
        A transformation whose ``update`` needs ``params``.

    Examples:
        >>> import jax.numpy as jnp, optax, sal_optax as sal
        >>> params = {"kernel": jnp.ones((4, 2))}
        >>> tx = optax.chain(sal.protect(), optax.adam(1e-3))
        >>> opt_state = tx.init(params)
        >>> updates, opt_state = tx.update(params, opt_state, params)
        >>> int(sal.report(opt_state)["protect/regime_steps"])
        1
    """
    if not callable(strength):
        check_number("strength", strength, low=0)
    rank = DEFAULT_RANK if rank is None else rank
    check_size("rank", rank)
    check_number("rank", rank, 1, _MAX_RANK)
    if anchor_dtype is not None:
        check_choice("anchor_dtype", anchor_dtype, (jnp.dtype("float32"), jnp.dtype("bfloat16")))
    settings = Settings() if settings is None else settings
    if not isinstance(settings, Settings):
        raise TypeError(f"`settings` must be a sal.protection.Settings, got {settings!r}.")
    if isinstance(detect, Detector):
        detector = detect
    else:
        check_choice("detect", detect, (True, False))
        detector = settings.detector if detect else None
    dtype = None if anchor_dtype is None else jnp.dtype(anchor_dtype)
    policy = AnchorPolicy(dtype, has_detector=detector is not None)

    def group_parameters(params: Any) -> tuple[ParameterGroups, list[bool]]:
        """Returns the groups, and for each leaf whether it is protected."""
        layouts = infer_layouts(jax.tree.map(_replace_complex, params), dimension_numbers, mask)
        is_protected = [layout is not None for layout in layouts]
        if not any(is_protected):
            raise ValueError("protect() has no weight to protect: check `params` and `mask`.")
        protected = mask_leaves(params, is_protected)
        check_real_floating("protect", protected)
        names = get_parameter_names(protected)
        if len(set(names)) < len(names):
            name = max(names, key=names.count)
            raise ValueError(f"protect() keys its state by name, and two weights are `{name}`.")
        shapes = map(jnp.shape, jax.tree.leaves(protected))
        views = map(MatrixView, shapes, filter(None, layouts), strict=True)
        return ParameterGroups(tuple(names), tuple(views), rank), is_protected

    def init(params: optax.Params) -> Any:
        if is_placeholder(params):
            return make_placeholder_state(params)
        params = get_fast_params(params)
        groups, is_protected = group_parameters(params)
        if detector is not None and groups.names == ("params",) and len(groups.views[0].shape) == 1:
            warnings.warn(_FLAT_PARAMS_WARNING, stacklevel=3)
        protected = mask_leaves(params, is_protected)
        return init_state(groups, detector, protected, get_parameter_names(params), policy)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        del extra_args
        params = get_fast_params(require_argument("protect", "params", params))
        unboxed = unbox_tree(state)
        groups, is_protected = group_parameters(params)
        params, grads = mask_leaves(params, is_protected), mask_leaves(updates, is_protected)
        check_version("protect", state)
        check_compatible(unboxed.consolidated, groups, params, policy)
        if policy.has_detector and unboxed.accumulators.params_ema is None:
            raise ValueError(
                f"The state of protect() was made with `detect=False`. {CARRY_OVER_HINT}"
            )
        check_same_shapes("protect", "updates", grads, params)
        grads, params = (jax.tree.map(jnp.asarray, groups.key_by_name(x)) for x in (grads, params))
        step_strength = strength(unboxed.counters.steps_seen) if callable(strength) else strength
        check_number("strength", step_strength, low=0)
        arrays = (jnp.maximum(cast_hyperparameter(step_strength), 0), grads, unboxed, params)
        # Without `jit`, an eager call would recompile the step's branches every time.
        has_tracers = any(map(is_traced, jax.tree.leaves(arrays)))
        step_fn = _apply_sharded_step if has_tracers else _jitted_step
        projected, unboxed = step_fn(groups, settings, detector, *arrays)
        results = (projected[name] for name in groups.names)
        leaves = zip(jax.tree.leaves(updates), is_protected, strict=True)
        updates = unflatten_like(updates, [next(results) if flag else x for x, flag in leaves])
        if jax.tree.structure(unbox_tree(state.detector)) != jax.tree.structure(unboxed.detector):
            state = state._replace(detector=unboxed.detector)
        if state.history.scalars is None:
            state = state._replace(history=unboxed.history)
        return updates, unflatten_like(state, jax.tree.leaves(unboxed))

    return make_transformation(init, update)


def _replace_complex(leaf: Any) -> Any:
    """`infer_layouts` skips complex leaves, but one that `mask` includes must raise instead."""
    is_complex = jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.complexfloating)
    return jax.ShapeDtypeStruct(leaf.shape, jnp.float32) if is_complex else leaf


def _apply_sharded_step(
    groups: ParameterGroups, settings: Settings, detector: Detector | None, *arrays: Any
) -> tuple[Any, ProtectState]:
    """Calls `apply_step`, and gives each result the sharding of the corresponding input."""

    def compute_step(*arrays: Any) -> tuple[Any, ProtectState]:
        projected, state = apply_step(groups, settings, detector, *arrays)
        statistics = shard_large_arrays(replace_parameter_copies(state, None, None))
        copies = state.consolidated.anchor, state.accumulators.params_ema
        return projected, replace_parameter_copies(statistics, *copies)

    strength, grads, state, params = arrays
    detector_state = reset_if_incompatible(detector, groups.layer_count, state.detector)
    if detector is not None and state.history.scalars is None:
        state = state._replace(history=shard_large_arrays(init_history(groups, has_detector=True)))
    state = cast_to_varying(state._replace(detector=detector_state), arrays)
    return call_with_output_sharding((grads, state), compute_step, strength, grads, state, params)


_jitted_step = jax.jit(_apply_sharded_step, static_argnums=(0, 1, 2))
