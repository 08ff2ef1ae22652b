"""Turn a linear map on a subspace of the features into a metric layer on all of them."""

import torch
from torch import Tensor

from torchml.head.principal_axes import create_generator
from torchml.linalg import precise_matmul
from torchml.nn import LowRankMahalanobis, Mahalanobis, MetricHead, SubspaceMahalanobis
from torchml.nn.layers.linear_metric import LinearMetric
from torchml.stats import MAX_SQUARE_FEATURES

# A lower floor on the relative variances would make the sampled directions ill-conditioned.
_MIN_RELATIVE_VARIANCE = 1e-3
# Outputs that only pad a head to `out_features` start at this relative scale. At 0 they would
# never receive a gradient, and a larger one would change the distances.
_PADDING_SCALE = 1e-3
# In further training, the running mean weights the fitted center as this many batches.
_CENTER_BATCH_COUNT = 100


def create_head(layer: LinearMetric, center: Tensor) -> MetricHead:
    """Wrap `layer` in a head in evaluation mode, with the dtype and the running mean `center`."""
    head = MetricHead(layer).to(center.dtype).eval()
    head.centre.copy_(center)
    head.batches_seen.fill_(_CENTER_BATCH_COUNT)
    return head


def create_layer(components: Tensor, basis: Tensor | None, n_outputs: int | None) -> LinearMetric:
    """Create the layer for a single feature block, from the arguments of `extend_components`."""
    if basis is not None and n_outputs is None and basis.shape[1] > MAX_SQUARE_FEATURES:
        return SubspaceMahalanobis.from_components(components, basis)
    layer_class = LowRankMahalanobis if n_outputs else Mahalanobis
    return layer_class.from_components(extend_components(components, basis, n_outputs))


def create_block_layer(components: Tensor, in_features: int, out_features: int) -> LinearMetric:
    """Create a layer that applies `components` (n_outputs, n_inputs) to the last input features.

    If `out_features` exceeds n_outputs, the further outputs are negligible but trainable.
    """
    # The head normalizes its output. At this scale an optimizer moves the weight as slowly as it
    # moves a `Mahalanobis` metric.
    components = components / components.square().mean().sqrt()
    n_outputs, n_inputs = components.shape
    weight = components.new_zeros(out_features, in_features)
    weight[:n_outputs, -n_inputs:] = components
    weight[n_outputs:].diagonal().fill_(_PADDING_SCALE * n_inputs**0.5)
    return LowRankMahalanobis.from_components(weight)


def extend_components(
    components: Tensor, basis: Tensor | None, n_outputs: int | None, variances: Tensor | None = None
) -> Tensor:
    """Extend a linear map on a subspace by a random projection of the orthogonal complement.

    The projection is scaled to preserve the complement's expected squared distances.

    Args:
        components: The map on the subspace's coordinates, of shape (rank, rank).
        basis: Orthonormal, of shape (rank, n_features). None means the whole space.
        n_outputs: The number of outputs. The default and the maximum is n_features.
        variances: Each feature's variance, of shape (n_features,), equal by default. The
            projection favors the features of high variance, which lowers its distortion.

    Returns:
        Shape (n_outputs, n_features).
    """
    components = components[:n_outputs]
    if basis is None:
        return components
    components, n_features = precise_matmul(components, basis), basis.shape[1]
    if not (count := min(n_outputs or n_features, n_features) - len(components)):
        return components
    variances = basis.new_ones(n_features) if variances is None else variances / variances.max()
    directions = torch.randn(count, n_features, generator=create_generator()).to(basis)
    directions *= variances.clamp_min(_MIN_RELATIVE_VARIANCE)
    # The second pass removes the first one's rounding error, which the QR would amplify.
    for _ in range(2):
        directions -= precise_matmul(precise_matmul(directions, basis.mT), basis)
    directions = torch.linalg.qr(directions.mT).Q.mT
    complement_variance = (1 - basis.square().sum(0)).clamp_min(0).dot(variances)
    projected_variance = directions.square().sum(0).dot(variances)
    return torch.cat([components, directions * (complement_variance / projected_variance).sqrt()])
