import copy
import pickle

import geoopt
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from torchml.nn import LMNNLoss, LowRankMahalanobis, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW

LAYERS = {
    "full": lambda: Mahalanobis(6),
    "unit_det": lambda: Mahalanobis(6, unit_det=True),
    "low_rank": lambda: LowRankMahalanobis(6, 6),
    "head": lambda: MetricHead(Mahalanobis(6)),
}


@pytest.fixture(params=LAYERS)
def build(request):
    structure = "diagonal" if request.param == "head" else "full"
    return lambda: nn.ModuleList([LAYERS[request.param](), RGMLLoss(4, 6, structure=structure)])


def load_state(modules, target, **options):
    target.load_state_dict(copy.deepcopy(modules.state_dict()), **options)
    return target


def build_on_meta(build):
    with torch.device("meta"):
        return build()


def load_via_safetensors(modules, build):
    target = build()
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(modules.state_dict())))
    return target


ROUND_TRIPS = {
    "state_dict": lambda modules, build: load_state(modules, build()),
    "safetensors": load_via_safetensors,
    "deepcopy": lambda modules, build: copy.deepcopy(modules),
    "pickle": lambda modules, build: pickle.loads(pickle.dumps(modules)),
    "double": lambda modules, build: copy.deepcopy(modules).double(),
    "assign": lambda modules, build: load_state(modules, build_on_meta(build), assign=True),
    "to_empty": lambda modules, build: load_state(
        modules, build_on_meta(build).to_empty(device="cpu")
    ),
    "to_meta": lambda modules, build: load_state(
        modules, build().to("meta").to_empty(device="cpu")
    ),
}


def get_manifold_types(module):
    return [
        type(p.manifold) if isinstance(p, geoopt.ManifoldParameter) else None
        for p in module.parameters()
    ]


@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
def test_training_is_unchanged_after_round_trip(build, round_trip, blobs, fit):
    modules = build()
    fit(*modules, *blobs, count=5)
    restored = ROUND_TRIPS[round_trip](modules, build)
    assert get_manifold_types(restored) == get_manifold_types(modules)
    values = fit(*restored, *blobs, count=10)
    assert values == pytest.approx(fit(*modules, *blobs, count=10), rel=1e-3)
    assert values[-1] < values[0]


@pytest.mark.parametrize("make_loss", [LMNNLoss, lambda: RGMLLoss(4, 6)], ids=["lmnn", "rgml"])
def test_trains_under_bfloat16_autocast(build, make_loss, blobs, fit, device):
    model = nn.Sequential(nn.Linear(6, 6), build()[0]).to(device)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        values = fit(model, make_loss().to(device), *(tensor.to(device) for tensor in blobs))
    assert values[-1] < 0.8 * values[0]


def test_bfloat16_cast_keeps_metric_in_float32(blobs, fit):
    model = nn.Sequential(nn.Linear(6, 6), MetricHead(Mahalanobis(6)), nn.Linear(6, 6)).bfloat16()
    values = fit(model, LMNNLoss(), blobs[0].bfloat16(), blobs[1])
    assert values[-1] < values[0]
    assert model[1].layer.weight.dtype == model[1].centre.dtype == torch.float32


@pytest.mark.parametrize("name", ["full", "low_rank", "head"])  # "unit_det" has "full"'s forward.
def test_layer_compiles_as_one_graph(name, blobs, fit):
    torch.compiler.reset()
    layer = LAYERS[name]()
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    expected = fit(layer, LMNNLoss(), *blobs, count=5)
    assert fit(compiled, LMNNLoss(), *blobs, count=5) == pytest.approx(expected, rel=1e-4)
    assert_close(compiled.eval()(blobs[0]), layer.eval()(blobs[0]))


@pytest.mark.parametrize("num_classes", [4, None])
def test_compiled_loss_equals_eager_loss(num_classes, blobs, fit):
    """Without `num_classes`, the loss runs outside the graph."""
    torch.compiler.reset()
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    loss = LMNNLoss(num_classes=num_classes)
    compiled = torch.compile(copy.deepcopy(loss), backend=record_graph, fullgraph=bool(num_classes))
    expected = fit(Mahalanobis(6), loss, *blobs, count=3)
    assert fit(Mahalanobis(6), compiled, *blobs, count=3) == pytest.approx(expected, rel=1e-4)
    assert bool(graphs) == bool(num_classes)


def test_inductor_trains_and_keeps_the_spd_check(blobs, fit, monkeypatch):
    # Probing for vector instructions, and compiling their headers, would take most of the time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    torch.compiler.reset()
    head = MetricHead(Mahalanobis(6))
    expected = fit(copy.deepcopy(head), LMNNLoss(), *blobs, count=5)
    compiled = torch.compile(head, fullgraph=True)
    assert fit(compiled, LMNNLoss(), *blobs, count=5) == pytest.approx(expected, rel=1e-4)
    head.layer.weight.data.neg_()
    with pytest.raises(RuntimeError, match="RiemannianAdamW"):
        compiled(blobs[0])


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda p: geoopt.optim.RiemannianAdam(p, lr=0.05, stabilize=5),
        lambda p: geoopt.optim.RiemannianSGD(p, lr=0.1, momentum=0.9),
    ],
    ids=["adam", "sgd"],
)
def test_geoopt_optimizers_stay_on_the_manifold(build, make_optimizer, blobs, fit):
    modules = build()
    values = fit(*modules, *blobs, optimizer=make_optimizer(modules.parameters()))
    assert values[-1] < 0.8 * values[0]
    for parameter in modules.parameters():
        if isinstance(parameter, geoopt.ManifoldParameter):
            parameter.manifold.assert_check_point_on_manifold(parameter)


def test_geoopt_momentum_is_stable_after_a_huge_gradient():
    layer = Mahalanobis.from_metric(1e-4 * torch.eye(4))
    optimizer = geoopt.optim.RiemannianSGD(layer.parameters(), lr=0.1, momentum=0.9)
    layer.weight.grad = 1e4 * torch.eye(4)
    optimizer.step()
    assert 1e-5 < layer.weight[0, 0] < 1e-4


def test_optimizer_created_before_cast_keeps_the_constraint(blobs, fit):
    layer = Mahalanobis(6, unit_det=True)
    optimizer = RiemannianAdamW(layer.parameters(), lr=0.05)
    fit(layer.double(), LMNNLoss(), *blobs, optimizer=optimizer)
    assert layer.metric().det().item() == pytest.approx(1)
    assert (layer.metric() - torch.eye(6)).norm() > 1


@pytest.mark.parametrize(
    ("module", "key", "factor"),
    [
        (Mahalanobis(3), "weight", -1),
        (Mahalanobis(3), "weight", torch.nan),
        (RGMLLoss(2, 3, structure="full"), "class_scatter", -1),
        (RGMLLoss(2, 3, structure="diagonal"), "class_scatter", 0),
    ],
)
def test_loading_invalid_matrix_raises_and_keeps_state(module, key, factor):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=f"saved '{key}'"):
        module.load_state_dict({key: factor * before[key]})
    assert_close(module.state_dict(), before)


def test_unit_det_layer_rescales_loaded_matrix():
    layer, saved = Mahalanobis(2, unit_det=True), {"weight": torch.tensor([2.0, 8.0]).diag()}
    layer.load_state_dict(saved)
    assert_close(layer.metric(), saved["weight"] / 4)
