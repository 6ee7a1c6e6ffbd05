import gc
import os

import hypothesis
import jax
import pytest

# Compilation dominates the suite's run time. These flags reduce it.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)

# These two settings reduce tracing time.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=20, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def freeze_garbage_collector():
    """Excludes the millions of objects in JAX's caches from later garbage collections."""
    gc.collect()
    gc.freeze()
