import pytest
import torch

from torchml.checks.copies import originals


@pytest.mark.parametrize("n_features", [1, 2, 50])
@pytest.mark.parametrize("repeat_count", [1, 3, 40])
def test_equal_continuous_samples_are_duplicates_at_any_multiplicity(n_features, repeat_count):
    samples = torch.randn(60, n_features).repeat(repeat_count, 1)
    assert originals(samples).equal(torch.arange(60).repeat(repeat_count))


def test_repeated_samples_of_many_integer_features_are_duplicates():
    samples = torch.randint(5, (100, 12)).float().repeat(3, 1)
    assert originals(samples).equal(torch.arange(100).repeat(3))


@pytest.mark.parametrize("scale", [1, 0.37])
def test_equal_samples_of_few_categories_are_independent(scale):
    samples = scale * torch.randint(3, (600, 3)).float()
    assert originals(samples).equal(torch.arange(600))


def test_negative_zero_equals_zero():
    samples = torch.randn(30, 4).index_fill(1, torch.tensor(0), 0.0).repeat(2, 1)
    samples[30:, 0] = -0.0
    assert originals(samples).equal(torch.arange(30).repeat(2))


def test_samples_that_differ_by_rounding_are_duplicates():
    samples = torch.randn(150, 5, dtype=torch.float64) * torch.tensor([1e-1, 1, 1, 10, 1e3])
    table = torch.cat([samples, samples.round(decimals=6), samples.float().double()])
    assert originals(table).tolist() == 3 * list(range(150))


def test_dense_feature_does_not_chain_into_one_duplicate_group():
    samples = torch.linspace(0, 1, 100_000, dtype=torch.float64)[:, None]
    indices = originals(torch.cat([samples, samples[-5:]]))
    assert len(indices.unique()) > 99_900
    assert indices[-5:].tolist() == list(range(99_995, 100_000))


@pytest.mark.parametrize(("n_samples", "n_features", "value_count"), [(80, 3, 5), (60, 6, 2)])
def test_repeated_dataset_of_few_values_has_duplicates(n_samples, n_features, value_count):
    samples = torch.randint(value_count, (n_samples, n_features)).double()
    assert (originals(samples.repeat(5, 1)) < n_samples).all()
