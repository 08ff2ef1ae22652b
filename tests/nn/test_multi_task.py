import copy
import pickle

import pytest
import torch
from torch.func import functional_call

from torchml.manifolds import ManifoldParameter
from torchml.nn import (
    LMNNLoss,
    MetricHead,
    MultiTaskLoss,
    MultiTaskMahalanobis,
    RGMLLoss,
    SharedSubspace,
)
from torchml.optim import RiemannianAdamW

LAYERS = {
    "shared": lambda **options: SharedSubspace(6, 4, 3, **options),
    "sum": lambda **options: MultiTaskMahalanobis(6, 3, **options),
}


@pytest.fixture(params=LAYERS)
def make_layer(request):
    return LAYERS[request.param]


@pytest.fixture
def tasks(blobs):
    x, labels = blobs
    return x, torch.stack([labels, labels % 2, labels // 2], 1)


@pytest.fixture
def layer(make_layer, tasks, fit):
    trained = make_layer()
    fit(trained, MultiTaskLoss(LMNNLoss()), *tasks, count=5, lr=0.1)
    return trained


def test_task_argument_forms_agree(layer, device):
    layer, x = layer.to(device), torch.randn(2, 5, 6, device=device)
    all_tasks, task = layer(x), torch.randint(3, (2, 5))
    assert all_tasks.shape == (2, 5, 3, layer.out_features)
    for t in range(3):
        for outputs in (layer(x, t), layer(x, torch.tensor(t)), layer.to_linear(t)(x)):
            torch.testing.assert_close(outputs, all_tasks[:, :, t])
        torch.testing.assert_close(layer(x, task)[task == t], all_tasks[task == t][:, t])
        torch.testing.assert_close(
            (x @ layer.metric(t) * x).sum(-1), all_tasks[:, :, t].square().sum(-1)
        )
    head = MetricHead(layer).eval()
    torch.testing.assert_close(head.export(1)(x), head(x, 1))
    torch.testing.assert_close(head(x)[:, :, 1], head(x, 1))


@pytest.mark.parametrize("task", [None, 1, torch.tensor([2, 0, 2])])
def test_gradcheck(make_layer, task):
    layer, x = make_layer(dtype=torch.float64), torch.randn(3, 6, dtype=torch.float64)
    names, values = zip(*layer.named_parameters(), strict=True)

    def embed_with(*parameters):
        return functional_call(layer, dict(zip(names, parameters, strict=True)), (x, task))

    assert torch.autograd.gradcheck(
        embed_with, [v.detach().clone().requires_grad_() for v in values]
    )


def test_penalties_match_their_formulas():
    shared = SharedSubspace.from_components(7 * torch.eye(3, 5), [[1.0, 6, 9], [1, 2, 9]])
    assert shared.penalty().item() == pytest.approx((1 + 2 + 3) ** 2 / 14)
    summed = MultiTaskMahalanobis.from_metrics(3 * torch.eye(2), torch.eye(2)[None])
    assert summed.penalty().item() == pytest.approx(1 / 16)


def load_via_meta(layer):
    empty = copy.deepcopy(layer).to("meta")
    empty.load_state_dict(layer.state_dict(), assign=True)
    return empty


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), load_via_meta, lambda m: m.bfloat16()],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_trains_after_round_trip(layer, change, autocast, tasks, fit):
    expected, changed = layer(tasks[0]), change(layer)
    torch.testing.assert_close(changed(tasks[0]), expected)
    assert isinstance(list(changed.parameters())[1], ManifoldParameter)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        values = fit(changed, MultiTaskLoss(LMNNLoss()), *tasks)
    assert values[-1] < values[0]


@pytest.mark.parametrize("task", [None, 1, torch.tensor([2, 0, 2])])
def test_layer_compiles_as_one_graph(layer, task):
    torch.compiler.reset()
    x = torch.randn(3, 6)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, task), layer(x, task))


def test_loss_is_mean_over_labeled_tasks():
    z, labels, single = torch.randn(20, 3, 4), torch.randint(3, (20, 3)), LMNNLoss()
    labels[:6, 0], labels[:, 1] = -100, -100
    expected = (single(z[6:, 0], labels[6:, 0]) + single(z[:, 2], labels[:, 2])) / 2
    loss = MultiTaskLoss(single)
    torch.testing.assert_close(loss(z, labels), expected)
    flat = loss(z.flatten(0, 1), labels.flatten(), task=torch.arange(3).repeat(20))
    torch.testing.assert_close(flat, expected)
    torch.testing.assert_close(loss(z, (labels % 3 + 156).byte()), loss(z, labels % 3))
    unlabeled_value = loss(z.requires_grad_(), torch.full_like(labels, -100))
    unlabeled_value.backward()
    assert unlabeled_value == 0 == z.grad.abs().sum()


@pytest.mark.parametrize("structure", ["full", "diagonal"])
@pytest.mark.parametrize("num_tasks", [None, 3])
def test_each_task_has_separate_class_matrices(make_layer, structure, num_tasks, tasks, fit):
    (x, labels), layer = tasks, make_layer()
    labels[:, 2] = -100
    inner = RGMLLoss(4, layer.out_features, structure=structure)
    loss = MultiTaskLoss(inner, num_tasks)
    values = fit(layer, loss, x, labels)
    assert values[-1] < values[0]
    has_changed = (loss.class_scatter != inner.class_scatter).flatten(2).any(2)
    assert has_changed.tolist() == [[True] * 4, [True, True, False, False], [False] * 4]
    loaded = MultiTaskLoss(inner)
    loaded.load_state_dict(loss.state_dict())
    assert loaded(layer(x), labels) == loss(layer(x), labels)


def test_penalty_lowers_rank_on_planted_data(planted):
    x, labels = (torch.tensor(array) for array in planted(300)[:2])

    def train_and_get_ranks(weight):
        torch.manual_seed(0)
        layer, loss = SharedSubspace(30, 12, 6), MultiTaskLoss(LMNNLoss())
        optimizer = RiemannianAdamW(layer.parameters(), lr=0.02)
        for indices in torch.randint(300, (300, 64)):
            optimizer.zero_grad()
            (loss(layer(x[indices]), labels[indices]) + weight * layer.penalty()).backward()
            optimizer.step()
        spectrum = torch.linalg.eigvalsh(
            sum(layer.metric(t) / layer.metric(t).trace() for t in range(6))
        )
        energies = layer.task_weights.mean(0) * layer.weight.square().sum(1)
        return [int((x > 0.01 * x.max()).sum()) for x in (spectrum, energies)]

    unpenalized, penalized = train_and_get_ranks(0), train_and_get_ranks(0.01)
    assert penalized[0] == 4 <= unpenalized[0]
    assert penalized[1] <= 5 < unpenalized[1]


def test_invalid_task_raises(make_layer):
    layer, x, labels = make_layer(), torch.randn(4, 6), torch.tensor([0, 0, 1, 1])
    for task in (3, torch.tensor([0, 3, 0, 0])):
        with pytest.raises(ValueError, match="task 3 is out of range for num_tasks=3"):
            layer(x, task)
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        layer(x, torch.zeros(3, dtype=int))
    loss = MultiTaskLoss(RGMLLoss(2, layer.out_features))
    with pytest.raises(ValueError, match=r"\(batch_size, n_tasks\)"):
        loss(layer(x), labels)
    with pytest.raises(ValueError, match="in task 1, label 2 is out of range"):
        loss(layer(x, 1), labels + 1, task=1)
    with pytest.raises(ValueError, match="task 2 is out of range for num_tasks=2"):
        loss(layer(x, 2), labels, task=2)
