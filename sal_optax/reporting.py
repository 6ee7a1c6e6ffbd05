"""`report`: the metrics of an optimizer state, as printable tables and as scalars for logging."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sal_optax._core.checks import is_traced
from sal_optax._core.placement import load_arrays
from sal_optax._core.states import Metrics, Reportable, find_states
from sal_optax._core.trees import unbox_tree
from sal_optax._core.versions import check_version

__all__ = ["Report", "report"]


@dataclasses.dataclass(frozen=True)
class _Section:
    """The names in one transformation's tables: the static part of a report."""

    name: str
    model_metrics: tuple[str, ...]
    parameter_metrics: tuple[tuple[str, tuple[str, ...]], ...]
    # A new closure on every call, which must not make two reports differ in structure.
    get_text_columns: Callable[[str], Mapping[str, str]] | None = dataclasses.field(compare=False)
    value_labels: Mapping[str, tuple[str, ...]] = dataclasses.field(compare=False)

    def iterate_keys(self) -> Iterator[str]:
        yield from (f"{self.name}/{metric}" for metric in self.model_metrics)
        for parameter, metrics in self.parameter_metrics:
            yield from (f"{self.name}/{parameter}/{metric}" for metric in metrics)


@jax.tree_util.register_pytree_with_keys_class
class Report(Mapping[str, jax.Array]):
    """What :func:`report` returns: a read-only mapping that prints as tables.

    Keys are ``<stage>/<metric>`` and ``<stage>/<weight name>/<metric>``. It is a pytree, so it
    can be returned from ``jit``; ``scan`` and ``vmap`` give every metric a leading axis.
    """

    def __init__(self, sections: tuple[_Section, ...], values: Iterable[jax.Array]) -> None:
        self._sections = sections
        keys = (key for section in sections for key in section.iterate_keys())
        self._values = dict(zip(keys, values, strict=True))

    def __getitem__(self, key: str) -> jax.Array:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        values = (
            self._values if any(map(is_traced, self.values())) else jax.device_get(self._values)
        )
        return "\n\n".join(_format_section(section, values) for section in self._sections)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], tuple[_Section, ...]]:
        """The pytree protocol."""
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], self._sections

    @classmethod
    def tree_unflatten(cls, sections: tuple[_Section, ...], values: Iterable[Any]) -> Report:
        """The pytree protocol."""
        return cls(sections, values)


def report(opt_state: Any) -> Report:
    """Collects the metrics of every SAL transformation in an optimizer state.

    A stage that appears again in the chain is numbered: ``soft_protect``, ``soft_protect_2``.

    Args:
        opt_state: An optimizer state, however nested, or a pytree that contains one, such as a
            ``TrainState`` or an ``nnx.Optimizer``.

    Returns:
        A :class:`Report`. Print it, or log ``dict(report)``.

    Raises:
        ValueError: If the state contains no SAL transformation.

    Examples:
        >>> import jax.numpy as jnp, optax, sal_optax as sal
        >>> tx = optax.chain(optax.adam(1e-3), sal.s_controlled_lr())
        >>> metrics = sal.report(tx.init({"w": jnp.ones(3)}))
        >>> float(metrics["s_controlled_lr/rate_multiplier"])
        1.0
    """
    states = find_states(opt_state, Reportable)
    if not states:
        raise ValueError(
            "`opt_state` contains no state of a SAL transformation. Pass what tx.init or "
            "tx.update returned, for a chain that includes one, such as sal.protect()."
        )
    name_counts: collections.Counter[str] = collections.Counter()
    sections, values = [], []
    for state in states:
        state = load_arrays(unbox_tree(state), lazily=True)
        metrics: Metrics = state.get_metrics()
        check_version(metrics.name, state)
        name_counts[metrics.name] += 1
        count = name_counts[metrics.name]
        section = _Section(
            metrics.name if count == 1 else f"{metrics.name}_{count}",
            tuple(metrics.model_metrics),
            tuple((name, tuple(row)) for name, row in metrics.parameter_metrics.items()),
            metrics.get_text_columns,
            metrics.value_labels,
        )
        sections.append(section)
        for row in (metrics.model_metrics, *metrics.parameter_metrics.values()):
            values.extend(row.values())
    return Report(tuple(sections), values)


def _format_section(section: _Section, values: Mapping[str, Any]) -> str:
    def format_cell(*path: str) -> str:
        value = values["/".join((section.name, *path))]
        return _format_value(value, section.value_labels.get(path[-1]))

    model_rows = [[metric, format_cell(metric)] for metric in section.model_metrics]
    lines = [section.name, *_format_table(model_rows)]
    rows = [
        {
            "weight": parameter,
            **(section.get_text_columns(parameter) if section.get_text_columns else {}),
            **{metric: format_cell(parameter, metric) for metric in metrics},
        }
        for parameter, metrics in section.parameter_metrics
    ]
    if rows:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        body = [[row.get(column, "-") for column in columns] for row in rows]
        lines += ["", *_format_table([columns, *body])]
    return "\n".join(lines)


def _format_value(value: Any, labels: Sequence[str] | None) -> str:
    if not isinstance(value, np.ndarray | np.generic | int | float):
        return repr(value)  # A tracer, or an arbitrary result of `jax.tree.map`.
    array = np.asarray(value)
    if array.size != 1:
        ends = array.flat[[0, -1]] if array.size else []
        return f"[{' .. '.join(_format_value(end, labels) for end in ends)}]"
    if labels and array.dtype.kind == "i":
        return dict(enumerate(labels)).get(array.item(), str(array.item()))
    return f"{array.item():.4g}" if array.dtype.kind == "f" else str(array.item())


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    # Control characters in a parameter's name are escaped.
    rows = [[text if text.isprintable() else repr(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  "
        + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in rows
    ]
