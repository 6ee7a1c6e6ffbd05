"""A loop over batches that shows its progress when it runs eagerly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax._core.checks import is_traced

_DELAY_SECONDS = 3  # a quicker loop prints nothing


def scan_with_progress(
    description: str, body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any
) -> tuple[Any, Any]:
    """Computes `jax.lax.scan(body, carry, xs)` for a jitted `body` and NumPy arrays `xs`."""
    if is_traced(jax.device_put(0)):
        return jax.lax.scan(body, carry, xs)
    from tqdm.auto import trange

    ys = []
    count = len(jax.tree.leaves(xs)[0])
    for index in trange(count, desc=description, unit="batch", delay=_DELAY_SECONDS):
        carry, y = jax.block_until_ready(body(carry, jax.tree.map(lambda x, i=index: x[i], xs)))
        ys.append(y)
    return carry, _stack_trees(ys)


@jax.jit
def _stack_trees(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
