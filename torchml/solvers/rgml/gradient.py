"""The published RGML solver: Riemannian gradient descent on a product of K + 1 SPD manifolds.

A point stacks the Cholesky factors of A, A₁, A₂, …. Each gradient is in its matrix's moving frame.
"""

import torch
from torch import Tensor

from torchml.functional import gaussian_cost, rgml_objective, tyler_cost
from torchml.linalg import invert_triangular
from torchml.solvers.lbfgs import LBFGS
from torchml.solvers.rgml.problem import ClassScatters, RGMLProblem, ScatterSolution
from torchml.solvers.solution import StoppingCriteria


def solve_gradient(problem: RGMLProblem, stop: StoppingCriteria) -> ScatterSolution:
    """Minimize `problem` by gradient descent with the Barzilai-Borwein step size.

    `stop.tol` bounds the gradient norm per dimension, with the class priors divided out.
    """
    terms, identity, is_tyler, barrier = problem
    batch_sizes = [len(term.priors) for term in terms]
    priors = torch.cat([term.priors for term in terms])
    couplings = torch.cat([term.couplings for term in terms])
    cost = tyler_cost if is_tyler else gaussian_cost

    def evaluate_objective(factors: Tensor) -> tuple[float, Tensor]:
        """Return the value and the published gradients. Autograd would double the time of a fit."""
        inverses = invert_triangular(factors)
        whitenings = inverses[1:]
        if is_tyler:
            batches = zip(terms, whitenings.split(batch_sizes), strict=True)
            mean_logs = torch.cat([term.batch.reweight_pairs(maps) for term, maps in batches])
        scatters = whitenings.mT @ torch.cat([t.batch.get_scatters() for t in terms]) @ whitenings
        # A class costs as much as one pair at its mean distance, or for Tyler the geometric mean.
        distances = (mean_logs.exp() if is_tyler else scatters.diagonal(0, 1, 2).sum(1))[:, None]
        # In A's frame, A is the identity and log det A is subtracted from each log det Aₖ.
        ratios, pairs = factors[1:] @ inverses[0], (distances, torch.ones_like(distances))
        eigvals, right = torch.linalg.eigh(ratios.mT @ ratios)
        barrier_term = barrier * inverses[0].mT @ inverses[0]
        value = rgml_objective(None, eigvals, *pairs, priors, cost=cost, coupling=couplings)
        value += 2 * factors[0].diagonal().log().sum() + barrier_term.trace()

        # `left` and `right` are the singular vectors of `ratios`.
        left = ratios @ right * eigvals.rsqrt().unsqueeze(1)
        eigval_grad = (2 * (priors * couplings)[:, None] * eigvals.log()).unsqueeze(1)
        shared_grad = -((right * eigval_grad) @ right.mT).sum(0) - barrier_term
        class_grad = priors[:, None, None] * (identity - scatters) + (left * eigval_grad) @ left.mT
        gradient = torch.cat([shared_grad[None], class_grad])
        if is_tyler:  # Project onto the tangent space of the unit-determinant matrices.
            gradient -= gradient.diagonal(0, 1, 2).mean(1)[:, None, None] * identity
        return value.item(), gradient

    def retract(factors: Tensor, step: Tensor) -> Tensor:
        """Apply I + W + W²/2 in each frame, with W clipped to the range where that is monotonic."""
        step = step / torch.linalg.matrix_norm(step @ step, keepdim=True).clamp_min(1).sqrt()
        update = torch.linalg.cholesky(identity + step + step @ step / 2, upper=True)
        if is_tyler:
            update /= update.diagonal(0, 1, 2).log().mean(1).exp()[:, None, None]
        return update @ factors

    initial = identity.repeat(len(priors) + 1, 1, 1)
    optimizer = LBFGS(evaluate_objective, initial, 1.0, retract, use_history=False)
    matrix_weights = torch.cat([priors.new_ones(1), priors])
    iterations, converged = 0, False
    while not converged and iterations < stop.max_iter:
        iterations += 1
        stop.on_iteration()
        stalled = not optimizer.step()
        squared_norm = float((optimizer.gradient.square().sum((1, 2)) / matrix_weights).sum())
        converged = stalled or squared_norm < stop.tol**2 * len(identity)

    class_scatters = [
        ClassScatters(term.batch.classes, torch.zeros_like(term.priors), factors)
        for term, factors in zip(terms, optimizer.point[1:].split(batch_sizes), strict=True)
    ]
    whitening = invert_triangular(optimizer.point[0]).mT
    value = optimizer.value - barrier * float(whitening.square().sum())
    return ScatterSolution(whitening, value, iterations, converged, class_scatters)
