"""The optimizer of a training run, and its learning-rate schedule."""

from math import cos, pi
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchml.nn.layers.linear_metric import MetricLayer
from torchml.optim import RiemannianAdamW
from torchml.training.objective import Objective


class WarmupCosineLR(LRScheduler):
    """Raises each rate linearly for `warmup_steps`, then lowers it to 0 along a half cosine."""

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup_steps: int) -> None:
        self.total_steps, self.warmup_steps = total_steps, warmup_steps
        super().__init__(optimizer)

    def close(self) -> None:
        """Restore the initial `lr` of each parameter group, and remove its `initial_lr` key."""
        for group in self.optimizer.param_groups:
            group["lr"] = float(group.pop("initial_lr", group["lr"]))

    def get_lr(self) -> list[Any]:
        # Scaling the current rate keeps a change that a callback has made to it.
        step = self.last_epoch
        ratio = self._get_factor(step) / (self._get_factor(step - 1) if step else 1)
        return [ratio * group["lr"] for group in self.optimizer.param_groups]

    def _get_factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / (self.warmup_steps + 1)
        progress = (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        return cos(pi / 2 * progress) ** 2


def create_optimizer(
    objective: Objective, lr: float, backbone_lr: float | None, weight_decay: float
) -> Optimizer:
    """Return a `RiemannianAdamW`, with a second parameter group if `backbone_lr` is set."""
    if backbone_lr is None:
        return RiemannianAdamW(objective.parameters(), lr=lr, weight_decay=weight_decay)
    if isinstance(module := getattr(model := objective.model, "backbone", None), nn.Module):
        backbone = set(module.parameters())
    else:
        layers = (module for module in model.modules() if isinstance(module, MetricLayer))
        backbone = set(model.parameters()) - {p for layer in layers for p in layer.parameters()}
    others = [p for p in objective.parameters() if p not in backbone]
    if not backbone or not others:
        raise ValueError(
            "backbone_lr needs a model with both a backbone and a metric layer, or with an "
            "attribute named backbone. Otherwise pass an optimizer with parameter groups"
        )
    backbone_group = {"params": [p for p in objective.parameters() if p in backbone]}
    groups: Any = [{"params": others}, backbone_group | {"lr": backbone_lr}]
    return RiemannianAdamW(groups, lr=lr, weight_decay=weight_decay)


def validate_optimizer(optimizer: Optimizer, objective: Objective) -> None:
    """Raise if the user's optimizer would skip the loss, or push a metric off its manifold."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be built on the parameters already, not {optimizer!r}")
    optimized = {p for group in optimizer.param_groups for p in group["params"]}
    if not optimized & set(objective.parameters()):
        raise ValueError("the optimizer holds none of this model's parameters")
    loss_parameters = objective.loss.parameters() if isinstance(objective.loss, nn.Module) else ()
    if any(p.requires_grad and p not in optimized for p in loss_parameters):
        raise ValueError("the loss has parameters too. Give loss.parameters() to the optimizer")
    name, is_euclidean = type(optimizer).__name__, type(optimizer).__module__.startswith("torch.")
    if is_euclidean and any(p.requires_grad and hasattr(p, "manifold") for p in optimized):
        raise ValueError(f"{name} would push a metric off its manifold. Use RiemannianAdamW")


def validate_scheduler(scheduler: Any, optimizer: Optimizer, warmup_epochs: float) -> None:
    """Raise unless `train` can step `scheduler`, or its own if that is None, on `optimizer`."""
    if scheduler is None:
        if any("initial_lr" in group for group in optimizer.param_groups):
            raise ValueError("this optimizer already has a scheduler. Pass that as scheduler=")
    elif getattr(scheduler, "optimizer", None) is not optimizer or warmup_epochs:
        raise ValueError("a scheduler needs the optimizer= that it steps, and no warmup_epochs")
    elif isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau needs a score, so step it in one of the callbacks")
