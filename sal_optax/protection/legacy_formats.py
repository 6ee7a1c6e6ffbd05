"""The field names of `ProtectState` in earlier releases, which `carry_over` validates."""

from typing import Any

import jax


def _make_schema(array_fields: str, **other_fields: Any) -> dict[str, Any]:
    return dict.fromkeys(array_fields.split(), jax.Array) | other_fields


_SKETCHES = [_make_schema("row_usage mean_gradient", sketch=jax.Array | None)]
_TASK = _make_schema("age shock", sums=_SKETCHES)

LEGACY_FORMATS = {
    1: _make_schema(
        "format_version phase consolidations detections regime_steps shield_strength "
        "weight_capacity weight_rank weight_bytes axis_roles",
        shock=_make_schema("last_ratio boost"),
        anchor=Any,
        recent_weights=Any,
        regimes=_SKETCHES,
        memories=[_make_schema("diagonal gradient_size anchor_size", factor=jax.Array | None)],
        shields=Any,
        detector=Any,
    ),
    2: _make_schema(
        "format_version phase",
        tally=_make_schema("steps_seen consolidations detections withdrawals status readings"),
        durable=dict.fromkeys(
            ("anchor", "directions", "input_usage", "gradient_size", "axis_roles"), Any
        ),
        running=_make_schema(
            "last_norm",
            recent_weights=Any,
            regime=_TASK,
            trial=_TASK,
            order=_make_schema("last_inflow last_entries votes lead"),
        ),
        detector=dict.fromkeys(("of_model", "by_unit"), jax.Array | None),
        cache=_make_schema("built_for usual_norm", projections=Any),
    ),
}
