"""The initial components of an LMNN fit, and the coordinates that precondition its objective."""

from typing import NamedTuple, Self

from torch import Tensor

from torchml.stats import ShrinkageAmount, compute_pair_scatter, decompose_scatter

# α="auto" is this times rank/n_samples. A lower value overfits small datasets, and a higher one
# keeps L at L₀ on large ones. Accuracy is similar from half to twice this value.
_PRIOR_STRENGTH = 20
# The minimum variance of the target pairs' differences, relative to the total variance.
RIDGE = 1e-2


class Preconditioning(NamedTuple):
    """L₀ and the penalty α·‖L − L₀‖²/‖L₀‖², in coordinates that whiten the objective.

    Attributes:
        initial: L₀ in those coordinates, of shape (rank, p).
        whitening: The map to those coordinates, of shape (p, p), with orthogonal row vectors.
        squared_norms: Those of the row vectors, of shape (p,). They weight L's columns in ‖L‖².
        penalty_weights: The penalty's weight for each column of L, or None if α is 0.
        scale: The factor from the orthonormal initial directions to L₀.
        alpha: α.
    """

    initial: Tensor
    whitening: Tensor
    squared_norms: Tensor
    penalty_weights: Tensor | None
    scale: float
    alpha: float

    @classmethod
    def from_pairs(
        cls, x: Tensor, pairs: Tensor, directions: Tensor | None, alpha: ShrinkageAmount
    ) -> Self:
        """Diagonalize the pull term, which then whitens together with the isotropic penalty.

        Args:
            x: Whitened samples, of shape (n_samples, p).
            pairs: The (sample, target neighbor) indices, of shape (2, n_pairs).
            directions: The orthonormal directions of L₀, of shape (rank, p), or None for all.
            alpha: α, or "auto".
        """
        eigvecs, variances = decompose_scatter(compute_pair_scatter(pairs, x))
        initial = eigvecs.mT if directions is None else directions @ eigvecs.mT
        embeddings = x if directions is None else x @ directions.mT
        scale = compute_initial_scale(embeddings, initial, variances)
        alpha = _PRIOR_STRENGTH * len(initial) / len(x) if alpha == "auto" else alpha
        penalty_weight = alpha / (scale**2 * len(initial))
        squared_norms = 1 / (variances + penalty_weight + 1e-3 * (float(variances.mean()) or 1))
        norms, weights = squared_norms.sqrt(), penalty_weight * squared_norms if alpha else None
        initial, whitening = scale * initial / norms, eigvecs * norms[:, None]
        return cls(initial, whitening, squared_norms, weights, scale, alpha)


def compute_initial_scale(embeddings: Tensor, initial: Tensor, variances: Tensor) -> float:
    """Return the factor on L₀ that makes the mean squared distance to a target neighbor 1.

    Args:
        embeddings: The samples under L₀, of shape (n_samples, rank).
        initial: L₀, of shape (rank, p).
        variances: The diagonal scatter matrix of the target pairs' differences, of shape (p,).
    """
    # After whitening, variance above 1 is between-class variance, so it is excluded.
    min_distance = RIDGE * float(embeddings.var(0).clamp_max(1).sum())
    return (max(float((initial.square() @ variances).sum()), min_distance) or 1) ** -0.5
