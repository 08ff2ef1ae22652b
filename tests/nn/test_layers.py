import numpy as np
import pytest
import torch
from torch.autograd import gradcheck
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchml.nn import LMNNLoss, LowRankMahalanobis, Mahalanobis, MetricHead


@pytest.fixture(params=["full", "unit_det", "low_rank"])
def layer(request, random_spd):
    if request.param == "low_rank":
        return LowRankMahalanobis(6, 3, dtype=torch.float64)
    return Mahalanobis.from_metric(random_spd(6), unit_det=request.param == "unit_det")


def test_output_distance_equals_mahalanobis_distance(layer):
    a, b = torch.randn(2, 6, dtype=torch.float64)
    assert_close((layer(a) - layer(b)).square().sum(), (a - b) @ layer.metric() @ (a - b))
    assert_close(layer.components().T @ layer.components(), layer.metric())


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 4)])
def test_leading_dimensions_are_preserved(layer, shape):
    x = torch.randn(*shape, 6, dtype=torch.float64)
    assert_close(layer(x), layer.to_linear()(x))
    assert MetricHead(layer)(x).shape == (*shape, layer.out_features)


@pytest.mark.parametrize("is_initial", [True, False])
@pytest.mark.parametrize("mode", ["train", "eval", "head"])
def test_gradcheck(layer, mode, is_initial):
    if is_initial:
        layer.reset_parameters()
    module, name = (MetricHead(layer), "layer.weight") if mode == "head" else (layer, "weight")
    x = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    module(x)
    module.train(mode == "train")
    weight = layer.weight.detach().clone().requires_grad_()
    assert gradcheck(lambda w, x: functional_call(module, {name: w}, x), (weight, x))


def test_constructors_copy_the_matrix(random_spd):
    metric, components = random_spd(4), torch.randn(2, 4)
    full = Mahalanobis.from_metric(metric.numpy())
    low_rank = LowRankMahalanobis.from_components(components)
    assert_close((full.metric(), low_rank.components()), (metric, components))
    assert_close(
        Mahalanobis.from_metric(metric, unit_det=True).metric(), metric / metric.det() ** 0.25
    )
    full.reset_parameters()
    low_rank.reset_parameters()
    assert not torch.equal(full.metric(), metric)
    assert not torch.equal(low_rank.components(), components)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ([[1, 2], [2, 1]], "not positive definite"),
        ([[1, 0], [0, 0]], "not positive definite"),
        ([[2, 1], [0, 2]], "not symmetric"),
        ([[1, 0], [0, np.nan]], "NaN"),
        ([[1, 0, 0], [0, 1, 0]], "square"),
    ],
)
def test_non_spd_matrix_raises(matrix, cause):
    with pytest.raises(ValueError, match=cause):
        Mahalanobis.from_metric(matrix)


@pytest.mark.parametrize("wrap", [lambda layer: layer, MetricHead])
def test_invalid_input_raises(layer, wrap):
    with pytest.raises(ValueError, match=r"\(4, 5\).*in_features=6"):
        wrap(layer)(torch.ones(4, 5))
    with pytest.raises(ValueError, match=r"NaN.*1 of 2 "):
        wrap(layer)(torch.tensor([[1.0] * 6, [torch.nan] * 6]))


def test_invalid_dimensions_raise():
    with pytest.raises(ValueError, match="in_features must be a positive integer"):
        Mahalanobis(0)
    with pytest.raises(ValueError, match="swapped"):
        LowRankMahalanobis(2, 8)


def test_euclidean_optimizer_error_names_riemannian_adamw(blobs, fit):
    layer = Mahalanobis(6)
    with pytest.raises(ValueError, match="RiemannianAdamW"):
        fit(layer, LMNNLoss(), *blobs, optimizer=torch.optim.Adam(layer.parameters(), lr=0.5))


def test_evaluation_factorizes_once(monkeypatch):
    calls, cholesky_ex = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a: calls.append(a) or cholesky_ex(a))
    layer = Mahalanobis(4).eval()
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            output = layer(torch.ones(4))
    output.sum().backward()
    assert len(calls) == 1
    assert layer.weight.grad.any()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, new: layer.load_state_dict({"weight": new}),
        lambda layer, new: layer.load_state_dict({"weight": new}, assign=True),
        lambda layer, new: layer.weight.data.lerp_(new, 0.01),
        lambda layer, new: layer.weight.data.fill_(0.8).fill_diagonal_(1),
        lambda layer, new: setattr(layer.weight, "data", new),
        lambda layer, new: layer.double(),
    ],
)
@torch.no_grad()
def test_evaluation_cache_is_invalidated(change, random_spd):
    layer = Mahalanobis.from_metric(random_spd(4, dtype=torch.float32)).eval()
    x = torch.randn(3, 4, dtype=torch.float64)
    layer(x)
    change(layer, random_spd(4, dtype=torch.float32))
    expected = x @ torch.linalg.cholesky(layer.weight).double()
    assert_close(layer(x), expected, atol=100 * torch.finfo(layer.weight.dtype).eps, rtol=0)


def test_head_matches_its_formula(layer):
    head, x = MetricHead(layer), torch.rand(20, 6, dtype=torch.float64)
    for half in x.split(10):
        head(half)
    normalized = x / x.norm(dim=1, keepdim=True)
    center = (normalized[:10].sum(0) / 11 + normalized[10:].mean(0)) / 2
    expected = (normalized - center) @ layer.components().T
    assert_close(head.eval()(5 * x), expected / expected.norm(dim=1, keepdim=True))
    head(-x)
    assert_close(head.state_dict()["centre"], center)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_preserves_center_and_gradient(reentrant):
    x, results = torch.rand(8, 3, requires_grad=True), []
    for call in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        head = MetricHead(Mahalanobis(3))
        call(head, x)[:, 0].sum().backward()
        results.append((head.state_dict(), head.layer.weight.grad))
    assert_close(*results)


def test_first_batch_of_one_sample_has_unit_norm():
    assert MetricHead(Mahalanobis(3))(torch.rand(1, 3)).norm().item() == pytest.approx(1)


def test_export_under_autocast_keeps_float32():
    with torch.autocast("cpu"):
        exported = MetricHead(Mahalanobis(3)).export()
    assert {parameter.dtype for parameter in exported.parameters()} == {torch.float32}


def test_overflow_does_not_corrupt_center():
    head = MetricHead(Mahalanobis(3))
    head(torch.rand(4, 3))
    center = head.centre.clone()
    with torch.autocast("cpu", torch.float16):
        head(torch.full((4, 3), torch.inf, dtype=torch.float16))
    assert torch.equal(head.centre, center)


def test_exports_are_equal_torch_modules(layer):
    head, x = MetricHead(layer), torch.rand(8, 6, dtype=torch.float64)
    head(x)
    x[0] = 0
    for module, exported in [(layer, layer.to_linear()), (head.eval(), head.export())]:
        assert all(
            type(submodule).__module__.startswith("torch.nn") for submodule in exported.modules()
        )
        assert_close(torch.export.export(exported, (x,)).module()(x), module(x))
