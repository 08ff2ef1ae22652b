"""The step of a capturable optimizer, which reads nothing on the host."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, MultiTaskLoss, RGMLLoss, SharedSubspace
from torchml.optim import RiemannianAdamW
from torchml.private_api.torch_internals import TorchDispatchMode, tree_leaves

DIM, INDICES = 8, torch.arange(24)
LABELS = [
    INDICES,
    INDICES // 4,
    INDICES % 20,
    INDICES % 23,
    INDICES.where(INDICES % 3 > 0, -100) % 1000 // 2,
    INDICES.where(INDICES < 5, -100),
    INDICES * 0,
    INDICES.flip(0),
]
LABELS[4] = LABELS[4].where(LABELS[4] < 24, -100)
LOSSES = {
    "lmnn": lambda: LMNNLoss(num_classes=30),
    "lmnn_sampled_negatives": lambda: LMNNLoss(num_classes=1500),
    "rgml_gathered": lambda: RGMLLoss(30, DIM, structure="diagonal"),
    "rgml_full": lambda: RGMLLoss(24, DIM, structure="full"),
}
HOST_READS = {"_local_scalar_dense", "nonzero", "_unique2", "equal", "_linalg_check_errors"}


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        shapes = [x.shape for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        self.operations.append((function.overloadpacket.__name__, shapes))
        return function(*args, **(kwargs or {}))


class ForbidHostCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("numpy", "tolist", "__array__")
        return function(*args, **(kwargs or {}))


class Trainer:
    def __init__(self, loss, capturable, device="cpu", head=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(DIM, DIM), head or MetricHead(Mahalanobis(DIM)))
        self.modules = copy.deepcopy(nn.ModuleList([model, loss])).to(device, torch.float64)
        self.optimizer = RiemannianAdamW(self.modules.parameters(), 2**-6, capturable=capturable)
        self.device = device

    def step(self, features, labels):
        self.optimizer.zero_grad()
        value = self.modules[1](self.modules[0](features.to(self.device)), labels.to(self.device))
        value.backward()
        self.optimizer.step()
        return value.detach()

    def get_tensors(self):
        memory = getattr(self.modules[1], "memory", None)
        tables = [memory.means, memory.counts, memory.recent, memory.idle_steps] if memory else []
        states = tree_leaves(list(self.optimizer.state.values()))
        return [*self.modules.parameters(), *self.modules.buffers(), *states, *tables]


def draw_features(labels):
    generator = torch.Generator().manual_seed(1)
    centers = torch.randn(30, DIM, generator=generator)
    return (centers[labels.clamp(0, 29)] + 0.3 * torch.randn(len(labels), DIM)).double()


@pytest.fixture(params=LOSSES)
def loss(request):
    return LOSSES[request.param]()


def test_static_steps_equal_eager_steps(loss, device):
    eager, static = Trainer(loss, False, device), Trainer(loss, True, device)
    for labels in LABELS:
        features = draw_features(labels)
        assert_close(
            static.step(features, labels), eager.step(features, labels), atol=1e-5, rtol=1e-5
        )
    assert_close(static.modules.state_dict(), eager.modules.state_dict(), atol=1e-4, rtol=1e-4)


def test_idle_memory_is_updated_on_the_same_steps():
    trainers = [Trainer(LOSSES["lmnn"](), capturable) for capturable in (False, True)]
    for trainer in trainers:
        for _ in range(50):
            loss = trainer.modules[1]
            loss(trainer.modules[0](draw_features(LABELS[1])), LABELS[1])
        assert loss.state_dict()["memory.counts"][0] == 4 * (32 + 1)


@pytest.mark.parametrize("name", [*LOSSES, "multi_task"])
def test_static_step_runs_the_same_operations_in_place_without_host_reads(name):
    if name == "multi_task":
        loss = MultiTaskLoss(LOSSES["rgml_gathered"](), 2)
        trainer = Trainer(loss, True, head=SharedSubspace(DIM, DIM, 2))
    else:
        trainer = Trainer(LOSSES[name](), True)
    logs, addresses = [], []
    for index, labels in enumerate([LABELS[1], *LABELS]):
        features = draw_features(labels)
        labels = torch.stack([labels, LABELS[2]], 1) if name == "multi_task" else labels
        if not index:
            trainer.step(features, labels)
            continue
        with ForbidHostCopies(), OperationLog() as log:
            trainer.step(features, labels)
        logs.append(log.operations)
        addresses.append([tensor.data_ptr() for tensor in trainer.get_tensors()])
    assert len(logs[0]) > 200
    assert not HOST_READS & {name for name, _ in logs[0]}
    assert all(log == logs[0] for log in logs)
    assert all(pointers == addresses[0] for pointers in addresses)


@pytest.mark.parametrize("fault", ["NaN", "out of range"])
def test_invalid_batch_cancels_the_update_and_raises(loss, fault, device):
    trainer, labels = Trainer(loss, True, device), LABELS[2]
    features = draw_features(labels)
    trainer.step(features, labels)
    before = copy.deepcopy([list(trainer.modules.parameters()), trainer.optimizer.state_dict()])
    invalid = (features / 0, labels) if fault == "NaN" else (features, labels + 2000)
    with pytest.raises(ValueError, match=fault):  # noqa: PT012
        trainer.step(*invalid)
        trainer.optimizer.raise_pending_error()
    after = [list(trainer.modules.parameters()), trainer.optimizer.state_dict()]
    assert_close(after, before, atol=0, rtol=0)
    assert trainer.step(features, labels).isfinite()
    assert not trainer.modules[0][1].layer.weight.equal(before[0][2])


@pytest.mark.parametrize("capturable", [False, True])
def test_step_factors_the_metric_once_and_follows_outside_changes(capturable):
    trainer, labels = Trainer(LOSSES["lmnn"](), capturable), LABELS[1]
    features, metric = draw_features(labels), trainer.modules[0][1].layer.weight
    trainer.step(features, labels)
    with OperationLog() as log:
        trainer.step(features, labels)
    assert [name for name, _ in log.operations].count("linalg_cholesky_ex") == 1
    target = 0.5 * torch.eye(DIM).double() + 0.5
    for alias in metric.detach(), metric.data:
        alias.copy_(target)
        if capturable and alias._version != metric._version:
            with pytest.raises(ValueError, match="refresh_factors"):
                trainer.step(features, labels)
            trainer.optimizer.refresh_factors()
        trainer.step(features, labels)
        assert 0 < (metric - target).abs().max() < 0.2


def test_loss_raises_at_once_under_another_optimizer():
    trainer = Trainer(LOSSES["lmnn"](), True)
    model, loss = trainer.modules
    features = draw_features(INDICES)
    with pytest.raises(ValueError, match="out of range"):
        loss(features.requires_grad_(), INDICES + 30)
    RiemannianAdamW(model.parameters())
    with pytest.raises(ValueError, match="out of range"):
        loss(model(features), INDICES + 30)


def test_optimizer_state_moves_between_capturable_and_eager():
    source, target = (Trainer(LOSSES["rgml_gathered"](), flag) for flag in (True, False))
    features = draw_features(LABELS[2])
    source.step(features, LABELS[2])
    target.modules.load_state_dict(source.modules.state_dict())
    target.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
    assert copy.deepcopy(source.optimizer).capturable
    assert not target.optimizer.capturable
    for trainer in source, target:
        trainer.step(features, LABELS[2])
    assert_close(source.modules.state_dict(), target.modules.state_dict(), atol=1e-5, rtol=1e-5)


def test_assigned_rate_is_copied_into_the_same_tensor():
    trainer = Trainer(LOSSES["lmnn"](), True)
    trainer.step(draw_features(LABELS[1]), LABELS[1])
    rate = trainer.optimizer.param_groups[0]["lr"]
    for value in 0.5, torch.tensor(0.25):
        trainer.optimizer.param_groups[0]["lr"] = value
        trainer.optimizer.refresh_rates()
        assert trainer.optimizer.param_groups[0]["lr"] is rate
        assert rate == value


def test_static_steps_without_a_gradient_warn():
    trainer, features = Trainer(LMNNLoss(memory=False), True), draw_features(INDICES)
    for labels in [INDICES, LABELS[1]] + 31 * [INDICES]:
        trainer.step(features, labels)
    with pytest.warns(UserWarning, match="0 for 32 batches"):
        trainer.step(features, INDICES)
    trainer.step(features, INDICES)


def test_multi_task_loss_compiles_as_one_graph():
    torch.compiler.reset()
    loss = MultiTaskLoss(LOSSES["rgml_gathered"](), 2)
    inputs = torch.randn(24, 2, DIM), torch.stack(LABELS[1:3], 1)
    assert_close(torch.compile(loss, fullgraph=True, backend="eager")(*inputs), loss(*inputs))
