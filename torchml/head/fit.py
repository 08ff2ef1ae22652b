"""Validate the features and their supervision, and assemble the head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.checks.copies import originals
from torchml.checks.features import Array, validate_features
from torchml.checks.labels import IGNORE_INDEX, encode_labels, require_classes
from torchml.checks.memory import require_memory
from torchml.checks.pairs import validate_index_pairs, validate_sample_weight
from torchml.checks.tensors import require_positive_int
from torchml.head import layers, principal_axes
from torchml.head.feature_blocks import BlockWeighting, infer_feature_blocks, validate_blocks
from torchml.head.selection import estimate_max_gain, fit_components
from torchml.head.supervision import ClassSupervision, PairSupervision, Supervision
from torchml.label_noise import screen_labels
from torchml.linalg import disable_autocast, matmul, precise_matmul
from torchml.nn import MetricHead
from torchml.stats import MAX_SQUARE_FEATURES
from torchml.stats.samples import mask_first_occurrences

# Features of a higher dimension are fitted on this many principal axes. The others have too
# little variance to whiten, and the time is cubic in this number.
_MAX_FIT_RANK = 1024
# The mean of a few classes can be far from that of unseen ones, so the center is shrunk toward 0,
# by half at this class count. Weighted blocks shrink less: their scales amplify the residual mean.
_HALF_CENTER_CLASSES, _HALF_CENTER_CLASSES_WEIGHTED = 4, 2
# Normalized features with a lower standard deviation would become equal in float32.
_MIN_FLOAT32_STD = 1e-3
# The default `out_features` for very many features in blocks. More gain little, and cost memory.
_DEFAULT_BLOCK_OUTPUTS = 512
# The label screening of weighted blocks runs on a random projection to this dimension.
_SCREENING_DIM = 256


def fit_head(
    features: Array,
    labels: Array | None = None,
    out_features: int | None = None,
    *,
    pairs: Array | None = None,
    sample_weight: Array | None = None,
    feature_blocks: Sequence[int] | None = None,
) -> MetricHead:
    """Fit a linear head under which matching samples are nearest neighbors, in unseen classes too.

    It whitens the within-class covariance, scales up the between-class directions, and refines the
    result on a contrastive loss. Cross-validation on held-out classes or queries selects every
    hyperparameter. If it shows the result to be worse than cosine similarity, the head is that of
    `create_cosine_head`. Likely mislabeled samples are ignored. On a CPU, the fit is
    deterministic.

    Args:
        features: A frozen network's outputs, of shape (n_samples, n_features).
        labels: Class labels of shape (n_samples,), as numbers or strings. Samples labeled -100 are
            ignored.
        out_features: The embedding dimension. It defaults to n_features, or to 512 for several
            blocks with more than 4,096 features in all.
        pairs: Instead of `labels`, shape (n_pairs, 2): the indices of a query and of a matching
            sample. Samples in no pair are candidates with no known match.
        sample_weight: Shape (n_samples,), or (n_pairs,) with `pairs`.
        feature_blocks: The dimensions of the L2-normalized blocks that `features` concatenates,
            such as `Backbone.feature_blocks`. The head learns a weight for each, but uses only the
            last block unless the weighted blocks clearly beat it on held-out data. By default,
            blocks are detected by their constant norms.

    Returns:
        A trainable `MetricHead` in evaluation mode, on the device of `features`. Its outputs are
        ordered by importance, so the first d of them, L2-normalized, are an embedding too. It is
        float32, unless float64 features all have nearly the same direction.

    Examples:
        >>> labels = torch.arange(60) % 6
        >>> features = torch.randn(6, 16)[labels] + torch.randn(60, 16)
        >>> fit_head(features, labels, out_features=8)(features).shape
        torch.Size([60, 8])
    """
    if (labels is None) == (pairs is None):
        raise ValueError("fit_head needs exactly one of labels and pairs")
    if len(shape := getattr(features, "shape", [])) == 2:
        # Estimated peak memory: 3 float32 values per feature, and 6 per principal axis.
        byte_count = shape[0] * (12 * shape[1] + 24 * min(shape[1], _MAX_FIT_RANK))
        device = features.device if isinstance(features, Tensor) else "cpu"
        require_memory(byte_count, "fit_head", "fewer samples, or a PCA first", device)
    with _prepare_features(features, out_features) as (inputs, device):
        if feature_blocks is not None:
            feature_blocks = validate_blocks(feature_blocks, inputs.shape[1])
        reader, targets = (_read_labels, labels) if pairs is None else (_read_pairs, pairs)
        indices, supervision = reader(inputs, targets, sample_weight)
        return _fit_samples(inputs, indices, supervision, out_features, feature_blocks).to(device)


def create_cosine_head(
    features: Array, out_features: int | None = None, *, feature_blocks: Sequence[int] | None = None
) -> MetricHead:
    """Create a head that preserves cosine similarity, as a fallback for `fit_head`.

    Args:
        features: Shape (n_samples, n_features). They only order the outputs, by second moment.
        out_features: The embedding dimension, by default that of the last block. A lower one
            preserves the similarities approximately.
        feature_blocks: As in `fit_head`. The head uses only the last block. By default all
            features are one block.

    Returns:
        A trainable `MetricHead` in evaluation mode, on the device of `features`.
    """
    with _prepare_features(features, out_features) as (inputs, device):
        n_features = inputs.shape[1]
        feature_blocks = [n_features] if feature_blocks is None else feature_blocks
        block_dim = validate_blocks(feature_blocks, n_features)[-1]
        block = _normalize_in_place(inputs[:, -block_dim:].clone()).float()
        basis = principal_axes.compute_principal_basis(block, _MAX_FIT_RANK)
        axes = principal_axes.decompose_gram_matrix(precise_matmul(block, basis.mT))[0]
        if block_dim == n_features:
            layer = layers.create_layer(axes, basis, out_features)
        else:
            components = layers.extend_components(axes, basis, out_features)
            layer = layers.create_block_layer(components, n_features, out_features or block_dim)
        return layers.create_head(layer, block.new_zeros(n_features)).to(device)


@contextmanager
def _prepare_features(features: Array, out_features: int | None) -> Iterator[tuple[Tensor, Any]]:
    """Yield the validated features and their original device, without autograd or autocast."""
    inputs = validate_features(features, "features")
    if out_features is not None:
        require_positive_int("out_features", out_features)
        if out_features > inputs.shape[1]:
            raise ValueError(f"out_features={out_features} exceeds the {inputs.shape[1]} features")
    # MPS lacks float64 and several factorizations.
    device, inputs = inputs.device, inputs.cpu() if inputs.is_mps else inputs
    with torch.inference_mode(False), torch.no_grad(), disable_autocast(inputs):
        yield inputs, device


def _read_labels(features: Tensor, labels: Any, sample_weight: Any) -> tuple[Tensor, Supervision]:
    """Return the indices of the distinct, labeled, weighted samples, and their supervision."""
    class_indices, classes = encode_labels(labels, len(features), "labels", "features")
    weights, description = validate_sample_weight(sample_weight, len(features), "rows"), "labels"
    indices: Any = np.flatnonzero((weights.numpy() > 0) & (class_indices != IGNORE_INDEX))
    if len(indices) < len(features):
        description = f"labels other than {IGNORE_INDEX} with a sample_weight above 0"
        if not len(indices):
            raise ValueError(f"every sample has the label {IGNORE_INDEX} or a sample_weight of 0")
        present_classes, class_indices = np.unique(class_indices[indices], return_inverse=True)
        features, weights, classes = features[indices], weights[indices], classes[present_classes]
    require_classes(classes, len(features), description, features, class_indices)
    targets = torch.from_numpy(class_indices)
    distinct_mask = mask_first_occurrences(originals(features).cpu(), targets, per_class=True)
    targets, weights = targets[distinct_mask], weights[distinct_mask]
    supervision = ClassSupervision.from_labels(torch.arange(len(targets)), targets, weights)
    return torch.from_numpy(indices)[distinct_mask], supervision


def _read_pairs(features: Tensor, pairs: Any, sample_weight: Any) -> tuple[Tensor, Supervision]:
    """Return the indices of the distinct samples, and the pairs among them."""
    index_pairs = validate_index_pairs(pairs, len(features))
    weights = validate_sample_weight(sample_weight, len(index_pairs), "pairs")
    indices, inverse = originals(features).cpu().unique(return_inverse=True)
    index_pairs = inverse[index_pairs]
    if not (mask := (weights > 0) & (index_pairs[:, 0] != index_pairs[:, 1])).any():
        raise ValueError("every entry of pairs matches a sample to itself or to a duplicate")
    return indices, PairSupervision.from_pairs(index_pairs[mask], weights[mask], len(indices))


def _fit_samples(
    inputs: Tensor,
    indices: Tensor,
    supervision: Supervision,
    out_features: int | None,
    feature_blocks: Sequence[int] | None,
) -> MetricHead:
    """Fit the head on `inputs[indices]`, the samples that `supervision` indexes."""
    features, n_features = _normalize_in_place(inputs[indices]), inputs.shape[1]
    block_dims = list(feature_blocks or infer_feature_blocks(features))
    center = supervision.compute_center(features)
    std = float(features.sub_(center).norm()) / len(features) ** 0.5
    center = center if std < _MIN_FLOAT32_STD else center.float()
    features, scales, variances, baseline_blocks = features.div_(std or 1).float(), None, None, None
    has_blocks = len(block_dims) > 1 and supervision.effective_class_count > 0
    if has_blocks:
        default_outputs = _DEFAULT_BLOCK_OUTPUTS if n_features > MAX_SQUARE_FEATURES else n_features
        out_features = out_features or default_outputs
        # For inferred blocks, the last is a baseline only if `out_features` holds it but not all.
        if feature_blocks or block_dims[-1] <= out_features < n_features:
            baseline_blocks = block_dims
        weighting = BlockWeighting(features, block_dims, supervision)
        if baseline_blocks and not weighting.beats_last_block():
            features = features[:, -block_dims[-1] :].contiguous()
            features /= (features.norm() / len(features) ** 0.5).clamp_min(1e-12)
        else:
            dims = torch.tensor(block_dims, device=features.device)
            scales = weighting.scales.repeat_interleave(dims)
            variances = (weighting.variances / dims).repeat_interleave(dims)
            features *= scales
        del weighting  # It holds every block's similarity matrices.
    if isinstance(supervision, ClassSupervision):
        half_count = _HALF_CENTER_CLASSES if scales is None else _HALF_CENTER_CLASSES_WEIGHTED
        center = center / (1 + (half_count / supervision.class_count) ** 2)
        supervision = _drop_mislabeled(features, supervision, project=scales is not None)

    # Blocks with a low weight add dimensions but no variance. Counting them would whiten too much.
    ambient_dim, basis = float(features.shape[1]), None
    if variances is not None:
        ambient_dim = float(variances.sum() ** 2 / variances.square().sum())
    if min(len(features), _MAX_FIT_RANK) < features.shape[1]:
        basis = principal_axes.compute_principal_basis(features, _MAX_FIT_RANK)
        features = precise_matmul(features, basis.mT)
    components, precisions = fit_components(features, supervision, ambient_dim)

    def embed_baseline(samples: Tensor) -> Tensor:
        start = -baseline_blocks[-1] if baseline_blocks else 0
        return _normalize_in_place(inputs[indices[samples], start:])

    baseline = [fold.holdout.score_embeddings(embed_baseline) for fold in supervision.folds]
    if baseline and estimate_max_gain(precisions - torch.cat(baseline)) < 0:
        return create_cosine_head(inputs[indices], out_features, feature_blocks=baseline_blocks)
    if not (has_blocks and out_features):
        return layers.create_head(layers.create_layer(components, basis, out_features), center)
    components = layers.extend_components(components, basis, out_features, variances)
    components = components if scales is None else components * scales
    layer = layers.create_block_layer(components, n_features, out_features)
    return layers.create_head(layer, center)


def _drop_mislabeled(features: Tensor, data: ClassSupervision, project: bool) -> ClassSupervision:
    """Drop the samples whose label confidence is below both 1/2 and the median."""
    if project:
        # The screening standardizes each feature, which would undo the blocks' scales.
        generator = principal_axes.create_generator()
        projection = torch.randn(features.shape[1], _SCREENING_DIM, generator=generator)
        features = matmul(features, projection.to(features))
    indices, class_indices = data.sample_indices, data.class_indices
    labels = torch.empty_like(class_indices).index_copy_(0, indices, class_indices)
    confidence = screen_labels(features, labels.to(features.device), seed=0).cpu()[indices]
    mask = confidence >= confidence.median().clamp_max(0.5)
    return data.from_labels(indices[mask], class_indices[mask], data.weights[mask])


def _normalize_in_place(features: Tensor) -> Tensor:
    # Dividing by the largest entry first keeps the squares from overflowing.
    features /= torch.linalg.vector_norm(features, torch.inf, 1, keepdim=True).clamp_min_(1e-30)
    return features.div_(features.norm(dim=1, keepdim=True).clamp_min_(1e-12))
