"""The estimators that run an iterative solver, with a progress bar and a convergence warning."""

import os
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from torchml.estimators.base.metric import Device, MetricEstimator, WeightedEstimator
from torchml.solvers.solution import Solution, StoppingCriteria

_PROGRESS_DELAY_SECONDS = 3
_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"


@dataclass(eq=False, repr=False, kw_only=True)
class IterativeEstimator(MetricEstimator):
    """An estimator with an iterative solver. Each subclass documents the shared parameters.

    Attributes:
        objective_: The final value of the objective.
        n_iter_: The number of iterations.
        converged_: Whether the solver met `tol` within `max_iter` iterations.
    """

    tol: float = 1e-3
    max_iter: int = 1000
    verbose: bool = True
    random_state: Any = 0
    device: Device = None

    def _solve[Result: Solution](self, solver: Callable[..., Result]) -> Result:
        """Call `_run_solver`, and set `objective_`, `n_iter_` and `converged_`."""
        solution = self._run_solver(solver)
        self.objective_, self.converged_ = solution.value, solution.converged
        self.n_iter_ = max(1, solution.iterations)
        return solution

    def _solve_regularized(self: Any, solve: Callable[..., Any], *data: Any, **options: Any) -> Any:
        """Call `_solve` with `alpha` and the `SolverConfig` `options`, and store L and `alpha_`."""
        config = self._create_config(self.alpha, **options)
        solution = self._solve(partial(solve, *data, config))
        self._set_components(solution.components, config.rank)
        self.alpha_ = solution.alpha
        return solution

    def _run_solver[Result: Solution](self, solver: Callable[..., Result]) -> Result:
        name, delay = type(self).__name__, _PROGRESS_DELAY_SECONDS
        with tqdm(desc=name, delay=delay, leave=False, disable=not self.verbose) as progress:
            solution = solver(stop=StoppingCriteria(self.tol, self.max_iter, progress.update))
        if not solution.components.isfinite().all():
            raise ValueError("the metric overflowed. Rescale the features or the parameters")
        if not solution.converged:
            message = (
                f"{name} did not converge in max_iter={self.max_iter} iterations. The metric is "
                "usable but not optimal, so raise max_iter or tol"
            )
            warnings.warn(message, ConvergenceWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))
        return solution


@dataclass(eq=False, repr=False)
class KernelEstimator(WeightedEstimator, IterativeEstimator):
    """The base of `NCA` and `MLKR`, which predict each sample from the others by a softmax kernel.

    Unless `alpha` is 0 they merge duplicates, which would predict each other under any metric.
    """

    n_components: int | None = None
    _: KW_ONLY
    alpha: float | Literal["auto"] = "auto"
    tol: float = 3e-4
