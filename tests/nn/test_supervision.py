"""Triplets, pairs, references and label matrices."""

import pytest
import torch
from pytorch_metric_learning import miners
from pytorch_metric_learning.utils import indexing as pml
from torch.nn.functional import one_hot
from torch.testing import assert_close

from torchml import retrieval_scores
from torchml.nn import LMNNLoss, Mahalanobis, RGMLLoss
from torchml.optim import RiemannianAdamW

LOSSES = {
    "lmnn": LMNNLoss,
    "published lmnn": lambda: LMNNLoss(smooth=False),
    "rgml": lambda: RGMLLoss(48, 6),
    "published rgml": lambda: RGMLLoss(48, 6, contrastive=False),
}
INDICES = torch.arange(48)


@pytest.fixture(params=LOSSES)
def loss(request):
    return LOSSES[request.param]().eval()


@pytest.mark.parametrize("mine", [pml.get_all_pairs_indices, pml.get_all_triplets_indices])
def test_indices_without_labels_equal_labels(loss, mine, blobs):
    z, y = blobs
    assert_close(loss(z, indices_tuple=mine(y)), loss(z, y))
    halves = {"ref_emb": z[20:], "ref_labels": y[20:]}
    expected, mined = loss(z[:20], y[:20], **halves), mine(y[:20], y[20:])
    assert_close(loss(z[:20], y[:20], mined, **halves), expected)
    assert_close(loss(z[:20], None, mined, z[20:]), expected)


def test_anchors_are_compared_only_with_references():
    z, references = torch.tensor([[0.0], [0.1]]), torch.tensor([[2.0], [1.0], [0.0]])
    value = LMNNLoss(smooth=False)(
        z, torch.tensor([7, -100]), None, references, torch.tensor([7, 8, -100])
    )
    assert value.item() == pytest.approx(4 / 2 + (1 + 4 - 1) / 2)


def test_aligned_references_are_positives_and_get_gradients(loss):
    z, references = torch.randn(2, 12, 6, dtype=torch.float64).requires_grad_().unbind()
    assert_close(loss(z, ref_emb=references), loss(z, INDICES[:12], None, references, INDICES[:12]))
    assert torch.autograd.gradcheck(
        lambda a, b: loss(a, ref_emb=b), (z, references), fast_mode=True
    )


def test_two_views_equal_one_concatenated_batch(loss):
    first, second = torch.randn(2, 12, 6)
    assert_close(loss(first, second), loss(torch.cat([first, second]), INDICES[:24] % 12))


def test_samples_sharing_any_label_are_positives(loss, blobs):
    z, y = blobs
    assert_close(loss(z, one_hot(y)), loss(z, y))
    tags = torch.rand(48, 5) < 0.3
    shared = (tags[:, None] & tags).any(2)
    positives = (shared & (INDICES[:, None] != INDICES)).nonzero().T
    negatives = (~shared & (INDICES[:, None] != INDICES)).nonzero().T
    assert_close(loss(z, tags.float()), loss(z, indices_tuple=(*positives, *negatives)))


@pytest.mark.parametrize("name", ["lmnn", "published lmnn", "rgml"])
def test_triplets_learn_a_ranking(name):
    ranking = torch.tensor([[0, 1, 2], [0, 2, 3]]).T
    x = torch.cat([torch.zeros(1, 6), torch.eye(3, 6) * torch.tensor([[1.3], [1], [1.1]])])
    layer, loss = Mahalanobis(6), LOSSES[name]()
    optimizer = RiemannianAdamW(layer.parameters(), lr=0.05)
    for _ in range(40):
        optimizer.zero_grad()
        loss(layer(x), indices_tuple=ranking).backward()
        optimizer.step()
    lengths = layer(x).norm(dim=1)
    assert (1.05 * lengths[:-1] < lengths[1:]).all()


def call_with_disjoint_pairs(loss, z, y):
    """No sample is in two pairs."""
    return loss(
        z, indices_tuple=(INDICES[:12], INDICES[12:24], INDICES[24:36], INDICES[36:].roll(1))
    )


def call_with_references(loss, z, y):
    mined = miners.MultiSimilarityMiner()(z[:16], y[:16], None, z[16:], y[16:])
    return loss(z[:16], y[:16], mined, z[16:], y[16:])


SUPERVISION_FORMS = {
    "miner": lambda loss, z, y: loss(z, y, miners.MultiSimilarityMiner()(z, y)),
    "reference set": call_with_references,
    "two views": lambda loss, z, y: loss(z[:4], z[4:8]),
    "aligned": lambda loss, z, y: loss(z[:4], ref_emb=z[4:8]),
    "triplets": lambda loss, z, y: loss(
        z, indices_tuple=(INDICES[:16], INDICES[16:32], INDICES[31:47])
    ),
    "siamese pairs": call_with_disjoint_pairs,
    "positives alone": lambda loss, z, y: loss(
        z[:8], None, (INDICES[:4], INDICES[4:8], *[INDICES[:0]] * 2)
    ),
}


@pytest.mark.parametrize("name", ["lmnn", "rgml"])
@pytest.mark.parametrize("form", SUPERVISION_FORMS)
def test_each_supervision_form_learns(form, name, blobs):
    (x, y), layer, loss = blobs, Mahalanobis(6), LOSSES[name]()
    optimizer = RiemannianAdamW([*layer.parameters(), *loss.parameters()], lr=0.05)
    for _ in range(50):
        indices = (4 * torch.rand(12, 4).argsort(0) + torch.arange(4)).flatten()  # Preserves `y`.
        optimizer.zero_grad()
        SUPERVISION_FORMS[form](loss, layer(x[indices]), y).backward()
        optimizer.step()
    assert retrieval_scores(layer(x), y)["map_at_r"] > retrieval_scores(x, y)["map_at_r"] + 0.2


def make_indices(*indices):
    return tuple(torch.tensor([index]) for index in indices)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda z, y: (z,), "no positives are defined"),
        (
            lambda z, y: (z, y, make_indices(0, 1, 2)),
            "samples 0 and 1 a positive pair, but their labels",
        ),
        (
            lambda z, y: (z, y, make_indices(0, 4, 8)),
            "samples 0 and 8 a negative pair, but they share",
        ),
        (lambda z, y: (z, one_hot(y), make_indices(0, 4, 0, 8)), "samples 0 and 8 a negative pair"),
        (
            lambda z, y: (z, y, make_indices(0, 0, 2), z[1:], y[1:]),
            "samples 0 and 0 a positive pair",
        ),
        (lambda z, y: (z, None, make_indices(0, 0, 1)), "one sample"),
        (lambda z, y: (z, None, make_indices(0, 1, 1)), "also its negative"),
        (lambda z, y: (z, None, make_indices(0, 1, 0, 1)), "both a positive and a negative"),
        (lambda z, y: (z, None, make_indices(0, 1, 5), z[:5]), "outside this batch of 5"),
        (lambda z, y: (z, None, make_indices(0, 1, 2.5)), "as integers"),
        (lambda z, y: (z, None, None, z[1:]), "ref_emb has 47 samples but embeddings has 48"),
        (lambda z, y: (z, None, None, z[:, 1:]), "ref_emb has dimension 5"),
        (lambda z, y: (z, None, None, z.log()), "ref_emb contains NaN"),
        (lambda z, y: (z, y, None, z + 1), "both labels and ref_labels"),
        (lambda z, y: (z, y, None, None, y), "ref_emb, which is missing"),
        (lambda z, y: (z, y, None, z + 1, one_hot(y)), "both be class indices"),
        (lambda z, y: (z, torch.stack([y, y], 1)), "0s and 1s"),
        (lambda z, y: (z, z.softmax(1)), "0s and 1s"),
    ],
)
def test_inconsistent_supervision_raises(loss, arguments, message, blobs):
    with pytest.raises((ValueError, TypeError), match=message):
        loss(*arguments(*blobs))
