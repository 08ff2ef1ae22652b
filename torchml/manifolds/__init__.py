"""geoopt manifolds of positive definite matrices, under the affine-invariant metric."""

from geoopt import ManifoldParameter

from torchml.manifolds.diagonal import PositiveDiagonal
from torchml.manifolds.framed import FramedManifold
from torchml.manifolds.spd import SPD
from torchml.manifolds.unit_det import UnitDetSPD

__all__ = ["SPD", "FramedManifold", "ManifoldParameter", "PositiveDiagonal", "UnitDetSPD"]
