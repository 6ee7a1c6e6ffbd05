"""The transformation under test in `bench harmless`, and the interface of its training runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax

import sal_optax as sal


class TransformSpec(NamedTuple):
    """A transformation's factory and keyword arguments. Equal specs share a compilation."""

    factory: Callable[..., optax.GradientTransformation] = optax.identity
    settings: tuple[tuple[str, Any], ...] = ()

    def build(self, loss_fn: Any, batch: Any, **kwargs: Any) -> optax.GradientTransformation:
        """Builds the transformation for a run that calls `loss_fn(params, batch, **kwargs)`."""
        if self.factory is sal.rehearse:
            return sal.rehearse(loss_fn, batch, example_kwargs=kwargs, **dict(self.settings))
        return self.factory(**dict(self.settings))


IDENTITY = TransformSpec()


class Outcome(NamedTuple):
    """A run's score, and the final state of its whole chain."""

    score: float
    opt_state: Any


def get_report(opt_state: Any) -> Mapping[str, Any]:
    """Returns `sal.report(opt_state)`, or nothing for a chain without our transformations."""
    try:
        return sal.report(opt_state)
    except ValueError:
        return {}
