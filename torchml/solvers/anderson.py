"""Anderson acceleration of a fixed-point iteration (Walker and Ni, 2011)."""

import torch
from torch import Tensor

# A longer history converges faster near the fixed point, but retains inaccurate early iterates.
_HISTORY_SIZE = 5
# Relative to each residual's squared norm. It keeps the weights finite for collinear residuals.
_RIDGE = 1e-10


class AndersonAccelerator:
    """Combines recent outputs f(x) with the weights that minimize the residual f(x) − x."""

    def __init__(self) -> None:
        self._outputs: list[Tensor] = []
        self._residuals: list[Tensor] = []

    def extrapolate(self, output: Tensor, residual: Tensor) -> Tensor:
        """Return the next x, from `output` = f(x) and `residual` = f(x) − x. All are 1-D."""
        self._outputs = [*self._outputs[-_HISTORY_SIZE:], output]
        self._residuals = [*self._residuals[-_HISTORY_SIZE:], residual]
        if len(self._outputs) == 1:
            return output.clone()
        residuals = torch.stack(self._residuals)
        gram = residuals @ residuals.mT
        gram.diagonal().mul_(1 + _RIDGE)
        weights = torch.linalg.solve_ex(gram, torch.ones_like(gram[0])).result
        return (weights / weights.sum()) @ torch.stack(self._outputs)
