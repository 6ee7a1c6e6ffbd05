"""`add_reference`: extends a state of `protect_outputs` to a further task."""

from collections.abc import Iterable
from typing import Any

import jax
import optax

from sal_optax._core.placement import load_arrays
from sal_optax._core.states import find_states, is_nnx_optimizer, map_states
from sal_optax._core.trees import get_fast_params, unbox_tree, unflatten_like
from sal_optax.outputs.batches import read_batches
from sal_optax.outputs.estimation import estimate_reference
from sal_optax.outputs.model import Config, is_array
from sal_optax.outputs.state import ProtectOutputsState, check_state_matches
from sal_optax.outputs.template_mode import skip_estimation


def add_reference[T](
    tx: optax.GradientTransformation | optax.MultiSteps,
    opt_state: T,
    params: optax.Params,
    batches: Iterable[Any],
) -> T:
    """Also keeps the model's present outputs on `batches`, as after a finished task.

    The weights are anchored where they are now. Earlier references keep the targets that they were
    stored with, and all references share the stored rows equally. The state keeps its shapes, so
    the training step is not compiled again. It works inside ``jit``, ``vmap`` and ``scan``.

    Args:
        tx: The whole optimizer, which includes :func:`protect_outputs`.
        opt_state: Its state.
        params: The present weights.
        batches: Unlabeled inputs in the structure of ``reference_batches``, with rows that are no
            longer than theirs. The curvature uses all of them, however many can be stored.

    Returns:
        The new optimizer state. The states of other transformations are unchanged.

    Raises:
        ValueError: If `batches` are empty, not finite or fewer than 8 rows.

    Examples:
        >>> import jax, jax.numpy as jnp, sal_optax as sal
        >>> params, shapes = {"kernel": jnp.eye(4, 2)}, [jax.ShapeDtypeStruct((16, 4), "float32")]
        >>> tx = sal.protect_outputs(lambda p, x: x @ p["kernel"], shapes, divergence="kl")
        >>> opt_state = sal.add_reference(tx, tx.init(params), params, [jnp.eye(16, 4)])
        >>> int(sal.report(opt_state)["protect_outputs/references"])
        1
    """
    if is_nnx_optimizer(opt_state) or is_nnx_optimizer(tx):
        raise TypeError(
            "An nnx.Optimizer would not change in place. Write `optimizer.opt_state = "
            "sal.add_reference(optimizer.tx, optimizer.opt_state, params, batches)`."
        )
    reference = read_batches("batches", batches)
    if reference.is_abstract:
        raise TypeError("`batches` must contain arrays, got jax.ShapeDtypeStruct.")
    params = load_arrays(params)
    configs, states = _find_configs(tx, params), find_states(opt_state, ProtectOutputsState)
    if not configs or len(configs) != len(states):
        raise ValueError(
            f"add_reference() requires protect_outputs() in both `tx` and `opt_state`, and found "
            f"it {len(configs)} times in `tx` and {len(states)} times in `opt_state`."
        )
    remaining_configs, params = iter(configs), get_fast_params(params)

    def extend_state(boxed: ProtectOutputsState) -> ProtectOutputsState:
        config, state = next(remaining_configs), unbox_tree(boxed)
        if reference.treedef != config.reference.treedef:
            raise ValueError(
                f"`batches` must have the structure of `reference_batches`, "
                f"{config.reference.treedef}, got {reference.treedef}."
            )
        model = config.get_model(params)
        check_state_matches(model, state)
        state = estimate_reference(model, reference, state, model.flatten_params(params))
        return unflatten_like(boxed, jax.tree.leaves(state))

    return map_states(extend_state, opt_state, ProtectOutputsState)


def _find_configs(tx: Any, params: Any) -> list[Config]:
    """Returns the configuration of each `protect_outputs`, in the order of its state's tree."""
    configs, leaves = [], jax.tree.leaves(params)

    def collect_configs(arrays: list[Any]) -> None:
        given = [leaf if x is None else x for leaf, x in zip(leaves, arrays, strict=True)]
        with skip_estimation() as created:
            states = find_states(tx.init(unflatten_like(params, given)), ProtectOutputsState)
        by_identity = {id(state.reference_count): config for state, config in created}
        configs.extend(by_identity.get(id(x.reference_count), created[0][1]) for x in states)

    jax.eval_shape(collect_configs, [leaf if is_array(leaf) else None for leaf in leaves])
    return configs
