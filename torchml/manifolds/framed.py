"""The base class of torchml's manifolds, which extends geoopt's interface."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from geoopt import Manifold
from torch import Tensor

# Maps a gradient in frame coordinates to a step of the same shape, as Adam's update does.
StepRule = Callable[[Tensor], Tensor]


class FramedManifold(Manifold):
    """A manifold with an orthonormal moving frame: a basis of the tangent space at each point.

    In frame coordinates, a gradient is scale-invariant and momentum needs no parallel transport,
    so an optimizer can update them as it updates the entries of a Euclidean parameter.
    """

    @abstractmethod
    def frame_step(self, x: Tensor, grad: Tensor, rule: StepRule) -> Tensor:
        """Take one optimizer step in frame coordinates.

        Args:
            x: The current points.
            grad: The Euclidean gradient, with the shape of `x`.
            rule: Maps the gradient in frame coordinates to the step.

        Returns:
            The new points, with the shape of `x`.
        """

    @abstractmethod
    def trace(self, x: Tensor) -> Tensor:
        """Return the trace of each matrix in `x`, in a shape that broadcasts against `x`."""

    @abstractmethod
    def fault(self, x: Tensor) -> str | None:
        """Return the reason why `x` is not positive definite, for an error message, or None."""

    def admit(self, x: Tensor) -> Tensor:
        """Map a positive definite `x` from a state dict onto the manifold, unchanged if valid."""
        return x


def clamp_scale(diagonal: Tensor) -> Tensor:
    """Clamp `diagonal` to the range in which x² and 1/x² are finite in its dtype."""
    # An exponent below 0.5 leaves headroom for sums of squares.
    limit = torch.finfo(diagonal.dtype).max ** 0.45
    return diagonal.clamp(1 / limit, limit)
