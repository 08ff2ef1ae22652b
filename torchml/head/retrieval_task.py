"""A batch of queries and candidates, with its contrastive loss and its average precision."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchml.functional.contrastive import contrastive_loss
from torchml.linalg import matmul


class RetrievalTask(NamedTuple):
    """Queries, the candidates that they rank, and which candidates are relevant.

    Attributes:
        queries: Sample indices, of shape (n_queries,).
        candidates: Sample indices, of shape (n_candidates,). It may be `queries` itself.
        positives: Indices into `candidates`, of shape (n_queries, max_positives).
        positive_weights: Their weights, which sum to 1. Padding has weight 0.
        negative_mask: Shape (n_queries, n_candidates).
    """

    queries: Tensor
    candidates: Tensor
    positives: Tensor
    positive_weights: Tensor
    negative_mask: Tensor

    @classmethod
    def from_relevance(
        cls, queries: Tensor, candidates: Tensor, relevance: Tensor, negative_mask: Tensor
    ) -> Self:
        """Create a task from `relevance` (n_queries, n_candidates), 0 off the positives."""
        weights, positives = relevance.topk(int(relevance.count_nonzero(1).max()))
        return cls(queries, candidates, positives, weights / weights.sum(), negative_mask)

    def estimate_class_count(self) -> float:
        """Estimate the number of classes among the candidates from the fraction of negatives."""
        return self.negative_mask.numel() / int((~self.negative_mask).sum())

    def label_queries(self) -> Tensor:
        """Return a label (n_queries,) that the queries of one class, or of one match, share."""
        return self.candidates[(~self.negative_mask).cpu().byte().argmax(1)]

    def to(self, device: torch.device) -> Self:
        """Move the relevance tensors to `device`. The sample indices stay on the CPU."""
        return type(self)(*self[:2], *(tensor.to(device) for tensor in self[2:]))

    def map_samples[Output](self, function: Callable[[Tensor], Output]) -> tuple[Output, Output]:
        """Apply `function` to `queries` and to `candidates`, only once if they are the same."""
        output = function(self.queries)
        return output, output if self.candidates is self.queries else function(self.candidates)

    def compute_loss(self, logits: Tensor) -> Tensor:
        """Compute `contrastive_loss` of `logits`, of shape (n_queries, n_candidates)."""
        return contrastive_loss(logits, self.positives, self.positive_weights, self.negative_mask)

    def score_similarities(self, similarities: Tensor) -> Tensor:
        """Compute each query's average precision from `similarities` (n_queries, n_candidates).

        A positive ranked behind max(max_positives, 10) negatives counts as not retrieved.
        """
        valid_mask = self.positive_weights > 0
        cutoff = min(max(valid_mask.shape[1], 10), similarities.shape[1])
        positives = similarities.gather(1, self.positives).where(valid_mask, -torch.inf)
        positives = positives.sort(descending=True).values
        negatives = similarities.where(self.negative_mask, -torch.inf).topk(cutoff).values
        false_positives = torch.searchsorted(-negatives, -positives, right=True)
        true_positives = torch.arange(1, positives.shape[1] + 1, device=positives.device)
        precisions = true_positives / (true_positives + false_positives)
        return (precisions * (false_positives < cutoff)).sum(1) / valid_mask.sum(1).clamp_min(1)

    def score_embeddings(self, embed_samples: Callable[[Tensor], Tensor]) -> Tensor:
        """Compute each query's average precision under cosine similarity, on the CPU.

        Args:
            embed_samples: Maps sample indices (n,) to embeddings (n, embedding_dim).
        """
        queries, candidates = self.map_samples(lambda indices: normalize(embed_samples(indices)))
        return self.to(queries.device).score_similarities(matmul(queries, candidates.mT)).cpu()
