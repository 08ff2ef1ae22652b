"""The LMNN solver for triplets and quadruplets, each of which orders two pairwise distances."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchml.linalg import precise_matmul
from torchml.solvers.holdout import relax_stopping, select_candidate
from torchml.solvers.lbfgs import LBFGS
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import PairedSamples, decompose_scatter, select_shrinkage

# The candidates for α·n_tuples/rank. The largest keeps L at L₀. The default is replaced only by a
# candidate that beats it by `_MIN_Z_SCORE` standard errors.
_PRIOR_STRENGTHS, _DEFAULT_INDEX, _MIN_Z_SCORE = (1000.0, 30.0, 8.0, 2.0, 0.5, 0.1), 2, 0.5
# Each fold holds out every `_HOLDOUT_STRIDE`-th sample. More folds or tuples reduce the variance,
# and cost time.
_HOLDOUT_STRIDE, _N_FOLDS, _MAX_FOLD_TUPLES = 7, 2, 10_000
# With α = 0, the smoothing of the hinge is annealed through these values.
_SMOOTHING_SCHEDULE = (1.0, 0.3, 0.1, 0.03, 0.01)
# Convergence is measured over this many steps. With fewer, one short step would stop a fit early.
_WINDOW_SIZE = 3


def solve_tuples(
    data: PairedSamples, weights: Tensor, config: SolverConfig, stop: StoppingCriteria
) -> Solution:
    """Minimize the mean of `functional.lmnn_objective`, plus α·‖L − L₀‖²/‖L₀‖².

    L₀ and the norm are defined in the coordinates of the shrunk whitening.

    Args:
        data: Similar pair i is a target pair, and dissimilar pair i is its only impostor pair.
        weights: The tuple weights, of shape (n_tuples,).
        config: `alpha="auto"` is cross-validated. With α > 0, the hinge stays smoothed.
        stop: `tol` bounds the relative decrease of the objective per step.

    Returns:
        The solution, with components of shape (rank, n_features).
    """
    basis = select_shrinkage(data, "auto", config.seed).get_basis()
    deltas = torch.stack(data.compute_differences()) @ basis.mT
    positive, negative = (float(delta.square().sum(1).mean()) for delta in deltas)
    scale = (positive or negative or 1) ** -0.5
    deltas, basis = (deltas * scale).float(), basis * scale
    initial, alpha = torch.eye(len(basis)).to(deltas), config.alpha
    if (rank := config.rank) and rank < len(basis):
        eigvecs, _ = decompose_scatter(deltas[1].mT @ deltas[1] - deltas[0].mT @ deltas[0])
        initial = eigvecs[:rank].to(deltas) * (len(basis) / rank) ** 0.5
    objective = _TupleObjective(deltas, weights, initial, config.mu)
    if alpha == "auto":
        sample_indices = torch.cat([data.similar, data.dissimilar])
        alpha = _select_strength(objective, sample_indices, stop) * len(initial) / len(weights)
    point, iterations = initial, 0
    for smoothing in _SMOOTHING_SCHEDULE[: 1 if alpha else None]:
        stage_stop = replace(stop, max_iter=stop.max_iter - iterations)
        solution = replace(objective, alpha=alpha, smoothing=smoothing).minimize(point, stage_stop)
        point, iterations = solution.components, iterations + solution.iterations
    return replace(solution, components=point.double() @ basis, iterations=iterations, alpha=alpha)


@dataclass(frozen=True)
class _TupleObjective:
    """The objective for the pair differences `deltas`, of shape (2, n_tuples, n_features)."""

    deltas: Tensor
    weights: Tensor
    initial: Tensor
    mu: float
    alpha: float = 0.0
    smoothing: float = 1.0

    def minimize(self, start: Tensor, stop: StoppingCriteria) -> Solution:
        deltas, mu, smoothing = self.deltas.flatten(0, 1), self.mu, self.smoothing
        weights = (self.weights / self.weights.sum()).to(deltas)
        penalty_weight = self.alpha / float(self.initial.square().sum())

        def evaluate_objective(point: Tensor) -> tuple[float, Tensor]:
            embedded, offset = precise_matmul(deltas, point.mT), point - self.initial
            positive, negative = torch.linalg.vecdot(embedded, embedded).view(2, -1)
            violation = positive - negative + (1 + smoothing / 2)
            hinge_grad = (violation / smoothing).clamp(0, 1)
            push = mu * hinge_grad * (violation - hinge_grad * smoothing / 2)
            value = weights @ ((1 - mu) * positive + push) + penalty_weight * offset.square().sum()
            distance_grad = torch.stack([1 - mu + mu * hinge_grad, -mu * hinge_grad]) * weights
            gradient = precise_matmul(embedded.mul_(distance_grad.view(-1, 1)).mT, deltas)
            return value.item(), gradient.add_(offset, alpha=penalty_weight).mul_(2)

        optimizer = LBFGS(evaluate_objective, start.contiguous())
        iterations, converged = optimizer.minimize(stop, _WINDOW_SIZE, min_value=0.01)
        return Solution(optimizer.point, optimizer.value, iterations, converged)


def _select_strength(objective: _TupleObjective, indices: Tensor, stop: StoppingCriteria) -> float:
    """Cross-validate by a soft accuracy on the tuples whose `indices` include a held-out sample."""
    step, scores = len(objective.weights) // _MAX_FOLD_TUPLES + 1, []
    deltas, weights = objective.deltas[:, ::step], objective.weights[::step]
    for fold in range(_N_FOLDS):
        if (holdout_mask := (indices[:, ::step] % _HOLDOUT_STRIDE == fold).any(0)).all():
            continue
        train = replace(objective, deltas=deltas[:, ~holdout_mask], weights=weights[~holdout_mask])
        point, margins = train.initial, []
        for strength in _PRIOR_STRENGTHS:
            alpha = strength * len(point) / len(train.weights)
            point = replace(train, alpha=alpha).minimize(point, relax_stopping(stop)).components
            positive, negative = (deltas[:, holdout_mask] @ point.mT).square().sum(2)
            # The factor 10 sets the steepness of the sigmoid that approximates the accuracy.
            margins.append(10 * (negative - positive) / (negative + positive))
        scores.append(torch.stack([margin.nan_to_num().sigmoid() for margin in margins]))
    if not scores:
        return _PRIOR_STRENGTHS[_DEFAULT_INDEX]
    return _PRIOR_STRENGTHS[select_candidate(torch.cat(scores, 1), _DEFAULT_INDEX, _MIN_Z_SCORE)]
