import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import torchml
from torchml import Gallery

pytest.importorskip("faiss")


def make_clusters(sample_count, class_count=100):
    labels = np.arange(sample_count) % class_count
    return torch.randn(class_count, 24)[labels] + 0.3 * torch.randn(sample_count, 24), labels


def compute_recall(gallery, queries, k=5):
    expected = Gallery(gallery.embeddings).search(queries, k).distances
    return np.isclose(gallery.search(queries, k).distances, expected).mean()


def count_indexed_vectors(gallery):
    return int((gallery.state()["index"]["rows"] >= 0).sum())


@pytest.mark.parametrize("index", ["HNSW8", "IVF16,SQ8 nprobe=4"])
def test_index_follows_changes_and_survives_saving(index, tmp_path):
    embeddings, labels = make_clusters(1500)
    gallery, queries = Gallery(embeddings[:1200], labels[:1200], index=index), embeddings[1400:]
    for start, removed_ids in [(1200, range(0, 1200, 9)), (1250, range(1, 90, 9))]:
        gallery.search(queries)
        gallery.add(embeddings[start : start + 50], labels[start : start + 50]).remove(removed_ids)
    torchml.save(gallery, tmp_path / "gallery")
    for restored in (torchml.load(tmp_path / "gallery"), pickle.loads(pickle.dumps(gallery))):
        assert compute_recall(restored, queries) > 0.95
        assert count_indexed_vectors(restored) == len(gallery)
    assert compute_recall(gallery, queries) > 0.95
    assert (gallery.search(queries, rerank=True).labels == labels[1400:, None]).all()
    if index == "HNSW8":  # The calibration is slow, and the same for any index.
        assert (gallery.identify(queries).labels == labels[1400:]).all()


def test_too_few_candidates_fall_back_to_exact_search():
    embeddings = torch.randn(1300, 4)
    assert (
        compute_recall(Gallery(embeddings, index="IVF32,Flat nprobe=1"), embeddings[:9], 200) == 1
    )


def test_search_is_exact_until_the_index_can_be_trained():
    embeddings = torch.randn(1500, 2)
    gallery = Gallery(embeddings[:0], index="IVF1200,Flat")
    for start, stop, expected_count in [(0, 5, 0), (5, 1100, 0), (1100, 1500, 1500)]:
        assert compute_recall(gallery.add(embeddings[start:stop]), embeddings[:9]) == 1
        assert count_indexed_vectors(gallery) == expected_count


def test_index_is_retrained_when_the_contents_are_replaced():
    gallery, embeddings = Gallery(torch.randn(1200, 8), index="SQ8"), 50 + torch.randn(1200, 8)
    for start in range(0, 1200, 100):
        gallery.search(embeddings[0])
        gallery.remove(range(start, start + 100)).add(embeddings[start : start + 100])
        assert compute_recall(gallery, embeddings[: start + 100 : 20]) > 0.99


def test_duplicates_neither_disconnect_hnsw_nor_go_missing():
    embeddings = normalize(make_clusters(1300)[0])
    queries, embeddings = embeddings[:100], torch.cat([embeddings[100:], torch.zeros(400, 24)])
    gallery = Gallery(embeddings[torch.randperm(1600)], index="HNSW16")
    assert compute_recall(gallery, queries) > 0.98
    assert count_indexed_vectors(gallery) == 1200
    gallery.remove(gallery.search(torch.zeros(24), 100).ids[0])
    assert not gallery.search(torch.zeros(24), 10).distances.any()


@pytest.mark.parametrize("index", ["IDMap,Flat", "Flat,IDMap2", "NSG32", "PCA4,NSG16,Flat"])
def test_index_without_incremental_add_is_rejected(index):
    with pytest.raises(ValueError, match="cannot be updated"):
        Gallery(torch.eye(8), index=index)
