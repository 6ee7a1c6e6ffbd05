"""Time and memory overhead relative to AdamW: `sal-optax bench speed`."""
