import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from torchml import fit_head, retrieval_scores
from torchml.head import create_cosine_head
from torchml.head.feature_blocks import infer_feature_blocks
from torchml.head.layers import extend_components


def create_blocks(n_classes, seed, noise_levels, block_dim=32):
    """Return concatenated blocks with 12 samples per class, and the labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(12 * n_classes) % n_classes
    blocks = [
        torch.randn(n_classes, block_dim, generator=generator)[labels]
        + noise * torch.randn(len(labels), block_dim, generator=generator)
        for noise in noise_levels
    ]
    return torch.cat([normalize(block) for block in blocks], 1), labels


def score_head(head, features, labels):
    return retrieval_scores(head(features).detach(), labels)["map_at_r"]


@pytest.mark.parametrize(("n_classes", "feature_blocks"), [(5, [32] * 3), (5, None), (14, None)])
def test_head_equals_the_last_block_head_without_a_clear_gain(n_classes, feature_blocks):
    features, labels = create_blocks(n_classes, 0, [4, 4, 0.9])
    queries, _ = create_blocks(6, 1, [4, 4, 0.9])
    actual = fit_head(features, labels, 32, feature_blocks=feature_blocks)(queries)
    expected = fit_head(features[:, -32:], labels, 32)(queries[:, -32:])
    assert_close(torch.pdist(actual), torch.pdist(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("n_classes", [5, 14])
def test_head_uses_an_earlier_block_that_is_clearly_better(n_classes):
    features, labels = create_blocks(n_classes, 0, [0.8, 6, 2])
    queries, query_labels = create_blocks(20, 1, [0.8, 6, 2])
    head = fit_head(features, labels, 32, feature_blocks=[32] * 3)
    last_block_head = fit_head(features[:, -32:], labels)
    baseline = score_head(last_block_head, queries[:, -32:], query_labels)
    assert score_head(head, queries, query_labels) > baseline + 0.3


def test_detected_blocks_have_no_default_block_at_full_dimension():
    features, labels = create_blocks(5, 0, [0.3, 0.3])
    first, last = fit_head(features, labels).layer.weight.detach().split(32, 1)
    assert first.norm() > 0.5 * last.norm()


def test_padding_outputs_are_negligible_and_nonzero():
    features, labels = create_blocks(5, 0, [4, 0.5])
    embeddings = fit_head(features, labels, 48, feature_blocks=[32, 32])(features).detach()
    assert embeddings.shape == (60, 48)
    assert 0 < embeddings[:, 32:].norm(dim=0).min() < embeddings[:, 32:].norm() < 0.1


@pytest.mark.parametrize("n_classes", [1, 6])
@pytest.mark.parametrize("feature_blocks", [None, [32, 32], torch.tensor([32, 32])])
def test_cosine_head_preserves_cosine_similarity(n_classes, feature_blocks):
    features, queries = (create_blocks(n_classes, seed, [1, 1])[0] + 0.1 for seed in (1, 2))
    head = create_cosine_head(features, feature_blocks=feature_blocks)
    expected = normalize(queries if feature_blocks is None else queries[:, -32:])
    assert_close(torch.pdist(head(queries)), torch.pdist(expected), atol=1e-4, rtol=0)


def test_complement_projection_preserves_the_features_of_high_variance():
    variances = torch.cat([torch.full((380,), 1e-6), torch.ones(20)])
    features = torch.randn(60, 400) * variances.sqrt()
    basis = torch.linalg.qr(features[:5].T).Q.T

    def compute_distortion(variances):
        outputs = features @ extend_components(torch.eye(5), basis, 20, variances).T
        return (torch.pdist(outputs) / torch.pdist(features) - 1).square().mean().sqrt()

    assert compute_distortion(variances) < 0.5 * compute_distortion(None)


@pytest.mark.parametrize("block_dims", [[200], [64, 300, 16], [1000, 32]])
def test_blocks_of_constant_norm_are_detected(block_dims):
    blocks = [norm * normalize(torch.rand(50, dim)) for norm, dim in enumerate(block_dims, 1)]
    assert infer_feature_blocks(normalize(torch.cat(blocks, 1))) == block_dims


def test_dominant_feature_or_large_offset_is_not_a_block():
    features = torch.randn(50, 200)
    for variant in (features * torch.logspace(2, -2, 200), features + 1e4):
        assert infer_feature_blocks(normalize(variant)) == [200]


def test_blocks_are_detected_in_float16_and_with_missing_values():
    generator, block_dims = torch.Generator().manual_seed(0), [64, 128, 32]
    blocks = [normalize(torch.randn(200, dim, generator=generator).relu()) for dim in block_dims]
    features = torch.cat(blocks, 1)
    assert infer_feature_blocks(normalize(features.half().float())) == block_dims
    features[::15, :64] = 0
    assert infer_feature_blocks(normalize(features)) == block_dims
