"""Squared distances over a list of index pairs, without materializing their differences."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

# Up to this size, materializing the differences is faster than sorting the pairs.
_MAX_DENSE_NUMEL = 2**17
# Larger blocks of features take fewer calls and more memory.
_BLOCK_NUMEL = 2**22


class PairGraph:
    """A fixed graph over samples. Its memory is linear in the pairs, for any number of features.

    Args:
        pairs: Sample indices of shape (2, n_pairs). A pair may repeat.
        n_samples: The number of samples.
        dtype: The dtype of the features that will be measured.
    """

    def __init__(self, pairs: Tensor, n_samples: int, dtype: torch.dtype) -> None:
        # Each pair is stored in both directions, sorted by source as in a CSR matrix.
        n_pairs, (self.first, self.second) = pairs.shape[1], pairs
        targets = pairs.flip(0).flatten()
        keys = targets.add(pairs.flatten(), alpha=n_samples)
        boundaries = torch.arange(0, n_samples**2 + 1, n_samples, device=pairs.device)
        if n_samples**2 < 2**31:
            keys, boundaries = keys.int(), boundaries.int()  # int32 sorts in half the time.
        keys, order = keys.sort(stable=True)
        self._offsets = torch.searchsorted(keys, boundaries, out_int32=True)
        self._targets = targets.index_select(0, order).int()
        is_forward = order < n_pairs
        self._pair_indices = order.where(is_forward, order - n_pairs).int()

        # A sparse matrix holds a repeated pair only once.
        forward = is_forward.nonzero()[:, 0]
        keys, inverse = keys.index_select(0, forward).unique_consecutive(return_inverse=True)
        self._value_indices = torch.empty_like(inverse)
        self._value_indices.scatter_(0, order.index_select(0, forward), inverse)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            self._pattern = torch.sparse_csr_tensor(
                torch.searchsorted(keys, boundaries),
                (keys % n_samples).long(),
                torch.zeros_like(keys, dtype=dtype),
                (n_samples, n_samples),
                check_invariants=False,
            )

    def compute_squared_distances(self, z: Tensor) -> Tensor:
        """Return ‖zᵢ − zⱼ‖² of shape (n_pairs,), for centered `z` of shape (n_samples, dim)."""
        sq_norms = torch.linalg.vecdot(z, z)
        products = torch.sparse.sampled_addmm(self._pattern, z, z.mT, beta=0, alpha=-2)
        sq_dists = products.values().index_select(0, self._value_indices)
        sq_dists += sq_norms.index_select(0, self.first)
        return sq_dists.add_(sq_norms.index_select(0, self.second))

    def apply_laplacian(self, weights: Tensor, z: Tensor) -> Tensor:
        """Return Σⱼ wᵢⱼ·(zᵢ − zⱼ) for each sample i, half the gradient of Σ w·‖zᵢ − zⱼ‖².

        Args:
            weights: Shape (n_pairs,).
            z: Shape (n_samples, dim), which is also the result's.
        """
        # The appended column of ones makes the last column of `sums` Σⱼ wᵢⱼ.
        sums = embedding_bag(
            self._targets,
            pad(z, (0, 1), value=1),
            self._offsets,
            mode="sum",
            per_sample_weights=weights.index_select(0, self._pair_indices),
            include_last_offset=True,
        )
        return (z * sums[:, -1:]).sub_(sums[:, :-1])


def compute_pair_scatter(pairs: Tensor, features: Tensor) -> Tensor:
    """Return the mean of δδᵀ over the differences δ of `pairs`, of shape (2, n_pairs)."""
    if pairs.numel() * features.shape[1] <= _MAX_DENSE_NUMEL:
        differences = features[pairs[0]] - features[pairs[1]]
        return differences.mT @ differences / max(len(differences), 1)
    graph = PairGraph(pairs, len(features), features.dtype)
    weights = features.new_full(pairs.shape[1:], 1 / pairs.shape[1])
    blocks = features.split(max(64, _BLOCK_NUMEL // len(features)), 1)
    return torch.cat([graph.apply_laplacian(weights, block).mT @ features for block in blocks])
