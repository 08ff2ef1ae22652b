"""Minimize the LMNN objective by L-BFGS on an active set of impostors.

Each round searches all samples for impostors, and then takes some steps on those impostors only.
The fit converges when a round makes no progress and the next search confirms its value.

- L-BFGS needs a smooth objective, so the hinge is Huber-smoothed. Without a penalty, the smoothing
  is reduced whenever progress stalls.
- While the impostors exceed a budget, each round draws a new subsample of them. The budget doubles
  when sampling noise limits progress. At the maximum budget, the steps remain stochastic.
- Steps on the active set can create new impostors. If a search shows that, the next round adds a
  proximal term, whose weight is the last round's prediction error per squared displacement.
- The optimum often has low rank, so negligible directions are pruned to make steps cheaper.
"""

from math import inf

from torch import Tensor

from torchml.solvers.lbfgs import LBFGS
from torchml.solvers.lmnn import triplets
from torchml.solvers.lmnn.model import MarginModel
from torchml.solvers.lmnn.triplets import TargetNeighbors
from torchml.solvers.solution import Solution, StoppingCriteria

# Longer rounds need fewer searches, but their active set becomes more stale.
_STEPS_PER_ROUND = (4, 6, 9, 13, 20)
# Multiplies the smoothing at each stall. A lower factor gives fewer but harder stages.
_SMOOTHING_DECAY = 0.3
# Multiplies the squared search radius. A larger active set needs fewer rounds, but slows each step.
_RADIUS_FACTOR = 1.15
# A larger budget of impostors reduces the gradient noise, and costs time and memory.
_IMPOSTORS_PER_SAMPLE, _MIN_BUDGET, _MAX_BUDGET = 30, 20_000, 2_000_000
# Up to this many triplets, evaluating all of them is faster than searching.
_MAX_DENSE_TRIPLETS = 2**17
# In multiplications: the cost of comparing one distance, and the maximum cost of one search.
_COMPARISON_COST, _MAX_SEARCH_COST = 64, 2**38
# The objective tends to 0 on separable data, so a decrease is relative to at least this value.
_MIN_VALUE = 0.01


class _ActiveSetObjective:
    """The objective on the current active set, and the search that updates the set."""

    def __init__(self, model: MarginModel, targets: TargetNeighbors, mu: float) -> None:
        self.model, self._task_classes, self._targets = model, model.task_classes, targets
        self.loss = triplets.SmoothedHingeLoss(targets, mu, x := model.features)
        self.proximal_weight, self.stride, self._min_stride, self._n_impostors = 0.0, 1, 1, 0
        k, n_samples = targets.indices.shape
        self._max_budget = max(_MAX_BUDGET, 2 * n_samples)
        self._budget = min(max(_MIN_BUDGET, _IMPOSTORS_PER_SAMPLE * n_samples), self._max_budget)
        self.is_dense = len(model.task_classes) == 1 and k * n_samples**2 <= _MAX_DENSE_TRIPLETS
        if self.is_dense:
            self.loss.triplets = triplets.DenseTriplets(targets, model.task_classes[0], x)

    def __call__(self, point: Tensor) -> tuple[float, Tensor]:
        value, gradient = self.model.evaluate(point, self.loss)
        if self.proximal_weight:
            value += self.proximal_weight * self.measure_drift(point)
            gradient.add_(point - self._search_point, alpha=2 * self.proximal_weight)
        return value, gradient

    def measure_drift(self, point: Tensor) -> float:
        """Return the squared distance from `point` to the point of the last search."""
        return point.dist(self._search_point).item() ** 2

    def update_active_set(self, point: Tensor, round_index: int) -> None:
        self._search_point = point
        if self.is_dense:
            return
        embeddings = self.model.embed(point)
        radii = self._targets.compute_distances(embeddings).amax(0)
        radii.add_(1 + self.loss.smoothing / 2).mul_(_RADIUS_FACTOR)
        cost = max(map(len, self._task_classes)) ** 2 * (embeddings.shape[1] + _COMPARISON_COST)
        self._min_stride = cost // _MAX_SEARCH_COST + 1
        stride = max(self._min_stride, self._n_impostors // self._budget)
        impostors, self.stride = triplets.find_impostors(
            embeddings, self._task_classes, radii, self._budget, stride, round_index
        )
        self._n_impostors = self.stride * impostors.shape[1]
        vars(self.loss).pop("triplets", None)  # Free the old set first, to halve the peak memory.
        self.loss.triplets = triplets.ActiveSet(self._targets, impostors, self.stride, embeddings)

    def increase_budget(self) -> bool:
        """Double the budget if that can enlarge the subsample, and return whether it did."""
        if self.stride == self._min_stride or self._budget >= self._max_budget:
            return False
        self._budget = min(2 * self._budget, self._max_budget)
        return True


def minimize_lmnn(
    model: MarginModel, targets: TargetNeighbors, mu: float, stop: StoppingCriteria
) -> Solution:
    """Minimize the mean LMNN objective of the model's embeddings, plus the model's penalty.

    Args:
        model: Holds the initial point, and maps a point to the tasks' concatenated embeddings.
        targets: The target neighbors, as indices into the embeddings.
        mu: μ, the weight of the hinge term.
        stop: `tol` bounds the relative decrease of the objective.

    Returns:
        A solution whose `components` is the final point, in float64.
    """
    point = model.initial_point.to(model.features).contiguous()
    objective = _ActiveSetObjective(model, targets, mu)
    objective.update_active_set(point, round_index=0)
    optimizer = LBFGS(objective, point)
    iterations = round_index = stalled_rounds = 0
    best_value, converged = inf, False
    if objective.is_dense:
        iterations, converged = _run_round(optimizer, objective, stop.max_iter, stop)
    while not converged and iterations < stop.max_iter:
        previous_value = optimizer.value
        max_steps = _STEPS_PER_ROUND[min(round_index, len(_STEPS_PER_ROUND) - 1)]
        max_steps = min(max_steps, stop.max_iter - iterations)
        n_steps, round_converged = _run_round(optimizer, objective, max_steps, stop)
        iterations, round_index = iterations + n_steps, round_index + 1
        drift = objective.measure_drift(optimizer.point)
        predicted_value = optimizer.value - objective.proximal_weight * drift

        point = optimizer.point if round_converged else model.prune_rank(optimizer.point)
        objective.update_active_set(point, round_index)
        if point is optimizer.point:
            optimizer.warm_start(objective, point)
        else:
            optimizer = LBFGS(objective, point, optimizer.inverse_hessian.scale)

        error, tolerance = optimizer.value - predicted_value, _get_tolerance(optimizer, stop)
        # The active set was stale if the search cancels over 30% of the predicted decrease.
        was_stale = error > max(tolerance, 0.3 * (previous_value - predicted_value))
        objective.proximal_weight /= 4
        if was_stale and drift:
            objective.proximal_weight = max(objective.proximal_weight, error / drift)
        if objective.stride == 1:
            converged = round_converged and error < tolerance
        elif (round_converged or was_stale) and not objective.increase_budget():
            stalled_rounds = stalled_rounds + 1 if optimizer.value > best_value - tolerance else 0
            best_value, converged = min(best_value, optimizer.value), stalled_rounds == 2
    value = optimizer.value
    if not model.is_penalized:
        objective.loss.smoothing = 1e-6  # Report the value under the exact hinge.
        value = objective.loss(model.embed(optimizer.point)).item()
    return Solution(optimizer.point.double(), value, iterations, converged)


def _run_round(
    optimizer: LBFGS, objective: _ActiveSetObjective, max_steps: int, stop: StoppingCriteria
) -> tuple[int, bool]:
    """Take steps on one active set. Return their number, and whether they converged on that set."""
    stall_count, loss, weight = 0, objective.loss, objective.proximal_weight
    for n_steps in range(1, max_steps + 1):
        previous_value = optimizer.value
        stall_count += 1 if optimizer.step() else 2
        stop.on_iteration()
        tolerance = _get_tolerance(optimizer, stop)
        if previous_value - optimizer.value > loss.smoothing * tolerance:
            stall_count = 0
        # The error that the smoothing causes is of the order of its square.
        is_last_stage = objective.model.is_penalized or loss.smoothing**2 < 10 * stop.tol
        if stall_count >= (2 if is_last_stage else 1):
            if weight and weight * objective.measure_drift(optimizer.point) > tolerance:
                return n_steps, False
            if is_last_stage:
                return n_steps, True
            loss.smoothing, stall_count = loss.smoothing * _SMOOTHING_DECAY, 0
            optimizer.warm_start(objective, optimizer.point)
    return max_steps, False


def _get_tolerance(optimizer: LBFGS, stop: StoppingCriteria) -> float:
    return stop.tol * max(optimizer.value, _MIN_VALUE)
