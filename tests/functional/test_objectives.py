from itertools import product

import numpy as np
import pytest
import torch
from scipy.linalg import eigh
from torch.autograd import gradcheck, gradgradcheck

from torchml import functional as F

EYE = torch.eye(3, dtype=torch.float64)


def randn64(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def compute_rgml(shared, scatters, differences, cost):
    full = scatters if scatters.ndim == 3 else scatters.diag_embed()
    distances = (differences @ full.inverse() * differences).sum(2)
    weights, priors = torch.full_like(distances, 1 / 5), distances.new_tensor([0.25, 0.75])
    return F.rgml_objective(shared, scatters, distances, weights, priors, cost=cost, coupling=0.3)


def test_lmnn_objective_sums_triplets_and_ignores_padding():
    positive, negative = randn64(4, 2).square(), randn64(4, 5).square()
    triplets = [(i, j, k) for i, j, k in product(range(4), range(2), range(4)) if (i, j) != (0, 1)]
    push = sum(max(0, 2 + positive[i, j] - negative[i, k]) for i, j, k in triplets)
    expected = 0.7 * (positive.sum() - positive[0, 1]) + 0.3 * push
    positive[0, 1], negative[:, 4] = -torch.inf, torch.inf
    value = F.lmnn_objective(positive.requires_grad_(), negative.requires_grad_(), mu=0.3, margin=2)
    value.backward()
    assert value.item() == pytest.approx(expected.item())
    assert positive.grad[0, 1] == negative.grad[:, 4].abs().sum() == 0


@pytest.mark.parametrize("cost", [F.gaussian_cost, F.tyler_cost])
def test_rgml_objective_matches_formula_for_full_and_diagonal_scatters(cost, random_spd):
    shared, scatters, differences, expected = random_spd(3), random_spd(2, 3), randn64(2, 5, 3), 0
    for fraction, scatter, deltas in zip(
        (0.25, 0.75), scatters.numpy(), differences.numpy(), strict=True
    ):
        q = np.array([delta @ np.linalg.solve(scatter, delta) for delta in deltas])
        nll = q.mean() if cost is F.gaussian_cost else 3 * np.log(q).mean()
        coupling = np.square(np.log(eigh(scatter, shared.numpy(), eigvals_only=True))).sum()
        expected += fraction * (nll + np.log(np.linalg.det(scatter)) + 0.3 * coupling)
    assert compute_rgml(shared, scatters, differences, cost).item() == pytest.approx(expected)
    diagonals = shared.diagonal(), scatters.diagonal(0, 1, 2)
    full = compute_rgml(*(diagonal.diag_embed() for diagonal in diagonals), differences, cost)
    torch.testing.assert_close(compute_rgml(*diagonals, differences, cost), full)


def test_gmml_metric_is_stationary_point_of_objective(random_spd):
    similar, dissimilar = random_spd(2, 3)
    gradient = torch.func.grad(F.gmml_objective)(
        F.gmml_metric(similar, dissimilar, 0.5), similar, dissimilar
    )
    assert gradient.abs().max() < 1e-10
    torch.testing.assert_close(F.gmml_metric(similar, dissimilar, 0), similar.inverse())
    torch.testing.assert_close(F.gmml_metric(similar, dissimilar, 1), dissimilar)


def test_multi_task_objectives_match_explicit_metrics():
    x, tasks = randn64(4, 3), [torch.tensor([0, 1]), torch.tensor([3, 1])]
    components, scales, factors = randn64(2, 3), randn64(2, 2), randn64(2, 2, 3)
    deltas = torch.stack([x[a] - x[b] for a, b in tasks])
    kwargs = {"lmnn": lambda z: (z[::2] - z[1::2]).square().sum(), "penalty": 0.4}
    weighted = components.mT @ scales.square().diag_embed() @ components
    for value, common, metrics in [
        (F.subspace_objective(components, scales, x, tasks, **kwargs), 0, weighted),
        (F.multi_task_objective(components, factors, x, tasks, **kwargs), 1, factors.mT @ factors),
    ]:
        distances = torch.einsum(
            "tp,tpq,tq", deltas, common * components.mT @ components + metrics, deltas
        )
        torch.testing.assert_close(value, distances + 0.4 * metrics.mean(0).trace())


@pytest.mark.parametrize("noise_scale", [0, 1e-9, 0.3], ids=["identity", "near_identity", "random"])
@pytest.mark.parametrize("name", ["lmnn", "gaussian", "tyler", "gmml", "itml", "subspace", "sum"])
def test_objectives_pass_gradcheck_and_gradgradcheck(name, noise_scale):
    x, tasks, differences = randn64(6, 3), [torch.arange(6), torch.arange(3)], randn64(2, 5, 3)
    kwargs = {"lmnn": lambda z: z.sin().sum(), "penalty": 0.4}

    def objective(factors):
        matrices = factors.mT @ factors
        distances = ((x[:, None] - x) @ factors[0].mT).square().sum(2)
        return {
            "lmnn": lambda: F.lmnn_objective(
                distances[:2, 2:4], distances[:2, 4:], mu=0.5, margin=9
            ),
            "gaussian": lambda: compute_rgml(
                matrices[0], matrices[1:], differences, F.gaussian_cost
            ),
            "tyler": lambda: compute_rgml(matrices[0], matrices[1:], differences, F.tyler_cost),
            "gmml": lambda: F.gmml_objective(*matrices),
            "itml": lambda: F.itml_objective(*matrices[:2], distances[0, 1:], 1, 5, gamma=2),
            "subspace": lambda: F.subspace_objective(
                factors[0], factors[1, :2], x, tasks, **kwargs
            ),
            "sum": lambda: F.multi_task_objective(factors[0], factors[1:], x, tasks, **kwargs),
        }[name]()

    factors = (EYE + noise_scale * randn64(3, 3, 3)).requires_grad_()
    assert gradcheck(objective, factors, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(objective, factors, fast_mode=True)
    (expected,) = torch.autograd.grad(objective(factors), factors)
    torch.testing.assert_close(torch.func.grad(objective)(factors), expected)
