"""The classifier that a label audit fits, and its saved form."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchml.label_noise.densities import ClassScatterModel, PooledModel, ScorerConfig, ScorerSpace
from torchml.label_noise.scorers import ScorerEnsemble
from torchml.private_api.torch_internals import tree_map_only
from torchml.stats import WeightedClasses

# The clamp on whitened coordinates. It is effectively infinite, and its square fits in float32.
_MAX_COORDINATE = 1e9
# The keys in saved files, in the order of each class's fields. Changing one needs a migration.
_STATE_KEYS: dict[Any, str] = {
    WeightedClasses: "row_classes row_weights class_masses",
    ScorerSpace: "scatter_share scatter_floor shape_directions",
    PooledModel: "whitening means effective_width",
    ClassScatterModel: "shape_means shape_masses shape_whitenings shape_log_dets",
    ScorerConfig: "tails couplings neighbors falloffs vote_offset absent_vote nearest_means "
    "most_voted",
}
_PREDICTOR_KEYS = "centre", "basis", "outside_scales", "gallery", "scorer_weights", "background"


class ClassPredictor(NamedTuple):
    """P(class | x) = (1 − Σb)·softmax(weighted scores) + b.

    Attributes:
        center: Shape (n_features,).
        basis: Shape (n_features, dim). The scorers' input is `(x - center) @ basis`.
        residual_scales: The features' scales in the directions outside the basis, or zeros if it
            is complete. Shape (n_features,).
        scorers: The scorers, fitted with the label confidence as sample weights.
        weights: The scorers' weights, of shape (n_scorers,).
        background: b, each class's probability independent of x, of shape (n_classes,).
    """

    center: Tensor
    basis: Tensor
    residual_scales: Tensor
    scorers: ScorerEnsemble
    weights: Tensor
    background: Tensor

    def predict_proba(self, features: Tensor) -> Tensor:
        """Map float64 `features` of shape (n, n_features) to probabilities (n, n_classes).

        A class that is not a candidate gets half the smallest candidate's probability.
        """
        features = features - self.center
        projected = project_features(features, self.basis)
        sq_norms = projected.double().square() @ self.scorers.space.ridge.reciprocal()
        sq_residuals = ((features * self.residual_scales).square().sum(1) - sq_norms).clamp_min(0)
        scores = self.scorers.score_queries(projected, sq_residuals)
        candidate_probs = scores.compute_probabilities(self.weights)
        min_probs = candidate_probs.where(candidate_probs > 0, 1).amin(1, keepdim=True) / 2
        probs = min_probs.repeat(1, len(self.background)).scatter_(1, scores.candidates, 0)
        probs.scatter_add_(1, scores.candidates, candidate_probs)
        scales = (1 - self.background.sum()) / probs.sum(1, keepdim=True)
        return probs.mul_(scales).add_(self.background)

    def to(self, device: torch.device | str) -> "ClassPredictor":
        """Return a copy with every tensor on `device`."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), self)

    def state_dict(self) -> dict[str, Any]:
        """Return every tensor and hyperparameter under its key in saved files."""
        labels, space, gallery, *models = self.scorers
        state = dict[str, Any](zip(_PREDICTOR_KEYS, (*self[:3], gallery, *self[4:]), strict=True))
        for record in labels, space, *models:
            state |= zip(_STATE_KEYS[type(record)].split(), list[Any](record), strict=True)
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild a predictor from the result of `state_dict`."""
        records = (
            record_type(*(state[k] for k in keys.split()))
            for record_type, keys in _STATE_KEYS.items()
        )
        labels, space, pooled, class_scatters, config = records
        center, basis, scales, gallery, weights, background = (state[k] for k in _PREDICTOR_KEYS)
        scorers = ScorerEnsemble(labels, space, gallery, pooled, class_scatters, config)
        return cls(center, basis, scales, scorers, weights, background)


def project_features(features: Tensor, basis: Tensor) -> Tensor:
    """Return centered `features @ basis` in float32, clamped so that its squares are finite."""
    return (features @ basis).clamp_(-_MAX_COORDINATE, _MAX_COORDINATE).float()
