"""A snapshot of the best-scoring state in a training run."""

from math import inf
from typing import Any

from torch import Tensor, nn


class BestState:
    """A copy, on the CPU, of a module's buffers and trainable parameters at its highest score."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.score = module, -inf
        self.state: dict[str, Tensor] = {}

    def update(self, score: float) -> None:
        """Take a snapshot if `score` exceeds every earlier one, or if there is no snapshot."""
        if score > self.score or not self.state:
            self.take_snapshot()
            self.score = max(self.score, score)  # Ignores a NaN.

    def take_snapshot(self) -> None:
        """Take a snapshot, regardless of its score."""
        tensors = self._get_mutable_tensors().items()
        self.state = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors}

    def restore(self) -> None:
        """Copy the snapshot into the module."""
        for name, tensor in self._get_mutable_tensors().items():
            tensor.detach().copy_(self.state[name])

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "state": self.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.score, self.state = state_dict["score"], state_dict["state"]

    def _get_mutable_tensors(self) -> dict[str, Tensor]:
        trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        return dict(self.module.named_buffers()) | trainable
