"""The on-disk result cache, on `joblib.Memory`."""

import contextlib
import functools
import importlib.metadata
import inspect
import os
import platform
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import joblib
import numpy as np

import sal_optax

_NUMERICAL_PACKAGES = ("jax", "jaxlib", "optax", "flax", "numpy")
_NUMERICAL_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")


def hash_source_tree(directory: Path) -> str | None:
    """Returns a digest of the Python files under `directory`."""
    paths = sorted(directory.rglob("*.py"))
    return joblib.hash([(str(path.relative_to(directory)), path.read_bytes()) for path in paths])


# Computed on import, so that it describes the running code even if files are edited later.
SOURCE_DIGEST = hash_source_tree(Path(sal_optax.__file__).parent)


def hash_arrays(tree: Any) -> str | None:
    """Returns a digest of the values in a pytree, to identify data or weights in a cache key."""
    return joblib.hash([np.asarray(leaf) for leaf in jax.tree.leaves(tree)])


@functools.cache
def get_hardware_name() -> str:
    """Returns the model name of the accelerator, or else of the CPU."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    cpu_info = Path("/proc/cpuinfo")
    match = cpu_info.is_file() and re.search(r"model name\s*: (.+)", cpu_info.read_text())
    return match[1] if match else f"{platform.machine()} CPU"


def _describe_runtime() -> tuple[Any, ...]:
    versions = [importlib.metadata.version(name) for name in _NUMERICAL_PACKAGES]
    options = [getattr(jax.config, name) for name in _NUMERICAL_OPTIONS]
    return SOURCE_DIGEST, versions, options, get_hardware_name(), os.environ.get("XLA_FLAGS")


_read_module_source = functools.lru_cache(inspect.getsource)  # ignores edits while running


def _evaluate_entry(digest: str, compute: Callable[[], Any]) -> Any:
    return compute()


class ResultCache:
    """Stores picklable results under `directory`, or nothing if that is `None`.

    Every key implicitly includes the source of `sal_optax`, the versions of the numerical
    packages and the hardware, so a change to any of them is a cache miss.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory, self._runtime = directory, _describe_runtime()

    def get_or_compute[T](self, key: Any, compute: Callable[[], T]) -> T:
        """Returns the result stored under `key`, and calls `compute` only on a miss.

        Args:
            key: A picklable value with every setting that `compute` depends on. Represent data
                and weights by `hash_arrays`.
            compute: Computes the result.
        """
        evaluate: Any = joblib.Memory(self.directory, verbose=0).cache(
            _evaluate_entry, ignore=["compute"]
        )
        digest = joblib.hash((self._runtime, key))
        # joblib writes its function record to only one directory per process, and reports a
        # miss when it finds none. This lookup absorbs that miss.
        evaluate.check_call_in_cache(digest, compute)
        return evaluate(digest, compute)

    def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns `function(*args, **kwargs)`, keyed by the arguments and the defining module.

        Args:
            function: A module-level function, or a `functools.partial` of one. A closure raises,
                since its inputs are unknown.
            *args: Picklable positional arguments.
            **kwargs: Picklable keyword arguments.
        """
        module = inspect.getmodule(getattr(function, "func", function))
        key = function, _read_module_source(module), args, kwargs
        return self.get_or_compute(key, lambda: function(*args, **kwargs))

    def clear(self) -> None:
        """Deletes the directory with all stored results."""
        if self.directory is not None and self.directory.exists():
            shutil.rmtree(self.directory)


def remove_empty_directories(directory: Path) -> None:
    """Removes `directory` and its subdirectories, except those that contain files."""
    for path, _, _ in directory.walk(top_down=False):
        with contextlib.suppress(OSError):
            path.rmdir()
