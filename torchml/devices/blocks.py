"""The block size for blocked operations on a large matrix."""

from torch import Tensor

# A CPU is fastest on a block that fits in its cache. An accelerator pays for each kernel launch and
# synchronization instead, and only memory limits its blocks.
_ACCELERATOR_FACTOR = 16


def scale_block_numel(cpu_numel: int, like: Tensor) -> int:
    """Return the elements per block on the device of `like`, given the best count for a CPU."""
    return cpu_numel if like.is_cpu else cpu_numel * _ACCELERATOR_FACTOR
