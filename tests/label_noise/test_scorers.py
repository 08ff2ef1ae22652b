import pytest
import torch
from torch.testing import assert_close

from torchml.label_noise.densities import (
    ClassScatterModel,
    PooledModel,
    ScorerConfig,
    ScorerSpace,
    compute_sq_distances,
)
from torchml.label_noise.scorers import ScorerEnsemble
from torchml.stats import WeightedClasses


@pytest.fixture
def dataset():
    """Features whose first sample is an outlier, and the labels with and without that sample."""
    features, class_indices = torch.randn(300, 4).double(), torch.arange(300) % 3
    features[0] += 3
    weights = torch.rand(300) / 2 + 0.5
    labels = WeightedClasses.from_labels(class_indices, weights)
    return features, labels, WeightedClasses.from_labels(class_indices[1:], weights[1:])


def test_leave_one_out_metric_matches_refit(dataset):
    features, labels, remaining_labels = dataset
    space = ScorerSpace(0.7, torch.full((4,), 0.3), torch.eye(4).double())
    scorers = ScorerEnsemble.fit(features, labels, space)
    indices, whitened = torch.arange(1, 9).expand(300, -1), scorers.gallery
    refit = PooledModel.fit(features[1:], remaining_labels, space)
    update = scorers.compute_leave_one_out_update()
    actual = compute_sq_distances(whitened, whitened, indices, update)[0]
    expected = ((features[1:9] - features[0]) @ refit.whitening).square().sum(1)
    # The refit also has one degree of freedom less.
    assert_close(actual, expected, rtol=0.004, atol=0)
    assert (compute_sq_distances(whitened, whitened, indices, None)[0] / expected).min() < 0.97


def test_leave_one_out_class_density_matches_refit(dataset):
    features, labels, remaining_labels = dataset
    config, candidates = ScorerConfig(), labels.class_indices[:, None]
    model = ClassScatterModel.fit(features, labels, config)
    refit = ClassScatterModel.fit(features[1:], remaining_labels, config)
    expected = refit.compute_log_densities(features, candidates, None, config)[0]
    actual = model.compute_log_densities(features, candidates, labels, config)[0]
    assert_close(actual, expected, atol=0.02, rtol=0)
    in_sample = model.compute_log_densities(features, candidates, None, config)[0]
    assert (in_sample - expected).min() > 0.5
