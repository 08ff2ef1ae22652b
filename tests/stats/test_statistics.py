import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchml.stats import LabeledSamples, PairedSamples, PairGraph, WeightedClasses, shrinkage


@given(n_samples=st.integers(1, 30), n_pairs=st.integers(0, 200), seed=st.integers(0, 99))
def test_sparse_distances_match_dense_with_repeated_pairs(n_samples, n_pairs, seed, device):
    torch.manual_seed(seed)
    x = torch.randn(n_samples, 3).double().to(device).requires_grad_()
    pairs = torch.randint(n_samples, (2, n_pairs), device=device)
    weights, expected = torch.randn(n_pairs).to(x), (x[pairs[0]] - x[pairs[1]]).square().sum(1)
    (expected @ weights / 2).backward()
    graph = PairGraph(pairs, n_samples, x.dtype)
    torch.testing.assert_close(graph.compute_squared_distances(x.detach()), expected)
    torch.testing.assert_close(graph.apply_laplacian(weights, x.detach()), x.grad)


@pytest.mark.parametrize("n_features", [4, 60])
def test_leave_one_out_neighbor_hits_match_refits(n_features):
    torch.manual_seed(0)
    data = LabeledSamples.from_unsorted(torch.randn(40, n_features), torch.randint(3, (40,)))
    selected = shrinkage.select_shrinkage(data, 0.1, 0)
    x, expected = data.features / selected.axes.scales, 0
    for query in range(40):
        mask = torch.arange(40) != query
        remaining = LabeledSamples.from_unsorted(x[mask], data.class_indices[mask])
        scatter = 0.9 * remaining.compute_scatter() * remaining.dof / data.dof
        differences = x[mask] - x[query]
        solved = torch.linalg.solve(
            scatter + selected.floor * torch.eye(n_features), differences.mT
        )
        neighbors = (differences * solved.mT).sum(1).argsort()[:5]
        expected += int((remaining.class_indices[neighbors] == data.class_indices[query]).sum())
    actual = shrinkage._count_neighbor_hits(data, [selected], torch.arange(40), 40, data.dof)
    assert actual == expected


def test_pair_sampling_covers_every_positive_and_negative():
    labels = torch.tensor([0, 1, 1, 2, 2, 2])
    pairs = PairedSamples.sample_pairs(
        LabeledSamples.from_unsorted(torch.randn(6, 2), labels), 500, 0
    )
    is_same = labels == labels[:, None]
    is_positive = is_same ^ torch.eye(6, dtype=bool)
    assert torch.equal(pairs.similar.mT.unique(dim=0), is_positive.nonzero())
    assert torch.equal(pairs.dissimilar.mT.unique(dim=0), (~is_same).nonzero())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weighted_statistics_match_numpy_for_unsorted_samples(dtype):
    features, labels, weights = torch.randn(30, 4).to(dtype), torch.randperm(30) % 3, torch.rand(30)
    stats, means, scatter, dof = WeightedClasses.from_labels(labels, weights), [], 0, 0
    for label in range(3):
        x, w = features[labels == label].numpy(), weights[labels == label].numpy()
        class_dof = w.sum() - w @ w / w.sum()
        means.append(np.average(x, 0, w))
        scatter, dof = scatter + class_dof * np.cov(x.T, aweights=w), dof + class_dof
    factor = stats.compute_between_factor(features)
    between = np.cov(means, rowvar=False, bias=True, aweights=stats.masses)
    assert stats.dof == pytest.approx(dof)
    np.testing.assert_allclose(stats.compute_means(features), means, atol=1e-6)
    np.testing.assert_allclose(stats.compute_covariance(features), scatter / dof, atol=1e-6)
    np.testing.assert_allclose(factor.mT @ factor, between, atol=1e-6)
