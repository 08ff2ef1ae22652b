import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

import torchml
from torchml.checks.copies.self_matches import find_self_matches


@pytest.mark.parametrize("overlap_count", [20, 300])
@pytest.mark.parametrize("half_side", ["queries", "gallery"])
def test_inputs_embedded_under_autocast_match_only_themselves(overlap_count, half_side):
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(32, 32), nn.LayerNorm(32))))
    inputs, labels = torch.randn(600, 32), torch.arange(600) % 30
    start, embeddings = 300 - overlap_count, {}
    for side, subset in {"gallery": inputs[:300], "queries": inputs[start : start + 300]}.items():
        with torch.autocast("cpu", torch.bfloat16, enabled=side == half_side):
            embeddings[side] = normalize(torchml.embed(model, subset)[0])
    data = embeddings["queries"], labels[start : start + 300], embeddings["gallery"], labels[:300]
    expected = torch.arange(start, start + 300)
    assert find_self_matches(*data).equal(expected.where(expected < 300, -1))
    assert torchml.knn_accuracy(*data, k=1) < 0.07


@pytest.mark.parametrize("embedding_dim", [1, 2, 3, 64])
@pytest.mark.parametrize("class_std", [1e-3, 0.1, 1])
@pytest.mark.parametrize("class_size", [1, 2, 3, 50])
def test_independent_queries_have_no_self_matches(embedding_dim, class_std, class_size):
    labels = torch.arange(20).repeat(10 + class_size)
    samples = torch.randn(20, embedding_dim)[labels]
    samples += class_std * torch.randn_like(samples)
    assert find_self_matches(samples[:200], labels[:200], samples[200:], labels[200:]).max() == -1


def test_near_duplicates_that_the_gallery_also_has_are_not_self_matches():
    scenes = torch.arange(100).repeat(3)
    samples, labels = torch.randn(100, 16)[scenes] + 0.01 * torch.randn(300, 16), scenes % 10
    # Half of the scenes have two shots in the gallery, and the others have one.
    assert find_self_matches(samples[:100], labels[:100], samples[150:], labels[150:]).max() == -1


@pytest.mark.parametrize("queries_per_class", [1, 2, 5])
def test_gallery_with_one_sample_per_class_has_self_matches(queries_per_class):
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.LayerNorm(32), nn.Linear(32, 32))))
    inputs, labels = torch.randn(40 * queries_per_class, 32), torch.arange(40)
    with torch.autocast("cpu", torch.bfloat16):
        queries = torchml.embed(model, inputs)[0]
    gallery, expected = torchml.embed(model, inputs[:40])[0], torch.arange(len(inputs))
    matches = find_self_matches(queries, labels.repeat(queries_per_class), gallery, labels)
    assert matches.equal(expected.where(expected < 40, -1))


@pytest.mark.parametrize("make_gallery", [torch.eye, torch.randn])
def test_one_close_query_per_class_at_the_same_precision_is_not_a_self_match(make_gallery):
    gallery, labels = make_gallery(40, 40), torch.arange(40)
    queries = gallery + 1e-3 * torch.randn(40, 40)
    assert find_self_matches(queries, labels, gallery, labels).max() < 0
