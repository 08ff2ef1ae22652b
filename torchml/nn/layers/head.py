"""Normalization and centering around a metric layer."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from torchml.checks.tensors import require_last_dim
from torchml.functional.distances import l2_normalize
from torchml.linalg import promote_to_float32
from torchml.linalg.custom_backward import is_recomputing
from torchml.nn.distributed import is_distributed
from torchml.nn.layers.linear_metric import LinearMetric
from torchml.nn.layers.task_metric import TaskMetric
from torchml.nn.manifold_module import FullPrecisionModule

# The minimum weight of a new batch in the running mean `MetricHead.centre`.
# A higher value tracks a changing backbone more closely, and gives a noisier running mean.
_MOMENTUM = 0.01


class MetricHead(FullPrecisionModule):
    """L2-normalize, center, apply a metric layer, and L2-normalize again.

    The outputs have unit norm, so Euclidean and cosine distance rank them identically.

    Args:
        layer: A metric layer. With a multi-task one, `forward` and `export` also take the task.

    Attributes:
        centre: The running mean of the normalized inputs, over about the last 100 training batches
            of all processes. It is a buffer, and is not updated in evaluation mode.

    Shape:
        Input (..., layer.in_features), output (..., layer.out_features).

    Examples:
        >>> head = torchml.nn.MetricHead(torchml.nn.LowRankMahalanobis(16, 4))
        >>> head(torch.randn(2, 16)).norm(dim=1).allclose(torch.ones(2))
        True
    """

    centre: Tensor
    batches_seen: Tensor

    def __init__(self, layer: LinearMetric | TaskMetric) -> None:
        super().__init__()
        if not isinstance(layer, LinearMetric | TaskMetric):
            raise TypeError(f"layer must be a metric layer such as Mahalanobis(512), not {layer!r}")
        self.layer = layer
        weight = promote_to_float32(next(layer.parameters()))
        self.register_buffer("centre", weight.new_zeros(layer.in_features))
        self.register_buffer("batches_seen", weight.new_zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        """Reset the running mean. `layer` is not reset."""
        self.centre.zero_()
        self.batches_seen.zero_()

    def forward(self, x: Tensor, task: int | Tensor | None = None) -> Tensor:
        """Map features of shape (..., in_features) to unit vectors of shape (..., out_features)."""
        require_last_dim(x, self.layer.in_features, "the input", "in_features")
        normalized = l2_normalize(promote_to_float32(x))
        if self.training and not is_recomputing():
            self._update_center(normalized)
        output = self.layer(normalized - self.centre, *_get_task_arguments(task))
        dtype = x.dtype if x.is_floating_point() else output.dtype
        return l2_normalize(promote_to_float32(output)).to(dtype)

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        """Update `centre` with features `x` of shape (..., in_features), as `forward` would."""
        self._update_center(l2_normalize(promote_to_float32(x)))

    @torch.no_grad()
    def export(self, task: int | None = None) -> nn.Sequential:
        """Return a copy made of `torch.nn` modules, equal to this head in evaluation mode."""
        linear = self.layer.to_linear(*_get_task_arguments(task))
        linear.bias = nn.Parameter(-(linear.weight * self.centre).sum(1).to(linear.weight))
        out_norm, in_norm = (_create_l2_norm(dim, linear.weight) for dim in linear.weight.shape)
        return nn.Sequential(in_norm, linear, out_norm).eval()

    @torch.no_grad()
    def _update_center(self, normalized: Tensor) -> None:
        samples = normalized.reshape(-1, normalized.shape[-1])
        total = samples.sum(0)
        count: Any = len(samples)
        if is_distributed():
            totals = torch.cat([total, total.new_full((1,), count)])
            distributed.all_reduce(totals)
            total, count = totals[:-1], totals[-1]
        # An empty or overflowed batch would corrupt the running mean permanently.
        is_valid = total.sum() < torch.inf
        if is_distributed() or not count:
            is_valid &= count > 0
        # The origin counts as a first sample, or a first batch of size 1 would be centered to 0.
        mean = (total / ((self.batches_seen == 0) + count)).to(self.centre.dtype)
        weight = self.batches_seen.add_(is_valid).reciprocal().clamp_(_MOMENTUM, 1).to(mean.dtype)
        self.centre.lerp_(mean.where(is_valid, self.centre), weight)


def _get_task_arguments(task: int | Tensor | None) -> tuple[Any, ...]:
    return () if task is None else (task,)


def _create_l2_norm(dim: int, like: Tensor) -> nn.Module:
    """L2 normalization as a `torch.nn` module: x/‖x‖ is x over its RMS, divided by √dim."""
    norm = nn.RMSNorm(dim, eps=1e-24 / dim, device=like.device, dtype=like.dtype)
    nn.init.constant_(norm.weight, dim**-0.5)
    return norm.requires_grad_(False)
