"""Loaders that map published checkpoints onto the models in `bench.models`."""
