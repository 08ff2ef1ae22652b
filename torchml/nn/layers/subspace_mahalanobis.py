"""The metric layer for features that have too many dimensions for a full matrix."""

from typing import Self

import torch
from torch import Tensor

from torchml.checks.memory import require_memory
from torchml.checks.tensors import require_last_dim
from torchml.linalg import disable_autocast, matmul, precise_matmul, promote_to_float32
from torchml.nn.layers.linear_metric import Device, DType, LinearMetric
from torchml.nn.layers.low_rank import LowRankMahalanobis
from torchml.nn.manifold_module import FullPrecisionModule


class SubspaceMahalanobis(LinearMetric, FullPrecisionModule):
    """Learns a metric within a fixed subspace, and preserves distances in its complement.

    The first `rank` outputs are C·Bx, for the subspace's orthonormal rows B. The others are the
    coordinates of x in the orthogonal complement. `fit_head` returns this layer for very
    high-dimensional features.

    Args:
        in_features: The dimension of the input, and of the output.
        rank: The dimension of the subspace.
        device: The device of the parameters.
        dtype: Their dtype.

    Attributes:
        basis: B, a buffer of shape (rank, in_features). It is initialized randomly.
        inner: The `LowRankMahalanobis` layer C, which is square.

    Shape:
        Input and output (..., in_features).
    """

    basis: Tensor
    # The (rank, rank) matrix from `_compute_reflection`. The name is a key in saved state dicts.
    turn: Tensor

    def __init__(
        self, in_features: int, rank: int, *, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(in_features, in_features)
        self.rank, self.inner = rank, LowRankMahalanobis(rank, rank, device=device, dtype=dtype)
        basis = LowRankMahalanobis(in_features, rank, device=device, dtype=dtype).weight.detach()
        self.register_buffer("basis", basis)
        self.register_buffer("turn", _compute_reflection(basis))

    @classmethod
    def from_components(cls, components: Tensor, basis: Tensor) -> Self:
        """Create a layer from C, of shape (rank, rank), and B, of shape (rank, in_features)."""
        layer = cls(basis.shape[1], len(basis), device="meta")
        layer.inner = LowRankMahalanobis.from_components(components)
        layer.basis, layer.turn = basis.contiguous(), _compute_reflection(basis)
        return layer

    def reset_parameters(self) -> None:
        self.basis.copy_(torch.nn.init.orthogonal_(torch.empty_like(self.basis)))
        self.turn.copy_(_compute_reflection(self.basis))

    def forward(self, x: Tensor) -> Tensor:
        require_last_dim(x, self.in_features, "the input", "in_features")
        features = x.to(self.basis.dtype)  # A NaN reaches `inner`, which checks for it.
        coordinates = matmul(features, self.basis.mT)
        residual = features - matmul(coordinates, self.basis)
        leading, residual = residual.tensor_split([self.rank], -1)
        residual = residual - matmul(matmul(leading, self.turn), self.basis[:, self.rank :])
        return self._cast_output(torch.cat([self.inner(coordinates), residual], -1), x)

    def components(self) -> Tensor:
        byte_count = 5 * self.basis.itemsize * self.in_features**2
        require_memory(byte_count, "the dense matrix", "the layer itself", self.basis.device)
        with disable_autocast(self.basis):
            return self(torch.eye(self.in_features).to(self.basis)).mT

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.rank}"


def _compute_reflection(basis: Tensor) -> Tensor:
    """Return V(I + S)⁻¹Uᵀ for B[:, :rank] = USVᵀ, which reflects B's span onto the first axes."""
    u, s, vt = torch.linalg.svd(promote_to_float32(basis[:, : len(basis)]))
    return precise_matmul(vt.mT / (1 + s), u.mT).to(basis)
