"""The fast RGML solver: the Aₖ are profiled out in closed form, and Riemannian L-BFGS optimizes A.

After whitening by G, with A⁻¹ = GᵀG, the optimal Aₖ has the eigenvectors of Sₖ. For an eigenvalue s
of Sₖ it has the eigenvalue eᵘ, where s·e⁻ᵘ = 1 + 2λu. Tyler's cost is minimized by iterative
reweighting, as a sequence of Gaussian costs.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.special import wrightomega
from torch import Tensor

from torchml.solvers.anderson import AndersonAccelerator
from torchml.solvers.lbfgs import LBFGS
from torchml.solvers.rgml.problem import ClassScatters, RGMLProblem, ScatterSolution
from torchml.solvers.solution import Solution, StoppingCriteria

# In log-variance per dimension. A longer step may overflow, and a shorter one needs more steps.
_MAX_STEP = 3
# Under Tyler's cost, the eigenvalues of a class with few samples would overflow float64.
_MAX_LOG_EIGENVALUE = 25
# The rounding error of Tyler's cost per dimension, if its pairs are summed in float32.
_FLOAT32_COST_ERROR = 1e-7
# Reweighting has converged when the value decreases by less than this times tol² per dimension.
_REWEIGHTING_TOL_FACTOR = 2000
# Multiplies the step size of the fixed-point iteration.
# A full gradient step overshoots if the classes differ, and a shorter one is slow if they don't.
_DAMPING = 0.7
# The fixed-point iteration stops after this many iterations without a new minimum residual.
# The residual may increase temporarily. A higher limit wastes more steps when it diverges.
_MAX_STALLS = 3
# One step reduces the squared residual by at most about this factor. The value costs half of a
# step, so it is computed only when the step may be the last.
_MAX_RESIDUAL_REDUCTION = 300


class _ClassSpectra(NamedTuple):
    """The eigendecomposition of each log Aₖ in A's frame, for b classes of rank r in q dimensions.

    Attributes:
        log_eigvals: Shape (b, r).
        eigvecs: Shape (b, q, r).
        null_log_eigval: The eigenvalue in the null space of Sₖ, of shape (b, 1).
    """

    log_eigvals: Tensor
    eigvecs: Tensor
    null_log_eigval: Tensor

    def normalize_determinant(self) -> "_ClassSpectra":
        """Rescale to det Aₖ = det A, which is optimal under a scale-invariant cost."""
        log_eigvals, eigvecs, null_log = self
        mean = null_log + (log_eigvals - null_log).sum(1, keepdim=True) / eigvecs.shape[1]
        return _ClassSpectra(
            (log_eigvals - mean).clamp_max(_MAX_LOG_EIGENVALUE), eigvecs, null_log - mean
        )

    def compute_whitenings(self, shared_whitening: Tensor) -> Tensor:
        """Return the maps that whiten each class by Aₖ, of shape (b, q, r), given G."""
        return shared_whitening.mT @ (self.eigvecs * (self.log_eigvals / -2).exp().unsqueeze(1))


class _ProfileObjective:
    """The objective as a function of the whitening G, with its gradient in A's frame."""

    def __init__(self, problem: RGMLProblem) -> None:
        self.problem = problem
        self._terms, self._identity, self._is_tyler, self._barrier = problem
        self._cached_point: Tensor | None = None
        self._spectra: list[_ClassSpectra] = []

    def __call__(self, whitening: Tensor) -> tuple[float, Tensor]:
        gradient, value = self.compute_gradient(whitening), self._barrier * _squared_norm(whitening)
        value -= 2 * float(torch.linalg.slogdet(whitening).logabsdet)
        for term, (log_eigvals, _, null_log) in zip(self._terms, self._spectra, strict=True):
            # Each eigenvalue costs s·e⁻ᵘ + u + λu², which equals null_log/2 + λω·(ω + 2).
            omega = log_eigvals - null_log
            costs = term.couplings * (omega * (omega + 2)).sum(1)
            value += float(term.priors.dot(costs.add_(null_log[:, 0], alpha=len(whitening) / 2)))
        return value, gradient

    def compute_gradient(self, whitening: Tensor) -> Tensor:
        gradient = self._identity.addmm(whitening, whitening.mT, alpha=-self._barrier)
        self._cached_point, self._spectra = whitening, []
        for batch, priors, couplings in self._terms:
            null_log, weights = -0.5 / couplings[:, None], (priors * couplings)[:, None]
            eigvals, eigvecs = batch.decompose_scatters(whitening)
            # With ω = u − null_log, the condition on u is ω + log ω = log(s/2λ) − null_log.
            right_side = (eigvals * -null_log).log_().sub_(null_log).numpy(force=True)
            omega = torch.from_numpy(wrightomega(right_side)).to(eigvals.device)
            axes = eigvecs.mT.flatten(0, 1)
            gradient.addmm_(axes.mT * (omega * weights).flatten(), axes, alpha=-2)
            self._spectra.append(_ClassSpectra(omega + null_log, eigvecs, null_log))
        if self._is_tyler:
            gradient.diagonal().sub_(gradient.trace(), alpha=1 / len(whitening))
        return gradient

    def get_spectra(self, whitening: Tensor) -> list[_ClassSpectra]:
        if self._cached_point is not whitening:
            self.compute_gradient(whitening)
        return [s.normalize_determinant() if self._is_tyler else s for s in self._spectra]

    def reweight_pairs(self, whitening: Tensor) -> float:
        """Update the Gaussian majorizer of Tyler's cost at G, and return the objective there."""
        dim, value = len(whitening), self._barrier * _squared_norm(whitening)
        for term, spectra in zip(self._terms, self.get_spectra(whitening), strict=True):
            mean_logs = term.batch.reweight_pairs(spectra.compute_whitenings(whitening))
            log_eigvals, _, null_log = spectra
            distances = (
                log_eigvals.square().sum(1) + (dim - log_eigvals.shape[1]) * null_log[:, 0].square()
            )
            value += float(term.priors @ (dim * mean_logs + term.couplings * distances))
        return value


def solve_profile(problem: RGMLProblem, stop: StoppingCriteria) -> ScatterSolution:
    """Minimize `problem`. `stop.tol` bounds the root mean square of the gradient's eigenvalues."""
    terms, identity, is_tyler, barrier = problem
    objective = _ProfileObjective(problem)
    # This is the inverse Hessian if all classes have the same scatter matrix.
    step_size = 1 / sum(float(term.priors @ (1 - 1 / (1 + 2 * term.couplings))) for term in terms)
    solution = Solution(identity, torch.inf, 0, False)
    if is_tyler and not any(term.batch.is_low_rank for term in terms):
        solution = _solve_fixed_point(objective, step_size, stop)
    if not solution.converged:
        solution = _minimize_with_lbfgs(objective, solution, step_size, stop)

    whitening, class_scatters = solution.components, []
    coloring, spectra = torch.linalg.inv(whitening), objective.get_spectra(whitening)
    for term, (log_eigvals, eigvecs, null_log) in zip(terms, spectra, strict=True):
        scales = (log_eigvals.exp() - null_log.exp()).clamp_min(0).sqrt()
        factors = (eigvecs * scales.unsqueeze(1)).mT @ coloring.mT
        class_scatters.append(ClassScatters(term.batch.classes, null_log[:, 0].exp(), factors))
    solution = replace(solution, value=solution.value - barrier * _squared_norm(whitening))
    return ScatterSolution(**vars(solution), class_scatters=class_scatters)


def _solve_fixed_point(
    objective: _ProfileObjective, step_size: float, stop: StoppingCriteria
) -> Solution:
    """Iterate one reweighting and one gradient step on (G, S₁, …), with Anderson acceleration.

    It needs fewer and cheaper steps than L-BFGS, but may diverge. It then returns its best iterate.
    """
    batches, point = [term.batch for term in objective.problem.terms], objective.problem.identity
    state = best_state = [point, *(batch.scatter_or_factor for batch in batches)]
    anderson, flat_state, sizes = (
        AndersonAccelerator(),
        _flatten_tensors(state),
        [x.numel() for x in state],
    )
    # The squared residual approximates the remaining decrease of the objective.
    tolerance = 2 * _REWEIGHTING_TOL_FACTOR * stop.tol**2 * len(point) * sum(map(len, state[1:]))
    log_eigvals, error, best_error, best_iteration = (
        point.new_full((), torch.inf),
        torch.inf,
        torch.inf,
        0,
    )
    for iteration in range(stop.max_iter + 1):
        next_point = _retract(point, objective.compute_gradient(point).mul_(-_DAMPING * step_size))
        all_spectra = objective.get_spectra(point)
        previous_log_eigvals, log_eigvals = (
            log_eigvals,
            _flatten_tensors([spectra.log_eigvals for spectra in all_spectra]),
        )
        # An eigenvalue that still decreases toward 0 is visible in `log_eigvals`, not the residual.
        change = max(error, _squared_norm(log_eigvals - previous_log_eigvals))
        if may_converge := change < _MAX_RESIDUAL_REDUCTION * tolerance:
            value = objective.reweight_pairs(point)
        else:
            for batch, spectra in zip(batches, all_spectra, strict=True):
                batch.reweight_pairs(spectra.compute_whitenings(point), compute_cost=False)
        output = _flatten_tensors([next_point, *(batch.scatter_or_factor for batch in batches)])
        error = _squared_norm(residual := output - flat_state)
        if may_converge and error < tolerance:
            return Solution(point, value, iteration, True)
        if error < best_error:
            best_error, best_iteration, best_state = error, iteration, state
        if not error < torch.inf or iteration in (best_iteration + _MAX_STALLS, stop.max_iter):
            break
        stop.on_iteration()
        flat_state = anderson.extrapolate(output, residual)
        state = [flat.view_as(x) for flat, x in zip(flat_state.split(sizes), state, strict=True)]
        point = state[0].div_((torch.linalg.slogdet(state[0]).logabsdet / len(point)).exp())
        for batch, scatters in zip(batches, state[1:], strict=True):
            batch.scatter_or_factor = scatters
    for batch, scatters in zip(batches, best_state[1:], strict=True):
        batch.scatter_or_factor = scatters
    return Solution(best_state[0], torch.inf, iteration, False)


def _minimize_with_lbfgs(
    objective: _ProfileObjective, initial: Solution, step_size: float, stop: StoppingCriteria
) -> Solution:
    """Continue from `initial` by L-BFGS. Under Tyler's cost, a reweighting precedes each step."""
    terms, identity, is_tyler, _ = objective.problem
    # Tyler's cost requires det G = 1, which only the geodesic preserves.
    retract, dim = _follow_geodesic if is_tyler else _apply_step, len(identity)
    optimizer = LBFGS(objective, initial.components, step_size, retract, _MAX_STEP * dim**0.5)
    iterations, value = initial.iterations, torch.inf
    while True:
        if is_tyler:
            previous_value, value = value, objective.reweight_pairs(optimizer.point)
            # Only rounding can increase the value, which happens once a class is ill-conditioned.
            has_increased = value > previous_value + _FLOAT32_COST_ERROR * dim
            if has_increased and sum(term.batch.use_float64() for term in terms):
                previous_value, value = torch.inf, objective.reweight_pairs(optimizer.point)
            optimizer.warm_start(objective, optimizer.point)
            # The decrease from a reweighting also reflects the gradient with respect to the Aₖ.
            error = (previous_value - value) / _REWEIGHTING_TOL_FACTOR
        else:
            value, error = optimizer.value, _squared_norm(optimizer.gradient)
        if (converged := error < stop.tol**2 * dim) or iterations == stop.max_iter:
            return Solution(optimizer.point, value, iterations, converged)
        iterations += 1
        stop.on_iteration()
        if not optimizer.step() and not is_tyler:  # Rounding error prevents any further decrease.
            return Solution(optimizer.point, value, iterations, True)


def _flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _squared_norm(tensor: Tensor) -> float:
    return tensor.norm().item() ** 2


def _apply_step(whitening: Tensor, step: Tensor) -> Tensor:
    # The retraction is monotonic only for eigenvalues of `step` up to 2.
    return (_retract if _squared_norm(step) < 4 else _follow_geodesic)(whitening, step)


def _follow_geodesic(whitening: Tensor, step: Tensor) -> Tensor:
    """Apply the exponential map, which also parallel-transports the frame."""
    return torch.linalg.matrix_exp(step / -2) @ whitening


def _retract(whitening: Tensor, step: Tensor) -> Tensor:
    """Approximate `_follow_geodesic` to second order, which is much cheaper."""
    return whitening.addmm(step, whitening.addmm(step, whitening, alpha=-1 / 4), alpha=-1 / 2)
