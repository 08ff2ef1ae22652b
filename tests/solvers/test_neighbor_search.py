"""The blocked searches that find LMNN's target neighbors and impostors."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from torchml.search.neighbors import iterate_impostors, iterate_nearest_neighbors


@given(n_samples=st.integers(2, 700), n_classes=st.integers(1, 60), seed=st.integers(0, 99))
def test_target_and_impostor_searches_match_brute_force(n_samples, n_classes, seed, device):
    torch.manual_seed(seed)
    x = torch.randn(n_samples, 3).double().to(device)
    labels = torch.randint(n_classes, (n_samples,)).sort().values.to(device)
    distances, same_class = torch.cdist(x, x).square(), labels == labels[:, None]
    positives = distances.masked_fill(~same_class, torch.inf).fill_diagonal_(torch.inf)
    expected = torch.nn.functional.pad(positives, (0, 3), value=torch.inf).topk(3, largest=False)
    self_indices = torch.arange(n_samples, device=device)[:, None]
    actual = torch.cat(
        [block for _, block in iterate_nearest_neighbors(x, None, 3, within_classes=labels)]
    )
    assert torch.equal(actual, expected.indices.where(expected.values.isfinite(), self_indices))

    radii = torch.rand(n_samples).to(x)
    for stride in (1, 3):
        hit_counts = torch.zeros_like(distances)
        for offset in range(stride):
            for pairs in iterate_impostors(x, labels, radii, stride=stride, offset=offset):
                hit_counts[tuple(pairs)] += 1
        assert torch.equal(hit_counts, ((distances < radii[:, None]) & ~same_class).double())
