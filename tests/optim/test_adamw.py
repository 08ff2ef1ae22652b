import copy
import io
from functools import partial

import geoopt
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchml import knn_accuracy
from torchml.manifolds import SPD, PositiveDiagonal, UnitDetSPD
from torchml.nn import (
    LMNNLoss,
    Mahalanobis,
    MetricHead,
    MultiTaskMahalanobis,
    RGMLLoss,
    SharedSubspace,
)
from torchml.optim import RiemannianAdamW


def create_network():
    return nn.Sequential(nn.Linear(6, 6), Mahalanobis(6))


@pytest.mark.parametrize("maximize", [False, True])
def test_euclidean_parameters_match_adamw(maximize, blobs, fit):
    actual = nn.Linear(6, 3)
    expected = copy.deepcopy(actual)
    for model, optimizer_class in (
        (actual, RiemannianAdamW),
        (expected, partial(torch.optim.AdamW, fused=True)),
    ):
        optimizer = optimizer_class(
            model.parameters(), lr=0.01, weight_decay=0.3, maximize=maximize
        )
        fit(model, LMNNLoss(), *blobs, count=10, optimizer=optimizer)
    assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_moments_in_another_memory_format_give_the_same_step():
    results, grads = [], torch.randn(2, 4, 3, 2, 2)
    for layout in (torch.contiguous_format, torch.channels_last):
        weight = nn.Parameter(torch.ones(4, 3, 2, 2).to(memory_format=layout))
        optimizer = RiemannianAdamW([weight])
        for grad in grads:
            weight.grad = grad
            optimizer.step()
            state = optimizer.state[weight]
            state |= {name: value.contiguous() for name, value in state.items()}
        results.append(weight)
    assert_close(*results)


def test_nearly_singular_matrix_is_regularized_and_updated():
    layer = Mahalanobis.from_metric(torch.ones(8, 8) + 1e-6 * torch.eye(8))
    optimizer = RiemannianAdamW(layer.parameters(), lr=0.1)
    for _ in range(5):
        layer.weight.grad = torch.eye(8)
        optimizer.step()
    assert SPD().fault(layer.weight) is None
    assert layer.weight.trace() < 7


@pytest.mark.parametrize("manifold", [geoopt.Sphere(), geoopt.Stiefel(), geoopt.PoincareBall()])
def test_other_manifolds_match_geoopt(manifold):
    start, grads = manifold.projx(0.1 * torch.randn(5, 3)).detach(), torch.randn(5, 5, 3)
    results = []
    for optimizer_class in (RiemannianAdamW, geoopt.optim.RiemannianAdam):
        point = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
        optimizer = optimizer_class([point], lr=0.05)
        for grad in grads:
            point.grad = grad.clone()
            optimizer.step()
        results.append(point.detach())
    assert_close(*results)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("manifold", [SPD(), UnitDetSPD()], ids=str)
def test_converges_to_inverse_covariance(manifold, maximize, random_spd):
    covariance = random_spd(5)
    point = geoopt.ManifoldParameter(torch.eye(5).double(), manifold=manifold)
    optimizer = RiemannianAdamW([point], lr=0.05, weight_decay=0.5, maximize=maximize)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(400):
        optimizer.zero_grad()
        cost = (covariance * point).sum() - point.logdet()
        (-cost if maximize else cost).backward()
        optimizer.step()
        schedule.step()
    assert manifold.dist(point, manifold.projx(covariance.inverse())) < 1e-4


def sum_log_traces(module):
    """Return the sum of log tr X over the module's matrices."""
    points = (p for p in module.parameters() if isinstance(p, geoopt.ManifoldParameter))
    return sum(point.manifold.trace(point).log().sum().item() for point in points)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (Mahalanobis(13), LMNNLoss()),
        lambda: (MetricHead(Mahalanobis(13)), LMNNLoss()),
        lambda: (MultiTaskMahalanobis(13, 1), LMNNLoss()),
        lambda: (SharedSubspace(13, 8, 1), LMNNLoss()),
        lambda: (nn.Linear(13, 13), RGMLLoss(3, 13, coupling=1e-9)),
    ],
)
def test_scale_invariant_loss_preserves_the_trace(build):
    x, y = (torch.tensor(values) for values in load_wine(return_X_y=True))
    model, loss = modules = copy.deepcopy(nn.ModuleList(build()))
    optimizer, start = RiemannianAdamW(modules.parameters(), lr=0.05), sum_log_traces(modules)
    for indices in torch.randint(178, (100, 32)):
        optimizer.zero_grad()
        loss(model(x[indices].float()).flatten(1), y[indices]).backward()
        optimizer.step()
    assert sum_log_traces(modules) == pytest.approx(start, abs=0.025)
    assert knn_accuracy(model(x.float()).flatten(1), y) > knn_accuracy(x, y)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_scale_dependent_loss_reaches_optimal_scale(scale):
    layer = Mahalanobis(4)
    optimizer = RiemannianAdamW(layer.parameters(), lr=0.2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    for _ in range(300):
        optimizer.zero_grad()
        SPD().dist2(layer.weight, scale * torch.eye(4)).backward()
        optimizer.step()
        schedule.step()
    assert_close(layer.weight / scale, torch.eye(4), atol=0.01, rtol=0)


@pytest.mark.parametrize("dim", [64, 256, 512])
def test_step_norm_is_independent_of_dimension(dim):
    layer = Mahalanobis(dim)
    layer.weight.grad = 1e3 * torch.randn(dim, dim)
    RiemannianAdamW(layer.parameters(), lr=1e-3).step()
    change = torch.linalg.matrix_norm(layer.weight - torch.eye(dim), 2)
    assert change.item() == pytest.approx(0.016, rel=0.1)


@pytest.mark.parametrize("manifold", [SPD(), UnitDetSPD()], ids=str)
def test_stays_on_the_manifold_for_thousands_of_float32_steps(manifold):
    # One matrix takes a random walk, one is driven to low rank, one toward zero, and the last has
    # noise around a well-conditioned optimum if its determinant is fixed.
    points = geoopt.ManifoldParameter(torch.eye(12).repeat(4, 1, 1), manifold=manifold)
    optimizer = RiemannianAdamW([points], lr=0.05, eps=1e-30)
    low_rank_factor = torch.randn(12, 6)
    low_rank, identity = low_rank_factor @ low_rank_factor.T, torch.eye(12)
    for noise in torch.randn(4000, 2, 12, 12):
        points.grad = torch.stack([noise[0], low_rank, identity, noise[1] + identity])
        optimizer.step()
    assert torch.equal(points, points.mT)
    scale = points.double().diagonal(dim1=1, dim2=2).rsqrt()
    assert torch.linalg.eigvalsh(points * scale[:, None] * scale[..., None]).min() > 1e-7
    assert manifold.fault(points) is None
    assert manifold.admit(points) is points
    if isinstance(manifold, UnitDetSPD):
        assert points[3].double().det().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("unit_det", [False, True])
def test_large_matrix_stays_positive_definite_under_rank_one_gradient(unit_det):
    layer, direction = Mahalanobis(256, unit_det=unit_det), torch.randn(256).sign() / 16
    optimizer = RiemannianAdamW(layer.parameters(), lr=0.05)
    for _ in range(300):
        layer.weight.grad = torch.eye(256) - 2 * direction.outer(direction)
        optimizer.step()
    assert torch.linalg.eigvalsh(layer.metric().double())[0] > 0


@pytest.mark.parametrize("manifold", [SPD(), UnitDetSPD(), PositiveDiagonal()], ids=str)
def test_huge_finite_gradient_gives_valid_point(manifold):
    point = geoopt.ManifoldParameter(manifold.random(4, 4), manifold=manifold)
    point.grad = 3e38 * torch.randn(4, 4).sign()
    RiemannianAdamW([point]).step()
    assert manifold.fault(point) is None


def test_groups_and_schedulers_set_learning_rate(blobs, fit):
    model = create_network()
    start = copy.deepcopy(model)
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.0}]
    fit(model, LMNNLoss(), *blobs, count=2, optimizer=RiemannianAdamW(groups))
    assert_close(model[1].weight, start[1].weight)
    assert not torch.equal(model[0].weight, start[0].weight)

    optimizer = RiemannianAdamW(start.parameters())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.025, total_steps=10)
    start[1].weight.grad = torch.ones(6, 6)
    optimizer.step()
    assert start[1].weight[0, 1].item() == pytest.approx(-2 * 0.025 / 25, rel=0.01)


def test_gradient_accumulation_and_clipping_match_one_step(blobs):
    single_pass = nn.ModuleList([create_network(), RGMLLoss(4, 6)])
    accumulated = copy.deepcopy(single_pass)
    for modules in (single_pass, accumulated):
        optimizer = RiemannianAdamW(modules.parameters(), lr=0.1, eps=1.0)
        values = [modules[1](modules[0](blobs[0][half::2]), blobs[1][half::2]) for half in (0, 1)]
        for value in [sum(values)] if modules is single_pass else values:
            value.backward()
        assert nn.utils.clip_grad_norm_(modules.parameters(), 0.1) > 0.1
        optimizer.step()
    assert_close(single_pass.state_dict(), accumulated.state_dict())


@pytest.mark.parametrize("overflow", ["gradient", "activation"])
def test_grad_scaler_skips_overflow_and_continues(overflow, blobs, device):
    model = nn.Sequential(nn.Linear(6, 6), MetricHead(Mahalanobis(6)))
    modules = nn.ModuleList([model, RGMLLoss(4, 6)]).to(device)
    x, y = (values.to(device) for values in blobs)
    optimizer = RiemannianAdamW(modules.parameters())
    scaler = torch.amp.GradScaler(device.type, 2.0**40 if overflow == "gradient" else 2.0)

    def step(x):
        before = [p.clone() for p in modules.parameters()]
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            value = modules[1](model(x), y)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update(2.0)
        return [not torch.equal(*pair) for pair in zip(before, modules.parameters(), strict=True)]

    assert not any(step(x if overflow == "gradient" else 1e6 * x))
    assert all(step(x))


def test_nan_gradient_raises_before_any_update(blobs):
    model = create_network()
    before = copy.deepcopy(model.state_dict())
    LMNNLoss()(model(blobs[0]), blobs[1]).backward()
    model[1].weight.grad[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"NaN.*GradScaler"):
        RiemannianAdamW(model.parameters()).step()
    assert_close(model.state_dict(), before)


def test_resuming_is_exact(blobs, fit, device):
    def build():
        modules = nn.ModuleList([create_network(), RGMLLoss(5, 6)]).to(device)
        return modules, RiemannianAdamW(modules.parameters(), lr=0.01)

    data = [values.to(device) for values in blobs]
    (modules, optimizer), (resumed, resumed_optimizer) = build(), build()
    fit(*modules, *data, count=5, optimizer=optimizer)
    file = io.BytesIO()
    torch.save([modules.state_dict(), optimizer.state_dict()], file)
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    resumed.load_state_dict(saved[0])
    resumed_optimizer.load_state_dict(saved[1])
    fit(*modules, *data, count=5, optimizer=optimizer)
    fit(*resumed, *data, count=5, optimizer=resumed_optimizer)
    tolerance = 0 if device.type == "cpu" else 1e-5
    assert_close(resumed.state_dict(), modules.state_dict(), atol=tolerance, rtol=0)


def test_supports_closure_and_sparse_embedding():
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = RiemannianAdamW(table.parameters(), lr=0.1, weight_decay=0)
    before = table.weight.clone()

    def closure():
        value = table(torch.tensor([1])).sum()
        value.backward()
        return value

    assert_close(optimizer.step(closure), before[1].sum())
    assert_close(before - table.weight, torch.tensor([0, 0.1, 0, 0, 0]).expand(2, 5).T)


@pytest.mark.parametrize("option", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": 0}])
def test_invalid_options_raise(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        RiemannianAdamW(create_network().parameters(), **option)


class EmulatedBfloat16Matmul(TorchDispatchMode):
    """Rounds the factors of a product if torch allows it, which only some processors really do."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket.__name__ in ("mm", "bmm", "_linear_pointwise")
        if is_product and args[0].is_cpu and torch.backends.mkldnn.matmul.fp32_precision == "bf16":
            args = *(x.bfloat16().to(x.dtype) for x in args[:2]), *args[2:]
        return function(*args, **(kwargs or {}))


def test_reduced_matmul_precision_preserves_small_steps(random_spd, device):
    layer = Mahalanobis.from_metric(random_spd(256, dtype=torch.float32).to(device))
    reference = copy.deepcopy(layer)
    layer.weight.grad = reference.weight.grad = torch.randn(256, 256, device=device)
    RiemannianAdamW(reference.parameters(), lr=1e-5).step()
    torch.set_float32_matmul_precision("medium")
    try:
        with EmulatedBfloat16Matmul():
            assert not (layer.weight @ torch.eye(256, device=device)).equal(layer.weight)
            RiemannianAdamW(layer.parameters(), lr=1e-5).step()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(layer.weight, reference.weight, atol=3e-6, rtol=0)
