"""The class memory, which serves anchors without a positive in their batch."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from torchml import retrieval_scores
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW

NUM_CLASSES, DIM = 40, 8
CENTERS = torch.randn(NUM_CLASSES, DIM, generator=torch.Generator().manual_seed(0))
# Six classes have two samples, and the other 14 have one.
MIXED = torch.cat([torch.arange(20), torch.arange(6)])
LOSSES = {
    "lmnn": lambda classes, **options: LMNNLoss(**options),
    "lmnn_num_classes": lambda classes, **options: LMNNLoss(num_classes=classes, **options),
    "rgml": lambda classes, **options: RGMLLoss(classes, DIM, structure="diagonal", **options),
}


@pytest.fixture(params=LOSSES)
def build(request):
    return lambda classes=NUM_CLASSES, **options: LOSSES[request.param](classes, **options)


def sample_batch(labels):
    return CENTERS[labels] + 0.5 * torch.randn(len(labels), DIM), labels


def fill_memory(loss, scale=1, shift=0):
    torch.manual_seed(0)
    for _ in range(3):
        embeddings, labels = sample_batch(torch.arange(NUM_CLASSES))
        loss(scale * embeddings + shift, labels)
    return loss


@pytest.mark.parametrize(
    ("name", "classes", "batch_size", "epochs", "lr"),
    [("lmnn", 1500, 64, 3, 0.05), ("rgml", 1500, 64, 3, 0.05), ("lmnn", 100, 4, 10, 0.015)],
)
def test_two_sample_classes_learn_from_shuffled_batches(name, classes, batch_size, epochs, lr):
    labels = torch.arange(2 * classes) // 2
    x = torch.randn(2 * classes, DIM) * torch.tensor([0.02] * 5 + [3] * 3)
    x[:, :5] += torch.randn(classes, 5)[labels]
    layer, loss = Mahalanobis(DIM), LOSSES[name](classes)
    optimizer = RiemannianAdamW([*layer.parameters(), *loss.parameters()], lr=lr)
    for indices in torch.cat([torch.randperm(len(x)) for _ in range(epochs)]).split(batch_size):
        optimizer.zero_grad()
        loss(layer(x[indices]), labels[indices]).backward()
        optimizer.step()
    before, after = (retrieval_scores(z, labels)["map_at_r"] for z in (x, layer(x)))
    assert before < 0.3 < 0.8 < after


def test_singleton_anchor_uses_class_memory(build):
    loss, (z, y) = fill_memory(build()).eval(), sample_batch(MIXED)
    displaced = z.index_copy(0, torch.tensor([10]), CENTERS[30:31])
    baseline = build(memory=False)
    assert loss(displaced, y) - baseline(displaced, y) > loss(z, y) - baseline(z, y) + 0.05


def test_anchors_with_positives_ignore_the_memory(build):
    z, y = sample_batch(torch.arange(24) // 2)
    assert fill_memory(build())(z, y) == build(memory=False)(z, y)


def test_unused_memory_is_updated_rarely(build):
    loss, resumed = build(), build()
    for _ in range(64):
        loss(*sample_batch(torch.arange(4) // 2))
    assert loss.state_dict()["memory.counts"][0] == 2 * (32 + 2)
    resumed.load_state_dict(loss.state_dict())
    for labels, count in [([0, 0], 68), ([0], 69), ([0, 0], 71)]:
        resumed(*sample_batch(torch.tensor(labels)))
        assert resumed.state_dict()["memory.counts"][0] == count


def test_batch_local_labels_ignore_the_memory(build):
    loss, baseline, y = build(200), build(200, memory=False), torch.arange(256) % 192
    for _ in range(5):
        z = torch.randn(192, DIM)[y] + 0.3 * torch.randn(256, DIM)
        assert loss(z, y) == baseline(z, y)


def test_memory_is_invariant_to_offset_and_scale(build):
    baseline, transformed = fill_memory(build()), fill_memory(build(), 50, -300)
    z, y = sample_batch(MIXED)
    assert_close(transformed(1e-3 * z + 1e-2, y), baseline(z, y), atol=1e-3, rtol=1e-3)


def test_only_finite_training_steps_update_the_memory(build):
    loss, (z, y) = fill_memory(build()), sample_batch(MIXED)
    before = copy.deepcopy(loss.state_dict())
    with torch.no_grad():
        loss(z, y)
    torch.func.grad(loss)(z, y)
    loss.eval()(z, y)
    assert_close(loss.state_dict(), before, atol=0, rtol=0)
    loss.train()(z.half() / 0, y)
    assert loss.state_dict()["memory.means"].equal(before["memory.means"])
    loss(z, y)
    assert not loss.state_dict()["memory.means"].equal(before["memory.means"])


def test_derivatives_agree_with_memory(build):
    loss, (z, y) = fill_memory(build()).eval().double(), sample_batch(MIXED)
    z = z.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: loss(z, y), z, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda z: loss(z, y), z, fast_mode=True)
    assert_close(torch.func.grad(loss)(z, y), torch.autograd.grad(loss(z, y), z)[0])


def test_mining_all_pairs_equals_no_miner(build):
    loss, (z, y) = fill_memory(build()).eval(), sample_batch(MIXED)
    is_positive = y[:, None] == y
    assert_close(loss(z, y, (*is_positive.nonzero().T, *(~is_positive).nonzero().T)), loss(z, y))


def test_memory_round_trips_and_is_optional_in_a_state_dict(build):
    loss, loaded = fill_memory(build()), build()
    batches = [sample_batch(MIXED), sample_batch(torch.arange(3))]
    empty = copy.deepcopy(loaded.state_dict())
    assert set(empty) <= {"class_scatter"}
    with torch.inference_mode():
        loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(loss.state_dict())))
    pickled = pickle.loads(pickle.dumps(loss))
    for batch in batches[::-1]:
        assert loss(*batch) == loaded(*batch) == pickled(*batch) > 0
    with pytest.raises(RuntimeError, match="incomplete"):
        loaded.load_state_dict(empty | {"memory.means": CENTERS})
    loaded.load_state_dict(empty)
    assert loaded(*batches[1]) == 0


def test_memory_accepts_large_labels_and_a_new_dimension():
    loss, relabeled = LMNNLoss(), LMNNLoss()
    for dim in (8, 8, 4, 4):
        z, y = sample_batch(torch.arange(20))
        assert loss(z[:, :dim], y) == relabeled(z[:, :dim], y - 2**60)
    assert loss(z[:, :4], y) > 0


def test_alternating_dimensions_raise_only_where_the_memory_is_needed():
    loss = LMNNLoss()
    for dim in (8, 4, 8, 4):
        assert loss(torch.randn(20, dim), torch.arange(20) // 2) > 0
    with pytest.raises(ValueError, match="dimensions 4 and 8"):
        loss(*sample_batch(torch.arange(20)))


@pytest.mark.parametrize("loss", [LMNNLoss().eval(), LMNNLoss(memory=False)])
def test_loss_that_stays_zero_warns(loss):
    embeddings, labels = torch.randn(4, DIM, requires_grad=True), torch.arange(4)
    for _ in range(31):
        loss(embeddings, labels)
    with pytest.warns(UserWarning, match="0 for 32 batches"):
        loss(embeddings, labels)


def test_memory_capacity_is_bounded(monkeypatch):
    monkeypatch.setattr("torchml.nn.losses.memory._MAX_ENTRIES", 30 * DIM)
    loss = LMNNLoss()
    for labels in torch.arange(100).split(20):
        assert loss(torch.randn(20, DIM), labels) == 0
    assert loss.state_dict()["memory.labels"].tolist() == list(range(30))


@pytest.mark.parametrize(
    ("name", "backend"), [("lmnn_num_classes", "aot_eager"), ("rgml", "eager")]
)
def test_head_and_loss_compile_as_one_graph(name, backend):
    torch.compiler.reset()
    modules = torch.nn.ModuleList([MetricHead(Mahalanobis(DIM)), LOSSES[name](NUM_CLASSES)])
    modules[1](*sample_batch(torch.arange(8)))  # An empty memory would take a separate graph.
    copies = copy.deepcopy(modules)
    step = torch.compile(lambda x, y: copies[1](copies[0](x), y), fullgraph=True, backend=backend)
    indices = torch.arange(26)
    for labels in (MIXED, MIXED.flip(0), MIXED.where(MIXED != 3, -100), indices // 2, indices):
        x = sample_batch(labels.clamp_min(0))[0].requires_grad_()
        values = step(x, labels), modules[1](modules[0](x), labels)
        assert_close(*values)
        assert_close(*(torch.autograd.grad(value, x) for value in values))
    assert_close(copies.state_dict(), modules.state_dict())
    with pytest.raises(RuntimeError, match="out of range"):
        step(x, labels + NUM_CLASSES)
