"""Score a query's classes by kernel ridge regression on its nearest neighbors.

With K the Gaussian kernel between the neighbors, and κ that between them and the query, the
neighbors vote with the weights (K + λI)⁻¹κ. Near-duplicates thus share one vote, and a query far
from all samples gets few votes. Among classes with similar votes, the nearer mean is chosen.
Nothing is fitted to the whole gallery, so adding, removing or excluding samples needs no refit.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from torchml.devices.blocks import scale_block_numel
from torchml.linalg import disable_autocast, precise_matmul
from torchml.search.exclusions import NO_EXCLUSIONS, Exclusions
from torchml.search.incremental import GrowableArray, IncrementalSearch
from torchml.search.neighbors import ExactSearch

# More neighbors are slightly more accurate, and the cost grows with their cube.
_NEIGHBOR_COUNT = 64
# The squared bandwidth, as a fraction of the median squared distance to the last neighbor, and λ.
# Lower values follow single samples, and higher ones the class means.
_BANDWIDTH_FRACTION, _RIDGE = 0.6, 0.07
# The votes that a class loses if its mean is as far away as a random pair of samples. A higher
# penalty helps small unimodal classes, and harms multimodal ones.
_MEAN_PENALTY = 0.5
# A close runner-up class indicates an unknown class. So does a large distance to the nearest
# neighbor, which the votes miss in few dimensions. Higher penalties outweigh the votes.
_RUNNER_UP_PENALTY, _DISTANCE_PENALTY = 0.3, 0.08
# The median distances are estimated from about this many samples.
_SUBSAMPLE_SIZE = 512
# The kernel is treated as zero beyond this squared distance, in bandwidths.
_MAX_SQUARED_DISTANCE = 20
# The approximate element count of the largest temporary tensor for one block of queries.
_BLOCK_NUMEL = 2**19
# The confidence's Gaussian prior on the bias and on the weights of the two highest votes. A higher
# precision stabilizes small galleries.
_PRIOR_MEAN, _PRIOR_PRECISION = np.array([-0.8, 13.0, -10.5]), np.array([0.5, 0.05, 0.05])
# The fixed iteration count of `fit_confidence_weights`.
_NEWTON_STEPS = 30


class ClassVotes:
    """A classifier over the embeddings of `search`.

    Args:
        search: A prepared search over n_samples embeddings.
        classes: Their class indices, of shape (n_samples,).

    Attributes:
        classes: The class index of each embedding of `search`.
        means: The class means, of shape (n_classes, embedding_dim).
        bandwidth: The length scale of the kernel, exp(−‖x − y‖² / bandwidth²).
        neighbor_distance: The median distance from a sample to the nearest different one.
    """

    def __init__(self, search: ExactSearch, classes: Tensor) -> None:
        self.search, self.classes, self._sizes = search, classes, classes.bincount()
        self._embeddings = GrowableArray(search.embeddings)
        self._is_removed = np.zeros(len(classes), bool)
        self._k = min(_NEIGHBOR_COUNT, len(classes))
        subsample = search.embeddings[:: len(classes) // _SUBSAMPLE_SIZE + 1]
        distances = search.compute_distances(subsample, search.find_neighbors(subsample, self._k))
        # A sample finds itself first, and then its duplicates.
        distances = distances.cpu()[distances.any(1).cpu()]
        radius, self.neighbor_distance = (
            float(values.median()) if len(values) else search.scale
            for values in (distances.amax(1), distances.where(distances > 0, torch.inf).amin(1))
        )
        self.bandwidth = _BANDWIDTH_FRACTION**0.5 * radius
        self.means = GrowableArray(compute_class_means(search.embeddings, classes))
        variance = float((subsample / self.bandwidth).var(0, correction=0).sum())
        self._mean_squared_distance = 2 * variance or 1.0

    def update(self, new_embeddings: Tensor, classes: Tensor, is_removed: np.ndarray) -> None:
        """Append `new_embeddings`, and set the `classes` and the removal mask of all samples."""
        # +1 for an added sample, −1 for a removed one, and 0 otherwise.
        changes = np.r_[self._is_removed, np.ones(len(new_embeddings), int)] - is_removed
        self.classes, self._is_removed = classes, is_removed
        self._embeddings.append(new_embeddings)
        self.search = IncrementalSearch(self.search, self._embeddings.values, is_removed)
        new_class_count = int(classes.max()) + 1 - len(self._sizes)
        self.means.append(self.search.embeddings[:1].expand(new_class_count, -1))
        indices, signs = changes.nonzero()[0], torch.from_numpy(changes[changes != 0]).to(classes)
        classes, means = classes[indices], self.means.values
        self._sizes = pad(self._sizes, (0, new_class_count)).index_add_(0, classes, signs)
        steps = (self.search.embeddings[indices] - means[classes]) * signs[:, None]
        means.index_add_(0, classes, steps / self._sizes[classes, None].clamp_min(1))

    def predict(
        self, queries: Tensor, excluded: Exclusions = NO_EXCLUSIONS, classes: Tensor | None = None
    ) -> tuple[np.ndarray, ...]:
        """Classify `queries` of shape (n_queries, embedding_dim).

        Args:
            queries: The embeddings to classify.
            excluded: The samples that each query ignores. Not supported after `update`.
            classes: If the queries are gallery samples, their classes, whose means are then
                computed without them.

        Returns:
            The best class indices; open-set scores, which are at most 1 and higher for known
            classes; and the votes of the best class and of the runner-up, of shape (n_queries, 2).
        """
        neighbors = self.search.find_neighbors(queries, self._k, excluded=excluded)
        classes = torch.full_like(neighbors[:, 0], -1) if classes is None else classes
        numel_per_query = self._k * max(self._k, queries.shape[1])
        block_size = scale_block_numel(_BLOCK_NUMEL, queries) // numel_per_query + 1
        inputs = queries, neighbors, ~excluded.is_excluded(neighbors), classes
        with disable_autocast(queries):
            blocks = map(self._predict_block, *(tensor.split(block_size) for tensor in inputs))
            return tuple(torch.cat(field).numpy() for field in zip(*blocks, strict=True))

    def _predict_block(
        self, queries: Tensor, neighbors: Tensor, is_valid: Tensor, query_classes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        # With the nearest neighbor as the origin, the expanded squares do not cancel.
        embeddings, classes = embedding(neighbors, self.search.embeddings), self.classes[neighbors]
        origin = embeddings[:, :1].clone()
        offsets = (queries[:, None] - origin) / self.bandwidth
        embeddings.sub_(origin).div_(self.bandwidth)
        weights, is_valid = _solve_weights(offsets, embeddings, is_valid.cpu())
        nearest = offsets.square().sum(2).cpu()
        weights *= _apply_gaussian(nearest)

        offsets = embedding(classes, self.means.values).sub_(queries[:, None]).div_(self.bandwidth)
        # Without the query, the mean of its class of n samples is n / (n − 1) times as far.
        factors = 1 + (classes == query_classes[:, None]) / (self._sizes[classes] - 1).clamp_min(1)
        penalties = (factors * offsets.norm(dim=2)).square().cpu() / self._mean_squared_distance
        classes = classes.cpu()
        votes = ((classes[:, :, None] == classes[:, None]) * weights[:, None]).sum(2)
        class_scores = (votes - _MEAN_PENALTY * penalties).masked_fill_(~is_valid, -torch.inf)
        best_columns = class_scores.argmax(1, keepdim=True)
        best_classes = classes.gather(1, best_columns)
        runner_up_votes = votes.masked_fill(classes == best_classes, 0).amax(1, keepdim=True)
        votes = torch.cat([votes.gather(1, best_columns), runner_up_votes], 1).clamp_min(0).double()
        nearest = nearest[:, 0].clamp_max(1e30).double()
        squared_ratios = nearest / (self.neighbor_distance / self.bandwidth) ** 2
        scores = votes[:, 0].clamp_max(1) - _RUNNER_UP_PENALTY * votes[:, 1]
        return best_classes[:, 0], scores - _DISTANCE_PENALTY * squared_ratios.log1p(), votes


def compute_class_means(embeddings: Tensor, classes: Tensor) -> Tensor:
    """Return the means, of shape (n_classes, embedding_dim). No class may be empty."""
    sums = embeddings.new_zeros(len(sizes := classes.bincount()), embeddings.shape[1])
    return sums.index_add_(0, classes, embeddings).div_(sizes[:, None])


def compute_confidence(votes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Map `votes` of shape (n, 2) to probabilities by logistic regression with three `weights`."""
    return (1 + np.tanh((weights[0] + votes @ weights[1:]) / 2)) / 2


def fit_confidence_weights(votes: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Fit `weights` to `votes` of shape (n, 2) by Newton's method. With n = 0, return the prior."""
    inputs, weights = np.c_[np.ones(len(votes)), votes], np.zeros(3)
    for _ in range(_NEWTON_STEPS):
        confidence = compute_confidence(votes, weights)
        gradient = inputs.T @ (confidence - is_correct) + _PRIOR_PRECISION * (weights - _PRIOR_MEAN)
        hessian = (inputs.T * confidence * (1 - confidence)) @ inputs + np.diag(_PRIOR_PRECISION)
        weights -= np.linalg.solve(hessian, gradient)
    return weights


def _solve_weights(queries: Tensor, neighbors: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return on the CPU the weights, divided by the nearest neighbor's κ, and their validity."""
    gram = precise_matmul(neighbors, neighbors.mT).cpu()
    squared_norms = gram.diagonal(dim1=1, dim2=2)
    # Each neighbor's squared distance from the query, minus that of the nearest.
    excesses = squared_norms - 2 * precise_matmul(queries, neighbors.mT).squeeze(1).cpu()
    is_valid = is_valid & (excesses < _MAX_SQUARED_DISTANCE)
    kernel = _apply_gaussian(squared_norms[:, :, None] + squared_norms[:, None] - 2 * gram)
    kernel *= is_valid[:, :, None] & is_valid[:, None]
    kernel.diagonal(dim1=1, dim2=2).add_(_RIDGE)
    targets = (_apply_gaussian(excesses) * is_valid).unsqueeze(2)
    weights = torch.cholesky_solve(targets, torch.linalg.cholesky_ex(kernel).L).squeeze(2)
    return weights.nan_to_num_(0, 0, 0), is_valid


def _apply_gaussian(squared_distances: Tensor) -> Tensor:
    """Return exp(−x), with x clamped against rounding below 0 and against slow denormals."""
    return squared_distances.clamp(0, _MAX_SQUARED_DISTANCE).neg_().exp_()
