"""The hyperparameters and stopping criteria that a solver takes, and the result it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from torch import Tensor


@dataclass(frozen=True)
class SolverConfig:
    """The hyperparameters of a regularized fit. The last three apply only to the LMNN solvers.

    Attributes:
        rank: The number of components, or None for all.
        alpha: The regularization strength: α of the penalty α·‖L − L₀‖²/‖L₀‖², or LFDA's shrinkage.
            At 0 the objective is the published one, over all samples. "auto" sets it from the data.
        seed: Seeds the subsampling.
        mu: μ, the weight of the hinge term.
        n_neighbors: The number of target neighbors per sample.
        trace_penalty: λ, the weight of the mean of tr Mₜ over the tasks.
    """

    rank: int | None = None
    alpha: float | Literal["auto"] = "auto"
    seed: int = 0
    mu: float = 0.5
    n_neighbors: int = 3
    trace_penalty: float = 0.0


@dataclass(frozen=True)
class StoppingCriteria:
    """The stopping criteria of an iterative solver.

    Attributes:
        tol: The convergence tolerance. Each solver documents what it compares with this.
        max_iter: The maximum number of iterations.
        on_iteration: A callback that runs once per iteration, for a progress bar.
    """

    tol: float
    max_iter: int
    on_iteration: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Solution:
    """The result of a solver.

    Attributes:
        components: L, with M = LᵀL, of shape (rank, n_features).
        value: The final value of the objective.
        iterations: The number of iterations that ran.
        converged: Whether the tolerance was met.
        alpha: The weight α of the penalty on ‖L − L₀‖², if the objective has one.
        blend_weight: The weight of the learned metric in M. The remainder is the initial metric.
    """

    components: Tensor
    value: float
    iterations: int
    converged: bool
    alpha: float = field(default=0.0, kw_only=True)
    blend_weight: float = field(default=1.0, kw_only=True)

    def compose_with(self, transform: Tensor) -> Self:
        """Convert a solution for the features `x @ transform.mT` to a solution for x."""
        return replace(self, components=self.components @ transform)
