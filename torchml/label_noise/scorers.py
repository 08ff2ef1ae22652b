"""The class scorers: the pooled model, per-class scatters, and nearest-neighbor votes.

A scorer maps a sample and a candidate class to an unnormalized log-density. A class's mass is the
sum of its sample weights.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchml.label_noise import densities
from torchml.label_noise.densities import LeaveOneOutUpdate, ScorerSpace, compute_sq_distances
from torchml.linalg import precise_matmul
from torchml.search.neighbors import find_nearest_neighbors
from torchml.stats import WeightedClasses

# The number of nearest class means that are candidate classes of a training sample. It is lower
# than for a query, since training samples are scored in every EM iteration.
_N_NEAREST_MEANS = 5
# Up to this many classes, every class is a candidate for every training sample.
MAX_EXHAUSTIVE_CLASSES = 10
# A density gets full weight up to this many dimensions, and is overconfident in more.
_FULL_WEIGHT_DIM = 4
# Votes get half weight at this class size. In smaller classes, most neighbors have other labels.
_HALF_WEIGHT_CLASS_SIZE = 80


class Neighborhood(NamedTuple):
    """Nearest neighbors, as tensors of shape (n, n_neighbors).

    Attributes:
        indices: Indices into the training samples.
        confidence: The confidence in each neighbor's label.
    """

    indices: Tensor
    confidence: Tensor

    def update_confidence(self, confidence: Tensor, support: Tensor) -> Self:
        """Give each neighbor the confidence that it would have without the sample's own vote.

        As in belief propagation, this keeps two adjacent wrong labels from confirming each other.

        Args:
            confidence: The training labels' confidence, of shape (n,).
            support: Each neighbor's contribution to its log-odds, of shape (n, n_neighbors).
        """
        n_samples = len(self.indices)
        sources = torch.arange(n_samples, device=support.device).unsqueeze(1)
        targets, order = self.indices.sort()
        edges = (sources * n_samples + targets).flatten()
        reversed_edges = self.indices * n_samples + sources
        positions = torch.searchsorted(edges, reversed_edges).clamp_max_(len(edges) - 1)
        is_mutual = edges.take(positions) == reversed_edges
        feedback = support.gather(1, order).take(positions).mul_(is_mutual)
        log_odds = confidence.logit(1e-12)[self.indices].sub_(feedback)
        return self._replace(confidence=log_odds.sigmoid_())


class ClassScores(NamedTuple):
    """The scores of each sample's candidate classes.

    Attributes:
        candidates: Class indices of shape (n, n_candidates). A training sample's label is first.
        log_priors: Their log-frequencies, or -inf for a repeated candidate.
        log_densities: Shape (n, n_candidates, n_scorers).
    """

    candidates: Tensor
    log_priors: Tensor
    log_densities: Tensor

    def compute_logits(self, weights: Tensor) -> Tensor:
        """Combine the scorers by `weights` of shape (n_scorers,) into shape (n, n_candidates)."""
        return self.log_densities @ weights + self.log_priors

    def compute_probabilities(self, weights: Tensor) -> Tensor:
        """Return the softmax of `compute_logits` over the candidates."""
        return self.compute_logits(weights).softmax(1)


class ScorerEnsemble(NamedTuple):
    """All scorers, fitted to weighted samples.

    Attributes:
        labels: The training samples' classes and weights.
        space: The regularization and subspace.
        gallery: The whitened training samples, of shape (n, dim).
        pooled: The metric and the class means.
        class_scatters: The per-class densities.
        config: The hyperparameters.
    """

    labels: WeightedClasses
    space: ScorerSpace
    gallery: Tensor
    pooled: densities.PooledModel
    class_scatters: densities.ClassScatterModel
    config: densities.ScorerConfig

    @classmethod
    def fit(cls, features: Tensor, labels: WeightedClasses, space: ScorerSpace) -> Self:
        """Fit every scorer to `features` of shape (n, dim)."""
        pooled = densities.PooledModel.fit(features, labels, space)
        projected = precise_matmul(features, space.subspace).double()
        config = densities.ScorerConfig()
        class_scatters = densities.ClassScatterModel.fit(projected, labels, config)
        gallery = precise_matmul(features, pooled.whitening)
        return cls(labels, space, gallery, pooled, class_scatters, config)

    def get_prior_weights(self) -> Tensor:
        """Return the scorers' weights before they are fitted, of shape (n_scorers,)."""
        dims = self.pooled.effective_dim, self.class_scatters.means.shape[1]
        pooled, scatters = (min(1, _FULL_WEIGHT_DIM / dim) for dim in dims)
        class_size = len(self.gallery) / len(self.pooled.means)
        votes = class_size / (class_size + _HALF_WEIGHT_CLASS_SIZE)
        # The strongly regularized scatters and the slowly decaying votes have the least variance.
        weights = [0.3 * pooled, 0.2 * scatters, scatters, votes, votes / 4]
        return self.labels.weights.new_tensor(weights)

    def score_queries(self, features: Tensor, sq_residuals: Tensor) -> ClassScores:
        """Score `features` of shape (n, dim), at squared distances `sq_residuals` from the span."""
        whitened = precise_matmul(features, self.pooled.whitening)
        n_neighbors = min(self.config.n_neighbors, len(self.gallery))
        indices = find_nearest_neighbors(whitened, self.gallery, n_neighbors)
        neighbors = Neighborhood(indices, self.labels.weights[indices])
        return self._compute_scores(features, whitened, neighbors, None, sq_residuals[:, None])[0]

    def score_leave_one_out(
        self, features: Tensor, neighbors: Neighborhood | None, n_shards: int
    ) -> tuple[ClassScores, Neighborhood, Tensor]:
        """Score each training sample as if the scorers had been fitted without it.

        Args:
            features: The training samples, of shape (n, dim).
            neighbors: The neighbors from an earlier round, or None to search for them.
            n_shards: That search stays within one of this many random shards, which is faster.

        Returns:
            The scores, the neighbors, and each neighbor's contribution to the vote scores of the
            sample's label, of shape (n, n_neighbors, n_exponents).
        """
        gallery, labels, update = self.gallery, self.labels, self.compute_leave_one_out_update()
        if neighbors is None:
            k, vectors = min(self.config.n_neighbors, len(gallery) - 1), update.get_search_vectors()
            indices = labels.class_indices.new_empty(len(gallery), k)
            order = torch.randperm(len(gallery), generator=torch.Generator().manual_seed(0))
            for shard in order.to(gallery.device).tensor_split(n_shards):
                updates = None if vectors is None else vectors[shard]
                indices[shard] = shard[find_nearest_neighbors(gallery[shard], None, k, updates)]
            neighbors = Neighborhood(indices, labels.weights[indices])
        scores, support = self._compute_scores(features, self.gallery, neighbors, update)
        return scores, neighbors, support

    def compute_leave_one_out_update(self) -> LeaveOneOutUpdate:
        """Remove each training sample from the pooled metric, by the Sherman-Morrison formula."""
        class_indices, weights, masses = self.labels
        mass_ratios = masses[class_indices] / self.labels.compute_remaining_masses()
        residuals = self.gallery - self.pooled.means[class_indices]
        residuals *= mass_ratios.to(residuals.dtype)[:, None]
        downdates = self.space.scatter_weight * weights / mass_ratios / self.labels.dof
        det_ratios = 1 - downdates * residuals.norm(dim=1) ** 2
        return LeaveOneOutUpdate(residuals, downdates / det_ratios.clamp_min(1e-5))

    def _compute_scores(
        self,
        features: Tensor,
        whitened: Tensor,
        neighbors: Neighborhood,
        update: LeaveOneOutUpdate | None,
        sq_residuals: Tensor | float = 0,
    ) -> tuple[ClassScores, Tensor]:
        labels, config = self.labels, self.config
        neighbor_classes = labels.class_indices[neighbors.indices]
        sq_dists = compute_sq_distances(whitened, self.gallery, neighbors.indices, update)
        sq_dists.add_(sq_residuals)
        relative_sq_dists = sq_dists / sq_dists.mean(1, keepdim=True).clamp_min(1e-300)
        log_dists = relative_sq_dists.add_(config.vote_offset).log_()
        votes = torch.stack([(log_dists * -power).exp_() for power in config.vote_exponents], 2)
        smoothing = votes.amin(1, keepdim=True) * config.vote_smoothing
        votes *= neighbors.confidence.unsqueeze(2)
        candidate_blocks = self._select_candidates(
            whitened, neighbor_classes, votes[:, :, 0], update
        )
        candidates = torch.cat(
            [labels.class_indices[:, None], *candidate_blocks] if update else candidate_blocks, 1
        )
        sq_dists = compute_sq_distances(whitened, self.pooled.means, candidates, update)
        sq_dists, masses = sq_dists.add_(sq_residuals), labels.masses[candidates]
        if update:
            sq_norms = torch.linalg.vector_norm(update.residuals, dim=1).double().square()
            sq_dists[:, 0] = sq_norms + update.coefficients * sq_norms.square()
            masses[:, 0] = labels.compute_remaining_masses()
        vote_mask = candidates.unsqueeze(2) == neighbor_classes.unsqueeze(1)
        blocks = zip(vote_mask.split(4096), votes.split(4096), strict=True)
        totals = torch.cat([mask.to(block) @ block for mask, block in blocks]).add_(smoothing)
        support = votes.mul_(vote_mask[:, 0, :, None]).div_(-totals[:, :1]).log1p_().neg_()
        projected = precise_matmul(features, self.space.subspace).double()
        pooled = self.pooled.compute_log_densities(sq_dists, masses, config.student_dof)
        excluded = labels if update else None
        scatter = self.class_scatters.compute_log_densities(projected, candidates, excluded, config)
        log_densities = [pooled.unsqueeze(2), scatter, totals.log()]
        is_repeated = (candidates.unsqueeze(2) == candidates.unsqueeze(1)).tril(-1).any(2)
        log_priors = (masses + 1).log().masked_fill_(is_repeated, -torch.inf)
        return ClassScores(candidates, log_priors, torch.cat(log_densities, 2)), support

    def _select_candidates(
        self, x: Tensor, neighbor_classes: Tensor, votes: Tensor, update: LeaveOneOutUpdate | None
    ) -> list[Tensor]:
        """Select candidate classes by nearest mean, by most votes and, with `update`, at random."""
        means, config = self.pooled.means, self.config
        if len(means) <= (MAX_EXHAUSTIVE_CLASSES if update else config.n_nearest_means):
            return [torch.arange(len(means), device=x.device).expand(len(x), -1)]
        sorted_classes, order = neighbor_classes.sort()
        segments = (sorted_classes.diff(prepend=sorted_classes[:, :1]) != 0).cumsum(1)
        totals = torch.zeros_like(votes).scatter_add_(1, segments, votes.gather(1, order))
        top_segments = totals.topk(config.n_most_voted).indices.minimum(segments[:, -1:])
        most_voted = sorted_classes.gather(1, torch.searchsorted(segments, top_segments))
        if update is None:
            return [find_nearest_neighbors(x, means, config.n_nearest_means), most_voted]
        closest = find_nearest_neighbors(x, means, _N_NEAREST_MEANS, update.get_search_vectors())
        generator = torch.Generator().manual_seed(0)
        random_classes = torch.randint(len(means), (len(x), 1), generator=generator)
        return [closest, most_voted, random_classes.to(most_voted)]
