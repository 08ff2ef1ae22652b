"""Geometric mean metric learning (GMML; Zadeh et al., ICML 2016).

S and D, of shape (p, p), are the means of δδᵀ over the differences δ of the similar pairs and of
the dissimilar pairs.
"""

from torch import Tensor

from torchml.linalg import expm, logm, sqrtm


def gmml_objective(metric: Tensor, similar: Tensor, dissimilar: Tensor) -> Tensor:
    """Compute the GMML objective tr(MS) + tr(M⁻¹D) (Zadeh et al., ICML 2016).

    Args:
        metric: M, an SPD matrix of shape (p, p).
        similar: S, the scatter matrix of the similar pairs' differences, of shape (p, p).
        dissimilar: D, the scatter matrix of the dissimilar pairs' differences, of shape (p, p).

    Returns:
        A scalar.
    """
    return (metric @ similar).trace() + (metric.inverse() @ dissimilar).trace()


def gmml_metric(similar: Tensor, dissimilar: Tensor, t: float) -> Tensor:
    """Compute M = S⁻¹ #ₜ D = S^(−1/2)·(S^(1/2)·D·S^(1/2))ᵗ·S^(−1/2) (Zadeh et al., ICML 2016).

    Args:
        similar: S, as in `gmml_objective`.
        dissimilar: D, as in `gmml_objective`.
        t: The position on the geodesic from S⁻¹ (0) to D (1). 0.5 minimizes `gmml_objective`.

    Returns:
        M, of shape (p, p).

    Examples:
        >>> import torch
        >>> gmml_metric(torch.eye(2), torch.tensor([4.0, 9.0]).diag(), t=0.5).diagonal().round()
        tensor([2., 3.])
    """
    root = sqrtm(similar)
    return root.inverse() @ expm(t * logm(root @ dissimilar @ root)) @ root.inverse()
