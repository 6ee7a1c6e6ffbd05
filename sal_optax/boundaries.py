"""Marks a task boundary in an optimizer state."""

from sal_optax._core.states import Consolidating, map_states, require_state


def consolidate[T](opt_state: T) -> T:
    """Marks a known task boundary. The next update consolidates the task that has ended.

    It works inside ``jit`` and causes no recompilation. If there has been no step since the last
    consolidation, the boundary is ignored.

    Args:
        opt_state: An optimizer state, however nested, that contains the state of :func:`protect`
            or of a baseline that takes boundaries.

    Returns:
        The state with the boundary marked. Arrays stay in their memory space, and refs are updated
        in place.

    Examples:
        >>> import jax.numpy as jnp, sal_optax as sal
        >>> params, tx = {"kernel": jnp.ones((4, 2))}, sal.protect()
        >>> _, opt_state = tx.update(params, tx.init(params), params)
        >>> _, opt_state = tx.update(params, sal.consolidate(opt_state), params)
        >>> int(sal.report(opt_state)["protect/consolidations"])
        1
    """
    require_state(opt_state, Consolidating)
    return map_states(lambda state: state.with_boundary(), opt_state, Consolidating, lazily=True)
