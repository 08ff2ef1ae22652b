"""Information-theoretic metric learning (ITML; Davis et al., ICML 2007)."""

from torch import Tensor


def itml_objective(
    metric: Tensor, prior: Tensor, ratios: Tensor, least: Tensor, most: Tensor, *, gamma: float
) -> Tensor:
    """Compute tr(M·M₀⁻¹) − log det(M·M₀⁻¹) − p + γ·`itml_slack` (Davis et al., ICML 2007).

    Args:
        metric: M, an SPD matrix of shape (p, p).
        prior: M₀, an SPD matrix of shape (p, p).
        ratios, least, most: As in `itml_slack`, with the distances measured under M.
        gamma: γ, the weight of the constraint violations.

    Returns:
        A scalar.
    """
    relative_metric = metric @ prior.inverse()
    slack, _ = itml_slack(ratios, least, most)
    return relative_metric.trace() - relative_metric.logdet() - len(metric) + gamma * slack


def itml_slack(ratios: Tensor, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """Compute Σ (r − log r − 1) over the violated constraints (Davis et al., ICML 2007).

    This is the cost of ITML's slack variables at their optimal values.

    Args:
        ratios: r, each pair's squared distance divided by its bound, of shape (n_pairs,).
        least, most: The min and max of the range of r that violates each constraint, of shape
            (n_pairs,). The range is [1, ∞) for a similar pair and (0, 1] for a dissimilar pair.

    Returns:
        The scalar cost, and its gradient with respect to `ratios`, of shape (n_pairs,).
    """
    clamped = ratios.clamp(least, most)
    return (clamped - clamped.log() - 1).sum(), 1 - clamped.reciprocal()
