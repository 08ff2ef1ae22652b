"""Limited-memory BFGS with a step-by-step interface.

Unlike in `torch.optim.LBFGS`, a step takes about 12 tensor operations at any history size, and the
history is preserved when the objective changes.
"""

from collections.abc import Callable

from torch import Tensor

from torchml.solvers.solution import StoppingCriteria

# Maps a point to the objective's value and gradient. The gradient has the shape of the point.
Objective = Callable[[Tensor], tuple[float, Tensor]]

# History size times parameter count. A longer history needs fewer steps, but each is slower.
_MAX_HISTORY_NUMEL = 2**19
# The standard constant of the Armijo condition, and the iteration limit of the line search.
_SUFFICIENT_DECREASE, _MAX_BACKTRACKS = 1e-4, 12


class _InverseHessian:
    """The inverse Hessian approximation from the recent steps S and gradient differences Y.

    It uses the compact form of Byrd, Nocedal and Schnabel (1994), where R is the upper triangle of
    SYᵀ. R⁻¹ is updated instead of R, so S and Y can be stored in a ring buffer.
    """

    def __init__(self, point: Tensor, scale: float, use_history: bool) -> None:
        # The history holds 6 to 40 steps, depending on the parameter count.
        size = min(40, max(6, _MAX_HISTORY_NUMEL // point.numel())) if use_history else 0
        self._steps, self._grad_diffs = point.new_zeros(2, size, point.numel())
        self._r_inverse, self._r_diagonal = point.new_zeros(size, size), point.new_zeros(size)
        self.scale, self._n_updates = scale, 0

    def compute_step(self, gradient: Tensor) -> Tensor:
        """Return the quasi-Newton step for a 1-D `gradient`."""
        if not self._n_updates:
            return gradient * -self.scale
        # These are the coefficients of the first and second loop of the two-loop recursion.
        alphas = self._r_inverse.mv(self._steps.mv(gradient))
        step = gradient.addmv(self._grad_diffs.mT, alphas, beta=-self.scale, alpha=self.scale)
        betas = alphas.mul_(self._r_diagonal).addmv_(self._grad_diffs, step) @ self._r_inverse
        return step.addmv_(self._steps.mT, betas, alpha=-1)

    def update_history(self, step: Tensor, grad_diff: Tensor) -> None:
        """Add a step and its gradient difference, if they satisfy the curvature condition."""
        curvature, squared_norm = step.dot(grad_diff).item(), grad_diff.dot(grad_diff).item()
        if not curvature > 1e-8 * self.scale * squared_norm > 0:
            return
        self.scale = curvature / squared_norm
        if not len(self._steps):
            return
        slot = self._n_updates % len(self._steps)
        self._steps[slot], self._grad_diffs[slot] = step, grad_diff
        row, column = self._r_inverse[slot].zero_(), self._r_inverse[:, slot].zero_()
        column.add_(self._r_inverse.mv(self._steps.mv(grad_diff)), alpha=-1 / curvature)
        self._r_diagonal[slot], row[slot] = curvature, 1 / curvature
        self._n_updates += 1

    def clear_history(self) -> bool:
        """Fall back to steepest descent, and return whether the history had any entries."""
        n_updates, self._n_updates = self._n_updates, 0
        self._r_inverse.zero_()
        return n_updates > 0


class LBFGS:
    """An L-BFGS minimizer with a backtracking line search, optionally on a manifold.

    Args:
        objective: Returns the value and the gradient at a point.
        point: The initial point, of any shape.
        scale: The initial step size. By default, the first step is 0.1 times the norm of `point`.
        retract: Applies a step to a point. On a manifold, steps and gradients are expressed in a
            moving frame, so the history needs no transport.
        max_step_norm: The maximum norm of a step.
        use_history: If False, this is gradient descent with the Barzilai-Borwein step size.

    Attributes:
        point, value, gradient: The current iterate.

    Examples:
        >>> import torch
        >>> optimizer = LBFGS(lambda x: (float((x - 3) @ (x - 3)), 2 * (x - 3)), torch.ones(2))
        >>> stop = StoppingCriteria(tol=1e-6, max_iter=20)
        >>> _ = optimizer.minimize(stop, window_size=3, min_value=1)
        >>> optimizer.point.round(decimals=3)
        tensor([3., 3.])
    """

    def __init__(
        self,
        objective: Objective,
        point: Tensor,
        scale: float | None = None,
        retract: Callable[[Tensor, Tensor], Tensor] = Tensor.add,
        max_step_norm: float | None = None,
        use_history: bool = True,
    ) -> None:
        self.warm_start(objective, point)
        if scale is None:
            scale = 0.1 * float(point.norm()) / (float(self.gradient.norm()) or 1)
        self.inverse_hessian = _InverseHessian(point, scale, use_history)
        self._retract, self._max_step_norm = retract, max_step_norm

    def warm_start(self, objective: Objective, point: Tensor) -> None:
        """Continue from `point` on a similar `objective`, preserving the history."""
        self._objective, self.point = objective, point
        self.value, self.gradient = objective(point)

    def minimize(
        self, stop: StoppingCriteria, window_size: int, min_value: float
    ) -> tuple[int, bool]:
        """Take steps until the mean relative decrease per step is below `stop.tol`.

        Args:
            stop: The stopping criteria.
            window_size: The number of recent steps in the mean.
            min_value: The decrease is relative to max(value, `min_value`).

        Returns:
            The number of steps, and whether the tolerance was met.
        """
        values, converged = [self.value], False
        while not converged and len(values) <= stop.max_iter:
            stop.on_iteration()
            converged = not self.step(stop.tol * max(self.value, min_value) / 10)
            values.append(self.value)
            if len(values) > window_size:
                decrease = values[-window_size - 1] - self.value
                converged |= decrease < window_size * stop.tol * max(self.value, min_value)
        return len(values) - 1, converged

    def step(self, min_decrease: float = 0) -> bool:
        """Take one step, and return whether it decreased the value.

        Args:
            min_decrease: Backtracking stops when the predicted decrease is below this.
        """
        gradient = self.gradient.view(-1)
        step = self.inverse_hessian.compute_step(gradient)
        if self._max_step_norm:
            step /= max(1, step.norm().item() / self._max_step_norm)
        predicted_change = step.dot(gradient).item()
        for _ in range(_MAX_BACKTRACKS if predicted_change < 0 else 0):
            point = self._retract(self.point, step.view_as(self.point))
            value, new_gradient = self._objective(point)
            if (change := value - self.value) <= _SUFFICIENT_DECREASE * predicted_change:
                self.inverse_hessian.update_history(step, new_gradient.view(-1) - gradient)
                self.point, self.value, self.gradient = point, value, new_gradient
                return True
            # The minimizer of the quadratic interpolant, or 0.1 if the value is NaN.
            factor = max(0.1, predicted_change / (2 * (predicted_change - change)))
            step, predicted_change = step.mul_(factor), predicted_change * factor
            if -predicted_change < min_decrease:
                break
        return self.inverse_hessian.clear_history() and self.step(min_decrease)
