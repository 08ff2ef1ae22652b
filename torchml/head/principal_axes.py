"""Approximate principal axes, by randomized linear algebra with a fixed seed."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchml.linalg import precise_matmul
from torchml.stats import decompose_scatter

# More subspace iterations give more accurate eigenvectors, and each costs a QR factorization.
_SUBSPACE_ITERATIONS = 2
# More samples estimate the principal subspace more accurately, and take longer.
_MAX_SUBSPACE_SAMPLES = 6000


def create_generator(seed: int = 0) -> torch.Generator:
    """Return a seeded CPU generator, so that a fit neither reads nor changes the global state."""
    return torch.Generator().manual_seed(seed)


def decompose_gram_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Diagonalize XᵀX for X = `matrix` of shape (m, n), through XXᵀ if that is smaller.

    Returns:
        Eigenvectors of shape (min(m, n), n), and their eigenvalues in descending order.
    """
    is_wide = len(matrix) < matrix.shape[1]
    gram = precise_matmul(matrix, matrix.mT) if is_wide else precise_matmul(matrix.mT, matrix)
    vectors, eigenvalues = (tensor.to(matrix) for tensor in decompose_scatter(gram))
    return normalize(precise_matmul(vectors, matrix)) if is_wide else vectors, eigenvalues


def compute_principal_basis(features: Tensor, max_rank: int) -> Tensor:
    """Compute an orthonormal basis for most of the variance of `features` (n_samples, n_features).

    Returns:
        Shape (min(n_samples, max_rank), n_features). With at most `max_rank` samples, it spans
        them exactly.
    """
    if len(features) > max_rank:
        subsample = features[:: len(features) // _MAX_SUBSPACE_SAMPLES + 1]
        mixing = torch.randn(max_rank, len(subsample), generator=create_generator())
        sketch = precise_matmul(mixing.to(features), subsample)
        mixing = torch.linalg.qr(precise_matmul(subsample, sketch.mT)).Q.mT
        features = precise_matmul(mixing, subsample)
    return torch.linalg.qr(features.mT).Q.mT.contiguous()


def compute_top_eigenvectors(covariance: Tensor, count: int) -> Tensor:
    """Approximate the top `count` eigenvectors of `covariance` (n, n) by subspace iteration.

    Returns:
        Shape (min(count, n), n), by descending eigenvalue.
    """
    if len(covariance) <= count:
        return decompose_scatter(covariance)[0].to(covariance)
    basis = torch.randn(len(covariance), count, generator=create_generator()).to(covariance)
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = torch.linalg.qr(precise_matmul(covariance, precise_matmul(covariance, basis))).Q
    rotation = decompose_scatter(precise_matmul(basis.mT, precise_matmul(covariance, basis)))[0]
    return precise_matmul(rotation.to(basis), basis.mT)
