"""LoRA and OSF adapters for any Linen model with flat weights.

Both add `(layer(x; down) * gain) @ up` to a layer's outputs, so the model needs no change.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from sal_optax.bench.models import Weights

LORA_RANK = 16
_LORA_GAIN = 2.0  # alpha / rank
_DOWN, _GAIN, _UP, _FIXED = ".down.kernel", ".gain.scale", ".up.kernel", ".fixed"


def init_lora(
    weights: Weights, layers: Iterable[str], rng: np.random.Generator
) -> tuple[Weights, Weights]:
    """Returns trainable and frozen arrays for LoRA (Hu et al., 2021, arXiv:2106.09685)."""
    params, frozen = {}, {}
    for layer in layers:
        *input_shape, output_size = weights[f"{layer}.kernel"].shape
        bound = np.prod(input_shape) ** -0.5
        down = rng.uniform(-bound, bound, (*input_shape, LORA_RANK))
        params[layer + _DOWN] = jnp.asarray(down, jnp.float32)
        params[layer + _UP] = jnp.zeros((LORA_RANK, output_size))
        frozen[layer + _GAIN] = jnp.full(LORA_RANK, _LORA_GAIN)
    return params, frozen


def init_osf(weights: Weights, layers: Iterable[str]) -> tuple[Weights, Weights]:
    """Freezes the leading half of each kernel's SVD (Nayak et al., Sculpting Subspaces)."""
    params, frozen = {}, {}
    for layer in layers:
        kernel = weights[f"{layer}.kernel"]
        u, s, vt = jnp.linalg.svd(kernel.reshape(-1, kernel.shape[-1]), full_matrices=False)
        half = len(s) // 2
        params[layer + _DOWN] = u[:, half:].reshape(*kernel.shape[:-1], -1)
        params[layer + _GAIN], params[layer + _UP] = s[half:], vt[half:]
        frozen[f"{layer}.kernel"] = ((u[:, :half] * s[:half]) @ vt[:half]).reshape(kernel.shape)
        frozen[layer + _DOWN + _FIXED], frozen[layer + _UP + _FIXED] = u[:, :half], vt[:half]
    return params, frozen


def project_osf_gradients(grads: Weights, frozen: Weights) -> Weights:
    """Removes the components along frozen singular vectors. Other gradients are unchanged."""

    def project(name: str, grad: Any) -> Any:
        if (fixed := frozen.get(name + _FIXED)) is None:
            return grad
        if name.endswith(_UP):
            return grad - (grad @ fixed.T) @ fixed
        return grad - (fixed @ (fixed.T @ grad.reshape(len(fixed), -1))).reshape(grad.shape)

    return {name: project(name, grad) for name, grad in grads.items()}


@contextlib.contextmanager
def attach_adapters(weights: Weights) -> Iterator[Weights]:
    """Yields the base model's weights. In the context, layers add their adapters' outputs."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        outputs, module = call(*args, **kwargs), context.module
        if context.method_name != "__call__":
            return outputs
        if (down := weights.get((layer := ".".join(module.path)) + _DOWN)) is None:
            return outputs
        low_rank = module.clone(features=down.shape[-1], use_bias=False, parent=None, name=None)
        hidden = low_rank.apply({"params": {"kernel": down}}, *args)
        return outputs + (hidden * weights[layer + _GAIN]) @ weights[layer + _UP]

    with nn.intercept_methods(intercept):
        yield {k: x for k, x in weights.items() if not k.endswith((_DOWN, _GAIN, _UP, _FIXED))}
