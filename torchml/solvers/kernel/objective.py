"""A `KernelLoss` plus a penalty as a function of L, and its minimization by L-BFGS."""

from dataclasses import replace

import torch
from torch import Tensor

from torchml.linalg import precise_matmul
from torchml.search.neighbors import find_nearest_neighbors
from torchml.solvers.kernel.losses import KernelLoss
from torchml.solvers.lbfgs import LBFGS
from torchml.solvers.solution import Solution, StoppingCriteria

# Initially, the neighbor of this rank has e⁻² times the kernel weight of the nearest, in the median
# over this many queries. A smaller bandwidth overfits, and a larger one resolves only class means.
_BANDWIDTH_RANK, _BANDWIDTH_QUERIES = 30, 200
# The norm of the first step, relative to an L with orthonormal rows.
_FIRST_STEP_NORM = 0.4
# Convergence is measured over this many steps. With fewer, one short step would stop a fit early.
_WINDOW_SIZE, _UNREGULARIZED_WINDOW_SIZE = 3, 12
# The loss tends to 0 on separable data, so a decrease is relative to at least this value.
_MIN_VALUE = 0.1
# With α = 0, ‖L‖ diverges and L-BFGS follows slowly, so L is multiplied by a factor at intervals.
# Faster growth or fewer warm-up steps converge sooner, but to a worse local minimum.
_GROWTH_FACTOR, _GROWTH_INTERVAL, _WARMUP_STEPS = 2, 4, 13


class KernelObjective:
    """The loss of the embeddings Lx plus α·‖L − L₀‖²/‖L₀‖², as a function of a multiple of L.

    Args:
        loss: The NCA or MLKR loss.
        x: The samples, of shape (n_samples, n_features).
        rank: L₀ selects this many leading features, or all for None. It is scaled to give the
            kernel its initial bandwidth.
        alpha: α.
    """

    def __init__(self, loss: KernelLoss, x: Tensor, rank: int | None, alpha: float = 0) -> None:
        initial, centered = torch.eye(x.shape[1]).to(x)[:rank], x - x.mean(0)
        self._loss, self._initial, self._alpha = loss, initial.float().contiguous(), alpha
        self._scale = _estimate_inverse_bandwidth(centered @ initial.mT)
        # The rounding error of a constant feature would give subnormal products, which are slow.
        self._features = (centered * self._scale).float().hardshrink(1e-9)

    def __call__(self, point: Tensor) -> tuple[float, Tensor]:
        value, embedding_grad = self._loss(precise_matmul(self._features, point.mT))
        gradient, offset = precise_matmul(embedding_grad.mT, self._features), point - self._initial
        value += self._alpha / len(point) * offset.square().sum()
        return value.item(), gradient.add_(offset, alpha=2 * (self._alpha / len(point)))

    def minimize(self, stop: StoppingCriteria) -> Solution:
        """Return the optimal L. `stop.tol` bounds the objective's relative decrease per step."""
        optimizer = self._create_optimizer()
        window_size = _WINDOW_SIZE if self._alpha else _UNREGULARIZED_WINDOW_SIZE
        iterations, converged = optimizer.minimize(stop, window_size, _MIN_VALUE)
        components = optimizer.point.double() * self._scale
        return Solution(components, optimizer.value, iterations, converged, alpha=self._alpha)

    def minimize_after_warmup(self, loss: KernelLoss, stop: StoppingCriteria) -> Solution:
        """Take a few steps on this objective, then switch to the NCA `loss` and minimize that."""
        optimizer = self._create_optimizer()

        def run_steps(n_steps: int) -> int:
            return optimizer.minimize(replace(stop, max_iter=n_steps), _WINDOW_SIZE, _MIN_VALUE)[0]

        iterations, converged = run_steps(min(_WARMUP_STEPS, stop.max_iter)), False
        self._loss = loss
        optimizer.warm_start(self, optimizer.point)
        while not converged and iterations < stop.max_iter:
            previous_value, scaled_point = optimizer.value, optimizer.point * _GROWTH_FACTOR
            if (evaluation := self(scaled_point))[0] < previous_value:
                optimizer.point, (optimizer.value, optimizer.gradient) = scaled_point, evaluation
            iterations += run_steps(min(_GROWTH_INTERVAL, stop.max_iter - iterations))
            decrease = previous_value - optimizer.value
            converged = decrease < _GROWTH_INTERVAL * stop.tol * max(optimizer.value, _MIN_VALUE)
        components = optimizer.point.double() * self._scale
        return Solution(components, optimizer.value, iterations, converged)

    def _create_optimizer(self) -> LBFGS:
        optimizer = LBFGS(self, self._initial, 1.0)
        gradient_norm = max(float(optimizer.gradient.norm()), 1e-9)
        optimizer.inverse_hessian.scale = _FIRST_STEP_NORM / gradient_norm
        return optimizer


def _estimate_inverse_bandwidth(embeddings: Tensor) -> float:
    queries = embeddings[:: len(embeddings) // _BANDWIDTH_QUERIES + 1]
    k = min(_BANDWIDTH_RANK, len(embeddings) // 4 + 1) + 1
    indices = find_nearest_neighbors(queries, embeddings, k)
    sq_dist_ranges = (embeddings[indices[:, [1, -1]]] - queries[:, None]).square().sum(2).diff()
    # With a few categorical features, most samples have many duplicates and a range of 0.
    median = float(
        sq_dist_ranges[sq_dist_ranges > 0].median()
        if sq_dist_ranges.any()
        else embeddings.var(0).sum()
    )
    return (2 / median) ** 0.5 if median > 0 else 1.0
