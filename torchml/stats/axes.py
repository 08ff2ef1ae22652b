"""The principal axes of a scatter matrix, computed within the span of the samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchml.linalg import precise_matmul

# Under this fraction of the largest variance, an axis is rounding error in float64.
_RANK_RTOL = 1e-13
# With more features than this, and fewer samples, a metric is stored only on the samples' span.
MAX_SQUARE_FEATURES = 4096
# More samples or iterations make the subspace iteration more accurate and slower.
_SUBSPACE_SAMPLES, _SUBSPACE_ITERATIONS = 10_000, 4


@dataclass(frozen=True)
class PrincipalAxes:
    """The eigendecomposition of a scatter matrix, after each feature is divided by its scale.

    Attributes:
        scales: The features' scales, of shape (n_features,).
        vectors: Orthonormal rows of shape (rank, n_features), rank = min(n_samples, n_features).
        variances: The eigenvalues in descending order, of shape (rank,).
    """

    scales: Tensor
    vectors: Tensor
    variances: Tensor

    def get_basis(self, variances: Tensor | None = None) -> Tensor:
        """Return the projection on the axes, or on the first len(variances), whitened by those."""
        basis = self.vectors / self.scales
        return basis if variances is None else basis[: len(variances)] * variances.rsqrt()[:, None]

    def get_nonzero_variances(self) -> Tensor:
        """Return the leading variances that exceed rounding error."""
        return self.variances[: int((self.variances > _RANK_RTOL * self.variances[0]).sum())]

    def complete_components(self, components: Tensor, null_space_scale: float) -> Tensor:
        """Extend `components` of shape (rank, n_features) to a square, unless that is too large.

        The directions orthogonal to the axes are multiplied by `null_space_scale`.
        """
        rank, n_features = self.vectors.shape
        if rank == n_features or n_features > MAX_SQUARE_FEATURES:
            return components
        square = self.vectors.mT @ (components - null_space_scale * self.get_basis())
        square.diagonal().add_(null_space_scale / self.scales)
        return square


def compute_principal_axes(
    features: Tensor, scatter_fn: Callable[[Tensor], Tensor], scalings: Sequence[Tensor]
) -> list[PrincipalAxes]:
    """Decompose `scatter_fn(features / scales)` for each `scales` in `scalings`.

    Args:
        features: Shape (n_samples, n_features).
        scatter_fn: Maps samples in any basis to a matrix that is quadratic in them.
        scalings: Vectors of shape (n_features,).
    """
    if len(features) >= features.shape[1]:
        scatter = scatter_fn(features)
        return [PrincipalAxes(s, *decompose_scatter(scatter / s / s[:, None])) for s in scalings]
    results = []
    for scales in scalings:
        span, coordinates = torch.linalg.qr((features / scales).mT)
        vectors, variances = decompose_scatter(scatter_fn(coordinates.mT.contiguous()))
        results.append(PrincipalAxes(scales, precise_matmul(vectors, span.mT), variances))
    return results


def estimate_principal_subspace(features: Tensor, n_components: int, seed: int) -> Tensor:
    """Approximate the principal subspace of `features` by randomized subspace iteration.

    Returns:
        Orthonormal columns of shape (n_features, min(n_components, n_features)).
    """
    if features.shape[1] <= n_components:
        return torch.eye(features.shape[1]).to(features)
    features = features[:: len(features) // _SUBSPACE_SAMPLES + 1]
    features, generator = features - features.mean(0), torch.Generator().manual_seed(seed)
    projections = torch.randn(len(features), n_components, generator=generator).to(features)
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = torch.linalg.qr(precise_matmul(projections.mT, features).mT).Q
        projections = precise_matmul(features, basis)
    return basis


def compute_feature_stds(features: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return each roughly centered feature's standard deviation, or the largest one if it is 0."""
    if weights is not None:
        weights = weights / weights.sum()
        return replace_zero_scales((weights @ (features - weights @ features).square_()).sqrt())
    mean_squares = torch.linalg.vector_norm(features, dim=0).square() / len(features)
    return replace_zero_scales((mean_squares - features.mean(0).square()).clamp_min(0).sqrt())


def replace_zero_scales(scales: Tensor) -> Tensor:
    """Replace the zeros in `scales` by the largest entry, or by 1 if all are zero."""
    return scales.where(scales > 0, float(scales.max()) or 1.0)


def compute_covariance(features: Tensor) -> Tensor:
    """Return the covariance of roughly centered `features`, without copying them."""
    mean, gram = features.mean(0), precise_matmul(features.mT, features)
    return gram.addr_(mean, mean, beta=1 / len(features), alpha=-1)


def decompose_scatter(scatter: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors as rows, and the eigenvalues in descending order, in float64."""
    # In float32, LAPACK can fail to converge on a low-rank matrix.
    variances, vectors = torch.linalg.eigh(scatter.double())
    return vectors.mT.flip(0), variances.flip(0).clamp_min_(0)
