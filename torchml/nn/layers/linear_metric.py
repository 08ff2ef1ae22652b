"""Base classes of the layers that map x to Lx."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from torchml.checks.tensors import require_finite, require_last_dim, require_positive_int
from torchml.devices import deferred_checks
from torchml.linalg import disable_autocast, matmul, precise_matmul, symmetrize
from torchml.linalg.precision import is_autocasting
from torchml.nn.manifold_module import SelfInitializingModule

Device = torch.device | str | None
DType = torch.dtype | None


class MetricLayer(SelfInitializingModule):
    """A linear layer that validates its input and returns the dtype of the network around it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        require_positive_int("in_features", in_features)
        require_positive_int("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features

    def _defer_checks(self) -> AbstractContextManager[None]:
        trained_weight = self._parameters.get("weight") if self.training else None
        return deferred_checks.defer_checks(trained_weight)

    def _prepare_input(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        require_last_dim(x, self.in_features, "the input", "in_features")
        # A static step checks the embeddings in the loss instead.
        if self.training and not deferred_checks.is_static():
            require_finite(x, "the input")
        return x if x.dtype == dtype else x.to(dtype)

    def _cast_output(self, output: Tensor, x: Tensor) -> Tensor:
        # Autocast picks the dtype itself; otherwise a half-precision network stays in half.
        keeps_dtype = output.dtype == x.dtype or not x.is_floating_point() or is_autocasting(x)
        return output if keeps_dtype else output.to(x.dtype)


class LinearMetric(MetricLayer):
    """A layer whose outputs Lx have the Euclidean distance √((x − y)ᵀM(x − y))."""

    def components(self) -> Tensor:
        """Return L, of shape (out_features, in_features), with M = LᵀL."""
        raise NotImplementedError

    def metric(self) -> Tensor:
        """Return M, of shape (in_features, in_features)."""
        return compute_gram(self.components())

    def to_linear(self) -> nn.Linear:
        """Return an independent `nn.Linear` with the same outputs, for serving and export."""
        return create_linear(self.components())

    def forward(self, x: Tensor) -> Tensor:
        """Map features of shape (..., in_features) to embeddings of shape (..., out_features)."""
        with self._defer_checks():
            components = self._get_forward_components()
            output = matmul(self._prepare_input(x, components.dtype), components.mT)
        return self._cast_output(output, x)

    def _get_forward_components(self) -> Tensor:
        return self.components()


def compute_gram(components: Tensor) -> Tensor:
    """Return LᵀL for L = `components`, in full precision."""
    with disable_autocast(components):
        return symmetrize(precise_matmul(components.mT, components))


def create_linear(components: Tensor) -> nn.Linear:
    """Return an `nn.Linear` without bias whose weight is a copy of `components`."""
    linear = nn.Linear(components.shape[1], len(components), bias=False, device="meta")
    linear.weight = nn.Parameter(components.detach().clone(memory_format=torch.contiguous_format))
    return linear
