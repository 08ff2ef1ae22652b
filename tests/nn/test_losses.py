"""Properties of both losses, in every configuration."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning import miners
from pytorch_metric_learning.utils import indexing as pml
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close

from torchml import functional
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, MultiTaskLoss, RGMLLoss

NUM_CLASSES, DIM = 6, 4
SETTINGS = {"lmnn": {}, "lmnn-published": {"smooth": False}} | {
    f"rgml-{likelihood}-{structure}{'' if contrastive else '-published'}": {
        "likelihood": likelihood,
        "structure": structure,
        "contrastive": contrastive,
    }
    for likelihood in ("student", "gaussian", "tyler")
    for structure in ("full", "diagonal")
    for contrastive in (True, False)
}


def create_loss(name, classes=NUM_CLASSES):
    """In evaluation mode, so that one call leaves no memory for the next."""
    options = SETTINGS[name]
    loss = LMNNLoss(**options) if name.startswith("lmnn") else RGMLLoss(classes, DIM, **options)
    return loss.eval()


@pytest.fixture(params=SETTINGS)
def loss(request):
    return create_loss(request.param)


def sample_batch(batch_size=14):
    return torch.randn(batch_size, DIM, dtype=torch.float64), torch.randint(3, (batch_size,))


def get_value_and_grad(loss, z, *arguments):
    z = z.clone().requires_grad_()
    value = loss(z, *arguments)
    return value, *torch.autograd.grad(value, z)


@pytest.mark.parametrize(("at_identity", "batch_size"), [(True, 14), (False, 14), (False, 4)])
def test_gradcheck(loss, at_identity, batch_size):
    z, y = sample_batch(batch_size)
    state = {
        name: p.detach() if at_identity else p.manifold.random(*p.shape, dtype=p.dtype)
        for name, p in loss.double().named_parameters()
    }

    def compute_loss(z, *parameters):
        return functional_call(loss, dict(zip(state, parameters, strict=True)), (z, y))

    inputs = [tensor.requires_grad_() for tensor in (z, *state.values())]
    assert gradcheck(compute_loss, inputs, atol=1e-7, rtol=1e-5, fast_mode=True)
    assert gradgradcheck(compute_loss, inputs, fast_mode=True)
    transformed = torch.func.grad(compute_loss, tuple(range(len(inputs))))(*inputs)
    assert_close(transformed, torch.autograd.grad(compute_loss(*inputs), inputs))


@pytest.mark.parametrize("name", ["lmnn", "rgml-student-diagonal"])
def test_derivatives_agree_with_many_classes(name):
    z, y = sample_batch(26)[0].requires_grad_(), torch.arange(26) % 12
    loss = create_loss(name, 12).double()
    assert gradcheck(lambda z: loss(z, y), z, check_forward_ad=True, fast_mode=True)
    directions, origin = torch.randn(*z.shape, 3, dtype=z.dtype), z.new_zeros(3)

    def compute_loss(offsets):  # The Hessian in three random directions involves all its entries.
        return loss(z.detach() + directions @ offsets, y)

    hessian = torch.autograd.functional.hessian(compute_loss, origin, vectorize=True)
    assert hessian.abs().min() > 1e-4
    assert_close(hessian, torch.func.hessian(compute_loss)(origin))
    assert gradgradcheck(lambda z: loss(z, y), z, fast_mode=True)


@pytest.mark.parametrize("name", ["lmnn", "rgml-student-full"])
def test_multi_task_loss_and_head_have_second_derivatives(name):
    head = MetricHead(Mahalanobis(DIM)).double().eval()
    loss = MultiTaskLoss(create_loss(name), 2)
    head.layer.train()  # Only the center must stay constant.
    (x, y), task = sample_batch(), torch.arange(14) % 2

    def compute_loss(x, weight):
        return loss(functional_call(head, {"layer.weight": weight}, x), y, task=task)

    inputs = x.requires_grad_(), head.layer.weight.detach().requires_grad_()
    assert gradgradcheck(compute_loss, inputs, fast_mode=True)
    assert_close(
        torch.func.grad(compute_loss, (0, 1))(*inputs),
        torch.autograd.grad(compute_loss(*inputs), inputs),
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_functional_forms_accept_rectangular_reference_pairs(name):
    z, classes = sample_batch(12)[0].requires_grad_(), torch.arange(12) % 3
    pair_types = torch.randint(3, (12, 12))
    pair_types[5:], pair_types[:, :5], pair_types[0] = 2, 2, 1
    options = SETTINGS[name]

    def compute_loss(anchors, others, references):
        pairs = functional.Pairs.from_masks(*(pair_types[anchors, others] == i for i in (0, 1)))
        if name.startswith("lmnn"):
            lmnn = partial(functional.lmnn_loss, mu=0.5) if options else functional.smooth_lmnn_loss
            return lmnn(z[anchors], pairs, n_neighbors=2, margin=1, references=references)
        rgml = functional.contrastive_rgml_loss if options["contrastive"] else functional.rgml_loss
        inputs = z[anchors], pairs, classes[anchors], create_loss(name, 3).class_scatter.double()
        return rgml(*inputs, likelihood=options["likelihood"], coupling=1, references=references)

    full, head, tail = slice(None), slice(5), slice(5, None)
    if "published" in name:
        assert_close(compute_loss(head, tail, z[tail]), compute_loss(full, full, None))
    else:  # The unit of distance depends on all the pairs.
        assert_close(compute_loss(full, full, z), compute_loss(full, full, None))
    assert gradcheck(lambda _: compute_loss(head, tail, z[tail]), z, fast_mode=True)


DEGENERATE_BATCHES = {
    "one sample": lambda: (torch.randn(1, DIM), [2]),
    "one class": lambda: (torch.randn(5, DIM), [1] * 5),
    "no pairs": lambda: (torch.randn(5, DIM), range(5)),
    "two samples": lambda: (torch.randn(2, DIM), [0, 0]),
    "zeros": lambda: (torch.zeros(6, DIM), [0, 0, 0, 1, 1, 2]),
    "identical": lambda: (torch.randn(DIM).repeat(7, 1), [0, 0, 0, 1, 1, 2, 2]),
    "classes are points": lambda: (torch.randn(3, DIM).repeat(2, 1), [0, 1, 2] * 2),
    "duplicates across classes": lambda: (torch.randn(3, DIM).repeat(2, 1), [0, 0, 1, 1, 2, 2]),
    "one outlier": lambda: (torch.randn(8, DIM) * torch.tensor([[1e8]] + [[1]] * 7), [0, 1] * 4),
    "collinear": lambda: (torch.randn(8, 1).repeat(1, DIM), [0, 1] * 4),
    "tiny": lambda: (1e-20 * torch.randn(8, DIM), [0, 1] * 4),
    "small": lambda: (1e-14 * torch.randn(8, DIM), [0, 1] * 4),
    "huge": lambda: (1e15 * torch.randn(8, DIM), [0, 1] * 4),
    "half": lambda: (100 * torch.randn(8, DIM).half(), [0, 1] * 4),
}


@pytest.mark.parametrize("case", DEGENERATE_BATCHES)
def test_degenerate_batch_has_finite_value_and_gradient(loss, case, device):
    z, y = DEGENERATE_BATCHES[case]()
    z = z.to(device).requires_grad_()
    loss.to(device).train()(z, torch.tensor(y))
    value = loss(z, torch.tensor(y))  # This call has a memory.
    value.backward()
    assert value.shape == ()
    assert all(t.isfinite().all() for t in (value, z.grad, *(p.grad for p in loss.parameters())))


@given(seed=st.integers(0, 2**31), batch_size=st.integers(1, 20))
def test_invariant_to_permutation_relabeling_and_rigid_motion(loss, seed, batch_size):
    torch.manual_seed(seed)
    z, y = sample_batch(batch_size)
    order, relabeling = torch.randperm(batch_size), torch.randperm(NUM_CLASSES)
    rotation = torch.linalg.qr(torch.randn(DIM, DIM, dtype=z.dtype)).Q
    assert_close(loss(z[order] @ rotation + 5, relabeling[y[order]]), loss(z, y))


@pytest.mark.parametrize("name", [name for name in SETTINGS if "published" not in name])
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_default_forms_are_scale_invariant(name, scale):
    z, y = sample_batch()
    value, gradient = get_value_and_grad(create_loss(name), scale * z.float(), y)
    expected = get_value_and_grad(create_loss(name), z.float(), y)
    assert_close((value, scale * gradient), expected, atol=1e-4, rtol=1e-4)


def test_large_offset_preserves_precision(loss):
    z, y = sample_batch()
    shifted = (z + 1e4).float()
    assert_close(loss(shifted, y), loss(shifted - 1e4, y), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make_loss", [LMNNLoss, lambda: RGMLLoss(64, 256)], ids=["lmnn", "rgml"])
def test_float32_matches_float64(make_loss, device):
    z, y = torch.randn(256, 256, device=device), torch.randperm(256) // 4
    loss = make_loss().to(device)
    expected = [x.float() for x in get_value_and_grad(loss, z.double(), y)]
    assert_close(list(get_value_and_grad(loss, z, y)), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("classes", [3, 32])
def test_mining_all_pairs_equals_no_miner(name, classes):
    loss, z = create_loss(name, classes), sample_batch(3 * classes)[0]
    y = torch.randint(classes, (3 * classes,))
    for mined in (pml.get_all_triplets_indices(y), pml.get_all_pairs_indices(y)):
        assert_close(get_value_and_grad(loss, z, y, mined), get_value_and_grad(loss, z, y))


@pytest.mark.parametrize(
    "miner", [miners.MultiSimilarityMiner(), miners.BatchHardMiner(), miners.TripletMarginMiner()]
)
def test_miner_restricts_the_pairs(loss, miner):
    z, y = sample_batch(24)
    z += 2 * torch.eye(DIM)[y]  # Separated classes have easy pairs for a miner to drop.
    value, gradient = get_value_and_grad(loss, z, y, miner(z, y))
    assert gradient.isfinite().all()
    assert gradient.any()
    assert value.isfinite()
    assert not gradient.allclose(get_value_and_grad(loss, z, y)[1])


def test_empty_miner_output_gives_zero(loss):
    value, gradient = get_value_and_grad(
        loss, *sample_batch(), (torch.zeros(0, dtype=torch.long),) * 3
    )
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("name", ["lmnn", "rgml-student-full"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda z, y: (z, y[1:]), "labels has 13 samples but embeddings has 14"),
        (lambda z, y: (z[None], y), r"shape \(batch_size, embedding_dim\)"),
        (lambda z, y: (z[:0], y[:0]), "at least one sample"),
        (lambda z, y: (z, y[:, None]), r"shape \(batch_size,\)"),
        (lambda z, y: (z, y + 0.5), "integer class indices"),
        (lambda z, y: (z, ["a"] * 14), "tensor of class indices"),
        (lambda z, y: (z.log(), y), "NaN"),
        (lambda z, y: (1e25 * z.float(), y), "too large"),
        (lambda z, y: (z, y, (y, y)), "triplets"),
        (lambda z, y: (z, y, (y, y, y + 14)), "outside this batch"),
    ],
)
def test_invalid_input_raises(name, corrupt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_loss(name)(*corrupt(*sample_batch()))


@pytest.mark.parametrize("loss", [LMNNLoss(), RGMLLoss(16, 3).double()], ids=["lmnn", "rgml"])
def test_negative_spread_penalty_and_its_gradient(loss, monkeypatch):
    embeddings, labels = torch.randn(34, 3).double().requires_grad_(), torch.arange(34) % 16
    assert gradcheck(lambda z: loss(z, labels), embeddings, atol=1e-7, rtol=1e-5, fast_mode=True)
    collinear = embeddings.detach() * torch.tensor([1, 0, 0])
    values = [loss(x, labels) for x in (embeddings, collinear)]
    monkeypatch.setattr("torchml.functional.reductions._SPREAD_WEIGHT", 0)
    assert 0 < values[0] - loss(embeddings, labels) < values[1] - loss(collinear, labels)


@pytest.mark.parametrize("mine", [None, pml.get_all_pairs_indices, pml.get_all_triplets_indices])
def test_ignore_index_samples_are_excluded(loss, mine):
    z, y = sample_batch(20)
    is_labeled = torch.arange(20) % 3 > 0
    z[0], y[~is_labeled] = torch.nan, -100
    value, gradient = get_value_and_grad(loss, z, y, mine and mine(y))
    assert_close(
        (value, gradient[is_labeled]), get_value_and_grad(loss, z[is_labeled], y[is_labeled])
    )
    assert not gradient[~is_labeled].any()


def test_unlabeled_batch_gives_zero_value_and_gradients(loss):
    z = torch.full((5, DIM), torch.nan, requires_grad=True)
    value = loss(z, torch.full((5,), -100))
    assert value == 0
    assert not any(grad.any() for grad in torch.autograd.grad(value, [z, *loss.parameters()]))
