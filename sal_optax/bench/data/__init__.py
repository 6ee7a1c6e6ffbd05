"""Data sets, task streams, samplers, objectives and environments."""
