"""The full-rank metric layer."""

from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchml.checks.tensors import require_matrix_memory
from torchml.devices.deferred_checks import is_capturing
from torchml.devices.tensor_cache import TensorCache
from torchml.linalg import cholesky, matmul, precise_matmul, symmetrize
from torchml.linalg.factor import invert_triangular
from torchml.linalg.precision import disable_autocast, promote_to_float32
from torchml.manifolds import SPD, UnitDetSPD
from torchml.nn.layers.linear_metric import Device, DType, LinearMetric, compute_gram
from torchml.nn.manifold_module import ManifoldModule, require_on_manifold


class Mahalanobis(LinearMetric, ManifoldModule):
    """Learns an SPD matrix M and maps x to Lx, where M = LᵀL is its Cholesky factorization.

    It starts as the identity. Train it with `RiemannianAdamW` or one of geoopt's optimizers.

    Args:
        in_features: The dimension of the input, and of the output.
        unit_det: Keep det M = 1, so that the layer changes shapes but not volumes.
        device: The device of the parameters.
        dtype: Their dtype.

    Attributes:
        weight: M, a `geoopt.ManifoldParameter` of shape (in_features, in_features).
        rotation: None, or a fixed orthogonal matrix applied to the outputs. It changes no distance.

    Shape:
        Input and output (..., in_features).

    Examples:
        >>> layer = torchml.nn.Mahalanobis.from_metric([[4.0, 0.0], [0.0, 9.0]])
        >>> layer(torch.ones(2)).tolist()
        [2.0, 3.0]
    """

    weight: nn.Parameter
    rotation: Tensor | None

    def __init__(
        self,
        in_features: int,
        *,
        unit_det: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(in_features, in_features)
        self.unit_det = unit_det
        require_matrix_memory(1, in_features, "Mahalanobis", "LowRankMahalanobis", device)
        weight = torch.empty(in_features, in_features, device=device, dtype=dtype)
        self._register_manifold_parameter("weight", weight, UnitDetSPD() if unit_det else SPD())
        self.register_buffer("rotation", None)
        self._cache: TensorCache | None = None
        self.reset_parameters()

    @classmethod
    def from_metric(cls, metric: ArrayLike, *, unit_det: bool = False, dtype: DType = None) -> Self:
        """Create a layer from a copy of the SPD matrix M, on its device.

        Args:
            metric: M, of shape (in_features, in_features).
            unit_det: Rescale M to determinant 1, and keep it there.
            dtype: By default, that of `metric`, and at least float32.
        """
        matrix = promote_to_float32(torch.as_tensor(metric, dtype=dtype).detach())
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"metric must be a square matrix, not of shape {tuple(matrix.shape)}")
        require_on_manifold(SPD(), matrix, "metric")
        layer = cls(len(matrix), unit_det=unit_det, device=matrix.device, dtype=matrix.dtype)
        with torch.no_grad():
            layer.weight.copy_(layer._manifolds["weight"].projx(matrix))
        return layer

    @classmethod
    @torch.no_grad()
    def from_components(cls, components: Tensor) -> Self:
        """Create a layer whose outputs are Lx, for any invertible square L = `components`."""
        layer = cls.from_metric(compute_gram(components))
        layer.rotation = precise_matmul(components, invert_triangular(layer.components()))
        return layer

    def reset_parameters(self) -> None:
        nn.init.eye_(self.weight)
        if self.rotation is not None:
            nn.init.eye_(self.rotation)

    def metric(self) -> Tensor:
        return symmetrize(self.weight)

    def components(self) -> Tensor:
        factor = cholesky(self.weight)
        return factor if self.rotation is None else precise_matmul(self.rotation, factor)

    def forward(self, x: Tensor) -> Tensor:
        is_differentiated = torch.is_grad_enabled() and self.weight.requires_grad
        if not is_differentiated and (cached := self._get_cached_factors()):
            return self._cast_output(matmul(self._prepare_input(x, cached[1].dtype), cached[1]), x)
        output = super().forward(x)
        if self.rotation is None:
            return output
        return matmul(output.to(self.rotation.dtype), self.rotation.mT).to(output.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, unit_det={self.unit_det}"

    def _get_forward_components(self) -> Tensor:
        cached = self._get_cached_factors()
        return cholesky(self.weight, cached_factor=cached[0] if cached else None)

    def _get_cached_factors(self) -> tuple[Tensor, Tensor] | None:
        """In evaluation mode, return the Cholesky factor and `components().mT`, from a cache."""
        weight = self._parameters["weight"]
        # `functional_call` may have attached a tangent to a weight that is not a `Parameter`.
        if self.training or torch.compiler.is_compiling() or not isinstance(weight, nn.Parameter):
            return None
        if weight.is_meta or is_capturing(weight):
            return None
        rotation = self._buffers["rotation"]
        sources: list[Tensor] = [weight] if rotation is None else [weight, rotation]
        if self._cache is None or not self._cache.is_current(sources):
            with torch.inference_mode(False), torch.no_grad(), disable_autocast(weight):
                factor = cholesky(weight)
                components = factor if rotation is None else precise_matmul(rotation, factor)
                self._cache = TensorCache((factor, components.mT), sources)
        return self._cache.value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Load a state dict with a rotation into a layer without one, and vice versa."""
        key, identity = f"{prefix}rotation", torch.eye(self.in_features).to(self.weight.data)
        if key in state_dict and self.rotation is None:
            self.rotation = identity
        elif self.rotation is not None and f"{prefix}weight" in state_dict:
            state_dict.setdefault(key, identity)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"].setdefault("rotation", None)  # Save format 1 had none.
        super().__setstate__(state | {"_cache": None})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}
