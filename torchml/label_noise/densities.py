"""Student-t class densities under a pooled and under per-class scatters, with leave-one-out."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchml.linalg import cholesky, invert_triangular, precise_matmul
from torchml.stats import WeightedClasses

# A ridge of this fraction of the diagonal covers the rounding error of a float32 product.
_RELATIVE_RIDGE = 1e-6
# Leave-one-out updates with a smaller mean squared norm do not change the nearest neighbors.
_MIN_SEARCH_UPDATE = 0.02
# The number of elements per block in `compute_sq_distances`, sized to fit in the cache.
_BLOCK_NUMEL = 2**18
# Added to the pooled scatter's diagonal, so that a zero-variance direction cannot dominate.
_RIDGE = 1e-3


class ScorerConfig(NamedTuple):
    """Hyperparameters that are saved with a classifier, so new defaults never change its outputs.

    Attributes:
        student_dof: The degrees of freedom of each Student-t model. Fewer make every score less
            confident, for outliers and for typical samples.
        couplings: The pooled scatter's weight, in samples per dimension, in each class's weakly
            and strongly regularized scatter. The noise model learns a weight for each.
        n_neighbors: The number of voting neighbors. More reduce variance and blur small classes.
        vote_exponents: A vote decays as these powers of the squared distance. The noise model
            learns a weight for each.
        vote_offset: Added to relative squared distances, so that a duplicate's vote is finite.
        vote_smoothing: Every class gets this fraction of the farthest neighbor's vote.
        n_nearest_means: The number of classes with the nearest means that are scored for a query.
        n_most_voted: The same for the classes with the most votes.
    """

    student_dof: float = 30
    couplings: tuple[float, ...] = (0.3, 20.0)
    n_neighbors: int = 24
    vote_exponents: tuple[float, ...] = (1.0, 6.0)
    vote_offset: float = 0.1
    vote_smoothing: float = 0.5
    n_nearest_means: int = 30
    n_most_voted: int = 3


class ScorerSpace(NamedTuple):
    """The scorers' regularization and subspace, for roughly whitened features.

    Attributes:
        scatter_weight: The metric inverts `scatter_weight * covariance + diag(ridge)`.
        ridge: Shape (dim,).
        subspace: The basis of the per-class scatters, of shape (dim, subspace_dim).
    """

    scatter_weight: float
    ridge: Tensor
    subspace: Tensor


class PooledModel(NamedTuple):
    """A whitening of the shrunk pooled covariance, and the whitened class means.

    Attributes:
        whitening: Shape (dim, dim). `features @ whitening` is whitened.
        means: Shape (n_classes, dim).
        effective_dim: The mean squared distance to the class mean, which is dim without shrinkage.
    """

    whitening: Tensor
    means: Tensor
    effective_dim: float

    @classmethod
    def fit(cls, features: Tensor, labels: WeightedClasses, space: ScorerSpace) -> Self:
        """Whiten `features` of shape (n, dim) by the shrunk covariance that `space` describes."""
        scatter = labels.compute_covariance(features)
        ridge = space.ridge + _RELATIVE_RIDGE * scatter.diagonal()
        shrunk = space.scatter_weight * scatter + ridge.diag()
        whitening = invert_triangular(cholesky(shrunk).to(features.dtype))
        trace = float((precise_matmul(scatter.to(features.dtype), whitening) * whitening).sum())
        means = precise_matmul(labels.compute_means(features), whitening)
        return cls(whitening, means, max(trace, 1))

    def compute_log_densities(self, sq_dists: Tensor, masses: Tensor, student_dof: float) -> Tensor:
        """Score squared distances to class means of the given `masses`, up to a constant."""
        # The estimation error of a mean inflates the expected squared distance by this factor.
        sq_dists = sq_dists / (1 + 1 / masses.clamp_min(1))
        return (sq_dists / student_dof).log1p() * (-(student_dof + self.effective_dim) / 2)


class LeaveOneOutUpdate(NamedTuple):
    """The rank-one change of the pooled metric when each training sample is left out.

    Attributes:
        residuals: Each whitened sample minus the mean of the rest of its class, of shape (n, dim).
        coefficients: Shape (n,). The metric gains `coefficient * outer(residual, residual)`.
    """

    residuals: Tensor
    coefficients: Tensor

    def get_search_vectors(self) -> Tensor | None:
        """Return v of shape (n, dim) with the update vvᵀ, or None if it cannot affect a search."""
        vectors = self.residuals * self.coefficients.sqrt().to(self.residuals).unsqueeze(1)
        return vectors if vectors.norm() ** 2 > _MIN_SEARCH_UPDATE * len(vectors) else None


def compute_sq_distances(
    queries: Tensor, gallery: Tensor, indices: Tensor, update: LeaveOneOutUpdate | None
) -> Tensor:
    """Measure from each query to `gallery[indices[query]]`, under the query's metric `update`.

    Returns:
        Float64 squared distances with the shape of `indices`, (n_queries, k).
    """
    sq_dists = queries.new_empty(indices.shape, dtype=torch.float64)
    block_size = max(1, _BLOCK_NUMEL // (indices.shape[1] * queries.shape[1]))
    for start in range(0, len(queries), block_size):
        block = slice(start, start + block_size)
        differences = torch.embedding(gallery, indices[block]).sub_(queries[block, None])
        sq_dists[block] = torch.linalg.vector_norm(differences, dim=2).double().square_()
        if update:
            projections = differences.mul_(update.residuals[block, None]).sum(2).double()
            sq_dists[block].addcmul_(projections.square_(), update.coefficients[block, None])
    return sq_dists


class ClassScatterModel(NamedTuple):
    """Per-class Student-t densities in a subspace of `dim` dimensions.

    Attributes:
        means: Shape (n_classes, dim).
        masses: Each class's total sample weight, of shape (n_classes,).
        whitenings: The inverse Cholesky factor of each regularized scatter, concatenated over the
            couplings, of shape (n_classes, dim, n_couplings * dim).
        log_dets: Those scatters' log-determinants, of shape (n_classes, n_couplings).
    """

    means: Tensor
    masses: Tensor
    whitenings: Tensor
    log_dets: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: WeightedClasses, config: ScorerConfig) -> Self:
        """Fit to float64 `features` of shape (n, dim), whose pooled covariance is at most ~I."""
        means, dim = labels.compute_means(features), features.shape[1]
        class_indices, weights, masses = labels
        residuals = (features - means[class_indices]) * weights.sqrt().unsqueeze(1)
        groups = residuals[class_indices.argsort()].split(class_indices.bincount().tolist())
        scatters = torch.stack([group.mT @ group for group in groups])
        pooled = scatters.sum(0) / labels.dof
        pooled.diagonal().mul_(1 + 1e-9).add_(_RIDGE)
        prior_counts = _get_prior_counts(features, config)
        factors = cholesky(scatters[:, None] + prior_counts[:, None, None] * pooled)
        log_dets = 2 * factors.diagonal(dim1=2, dim2=3).log().sum(2)
        whitenings = invert_triangular(factors).transpose(1, 2).reshape(len(means), dim, -1)
        return cls(means, masses, whitenings, log_dets)

    def compute_log_densities(
        self, x: Tensor, candidates: Tensor, labels: WeightedClasses | None, config: ScorerConfig
    ) -> Tensor:
        """Score each sample under its candidate classes, up to a constant.

        Args:
            x: Shape (n, dim).
            candidates: Class indices of shape (n, n_candidates).
            labels: The training labels if `x` holds the training samples. Each sample is then
                left out of its class, which must be its first candidate.
            config: The configuration that `fit` was given.

        Returns:
            Log-densities of shape (n, n_candidates, n_couplings).
        """
        dim, prior_counts = x.shape[1], _get_prior_counts(x, config)
        sq_dists = x.new_empty(candidates.numel(), len(prior_counts))
        sorted_candidates, order = candidates.flatten().sort()
        classes, counts = sorted_candidates.unique_consecutive(return_counts=True)
        for index, entries in zip(classes.tolist(), order.split(counts.tolist()), strict=True):
            samples = x.index_select(0, entries // candidates.shape[1])
            whitened = samples.sub_(self.means[index]) @ self.whitenings[index]
            sq_dists[entries] = whitened.unflatten(1, (-1, dim)).norm(dim=2)
        sq_dists = sq_dists.square_().view(*candidates.shape, -1)
        masses, log_dets = self.masses[candidates].unsqueeze(2), self.log_dets[candidates]
        if labels:
            # A rank-one downdate removes the sample from its class's scatter and the pooled one.
            remaining_masses = labels.compute_remaining_masses().unsqueeze(1)
            mass_ratios = masses[:, 0] / remaining_masses
            downdates = labels.weights.unsqueeze(1) * mass_ratios * (1 + prior_counts / labels.dof)
            det_ratios = (1 - downdates * sq_dists[:, 0]).clamp_min(1e-3)
            sq_dists[:, 0] *= mass_ratios.square() / det_ratios
            log_dets[:, 0] += det_ratios.log()
            masses[:, 0] = remaining_masses
        masses = masses.clamp_min(1)
        divisors = (masses - 1 + prior_counts) / (1 + 1 / masses)
        log_kernels = (sq_dists * divisors / config.student_dof).log1p()
        return (dim * divisors.log() - log_dets - (config.student_dof + dim) * log_kernels) / 2


def _get_prior_counts(features: Tensor, config: ScorerConfig) -> Tensor:
    return features.new_tensor(config.couplings) * (features.shape[1] + 2)
