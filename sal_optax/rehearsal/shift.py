"""Distribution-shift detection from running statistics of the batches.

On stationary data, replay only adds noise, overfits the buffer and preserves labels that the data
has since corrected. So `rehearse` scales its gradient by the scores computed here.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import optax

from sal_optax._core.nonfinite import all_finite
from sal_optax._core.numerics import cast_to_float32, get_ema_step_size, safe_divide
from sal_optax.rehearsal.batches import Columns
from sal_optax.rehearsal.reservoir import add_saturating

type FeatureStatistics = dict[str, jax.Array]  # see `init_statistics`
type InputStatistics = dict[str, FeatureStatistics]

EMA_STEP_SIZE = 1 / 64  # of the recent mean; a large shift is still detected within a few steps
_BATCH_TAIL_STEP_SIZE = 1 / 8  # a batch has eight times as many examples as a replay batch
# Squared z-scores. A single Gaussian feature exceeds 9 on 0.3% of steps.
_MIN_SQUARED_Z, _MAX_SQUARED_Z = 9.0, 18.0
_MIN_TAIL_RATIO, _MAX_TAIL_RATIO = 1.25, 1.5  # tail length of the buffer over that of the batches
_MIN_RELATIVE_VARIANCE = 0.01  # of one entry, relative to the mean over all entries
_MIN_INPUTS_FOR_MASKING = 8  # with fewer, one input is too large a part of the data
_TINY = float(jnp.finfo(jnp.float32).tiny)
_BIN_COUNT = 256
_MAX_BINNED_ENTRIES = 1024  # per example


def extract_features(batch: Columns, input_names: Collection[str]) -> Columns:
    """Returns per-example features: the inputs, their squares, and histograms of integers."""
    features = {}
    for name, column in batch.items():
        rows = column.reshape(len(column), -1)
        if name in input_names and not jnp.iscomplexobj(column):
            features[f"{name}.mean"] = cast_to_float32(rows)
            features[f"{name}.square"] = jnp.square(cast_to_float32(rows))
        if jnp.issubdtype(column.dtype, jnp.integer):
            stride = -(-rows.shape[1] // _MAX_BINNED_ENTRIES)
            bins = rows[:, ::stride].astype(jnp.int32) % _BIN_COUNT
            features[f"{name}.counts"] = jax.vmap(_compute_histogram)(bins)
    return features


def _compute_histogram(bins: jax.Array) -> jax.Array:
    return jnp.zeros(_BIN_COUNT, jnp.float32).at[bins].add(1)


def init_means(features: Columns) -> InputStatistics:
    """Returns the zero statistics that `update_means` needs, for features of these shapes."""
    return {
        name: {
            "batch_count": jnp.zeros((), jnp.int32),
            "batch_variance": jnp.zeros((), jnp.float32),  # of the batch mean, summed over entries
            "overall_weight": jnp.zeros((), jnp.float32),  # in batches
        }
        | {key: jnp.zeros_like(rows[0]) for key in ("overall_mean", "recent_mean", "last_mean")}
        for name, rows in features.items()
    }


def init_statistics(features: Columns) -> InputStatistics:
    """Returns zero means and tail moments for features of these shapes."""
    return {
        name: means
        | dict.fromkeys(("batch_tail_moments", "buffer_tail_moments"), jnp.zeros(2, jnp.float32))
        | {"example_variance": jnp.zeros_like(means["last_mean"])}
        for name, means in init_means(features).items()
    }


def update_means(
    old: FeatureStatistics, mean: jax.Array, weight: jax.Array | float = 1.0
) -> FeatureStatistics:
    """Adds a batch's `mean`. It enters the overall mean with `weight`, as it does the buffer."""
    count = add_saturating(old["batch_count"], jnp.ones((), jnp.int32))
    # Successive differences estimate the noise at any batch size, and are robust to a shift.
    batch_variance = jnp.where(count > 1, jnp.sum(jnp.square(mean - old["last_mean"])) / 2, 0)
    # Clipping keeps a burst of outliers from biasing the overall mean permanently.
    is_warmed_up = (cast_to_float32(count) * EMA_STEP_SIZE > 1) & (old["batch_variance"] > 0)
    bound = jnp.where(is_warmed_up, _MIN_SQUARED_Z * old["batch_variance"], jnp.inf)
    distance = jnp.sum(jnp.square(mean - old["overall_mean"]))
    clipping = jnp.sqrt(jnp.where(distance > bound, safe_divide(bound, distance), 1))
    total_weight = old["overall_weight"] + weight
    observations = {  # each with its step size
        "batch_variance": (
            jnp.minimum(batch_variance, bound),
            get_ema_step_size(EMA_STEP_SIZE, count - 1),
        ),
        "overall_mean": (mean, clipping * safe_divide(weight, total_weight)),
        "recent_mean": (mean, _get_recent_step_size(count)),
    }
    new = old | {"batch_count": count, "last_mean": mean, "overall_weight": total_weight}
    new |= {name: update_ema(old[name], *pair) for name, pair in observations.items()}
    return optax.tree.where(all_finite(batch_variance, mean), new, old)


def update_batch_statistics(
    statistics: InputStatistics, features: Columns, is_valid: jax.Array, weight: jax.Array
) -> InputStatistics:
    """Accumulates the features of a training batch's valid examples."""

    def update_feature(old: FeatureStatistics, rows: jax.Array) -> FeatureStatistics:
        new = update_means(old, _compute_masked_mean(rows, is_valid), weight)
        variance = _compute_masked_mean(jnp.square(rows - old["last_mean"][None]), is_valid)
        moments = _compute_tail_moments(old, rows, is_valid)
        step_size = _get_recent_step_size(new["batch_count"])
        new["example_variance"] = update_ema(old["example_variance"], variance, step_size)
        new["batch_tail_moments"] = update_ema(
            old["batch_tail_moments"], moments, _BATCH_TAIL_STEP_SIZE
        )
        return optax.tree.where(is_valid.any() & all_finite(variance, moments), new, old)

    return {name: update_feature(statistics[name], features[name]) for name in statistics}


def update_buffer_statistics(
    statistics: InputStatistics, features: Columns, is_valid: jax.Array
) -> InputStatistics:
    """Accumulates the features of a replay batch's valid examples."""

    def update_feature(old: FeatureStatistics, rows: jax.Array) -> FeatureStatistics:
        previous = old["buffer_tail_moments"]
        moments = update_ema(previous, _compute_tail_moments(old, rows, is_valid), EMA_STEP_SIZE)
        is_usable = is_valid.any() & all_finite(moments)
        return old | {"buffer_tail_moments": jnp.where(is_usable, moments, previous)}

    return {name: update_feature(statistics[name], features[name]) for name in statistics}


def _compute_masked_mean(rows: jax.Array, mask: jax.Array) -> jax.Array:
    weights = cast_to_float32(mask) / jnp.maximum(jnp.sum(cast_to_float32(mask)), 1)
    return jnp.sum(weights[:, None] * jnp.where(mask[:, None], rows, 0), 0)


def _compute_tail_moments(
    feature: FeatureStatistics, rows: jax.Array, is_valid: jax.Array
) -> jax.Array:
    """Returns the second and third moment of the examples' offset towards the overall mean.

    Offsets are measured from the last batch's mean, and negative ones count as 0.
    """
    variance = feature["example_variance"]
    variance += _MIN_RELATIVE_VARIANCE * jnp.mean(variance)
    direction = safe_divide(feature["overall_mean"] - feature["recent_mean"], variance)
    direction = safe_divide(direction, jnp.sqrt(jnp.sum(variance * jnp.square(direction))))
    offsets = jnp.maximum(jnp.sum((rows - feature["last_mean"][None]) * direction[None], 1), 0)
    return _compute_masked_mean(jnp.stack([offsets**2, offsets**3], 1), is_valid)


def _get_recent_step_size(batch_count: jax.Array) -> jax.Array:
    """Limits the recent window to a quarter of the run, so it can differ from the overall mean."""
    return jnp.clip(4 * get_ema_step_size(0.0, batch_count), EMA_STEP_SIZE, 1)


def update_ema(mean: jax.Array, value: jax.Array, step_size: jax.Array | float) -> jax.Array:
    """Is exact for a constant `value`, where a rounding error would be a significant shift."""
    return mean + step_size * (value - mean)


def _ramp_ratio(numerator: jax.Array, denominator: jax.Array, low: float, high: float) -> jax.Array:
    """Maps the ratio linearly from [low, high] to [0, 1], without overflow."""
    denominator = jnp.maximum(denominator, _TINY)
    ratio = jnp.minimum(numerator, 2 * high * denominator) / denominator
    return jnp.clip((ratio - low) / (high - low), 0, 1)


def _select_entries(statistics: InputStatistics, distances: Columns) -> Columns:
    """Masks the one input that has moved most, such as a date, if the model has many inputs."""
    columns = [name.removesuffix(".mean") for name in distances if name.endswith(".mean")]
    sizes = [len(distances[f"{column}.mean"]) for column in columns]
    if sum(sizes) < _MIN_INPUTS_FOR_MASKING:
        return distances
    ratios = [
        distances[name] / jnp.maximum(statistics[name]["batch_variance"], _TINY)
        for name in (f"{column}.mean" for column in columns)
    ]
    is_kept = jnp.arange(sum(sizes)) != jnp.argmax(jnp.concatenate(ratios))
    masks = {}
    for column, mask in zip(columns, jax.lax.split(is_kept, sizes), strict=True):
        suffixes = ("mean", "square", "counts") if len(mask) == 1 else ("mean", "square")
        masks |= {f"{column}.{suffix}": mask for suffix in suffixes}
    return {name: jnp.where(masks.get(name, True), x, 0) for name, x in distances.items()}


def _score_features(statistics: InputStatistics, references: InputStatistics) -> Columns:
    distances = {
        name: jnp.square(feature["recent_mean"] - references[name]["overall_mean"])
        for name, feature in statistics.items()
    }

    def score_feature(name: str, distance: jax.Array) -> jax.Array:
        feature, reference = statistics[name], references[name]
        step_size = _get_recent_step_size(feature["batch_count"])
        # The noisier of the two means sets the standard error.
        variance = feature["batch_variance"] * jnp.maximum(
            step_size / (2 - step_size), safe_divide(1.0, reference["overall_weight"])
        )
        return _ramp_ratio(jnp.sum(distance), variance, _MIN_SQUARED_Z, _MAX_SQUARED_Z)

    distances = _select_entries(statistics, distances)
    return {name: score_feature(name, distance) for name, distance in distances.items()}


def compute_shift_score(statistics: InputStatistics, references: InputStatistics) -> jax.Array:
    """Returns 0 if noise explains how the recent means differ from the references' overall means.

    It rises to 1 if one feature has shifted.
    """
    return jnp.max(jnp.stack(list(_score_features(statistics, references).values())))


def compute_absence_score(statistics: InputStatistics) -> jax.Array:
    """Returns 0 if the recent batches cover the buffer's distribution, and up to 1 if not."""

    def score_tails(feature: FeatureStatistics) -> jax.Array:
        # Unlike a standard deviation, this ratio does not depend on how rare the tail is.
        tails = feature["buffer_tail_moments"], feature["batch_tail_moments"]
        buffer_length, batch_length = (safe_divide(tail[1], tail[0]) for tail in tails)
        return _ramp_ratio(buffer_length, batch_length, _MIN_TAIL_RATIO, _MAX_TAIL_RATIO)

    scores = _score_features(statistics, statistics)
    return jnp.max(jnp.stack([x * score_tails(statistics[name]) for name, x in scores.items()]))
