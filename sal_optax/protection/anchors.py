"""The stored copies of the parameters: their dtype, and whether they include an EMA."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.trees import copy_params


class AnchorPolicy(NamedTuple):
    """The storage that the arguments `anchor_dtype` and `detect` imply."""

    anchor_dtype: np.dtype | None
    has_detector: bool

    def get_dtype(self, param: Any) -> np.dtype:
        """Returns the dtype of a copy. Float32 would add no precision to a bf16 parameter."""
        if self.anchor_dtype is not None:
            return self.anchor_dtype
        return jnp.dtype(jnp.bfloat16 if jnp.result_type(param) == jnp.bfloat16 else jnp.float32)

    def make_copy(self, params: Any) -> Any:
        return jax.tree.map(lambda param: copy_params(param, self.get_dtype(param)), params)

    def needs_ema(self, params: Any) -> bool:
        """A detected boundary is confirmed late and needs the EMA; a given one only benefits."""
        if self.has_detector or self.anchor_dtype is not None:
            return True
        leaves = jax.tree.leaves(params)
        bf16_size = sum(np.size(x) for x in leaves if jnp.result_type(x) == jnp.bfloat16)
        return 2 * bf16_size <= sum(map(np.size, leaves))
