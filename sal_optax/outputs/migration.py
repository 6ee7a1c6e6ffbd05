"""Fills an empty state of `protect_outputs` from a stored one, for `carry_over`."""

from typing import Any

import jax
import numpy as np

from sal_optax._core.sharding import gather_to_host
from sal_optax._core.stored import (
    StoredState,
    check_not_shrunk,
    copy_into,
    normalize_path,
    select_by_parameter,
    select_subtree,
)
from sal_optax._core.trees import format_path, get_parameter_names, unbox_tree, unflatten_like

_BUFFERS = ("replay", "held_out")


def migrate_state[T](template: T, stored: StoredState) -> T:
    """Matches parameters by name. A new one has no curvature, so only replay protects it."""
    state: Any = unbox_tree(template)
    if np.ndim(stored.arrays["format_version"]):
        raise ValueError(
            "`old` contains a batch of states of protect_outputs(), as from pmap or vmap. "
            "Pass one of them, as in jax.tree.map(lambda x: x[0], old)."
        )
    arrays = dict(stored.arrays)
    anchors = select_by_parameter(arrays, "anchor")
    kept = [name for name in anchors if not stored.is_dropped(name)]
    if missing := sorted(set(kept) - set(stored.parameter_names)):
        raise ValueError(
            f"`old` protects {len(missing)} parameters such as `{missing[0]}`, and `params` lacks "
            f"them. To discard their state, pass dropped={missing}."
        )
    _check_rows_match(state, arrays)

    def copy_shared(path: Any, leaf: jax.Array) -> jax.Array:
        old = arrays.get(name := format_path(path))
        if old is None:  # class indices, once a head has outgrown the stored class count
            return copy_into(leaf, np.broadcast_to(np.arange(leaf.shape[-1]), leaf.shape))
        return copy_into(leaf, old[: len(leaf)] if name.startswith(_BUFFERS) else old)

    by_parameter = dict.fromkeys(("anchor", "curvature", "axis_sides", "gradient_norms"))
    result = jax.tree.map_with_path(copy_shared, state._replace(**by_parameter))
    leaves = dict(
        zip(get_parameter_names(state.anchor), jax.tree.leaves(state.anchor), strict=True)
    )
    curvature, gradient_norms = dict(state.curvature), dict.fromkeys(sorted(leaves), 0.0)
    old_norms = _get_gradient_norms(arrays)
    for name, leaf in leaves.items():
        if (key := normalize_path(name)) not in kept:
            continue
        old_shape, sides = np.shape(anchors[key]), gather_to_host(state.axis_sides[name])
        check_not_shrunk(name, old_shape, leaf.shape)
        old = gather_to_host(select_subtree(arrays, f"curvature/{name}"))
        old_sides = gather_to_host(arrays[f"axis_sides/{key}"])
        curvature[name] = _resize_curvature(
            name, curvature[name], old, (old_sides, sides), old_shape, leaf.shape
        )
        gradient_norms[name] = old_norms[name]
        leaves[name] = copy_into(leaf, anchors[key])
    result = result._replace(
        anchor=unflatten_like(state.anchor, list(leaves.values())),
        curvature=curvature,
        axis_sides=state.axis_sides,
        gradient_norms=copy_into(state.gradient_norms, np.array(list(gradient_norms.values()))),
    )
    return unflatten_like(template, jax.tree.leaves(result))


def _get_gradient_norms(arrays: dict[str, Any]) -> dict[str, float]:
    """Returns the stored norms by the names of the stored curvatures."""
    paths, suffix = select_subtree(arrays, "curvature"), "/mean_eigenvalue"
    names = sorted(path.removesuffix(suffix) for path in paths if path.endswith(suffix))
    return dict(zip(names, gather_to_host(arrays["gradient_norms"]), strict=True))


def _check_rows_match(state: Any, arrays: dict[str, Any]) -> None:
    """Only the number of rows and of classes may change."""
    expected = {
        format_path(path): x.shape[1:] for path, x in jax.tree.leaves_with_path(state.replay.rows)
    }
    found = {path: np.shape(x)[1:] for path, x in select_subtree(arrays, "replay/rows").items()}
    for path in sorted(expected | found):
        new, old = expected.get(path), found.get(path)
        if path.endswith("/probabilities") and new and old and new[-1] >= old[-1]:
            new, old = new[:-1], old[:-1]
        if new != old and not (path.endswith("/indices") and old is None):
            raise ValueError(
                f"protect_outputs() stores `{path}` with rows of shape {new}, but in `old` they "
                f"are {old}. Keep the shapes of `reference_batches` and of the outputs, or remove "
                "that state from `old` to estimate a new one."
            )


def _resize_curvature(
    name: str, template: Any, old: dict[str, Any], axis_sides: Any, old_shape: Any, new_shape: Any
) -> Any:
    """Pads each factor with zeros for new entries, and pads or truncates it to the new rank."""
    if not np.array_equal(*axis_sides):
        raise ValueError(
            f"`apply_fn` uses `{name}` along other axes than in `old`. To discard its curvature, "
            f"pass dropped=[{name!r}]."
        )
    sides = axis_sides[1][: len(new_shape)]

    def resize(array: np.ndarray, leaf: jax.Array, side: int | None) -> jax.Array:
        axes = [*np.flatnonzero(sides == 0), *np.flatnonzero(sides == side)]
        array = array.reshape(*(old_shape[axis] for axis in axes), -1)
        width = leaf.size // int(np.prod([new_shape[axis] for axis in axes]))
        array = array[..., :width]
        widths = [(0, new_shape[axis] - old_shape[axis]) for axis in axes]
        return copy_into(
            leaf, np.pad(array, [*widths, (0, width - array.shape[-1])]).reshape(leaf.shape)
        )

    def resize_factor(field: str, side: int) -> Any:
        factor = getattr(template, field)
        stored: list[Any] = [old.get(f"{field}/{key}") for key in factor._fields]
        vectors, values, diagonal = stored
        if factor.eigenvectors is None:
            if vectors is not None:  # a head has outgrown the rank
                diagonal = diagonal + np.sum(
                    np.square(vectors) * (values - diagonal[..., None]), -1
                )
            return factor._replace(diagonal=resize(diagonal, factor.diagonal, side))
        if vectors is None:  # the reverse: the leading directions are the largest entries
            order = np.argsort(-diagonal, axis=-1)[:, None, : factor.eigenvalues.shape[-1]]
            vectors = np.arange(diagonal.shape[-1])[:, None] == order
            values, diagonal = np.take_along_axis(diagonal[:, None], order, -1), diagonal.min(-1)
        return type(factor)(
            resize(vectors, factor.eigenvectors, side),
            resize(values, factor.eigenvalues, None),
            resize(diagonal, factor.diagonal, None),
        )

    mean = resize(old["mean_eigenvalue"], template.mean_eigenvalue, None)
    return type(template)(mean, resize_factor("left", 1), resize_factor("right", 2))
