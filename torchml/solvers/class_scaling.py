"""Cross-validation of the gain of between-class scaling, which upweights the class-mean axes."""

import torch
from torch import Tensor

from torchml import stats
from torchml.solvers.holdout import iter_holdout_masks, score_holdout, select_candidate
from torchml.stats import ClassMoments, LabeledSamples, PairedSamples, class_scaling
from torchml.stats.class_scaling import CONSERVATIVE_GAINS, SCALING_GAINS, apply_class_scaling

# More samples reduce the variance of the scores, and cost time.
_MAX_SAMPLES = 3000
# In standard errors. A lower value selects on noise, and a higher one misses gains on small data.
_MIN_Z_SCORE = 1.0
# Up to this many classes, the problem is assumed to be closed-set, which permits larger gains.
_MAX_CLOSED_SET_CLASSES = 30


def scale_between_classes(
    data: LabeledSamples | PairedSamples | list[ClassMoments], components: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    """Apply between-class scaling, with a gain selected on samples held out from the class means.

    Args:
        data: Labeled samples, pairs, or each class's running moments.
        components: The whitening L to be scaled, of shape (rank, n_features).
        seed: Seeds the subsampling.

    Returns:
        The result of `apply_class_scaling`, or `components` and an empty U if the gain is 0.
    """
    samples = stats.concatenate_buffers(data) if isinstance(data, list) else data
    if not (gain := _select_gain(samples, components, seed)):
        return components, components[:0]
    if isinstance(data, list):
        return apply_class_scaling(components, stats.compute_between_factor(data), gain)
    return apply_class_scaling(components, data.compute_between_factor(), gain)


def _select_gain(data: LabeledSamples | PairedSamples, components: Tensor, seed: int) -> float:
    if isinstance(data, PairedSamples):
        train, holdout = data.split()
        if not train.similar.numel():
            return 0
        vectors = train.compute_between_factor(), *holdout.compute_differences(_MAX_SAMPLES)
        pair_scores = class_scaling.score_pair_ranking(*(x @ components.mT for x in vectors))
        return CONSERVATIVE_GAINS[select_candidate(pair_scores, 0, _MIN_Z_SCORE)]
    gains = SCALING_GAINS if len(data.counts) <= _MAX_CLOSED_SET_CLASSES else CONSERVATIVE_GAINS
    subsample = data.drop_duplicates(per_class=False).sample(_MAX_SAMPLES, seed)
    whitened, scores = subsample.apply_components(components), []
    x, classes = whitened.features, whitened.class_indices
    for holdout_mask in iter_holdout_masks(x, classes):
        between_factor = whitened.select_samples(~holdout_mask).compute_between_factor()
        axes, axis_weights = class_scaling.compute_class_axes(between_factor)
        projections = (x @ axes.mT * axis_weights.sqrt()).float()
        embeddings = (torch.cat([x.float(), gain**0.5 * projections], 1) for gain in gains)
        scores.append(torch.stack([score_holdout(z, classes, holdout_mask) for z in embeddings]))
    return gains[select_candidate(torch.cat(scores, 1), 0, _MIN_Z_SCORE)] if scores else 0
