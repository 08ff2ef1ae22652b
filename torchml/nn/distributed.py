"""All-gather the batches of a process group, so that a loss compares every pair of samples."""

from typing import Any

import torch
from torch import Tensor, distributed, nn


def is_distributed() -> bool:
    """Return whether this process belongs to a `torch.distributed` group."""
    return distributed.is_available() and distributed.is_initialized()


def should_all_gather(loss: nn.Module) -> bool:
    """Return whether this is a training step of several ranks. One rank may validate alone."""
    is_training = loss.training and torch.is_grad_enabled()
    return is_training and is_distributed() and distributed.get_world_size() > 1


def all_gather_samples(samples: Tensor) -> Tensor:
    """Concatenate the `samples` of all ranks in rank order. Their lengths may differ."""
    return _AllGather.apply(samples)


def get_rank_offset(samples: Tensor) -> int:
    """Return the index of this rank's first sample in the concatenation of all ranks."""
    return sum(_gather_lengths(samples)[: distributed.get_rank()])


def _gather_lengths(samples: Tensor) -> list[int]:
    return torch.cat(_gather_tensors(torch.tensor([len(samples)], device=samples.device))).tolist()


def _gather_tensors(tensor: Tensor) -> list[Tensor]:
    outputs = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(outputs, tensor)
    return outputs


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, samples: Tensor) -> Tensor:
        lengths = _gather_lengths(samples)
        start = sum(lengths[: distributed.get_rank()])
        ctx.local_slice = slice(start, start + len(samples))
        padded = samples.new_zeros(max(*lengths, 1), *samples.shape[1:])
        padded[: len(samples)] = samples
        chunks = zip(_gather_tensors(padded), lengths, strict=True)
        return torch.cat([chunk[:length] for chunk, length in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise NotImplementedError("a loss over several processes has no second derivatives")
        # Every rank computes the same loss, and DDP averages gradients that should be summed.
        return grad[ctx.local_slice] * distributed.get_world_size()
