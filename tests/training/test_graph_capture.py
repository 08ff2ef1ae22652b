"""On CUDA, `train` replays a captured step, with the results of eager steps.

Without a GPU, `SimulatedGraph` takes the place of CUDA's graph.
"""

import copy
import random
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchml
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, MultiTaskLoss, RGMLLoss, SharedSubspace
from torchml.optim import RiemannianAdamW
from torchml.private_api.accelerate_internals import preserve_accelerate_state
from torchml.private_api.torch_internals import TorchDispatchMode, tree_leaves, tree_map_only
from torchml.training.steps import StepRunner

DIM = 32
LOSSES = {
    "free_labels": LMNNLoss,
    "lmnn": lambda: LMNNLoss(num_classes=40),
    "rgml": lambda: RGMLLoss(40, DIM),
    "multi_task": lambda: MultiTaskLoss(RGMLLoss(40, DIM), 2),
}


class SimulatedGraph(TorchDispatchMode):
    """Records operations with their scalars and tensors fixed, and undoes their writes."""

    is_capturing = False

    def capture_begin(self, **_):
        self.calls, self.originals, SimulatedGraph.is_capturing = [], [], True
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        if (
            function.namespace != "aten"
            or function.is_view
            or torch.Tag.inplace_view in function.tags
        ):
            return function(*args, **kwargs)
        # `data` keeps a tensor's present shape and memory, as a kernel's arguments do.
        call = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs))
        self.originals += [(x, x.clone()) for x in tree_leaves(call) if torch.is_tensor(x)]
        output = function(*args, **kwargs)
        self.calls.append(
            (function, *call, [getattr(x, "data", None) for x in tree_leaves(output)])
        )
        return output

    def capture_end(self):
        self.__exit__(None, None, None)
        SimulatedGraph.is_capturing = False
        for tensor, original in reversed(self.originals):
            if not tensor.equal(original) and 0 not in tensor.stride():
                tensor.copy_(original)

    def replay(self):
        for function, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(function(*args, **kwargs)), strict=True):
                if output is not None and output.data_ptr() != value.data_ptr():
                    output.copy_(value)


@pytest.fixture(autouse=True)
def _simulate_cuda_graphs(monkeypatch):
    if torch.cuda.is_available():
        return
    for name in "Stream", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode":
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 1))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(
        "torchml.devices.deferred_checks.is_capturing", lambda _: SimulatedGraph.is_capturing
    )
    monkeypatch.setattr("torchml.training.steps._GRAPH_DEVICE_TYPE", "cpu")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.call_count, self.history = function, 0, []
        self.offset = torch.zeros(())

    def forward(self, x):
        return self.function(self, x)


def count_calls(module, x):
    module.call_count += 1
    return x + (module.call_count > 12) * x.flip(1)


def append_to_history(module, x):
    module.history.append(x.detach())
    return x


def replace_offset_on_small_batch(module, x):
    if len(x) < 32:
        module.offset = module.offset.to(x.device) + 1
    return x + module.offset * x.flip(1)


def synchronize_only_in_capture(module, x):
    is_capturing = torchml.devices.deferred_checks.is_capturing(x)
    return x + 0 * x.sum().item() if is_capturing else x


@pytest.fixture
def run_training(monkeypatch):
    """Trains with or without capture, and returns the history, the state and the replay count."""

    def run(name, captures, layer=None, corrupt=None, edit_optimizer=None, epochs=3, **options):
        torch.manual_seed(0)
        random.seed(0)
        labels = torch.randint(40, (330,))
        features = torch.randn(40, DIM)[labels] + torch.randn(330, DIM)
        head = MetricHead(Mahalanobis(DIM))
        if name == "multi_task":
            head, labels = SharedSubspace(DIM, DIM, 2), torch.stack([labels, labels % 3], 1)
        labels = labels * 7 - 50 if name == "free_labels" else labels
        if corrupt:
            features[corrupt] = torch.nan
        dropout = 0.1 * torch.cuda.is_available()  # A CPU would draw from the host's generator.
        layers = (
            nn.Linear(DIM, DIM, bias=False),
            nn.BatchNorm1d(DIM, affine=False),
            nn.Dropout(dropout),
        )
        modules = nn.ModuleList(
            [nn.Sequential(*layers, layer or nn.Identity(), head), LOSSES[name]()]
        )
        if edit_optimizer:
            optimizer = options["optimizer"] = RiemannianAdamW(modules.parameters())
            options["callbacks"] = [lambda *_: edit_optimizer(optimizer)]
        run.modules, replays, replay = modules, [], torch.cuda.CUDAGraph.replay
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
            if not captures:
                patch.setattr(StepRunner, "_create_graphed_step", lambda _: None)
            loader = DataLoader(TensorDataset(features, labels), 32, shuffle=not corrupt)
            history = torchml.train(*modules, loader, epochs=epochs, progress=False, **options)
        return history, modules.state_dict(), len(replays)

    return run


@pytest.fixture
def assert_capture_changes_nothing(run_training):
    def check(function=lambda _, x: x, **options):
        runs = (run_training("lmnn", flag, Apply(function), **options) for flag in (True, False))
        (*captured, replay_count), (*eager, _) = runs
        assert replay_count > 0
        assert_close(captured, eager, atol=2e-3, rtol=2e-3)

    return check


@pytest.mark.parametrize("name", LOSSES)
def test_captured_training_equals_eager_training(run_training, name):
    *captured, replay_count = run_training(name, True)
    assert replay_count > 12
    assert_close(captured, list(run_training(name, False)[:2]), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * float(x.detach().std() > 0),
        lambda _, x: x.flip(1) if random.random() < 0.05 else x,
        lambda _, x: x.flip(1) if torch.rand(()) < 0.05 else x,
        count_calls,
        append_to_history,
        synchronize_only_in_capture,
    ],
)
def test_model_that_cannot_be_captured_trains_eagerly(run_training, function):
    *attempted, replay_count = run_training("lmnn", True, Apply(function), epochs=2)
    assert replay_count == 0
    expected = run_training("lmnn", False, Apply(function), epochs=2)[0]
    assert_close(attempted[0], expected, atol=2e-3, rtol=2e-3)


def test_change_by_a_callback_reaches_later_steps(run_training):
    def run(captures):
        scale = [0.0]
        layer = Apply(lambda _, x: x + scale[0] * x.flip(1))
        return run_training("lmnn", captures, layer, callbacks=[lambda *_: scale.insert(0, 1.0)])

    captured, eager = run(True), run(False)
    assert captured[2] > 12
    assert_close(captured[0], eager[0], atol=2e-3, rtol=2e-3)


def multiply_rate(optimizer):
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 3


def reload_state(optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    for parameter_state in state["state"].values():
        parameter_state["exp_avg_sq"] *= 100
    optimizer.load_state_dict(state)


@pytest.mark.parametrize("edit_optimizer", [multiply_rate, reload_state])
def test_replay_follows_replaced_optimizer_tensors(assert_capture_changes_nothing, edit_optimizer):
    assert_capture_changes_nothing(edit_optimizer=edit_optimizer)


def test_replay_follows_a_tensor_that_an_eager_step_replaced(assert_capture_changes_nothing):
    assert_capture_changes_nothing(replace_offset_on_small_batch)


def test_compiled_loss_is_not_captured(monkeypatch):
    create_step, loss = MagicMock(), torch.compile(LOSSES["lmnn"](), backend="eager")
    monkeypatch.setattr("torchml.training.steps.GraphedStep", create_step)
    loader = DataLoader(TensorDataset(torch.randn(8, DIM), torch.arange(8) // 2), 8)
    with torch.compiler.set_stance("force_eager"):
        torchml.train(Mahalanobis(DIM), loss, loader, epochs=1, progress=False)
    create_step.assert_not_called()


def test_nan_in_a_replayed_step_raises_and_harms_nothing(run_training):
    with pytest.raises(ValueError, match="NaN"):
        run_training("rgml", True, corrupt=290)
    assert all(x.isfinite().all() for x in run_training.modules.state_dict().values())


def test_captured_run_resumes_from_a_checkpoint(run_training, tmp_path):
    def interrupt(epoch, _):
        if epoch == 2:
            raise KeyboardInterrupt

    expected = run_training("rgml", True, checkpoint=tmp_path / "whole", warmup_epochs=1)
    options = {"checkpoint": tmp_path / "interrupted", "warmup_epochs": 1}
    with pytest.raises(KeyboardInterrupt):
        run_training("rgml", True, callbacks=[interrupt], **options)
    assert_close(run_training("rgml", True, **options)[:2], expected[:2], atol=2e-3, rtol=2e-3)


def test_bfloat16_step_is_captured(run_training):
    with preserve_accelerate_state(None):
        AcceleratorState._reset_state(reset_partial_state=True)  # An earlier test may have set it.
        accelerator = Accelerator(mixed_precision="bf16")
        captured, eager = (run_training("lmnn", x, accelerator=accelerator) for x in (True, False))
    assert captured[2] > 12
    assert_close(captured[0], eager[0], atol=0.03, rtol=0.03)
