"""Continual learning from scratch: `sal-optax bench`, `demo` and `bench page`."""
