"""The LMNN solvers' manual values and gradients match autograd on `torchml.functional`."""

from functools import partial

import pytest
import torch
from torch.nn.functional import huber_loss

from torchml.functional import lmnn_objective, multi_task_objective, subspace_objective
from torchml.solvers.lmnn.model import MarginModel
from torchml.solvers.lmnn.preconditioning import Preconditioning
from torchml.solvers.lmnn.triplets import (
    ActiveSet,
    DenseTriplets,
    SmoothedHingeLoss,
    TargetNeighbors,
)
from torchml.solvers.multi_task.models import AdditiveModel, SubspaceModel
from torchml.stats import LabeledSamples, MultiTaskSamples, TaskIndices

# Class 2 has two samples, so one of their two target neighbors is padding.
CLASSES = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2])
TASKS = [TaskIndices(torch.arange(9), CLASSES), TaskIndices(torch.arange(9).flip(0), CLASSES)]


def sum_smoothed_hinges(thresholds, distances):
    violations = (thresholds[:, :, None] - distances[:, None]).relu()
    return huber_loss(violations, torch.zeros_like(violations), reduction="sum", delta=0.5) / 0.5


def compute_reference_loss(embeddings, targets, is_negative):
    distances = (embeddings[:, None] - embeddings).square().sum(2)
    indices = targets.indices.mT
    valid_mask = indices != torch.arange(len(indices))[:, None]
    positive, negative = (
        distances.gather(1, indices).where(valid_mask, -torch.inf),
        distances.where(is_negative, 1e9),
    )
    return (
        lmnn_objective(positive, negative, mu=0.3, margin=1.25, hinges=sum_smoothed_hinges)
        / valid_mask.sum()
    )


def make_problem(n_tasks, use_active_set=True):
    """Return features, the solver's loss on `n_tasks` tasks, and the same loss for autograd."""
    x = 100 + torch.randn(9, 4).double()  # The offset keeps the models in float64.
    targets = TargetNeighbors.concatenate(
        [TargetNeighbors.from_data(LabeledSamples(x, CLASSES), 2)] * n_tasks
    )
    is_negative = torch.block_diag(*[CLASSES.ne(CLASSES[:, None])] * n_tasks)
    loss, like = SmoothedHingeLoss(targets, 0.3, x), x.repeat(n_tasks, 1)
    loss.smoothing, loss.triplets = 0.5, DenseTriplets(targets, CLASSES, like)
    if use_active_set:
        loss.triplets = ActiveSet(targets, is_negative.nonzero().mT, 1, like)
    return x, loss, partial(compute_reference_loss, targets=targets, is_negative=is_negative)


def assert_matches_autograd(model, loss, objective):
    point = model.initial_point + 0.3 * torch.randn_like(model.initial_point)
    value, gradient = model.evaluate(point, loss)
    expected = objective(point.requires_grad_())
    assert value == pytest.approx(expected.item())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, point)[0])


@pytest.mark.parametrize("use_active_set", [False, True])
def test_single_task_gradient_matches_autograd(use_active_set):
    x, loss, reference = make_problem(1, use_active_set)
    initial, weights = torch.eye(4).double(), torch.rand(4).double()

    def objective(point):
        return reference(x @ point.mT) + (weights * (point - initial).square()).sum()

    assert_matches_autograd(MarginModel(x, [CLASSES], initial, weights), loss, objective)


@pytest.mark.parametrize("model_class", [SubspaceModel, AdditiveModel])
def test_multi_task_gradient_matches_autograd(model_class):
    (x, loss, reference), norms = make_problem(2), torch.rand(4).double() + 0.5
    setup = Preconditioning(norms.rsqrt().diag(), torch.eye(4).double(), norms, 0.7 * norms, 1, 1)
    data = MultiTaskSamples(x, TASKS, TASKS)
    model = model_class(data, setup, 0.4, *[9.0] * (model_class is SubspaceModel))
    inputs = x, [task.indices for task in TASKS]

    def objective(point):
        components, per_task = model.split_point(point)
        if model_class is AdditiveModel:
            value = multi_task_objective(
                components, per_task, *inputs, lmnn=reference, penalty=0.4 * norms
            )
            return value + 0.7 * (norms * (components - setup.initial).square()).sum()
        value = subspace_objective(
            components, per_task, *inputs, lmnn=reference, penalty=0.4 * norms
        )
        coupling = per_task.var(0, correction=0).sum()
        # The nearest rotation of an orthonormal L₀ has singular values of 1.
        rotation_penalty = (torch.linalg.svdvals(components * norms.sqrt()) - 1).square().sum()
        return value + coupling + 0.7 * rotation_penalty

    assert_matches_autograd(model, loss, objective)
