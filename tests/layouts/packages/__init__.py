"""Tests of third-party packages and checkpoints. `.ci/packages` installs and runs them."""
