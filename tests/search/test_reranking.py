import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchml import Gallery, retrieval_scores


def make_blobs(class_count, class_size):
    labels = torch.arange(class_count * class_size) % class_count
    return torch.randn(class_count, 32)[labels] + 1.3 * torch.randn(len(labels), 32), labels


def test_reranking_improves_map_at_r_and_is_scored_separately(device):
    embeddings, labels = make_blobs(20, 30)
    data = embeddings[:100].to(device), labels[:100], embeddings[100:], labels[100:]
    baseline, scores = retrieval_scores(*data), retrieval_scores(*data, rerank=True)
    assert scores.keys() - baseline.keys() == {f"reranked_{name}" for name in baseline}
    assert scores.items() >= baseline.items()
    assert scores["reranked_map_at_r"] > baseline["map_at_r"] + 0.15
    assert scores["reranked_precision_at_1"] == baseline["precision_at_1"]
    neighbors = Gallery(*data[2:]).search(embeddings[:100], 25, rerank=True)
    precision = (neighbors.labels == labels[:100, None].numpy()).mean()
    assert scores["reranked_r_precision"] == pytest.approx(precision)


@given(st.integers(1, 60), st.integers(1, 70))
def test_ranking_is_sorted_starts_at_the_nearest_sample_and_ignores_other_queries(count, k):
    gallery, queries = Gallery(torch.randn(count, 5).double()), torch.randn(6, 5)
    neighbors = gallery.search(queries, k, rerank=True)
    assert all(len(set(ids)) == min(k, count) for ids in neighbors.ids)
    assert (np.diff(neighbors.distances) >= 0).all()
    np.testing.assert_equal(neighbors.ids[:, :1], gallery.search(queries, 1).ids)
    np.testing.assert_equal(neighbors.ids[:1], gallery.search(queries[:1], k, rerank=True).ids)


def test_incremental_update_retrieves_a_new_class_and_no_removed_sample():
    embeddings, labels = make_blobs(30, 30)
    queries, new_embeddings = embeddings[labels == 0].split([10, 20])
    gallery = Gallery(embeddings[labels > 0], labels[labels > 0])
    removed_ids = np.unique(gallery.search(queries, 2, rerank=True).ids)
    gallery.remove(removed_ids).add(new_embeddings, [0] * 20)
    neighbors = gallery.search(queries, 20, rerank=True)
    assert not np.isin(neighbors.ids, removed_ids).any()
    assert (neighbors.labels == 0).mean() > (gallery.search(queries, 20).labels == 0).mean()


def test_ranking_is_invariant_to_similarity_transforms():
    embeddings = make_blobs(10, 12)[0].double()
    transformed = 3 * embeddings @ torch.linalg.qr(torch.randn(32, 32).double()).Q + 7
    rankings = [Gallery(x[20:]).search(x[:20], 9, True).ids for x in (embeddings, transformed)]
    np.testing.assert_equal(*rankings)


@pytest.mark.parametrize("value_count", [1, 3])
def test_tied_samples_sorted_by_label_score_at_chance_level(value_count):
    embeddings, labels = torch.randint(value_count, (600, 2)).float(), torch.arange(600) // 60
    scores = retrieval_scores(embeddings, labels, scores=["r_precision"], rerank=True)
    assert scores["reranked_r_precision"] == pytest.approx(0.1, abs=0.015)
