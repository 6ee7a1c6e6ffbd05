"""Tests of every transformation with Optax, Flax, Orbax and JAX."""
