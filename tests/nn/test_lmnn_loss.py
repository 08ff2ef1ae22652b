import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchml.nn import LMNNLoss


def iterate_target_pairs(z, y, count):
    """Yield (distance to a target, distances to the negatives) for each pair, by brute force."""
    squared = (z[:, None] - z).square().sum(-1)
    for i in range(len(z)):
        positives = sorted(squared[i, j] for j in range(len(z)) if j != i and y[j] == y[i])
        for positive in positives[:count]:
            yield positive, squared[i, y != y[i]]


def sample_batch(seed):
    torch.manual_seed(seed)
    return torch.randn(16, 3, dtype=torch.float64), torch.randint(4, (16,))


@given(st.integers(0, 2**31), st.integers(1, 6))
def test_published_form_matches_its_formula(seed, count):
    z, y = sample_batch(seed)
    terms = [
        0.8 * d + 0.2 * (1 + d - negative).relu().sum()
        for d, negative in iterate_target_pairs(z, y, count)
    ]
    assert_close(LMNNLoss(count, smooth=False, mu=0.2)(z, y), sum(terms) / len(terms))


@given(st.integers(0, 2**31), st.integers(1, 6))
def test_smooth_form_matches_its_formula(seed, count):
    z, y = sample_batch(seed)
    pairs = list(iterate_target_pairs(z, y, count))
    scale = sum(d for d, _ in pairs) / len(pairs) + 0.01 * torch.cdist(z, z).square().mean()
    terms = []
    for pair in pairs:
        positive, negative = ((d / scale + 0.02).sqrt() for d in pair)
        terms.append(4 * (((0.3 + positive - negative) / 0.05).exp().sum().log1p() / 4).log1p())
    assert_close(LMNNLoss(count)(z, y), sum(terms) / len(terms))


def test_negative_distance_spread_is_penalized_with_many_classes():
    z, y = torch.randn(64, 3, dtype=torch.float64), torch.arange(64) % 32
    squared = torch.cdist(z, z).square()
    positive = squared[torch.arange(64), torch.arange(64).roll(32)]
    scale = positive.mean() + 0.01 * squared.mean()
    positive, negative = (
        (d / scale + 0.02).sqrt() for d in (positive, squared[y[:, None] != y].view(64, 62))
    )
    hinge = ((0.3 + positive[:, None] - negative) / 0.05).exp().sum(1).log1p()
    penalty = 48 * (1 - 10 / 32) * (negative.square().mean() / negative.mean() ** 2).log()
    assert_close(LMNNLoss()(z, y), (4 * (hinge / 4).log1p()).mean() + penalty)


def test_only_the_mined_triplet_is_counted():
    z, y = torch.tensor([[0.0], [2.0], [1.0], [0.5]]), torch.tensor([0, 0, 1, 1])
    triplet = tuple(torch.tensor([index]) for index in (0, 1, 2))
    assert LMNNLoss(smooth=False)(z, y, triplet).item() == pytest.approx(4 / 2 + (1 + 4 - 1) / 2)


def test_large_labels_stay_distinct():
    z, y = sample_batch(0)
    assert LMNNLoss()(z, y + 2**60) == LMNNLoss()(z, y)


@pytest.mark.parametrize(("smooth", "count"), [(True, 64), (False, 1)])
def test_largest_tensor_is_batch_size_squared(smooth, count):
    sizes = []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    z = torch.randn(64, 8, requires_grad=True)
    with SizeRecorder():
        LMNNLoss(count, smooth=smooth)(z, torch.arange(64) % 2).backward()
    assert max(sizes) == 64**2


@pytest.mark.parametrize("options", [{"n_neighbors": 0}, {"margin": -1}, {"mu": 2}, {"mu": 0.2}])
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LMNNLoss(**options)
