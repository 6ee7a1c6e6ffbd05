"""A mode in which `init` returns an empty state of `protect_outputs`, without any estimation.

An Optax chain hides its stages. Calling its `init` in this mode is how `carry_over` gets a template
cheaply, and how `add_reference` finds the `apply_fn` of each stage.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from sal_optax._core.stored import flatten_by_path

# Pairs of an empty state and its `Config`; `None` outside the mode.
_created: contextvars.ContextVar[list[tuple[Any, Any]] | None] = contextvars.ContextVar(
    "created", default=None
)


@contextlib.contextmanager
def skip_estimation() -> Iterator[list[tuple[Any, Any]]]:
    """Yields a list that receives each empty state, with the configuration that made it."""
    created: list[tuple[Any, Any]] = []
    with _created.set(created):
        yield created


def record_template(state: Any, config: Any) -> bool:
    """Records `state` and returns True inside `skip_estimation`, and returns False outside."""
    if (created := _created.get()) is not None:
        created.append((state, config))
    return created is not None


def init_for_migration(tx: Any, params: Any, old: Any) -> Any:
    """Returns `tx.init(params)`, with an estimation only if `old` has too few states to fill it."""
    with skip_estimation() as created:
        template = tx.init(params)
    stored_count = sum(path.endswith("held_out/priorities") for path in flatten_by_path(old))
    return template if len(created) <= stored_count else tx.init(params)
