"""Fine-tuning that keeps a model's outputs on reference inputs."""

from sal_optax.outputs.add_reference import add_reference
from sal_optax.outputs.state import ProtectOutputsState
from sal_optax.outputs.transform import protect_outputs

__all__ = ["ProtectOutputsState", "add_reference", "protect_outputs"]
