"""Format 1 of the replay state, written by release 0.3.0, and its conversion to format 2."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_ARRAY_FIELDS = {
    "format_version": "format_version",
    "steps": "step_count",
    "offered": "seen_count",
    "offered_to_keep": "pinned_seen_count",
    "rejected": "rejected_count",
    "turn": "read_index",
    "forgetting": "forgetting",
    "need": "replay_scale",
    "concavity": "concavity",
    "held": "is_occupied",
    "recorded": "has_targets",
    "pinned": "is_pinned",
}
_TARGET_KEYS = {"outputs": "values", "classes": "class_indices", "remainder": "tail_logsumexp"}
_STATISTICS_KEYS = {
    "batches": "batch_count",
    "scatter": "batch_variance",
    "recent_tail": "batch_tail_moments",
    "stored_tail": "buffer_tail_moments",
    "overall": "overall_mean",
    "recent": "recent_mean",
    "last": "last_mean",
    "variance": "example_variance",
}

_FORMAT_1_SCHEMA = {
    **dict.fromkeys(_ARRAY_FIELDS, jax.Array),
    **dict.fromkeys(("examples", "records", "watch"), dict),
    "order": dict.fromkeys(("last_inflow", "last_entries", "votes", "lead"), jax.Array),
}
LEGACY_FORMATS = {1: _FORMAT_1_SCHEMA}


def convert_format_1(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the nested fields of format 1. `order` is omitted, as it is always measured anew."""

    def rename_keys(field: str, new_keys: Mapping[str, str]) -> dict[str, Any]:
        return {
            name: {new_keys.get(key, key): array for key, array in arrays.items()}
            for name, arrays in fields.get(field, {}).items()
        }

    statistics = {
        name: feature | {"overall_weight": feature["batch_count"].astype(np.float32)}
        for name, feature in rename_keys("watch", _STATISTICS_KEYS).items()
    }
    return {new_name: fields[name] for name, new_name in _ARRAY_FIELDS.items()} | {
        "examples": fields["examples"],
        "targets": rename_keys("records", _TARGET_KEYS),
        "target_losses": np.full(np.shape(fields["held"]), np.finfo(np.float32).max),  # unknown
        "admitted_count": fields["offered"],
        "insertion_steps": np.zeros(np.shape(fields["held"]), np.int32),
        "input_statistics": statistics,
    }
