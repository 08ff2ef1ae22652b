"""Parameters that FSDP2 has split into one shard for each rank."""

from typing import Any

from torch import Tensor

from torchml.manifolds import ManifoldParameter


def is_sharded(tensor: Tensor) -> bool:
    # Importing `DTensor` for `isinstance` would take a third of a second.
    return hasattr(tensor, "device_mesh")


def gather_shards(tensor: Any) -> Tensor:
    """Return the full tensor, or `tensor` itself if it is not sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def gather_parameter(parameter: Any) -> ManifoldParameter:
    """Return `parameter`, or if sharded a full copy. A step mixes rows, so each rank takes it."""
    if not is_sharded(parameter):
        return parameter
    full = ManifoldParameter(gather_shards(parameter).clone(), manifold=parameter.manifold)
    full.grad = gather_shards(parameter.grad)
    return full


def scatter_parameter(parameter: Any, full: Tensor) -> None:
    """Copy this rank's shard of `full` back into `parameter`."""
    from torch.distributed.tensor import distribute_tensor

    layout = parameter.device_mesh, parameter.placements
    parameter.copy_(distribute_tensor(full.detach(), *layout, src_data_rank=None))
