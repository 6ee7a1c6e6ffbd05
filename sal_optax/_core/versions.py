"""The version of each state's checkpoint format."""

from typing import Any

import jax
import numpy as np

from sal_optax._core.checks import is_traced
from sal_optax._core.placement import read_refs

FORMAT_VERSION = 1


def check_version(caller: str, state: Any) -> None:
    """Raises for a state from a later release, unless its version is traced.

    A state class whose format is newer than `FORMAT_VERSION` defines `newest_format`.
    """
    (stored,) = jax.tree.leaves(read_refs(state.format_version))
    if is_traced(stored) or isinstance(stored, jax.ShapeDtypeStruct):
        return
    version = np.max(jax.device_get(stored), initial=0)  # `pmap` and `vmap` store several.
    newest = getattr(state, "newest_format", FORMAT_VERSION)
    if version > newest:
        raise ValueError(
            f"This state of {caller}() has `format_version` {version}, and this release reads "
            f"{newest}. Upgrade sal-optax."
        )
