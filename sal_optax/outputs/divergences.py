"""The divergences between a model's outputs and stored targets."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.numerics import safe_divide, safe_sqrt

STORED_CLASS_COUNT = 64  # per position; a wider distribution is stored as an unbiased sample

type Arrays = tuple[jax.Array, ...]


def expand_mask(mask: jax.Array, ndim: int) -> jax.Array:
    """Appends axes, so that `mask` applies to the leading axes of an array of `ndim` axes."""
    return mask.reshape(mask.shape + (1,) * (ndim - mask.ndim))


@dataclasses.dataclass(frozen=True)
class Divergence:
    """A smooth function of outputs and targets that is minimal where they are equal.

    `outputs` are the float32 leaves of one subtree of the model's outputs. `mask` selects
    positions along the leading axes of the first leaf.
    """

    function: Callable[..., jax.Array]
    feature_ndim: int = 1  # trailing axes of an output that belong to one position
    min_feature_count: int = 1

    def encode_targets(self, outputs: Arrays, key: jax.Array) -> Any:
        """Returns what is stored of the reference outputs."""
        return outputs

    def compute_values(self, outputs: Arrays, targets: Any) -> jax.Array:
        return self.function(outputs, targets)

    def compute_mean(self, outputs: Arrays, targets: Any, mask: jax.Array) -> jax.Array:
        values = jnp.asarray(self.compute_values(outputs, targets), jnp.float32)
        if values.shape[: mask.ndim] != mask.shape:  # a custom function has reduced the positions
            return jnp.mean(values)
        mask = jnp.broadcast_to(expand_mask(mask, values.ndim), values.shape)
        return safe_divide(jnp.sum(values, where=mask), jnp.sum(mask, dtype=jnp.float32))

    def is_valid(self, outputs: Arrays) -> jax.Array:
        """Whether each row's outputs can serve as targets."""
        finite = [jnp.all(jnp.isfinite(x).reshape(len(x), -1), axis=1) for x in outputs]
        return jnp.all(jnp.stack(finite), axis=0)

    def _probe_hessian(self, outputs: Arrays, mask: jax.Array, key: jax.Array) -> tuple[Any, Any]:
        """Returns random signs z and H z, for the Hessian H of `compute_mean` at its minimum."""
        keys = jax.random.split(key, len(outputs))
        signs = tuple(_draw_signs(k, x.shape) for k, x in zip(keys, outputs, strict=True))
        gradient = jax.grad(lambda x: self.compute_mean(x, outputs, mask))
        return signs, jax.jvp(gradient, (outputs,), (signs,))[1]

    def sample_cotangent(self, outputs: Arrays, mask: jax.Array, key: jax.Array) -> Arrays:
        """Samples a cotangent whose covariance approximates the Hessian of `compute_mean`.

        It is exact where each position's Hessian is a multiple of a projection, as for the
        squared error and the cosine distance. Otherwise it has the Hessian's trace and range.
        """

        def rescale(signs: jax.Array, product: jax.Array) -> jax.Array:
            axes = tuple(range(max(product.ndim - self.feature_ndim, 1), product.ndim))
            trace = jnp.sum(signs * product, axes, keepdims=True)
            squared_norm = jnp.sum(jnp.square(product), axes, keepdims=True)
            return product * safe_sqrt(safe_divide(trace, squared_norm))

        return tuple(map(rescale, *self._probe_hessian(outputs, mask, key), strict=True))

    def compute_nats_per_unit(
        self, outputs: Arrays, mask: jax.Array, key: jax.Array, spread: jax.Array
    ) -> jax.Array:
        """Converts `compute_mean` to a KL divergence that is summed over one batch.

        Outputs count as Gaussian, with the variance that they have between rows. `spread` is the
        divergence between different rows, and the Hessian's effective rank counts the dimensions.
        """
        signs, product = self._probe_hessian(outputs, mask, key)
        dimension_count = safe_divide(
            jnp.square(optax.tree.vdot(signs, product)), optax.tree.vdot(product, product)
        )
        return dimension_count / jnp.where(spread > 0, spread, 1)


class SparseDistribution(NamedTuple):
    """The stored form of a softmax distribution at each position."""

    probabilities: jax.Array
    indices: jax.Array | None  # of the stored classes; None if all are stored
    negative_entropy: jax.Array


class KLDivergence(Divergence):
    """KL(reference ‖ model) between the softmax distributions over the last axis."""

    def encode_targets(self, outputs: Arrays, key: jax.Array) -> Any:
        log_probabilities, indices = jax.nn.log_softmax(outputs[0]), None
        weights = jnp.exp(log_probabilities)
        if weights.shape[-1] > STORED_CLASS_COUNT:
            # Priority sampling: likely classes keep their probability, and the sampled rest share
            # the remaining mass, so that any weighted sum is unbiased.
            uniform = jax.random.uniform(key, weights.shape, jnp.float32)
            priorities, top = jax.lax.top_k(weights / (1 - uniform), STORED_CLASS_COUNT + 1)
            indices = top[..., :-1].astype(jnp.int32)
            log_probabilities = jnp.take_along_axis(log_probabilities, indices, axis=-1)
            weights = jnp.maximum(jnp.exp(log_probabilities), priorities[..., -1:])
            weights /= jnp.sum(weights, axis=-1, keepdims=True)
        return SparseDistribution(weights, indices, _sum_weighted(weights, log_probabilities))

    def compute_values(self, outputs: Arrays, targets: Any) -> jax.Array:
        (logits,), (weights, indices, negative_entropy) = outputs, targets
        selected = logits if indices is None else jnp.take_along_axis(logits, indices, axis=-1)
        log_probabilities = selected - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        return negative_entropy - _sum_weighted(weights, log_probabilities)

    def is_valid(self, outputs: Arrays) -> jax.Array:
        """A logit of -inf is valid: it excludes a class."""
        return super().is_valid((jax.nn.logsumexp(outputs[0], axis=-1),))

    def sample_cotangent(self, outputs: Arrays, mask: jax.Array, key: jax.Array) -> Arrays:
        """Has the covariance `diag(p) - p pᵀ`. Unlike a sampled label, it reaches every class."""
        roots = jnp.exp(jax.nn.log_softmax(outputs[0]) / 2)
        noise = roots * _draw_signs(key, roots.shape)
        centered = noise - jnp.square(roots) * jnp.sum(noise, axis=-1, keepdims=True)
        weights = safe_sqrt(safe_divide(mask.astype(jnp.float32), jnp.sum(mask, dtype=jnp.float32)))
        return (weights[..., None].astype(jnp.float32) * centered,)

    def compute_nats_per_unit(
        self, outputs: Arrays, mask: jax.Array, key: jax.Array, spread: jax.Array
    ) -> jax.Array:
        return jnp.sum(mask, dtype=jnp.float32)


def _draw_signs(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Unlike `jax.random.rademacher`, gives the same signs with `jax_enable_x64`."""
    return 2 * jax.random.bernoulli(key, jnp.float32(0.5), shape).astype(jnp.float32) - 1


def _sum_weighted(weights: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.sum(weights * jnp.where(weights > 0, values, 0), axis=-1)


def _compute_cosine_distance(outputs: Arrays, targets: Arrays) -> jax.Array:
    """Half the squared distance of the unit vectors, which is precise near zero."""
    first, second = (
        x * safe_divide(1, safe_sqrt(jnp.sum(jnp.square(x), axis=-1, keepdims=True)))
        for x in (*outputs, *targets)
    )
    return jnp.sum(jnp.square(first - second), axis=-1) / 2


def _compute_squared_error(outputs: Arrays, targets: Arrays) -> jax.Array:
    return jnp.square(outputs[0] - targets[0])


DIVERGENCES = {
    "kl": KLDivergence(optax.losses.kl_divergence, min_feature_count=2),
    "cosine": Divergence(_compute_cosine_distance, min_feature_count=2),
    "squared_error": Divergence(_compute_squared_error, feature_ndim=0),
}
