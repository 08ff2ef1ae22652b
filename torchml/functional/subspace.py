"""LMNN with a metric Mₜ per task t. The tasks share a low-rank subspace or a common metric."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchml.linalg import precise_matmul


def subspace_objective(
    components: Tensor,
    roots: Tensor,
    rows: Tensor,
    tasks: Sequence[Tensor],
    *,
    lmnn: Callable[[Tensor], Tensor],
    penalty: float | Tensor,
) -> Tensor:
    """Compute the shared-subspace objective ε(M₁, M₂, …) + λ·meanₜ tr Mₜ, for Mₜ = LᵀWₜL.

    ε is the LMNN objective (Weinberger and Saul, JMLR 2009) over all tasks. The published penalty
    of this model, λ·tr LᵀL, is not used, because it vanishes as L shrinks and the Wₜ grow.

    Args:
        components: L, of shape (rank, p).
        roots: The diagonals of the √Wₜ, of shape (n_tasks, rank).
        rows: The samples, of shape (n, p).
        tasks: For each task, the indices of its labeled samples.
        lmnn: ε, as a function of the tasks' embeddings, concatenated along dimension 0.
        penalty: λ: a number, or one per feature, of shape (p,).

    Returns:
        A scalar.
    """
    traces = roots.square() @ (penalty * components.square()).sum(1)
    return lmnn(embed_in_subspace(components, roots, rows, tasks)) + traces.mean()


def embed_in_subspace(
    components: Tensor, sqrt_weights: Tensor, features: Tensor, tasks: Sequence[Tensor]
) -> Tensor:
    """Compute √Wₜ·L·x for the samples x of each task t. The arguments are `subspace_objective`'s.

    Returns:
        The tasks' embeddings, concatenated to shape (Σₜ nₜ, rank).
    """
    shared = precise_matmul(features, components.mT)
    pairs = zip(tasks, sqrt_weights, strict=True)
    return torch.cat([shared.index_select(0, task) * scale for task, scale in pairs])


def multi_task_objective(
    common: Tensor,
    own: Tensor,
    rows: Tensor,
    tasks: Sequence[Tensor],
    *,
    lmnn: Callable[[Tensor], Tensor],
    penalty: float | Tensor,
) -> Tensor:
    """Compute ε(M₀ + M₁, M₀ + M₂, …) + λ·meanₜ tr Mₜ (Parameswaran and Weinberger, NeurIPS 2010).

    Args:
        common: L₀, with M₀ = L₀ᵀL₀, of shape (rank, p).
        own: The task-specific Lₜ, with Mₜ = LₜᵀLₜ, of shape (n_tasks, task_rank, p).
        rows, tasks, lmnn, penalty: As in `subspace_objective`.

    Returns:
        A scalar.
    """
    traces = (penalty * own.square()).sum((1, 2))
    return lmnn(embed_multi_task(common, own, rows, tasks)) + traces.mean()


def embed_multi_task(
    common: Tensor, task_factors: Tensor, features: Tensor, tasks: Sequence[Tensor]
) -> Tensor:
    """Compute [L₀·x, Lₜ·x] for the samples x of each task t, as in `multi_task_objective`.

    Returns:
        The tasks' embeddings, concatenated to shape (Σₜ nₜ, rank + task_rank).
    """
    shared = precise_matmul(features, common.mT).index_select(0, torch.cat(list(tasks)))
    pairs = zip(tasks, task_factors, strict=True)
    specific = [precise_matmul(features.index_select(0, task), factor.mT) for task, factor in pairs]
    return torch.cat([shared, torch.cat(specific)], 1)
