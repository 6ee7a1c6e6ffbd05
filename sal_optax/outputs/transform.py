"""`protect_outputs`: its arguments, and the conversion between users' trees and the step."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.checks import check_number, check_size, is_traced, require_argument
from sal_optax._core.numerics import cast_hyperparameter, cast_positive_hyperparameter
from sal_optax._core.sharding import call_with_output_sharding
from sal_optax._core.transformations import make_transformation
from sal_optax._core.trees import (
    check_same_shapes,
    get_fast_params,
    is_placeholder,
    materialize_shapes,
    unbox_tree,
    unflatten_like,
)
from sal_optax.outputs.batches import read_batches
from sal_optax.outputs.estimation import estimate_reference
from sal_optax.outputs.model import Config, Model
from sal_optax.outputs.state import check_state_matches, make_empty_state, make_placeholder_state
from sal_optax.outputs.step import compute_step
from sal_optax.outputs.targets import get_abstract_rows
from sal_optax.outputs.template_mode import record_template
from sal_optax.outputs.terms import check_divergence

DEFAULT_RANK = 128
_MAX_RANK = 4096


def protect_outputs(
    apply_fn: Callable[[Any, Any], Any],
    reference_batches: Iterable[Any],
    *,
    divergence: Any,
    strength: optax.ScalarOrSchedule = 1.0,
    max_divergence: float | None = None,
    output_mask: Callable[[Any], Any] | None = None,
    rank: int | None = None,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Fine-tunes a model while keeping its outputs on unlabeled reference inputs.

    Put it before the optimizer. ``init`` anchors the weights, stores the model's outputs on the
    reference and estimates their curvature. Each update then damps the gradient where the outputs
    are sensitive, penalizes drift there, and replays a few reference rows. Held-out rows measure
    the divergence, which sets the penalty's scale and appears in :func:`report`.

    Args:
        apply_fn: A deterministic ``apply_fn(params, inputs)`` that returns a pytree of arrays with
            the rows on their first axis. It may close over frozen weights.
        reference_batches: Batches of inputs on which the outputs should stay, of about the size
            that training uses. They may differ in their row count and length. The state stores
            them. With ``jax.ShapeDtypeStruct`` leaves it starts empty, and passes gradients
            through until :func:`add_reference`.
        divergence: ``"kl"`` for logits, ``"cosine"`` for embeddings, ``"squared_error"``, or a
            smooth function of ``(outputs, reference_outputs)``. For several outputs it may be a
            pytree of these, where ``None`` ignores an output.
        strength: Above 1 forgets less, and below 1 learns more; 0 passes gradients through. Try
            factors of 3. It may be a schedule.
        max_divergence: A budget for the held-out divergence, which the regularization adapts to.
        output_mask: A function from a batch of inputs to a mask over the leading axes of the
            outputs, or to a pytree of masks. Positions where it is 0, such as padding, are ignored.
        rank: The number of eigenvectors on each side of a matrix. ``None`` means 128.
        mask: Which weights to protect: a tree of bools, a prefix of one, or a function from the
            weights to either. The others get their gradient unchanged and are not stored.

    Returns:
        A transformation whose ``update`` needs ``params``.

    Raises:
        ValueError: If the reference is empty, not finite or under 8 rows, or if the outputs do
            not fit `divergence`. Values are checked by ``init``, unless it is traced.

    Examples:
        >>> import jax.numpy as jnp, optax, sal_optax as sal
        >>> params, reference = {"kernel": jnp.eye(4, 2)}, [jnp.eye(16, 4)]
        >>> protect = sal.protect_outputs(lambda p, x: x @ p["kernel"], reference, divergence="kl")
        >>> tx = optax.chain(protect, optax.adamw(3e-4))
        >>> int(sal.report(tx.init(params))["protect_outputs/stored"])
        16
    """
    for name, function in (("apply_fn", apply_fn), ("output_mask", output_mask or apply_fn)):
        if not callable(function):
            raise TypeError(f"`{name}` must be a function, got {function!r:.60}.")
    check_divergence(divergence)
    if not callable(strength):
        check_number("strength", strength, low=0)
    if max_divergence is not None:
        check_number("max_divergence", max_divergence, low=0, exclusive=True)
    rank = DEFAULT_RANK if rank is None else rank
    check_size("rank", rank)
    check_number("rank", rank, 1, _MAX_RANK)
    reference = read_batches("reference_batches", reference_batches)
    config = Config(apply_fn, reference, divergence, output_mask, rank, mask)

    def init(params: optax.Params) -> Any:
        if is_placeholder(params):
            return make_placeholder_state(params)
        has_values = not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(params))
        model = config.get_model(params := materialize_shapes(get_fast_params(params)))
        state = make_empty_state(model, params, get_abstract_rows(model))
        if record_template(state, config) or reference.is_abstract or not has_values:
            return state
        filled = estimate_reference(
            model, reference, unbox_tree(state), model.flatten_params(params)
        )
        return unflatten_like(state, jax.tree.leaves(filled))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        del extra_args
        params = get_fast_params(require_argument("protect_outputs", "params", params))
        model, unboxed = config.get_model(params), unbox_tree(state)
        check_state_matches(model, unboxed)
        check_same_shapes("protect_outputs", "updates", updates, params)
        current = strength(unboxed.step_count) if callable(strength) else strength
        check_number("strength", current, low=0)
        arrays = (
            jnp.maximum(cast_hyperparameter(current), 0),
            None if max_divergence is None else cast_positive_hyperparameter(max_divergence),
            model.select_protected(model.flatten_params(updates)),
            unboxed,
            model.flatten_params(params),
        )
        # An eager call would compile the step's conditional every time.
        step = _run_step if any(map(is_traced, jax.tree.leaves(arrays))) else _run_compiled_step
        results, unboxed = step(model, *arrays)
        pairs = zip(model.names, jax.tree.leaves(updates), strict=True)
        updates = unflatten_like(updates, [results.get(name, leaf) for name, leaf in pairs])
        return updates, unflatten_like(state, jax.tree.leaves(unboxed))

    return make_transformation(init, update)


def _run_step(model: Model, *arrays: Any) -> Any:
    """Runs `compute_step`, keeping the sharding of the gradients and of the state."""
    return call_with_output_sharding(arrays[2:4], functools.partial(compute_step, model), *arrays)


_run_compiled_step = jax.jit(_run_step, static_argnums=0)
