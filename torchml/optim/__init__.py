"""One optimizer for a backbone and its manifold parameters."""

from torchml.optim.adamw import RiemannianAdamW

__all__ = ["RiemannianAdamW"]
