"""Pairwise distances of shape (n_anchors, n_references), and the normalizations around them."""

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn.functional import embedding

from torchml.linalg import add_transpose, invert_triangular, matmul, symmetrize
from torchml.linalg.custom_backward import OutputWithBackward, custom_backward
from torchml.private_api.torch_internals import is_func_transform_active


def squared_distances(anchors: Tensor, references: Tensor | None = None) -> Tensor:
    """Return ‖aᵢ − bⱼ‖². Without `references`, the anchors are compared with each other."""
    if references is None:
        return _compute_batch_distances(anchors)
    if references.requires_grad or is_func_transform_active():
        return _compute_cross_distances.__wrapped__(anchors, references)[0]  # type: ignore[attr-defined]
    return _compute_cross_distances(anchors, references)


def class_distances(
    anchors: Tensor, references: Tensor | None, classes: Tensor, scatter: Tensor
) -> Tensor:
    """Return (aᵢ − bⱼ)ᵀB⁻¹(aᵢ − bⱼ), where B = scatter[classes[i]] is a matrix or its diagonal."""
    a, b = _center_on_anchors(anchors, references)
    if scatter.ndim == 2:
        precision = scatter.reciprocal()
        weighted, norms = a * embedding(classes, precision), matmul(precision, (b * b).mT)
    else:
        inverse = invert_triangular(torch.linalg.cholesky_ex(symmetrize(scatter)).L.mT)
        precision = inverse @ inverse.mT
        weighted = (a @ precision)[classes, torch.arange(len(a), device=a.device)]
        norms = (b @ precision * b).sum(-1)
    distances = embedding(classes, norms).add_((weighted * a).sum(1, keepdim=True))
    return _clamp_rounding_errors(distances.add_(matmul(-2 * weighted, b.mT)))


@custom_backward
def l2_normalize(x: Tensor) -> OutputWithBackward:
    """Return x/‖x‖ along the last dimension, in a third of the operations of `normalize`."""
    norms = vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)

    def backward(grad: Tensor) -> Tensor:
        output = x / norms  # The caller may have changed the returned tensor in place.
        return grad.addcmul(output, (grad * output).sum(-1, keepdim=True), value=-1).div_(norms)

    return x / norms, backward


@custom_backward
def standardize(
    x: Tensor, mask: Tensor, padding: Tensor, padding_mask: Tensor
) -> OutputWithBackward:
    """Center `x` on its joint mean with the constant `padding`, and scale it to unit mean square.

    The masks are columns of 0s and 1s. Samples of `x` that are masked out become 0.
    """
    joint_mask = torch.cat([mask, padding_mask])
    joint_count = joint_mask.sum().clamp_min(1)
    mean = (torch.cat([x, padding]) * joint_mask).sum(0) / joint_count
    centered = (x - mean).mul_(mask)
    entry_count = mask.sum().clamp_min(1) * x.shape[1]
    scale = (vector_norm(centered) * entry_count.rsqrt()).clamp_min(1e-12)
    output = centered / scale

    def backward(grad: Tensor) -> Tensor:
        output_projection = grad.flatten().dot(output.flatten()) / entry_count
        grad = grad.addcmul(output, output_projection, value=-1).mul_(mask / scale)
        return grad.addcmul_(mask, grad.sum(0) / joint_count, value=-1)

    return output, backward


@custom_backward
def relative_distances(squared: Tensor, weights: Tensor, offset: float) -> OutputWithBackward:
    """Return √(d/u + offset), where u = Σ w·d. The offset keeps the gradient finite at d = 0."""
    scale = squared.flatten().dot(weights.flatten()) + torch.finfo(weights.dtype).tiny ** 0.8
    distances = (squared / scale).add_(offset).sqrt_()

    def backward(grad: Tensor) -> Tensor:
        grad = (grad / distances).div_(scale + scale)
        return grad.addcmul_(weights, grad.reshape(-1).dot(squared.reshape(-1)) / scale, value=-1)

    return distances, backward


@custom_backward
def _compute_batch_distances(anchors: Tensor) -> OutputWithBackward:
    """Costs one matrix product in the forward pass and one in the backward pass."""
    centered, _ = _center_on_anchors(anchors, None)
    products = matmul(-2 * centered, centered.mT)
    norms = products.diagonal() / -2

    def backward(grad: Tensor) -> Tensor:
        # Σ Wᵢⱼ‖zᵢ − zⱼ‖² has the gradient 2·Λz, where Λ is the graph Laplacian of W + Wᵀ.
        weights = add_transpose(grad)
        weights.diagonal().sub_(weights.sum(1))
        return matmul(weights, centered).mul_(-2)

    return _clamp_rounding_errors(products.add_(norms).add_(norms.unsqueeze(1))), backward


@custom_backward
def _compute_cross_distances(anchors: Tensor, references: Tensor) -> OutputWithBackward:
    a, b = _center_on_anchors(anchors, references)
    distances = matmul(-2 * a, b.mT).add_(vecdot(a, a).unsqueeze(1)).add_(vecdot(b, b))

    def backward(grad: Tensor) -> Tensor:
        return 2 * (grad.sum(1, keepdim=True) * a - matmul(grad, b))

    return _clamp_rounding_errors(distances), backward


def _center_on_anchors(anchors: Tensor, references: Tensor | None) -> tuple[Tensor, Tensor]:
    """Subtract the detached mean anchor, so that ‖a‖² + ‖b‖² − 2ab does not cancel."""
    # Measuring the mean from the first anchor leaves exact zeros when all anchors are equal.
    first = anchors.detach()[0]
    mean = (anchors.detach() - first).mean(0).add_(first)
    anchors = anchors - mean
    return anchors, anchors if references is None else references - mean


def _clamp_rounding_errors(distances: Tensor) -> Tensor:
    """Only rounding makes a distance negative, so autograd does not see the clamp."""
    distances.detach().clamp_min_(0)
    return distances
