"""The four phases that build a head's linear map: whitening, scaling, SGD and rank reduction.

Each phase has one integer hyperparameter, its level, which cross-validation selects.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from math import log

import torch
from torch import Tensor

from torchml.head.principal_axes import compute_top_eigenvectors, decompose_gram_matrix
from torchml.head.supervision import Supervision
from torchml.linalg import cholesky, invert_triangular, matmul, precise_matmul

# Maps a level to the components L that the phase produces at that level.
Phase = Callable[[int], Tensor]

# The default shrinkage falls from 1 toward the minimum, and is halfway at this class count.
_MIN_SHRINKAGE, _HALFWAY_CLASS_COUNT = 0.2, 8
# The default between-class gain rises toward the maximum, and is halfway at this class size.
_MAX_BETWEEN_GAIN, _HALFWAY_CLASS_SIZE = 2, 80
# A within-class variance below this fraction of the total is rounding error.
_MIN_WITHIN_VARIANCE = 1e-8
# The direction of the mean query-minus-match offset is scaled down by at most this factor.
_MAX_OFFSET_REDUCTION = 30
# Each level multiplies (1 − shrinkage)/shrinkage, or the between-class gain, by this.
_LEVEL_RATIO = 3
# The highest rank tried, and the dimension that SGD trains. More gain little, and take longer.
_MAX_RANK, _SGD_AXES = 128, 256
# The relative scale of the axes beyond the selected rank. At 0 the metric would be singular.
_TRAILING_AXIS_SCALE = 0.5
# The SGD temperature is this over the log of a batch's class count. A lower one weights only the
# hardest negatives, and a higher one separates the classes less.
_TEMPERATURE_SCALE = 0.25
# A higher learning rate needs fewer steps, and gives noisier iterates.
# `_INITIAL_STEPS` is the SGD step count at level 1.
_LEARNING_RATE, _MOMENTUM, _INITIAL_STEPS = 5, 0.7, 4


class MetricFit:
    """The state of a fit. A `prepare_*` method returns a `Phase` that starts from `components`.

    Args:
        features: Centered, of shape (n_samples, n_features).
        supervision: Which samples match.
        ambient_dim: The effective dimension of the space that `features` are a projection of.

    Attributes:
        components: The current linear map L, of shape (n_features, n_features). The caller assigns
            it after each phase.
    """

    components: Tensor

    def __init__(self, features: Tensor, supervision: Supervision, ambient_dim: float) -> None:
        self.features, self.supervision, self.ambient_dim = features, supervision, ambient_dim
        self.within, self.between_factor, self.offset = supervision.compute_scatters(features)

    def prepare_whitening(self) -> Phase:
        """L = ((1 − a)/a·W + ggᵀ + I)^(−1/2), for shrinkage a and query offset g.

        W is the within-class covariance, scaled to a mean eigenvalue of 1. That of a few classes
        transfers poorly to others, so the default shrinkage falls with the class count.
        """
        variance = self.within.trace().clamp_min(_MIN_WITHIN_VARIANCE) / self.ambient_dim
        within, offset = self.within / variance, self.offset
        offset = offset / (offset.norm() / _MAX_OFFSET_REDUCTION).clamp_min(variance.sqrt())
        class_count = max(self.supervision.effective_class_count, 1e-3)
        shrinkage = 1 - (1 - _MIN_SHRINKAGE) / (1 + _HALFWAY_CLASS_COUNT / class_count)

        def compute_components(level: int) -> Tensor:
            covariance = within.addr(offset, offset, beta=(1 / shrinkage - 1) * _LEVEL_RATIO**level)
            covariance.diagonal().add_(1)
            return invert_triangular(cholesky(covariance)).mT

        return compute_components

    def prepare_between_class_scaling(self) -> Phase:
        """L ← (I + γ·B(B + I)⁻¹)^(1/2)·L, for the scaled between-class covariance B."""
        initial = self.components
        axes, variances = decompose_gram_matrix(precise_matmul(self.between_factor, initial.mT))
        variances = variances / (variances.sum() / self.ambient_dim).clamp_min(1e-20)
        gain = _MAX_BETWEEN_GAIN / (1 + _HALFWAY_CLASS_SIZE / self.supervision.median_class_size)
        gains = gain * variances / (variances + 1)
        return lambda level: _scale_axes(initial, axes, (1 + gains * _LEVEL_RATIO**level).sqrt())

    def prepare_sgd(self) -> Phase:
        """L ← (I + VᵀΔV)·L on the principal axes V. Each level after 0 doubles the steps on Δ."""
        initial, axes = self.components, torch.eye(len(self.components)).to(self.components)
        if len(initial) > 2 * _SGD_AXES:
            axes = self.compute_output_axes(_SGD_AXES)
        projection, update_iterator = (
            precise_matmul(axes, initial),
            self._iterate_updates(initial, axes),
        )
        updates = [axes.new_zeros(len(axes), len(axes))]

        def compute_components(level: int) -> Tensor:
            updates.extend(islice(update_iterator, max(0, level + 1 - len(updates))))
            return initial + precise_matmul(axes.mT, precise_matmul(updates[level], projection))

        return compute_components

    def prepare_rank_reduction(self) -> Phase:
        """Scale up the top principal axes against the rest. Each level after 1 halves the rank."""
        initial, scale = self.components, 1 / _TRAILING_AXIS_SCALE
        axes = self.compute_output_axes(min(_MAX_RANK, len(initial) // 2 + 1))
        return lambda level: (
            _scale_axes(initial, axes[: len(axes) >> (level - 1)], scale) if level else initial
        )

    def compute_output_axes(self, count: int) -> Tensor:
        """Compute the top `count` principal axes of the outputs Lx, as (count, n_features)."""
        covariance = self.within + precise_matmul(self.between_factor.mT, self.between_factor)
        covariance = precise_matmul(precise_matmul(self.components, covariance), self.components.mT)
        return compute_top_eigenvectors(covariance, count)

    def _iterate_updates(self, components: Tensor, axes: Tensor) -> Iterator[Tensor]:
        """Minimize the contrastive loss over Δ by SGD with momentum, for L = `components`.

        Yields:
            Δ of shape (len(axes), len(axes)) after 4, 8, 16, ... steps. Each is the average of the
            iterates since the previous one, which reduces the minibatch noise.
        """

        def split_outputs(indices: Tensor) -> tuple[Tensor, Tensor]:
            """Return the outputs' coordinates on `axes`, and their frozen residuals."""
            outputs = matmul(self.features[indices], components.mT)
            coordinates = matmul(outputs, axes.mT)
            return coordinates, outputs - matmul(coordinates, axes)

        batches, completed_steps = self.supervision.sample_batches(), 0
        update, velocity = (axes.new_zeros(len(axes), len(axes)) for _ in range(2))
        while True:
            step_count, update_sum = max(completed_steps, _INITIAL_STEPS), torch.zeros_like(update)
            for batch in islice(batches, step_count):
                queries, candidates = batch.map_samples(split_outputs)
                temperature = _TEMPERATURE_SCALE / log(max(batch.estimate_class_count(), 10))
                with torch.enable_grad():
                    parameter = update.detach().requires_grad_()
                    query_outputs, query_scales = _apply_update(*queries, parameter)
                    candidate_outputs, candidate_scales = _apply_update(*candidates, parameter)
                    products = matmul(query_outputs, candidate_outputs.mT)
                    products = products + matmul(queries[1], candidates[1].mT)
                    logits = products * query_scales[:, None] * (candidate_scales / temperature)
                    loss = batch.to(axes.device).compute_loss(logits)
                velocity.mul_(_MOMENTUM).add_(*torch.autograd.grad(loss, parameter))
                update_sum += update.sub_(velocity, alpha=_LEARNING_RATE * temperature)
            completed_steps += step_count
            yield update_sum / step_count


def _apply_update(coordinates: Tensor, residuals: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    """Return the updated coordinates, and the reciprocal norms of the whole outputs."""
    coordinates = coordinates + matmul(coordinates, update.mT)
    return coordinates, (coordinates.square().sum(1) + residuals.square().sum(1) + 1e-12).rsqrt()


def _scale_axes(components: Tensor, axes: Tensor, scales: Tensor | float) -> Tensor:
    """Multiply the outputs of `components` by `scales` along the orthonormal `axes`."""
    return components + precise_matmul(axes.mT * (scales - 1), precise_matmul(axes, components))
