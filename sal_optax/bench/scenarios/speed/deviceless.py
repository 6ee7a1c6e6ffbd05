"""Compiles a step for an H100 on a machine without one, which needs only JAX's CUDA plugin."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from sal_optax.bench.errors import UsageError

# The public specifications of an H100 SXM, as XLA's GpuTargetConfigProto.
_H100_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 80000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""
# Autotuning would need the device, so cuBLAS multiplies all matrices.
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def compile_for_h100(function: Callable[..., Any], *shapes: Any) -> Any:
    """Returns the executable, which donates its first argument and cannot be run."""
    try:
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=_H100_TARGET_CONFIG, topology="1x1x1"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise UsageError(
            f'--part h100 needs JAX\'s CUDA plugin: pip install "jax[cuda13]". JAX says: {error}'
        ) from error
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    jitted = jax.jit(function, in_shardings=sharding, out_shardings=sharding, donate_argnums=0)
    return jitted.lower(*shapes).compile(_COMPILER_OPTIONS)
