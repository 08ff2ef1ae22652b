import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

import torchml
from torchml import Gallery
from torchml.datasets import Columns, Preprocessing
from torchml.estimators import TableModel
from torchml.search import incremental, store


def test_search_matches_scikit_learn(device):
    embeddings, queries = torch.randn(500, 6) + 1e3, torch.randn(40, 6) + 1e3
    neighbors = Gallery(embeddings, np.arange(500) % 7, device=device).search(queries.numpy(), 4)
    distances, indices = NearestNeighbors().fit(embeddings.double()).kneighbors(queries.double(), 4)
    np.testing.assert_equal((neighbors.ids, neighbors.labels), (indices, indices % 7))
    np.testing.assert_allclose(neighbors.distances, distances, rtol=1e-5)


@pytest.mark.parametrize("initial_count", [0, 5, 600])
def test_random_changes_match_a_new_gallery(initial_count, device, monkeypatch):
    monkeypatch.setattr(incremental, "_MAX_PENDING_COUNT", 3)
    rng, embeddings, queries = np.random.default_rng(0), torch.randn(900, 3), torch.randn(4, 3)
    gallery = Gallery(embeddings[:initial_count], device=device)
    ids, next_id = np.arange(initial_count), initial_count
    for count in rng.integers(1, 5, 25):
        gallery.add(embeddings[next_id : next_id + count])
        ids, next_id = np.r_[ids, next_id : next_id + count], next_id + count
        removed_ids = gallery.search(queries[count - 1], 2).ids[0, : min(count - 1, 2)]
        gallery.remove(removed_ids)
        ids = np.setdiff1d(ids, removed_ids)
        np.testing.assert_equal(gallery.ids, ids)
        assert gallery.embeddings.cpu().equal(embeddings[ids])
        for k in (3, 1000):
            expected = Gallery(embeddings[ids], ids=ids, device=device).search(queries, k)
            np.testing.assert_equal(tuple(gallery.search(queries, k)), tuple(expected))


def test_total_preparation_is_proportional_to_the_changes(monkeypatch):
    prepared_counts = {"QuantizedSearch": [], "Reranking": [], "Identifier": []}
    embeddings, labels = torch.randn(500, 4), np.arange(500) % 20
    gallery = Gallery(embeddings[:400], labels[:400])

    def record_calls(name):
        constructor = getattr(store, name)

        def construct(*arguments):
            prepared_counts[name].append(len(gallery))
            return constructor(*arguments)

        monkeypatch.setattr(store, name, construct)

    for name in prepared_counts:
        record_calls(name)
    for sample in range(400, 450):
        gallery.add(embeddings[sample], labels[sample]).identify(embeddings[0])
        gallery.remove(sample - 400).search(embeddings[0], rerank=True)
    for counts in prepared_counts.values():
        assert 0 < sum(counts) <= 100 * 15  # 100 changes, at 10 samples each and a first build.


@pytest.mark.parametrize("description", [None, "HNSW8"])
def test_searches_run_concurrently_with_changes(description):
    if description:
        pytest.importorskip("faiss")
    embeddings = torch.randn(1400, 4)
    gallery = Gallery(embeddings[:1100], index=description)

    def run_task(sample):
        if sample % 4 == 0:
            ids = range(1100 + 3 * sample, 1112 + 3 * sample)
            gallery.add(embeddings[ids], ids=ids).remove(range(100 + sample, 104 + sample))
        neighbors = gallery.search(embeddings[sample], 5)
        distances = (embeddings[neighbors.ids[0]] - embeddings[sample]).norm(dim=1)
        np.testing.assert_allclose(neighbors.distances[0], distances, rtol=1e-5)
        return neighbors.ids[0, 0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_task, range(100))) == list(range(100))
    assert sorted(gallery.ids) == [*range(100), *range(200, 1400)]


def test_gallery_used_in_inference_mode_can_change_outside_it():
    with torch.inference_mode():
        gallery = Gallery(torch.randn(200, 3), np.arange(200) % 4)
        gallery.identify(torch.randn(3))
    assert gallery.remove(0).add(torch.full((3,), 9.0), 1).identify([9, 9, 9]).labels == 1


@pytest.mark.parametrize(
    "ids",
    [
        ["a", "b", "longer"],
        [1, "one", 2.5],
        [2**53 + 1, 0.5, 2**53],
        [2**63 + 1, 2**63 + 2, -1],
        [("a", 1), ("a", 2), ("b", 1)],
        [Path("a/b.jpg"), Path("c.jpg"), UUID(int=7)],
    ],
)
def test_ids_and_labels_of_any_type_round_trip(ids, tmp_path):
    embeddings = torch.tensor([[0.0], [1], [3]])
    gallery = Gallery(embeddings[:2], ids[:2], ids[:2]).add(embeddings[2:], ids[2:], ids[2:])
    torchml.save(gallery, tmp_path / "gallery")
    gallery = torchml.load(tmp_path / "gallery")
    assert gallery.search([0.1]).ids.tolist() == [ids]
    assert gallery.identify(embeddings).labels.tolist() == ids
    assert gallery.remove([ids[0]]).search([0.1]).labels.tolist() == [ids[1:]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_remove_rejects_a_mask_of_zeros_and_ones(dtype):
    with pytest.raises(TypeError, match="ids is a mask"):
        Gallery(torch.eye(4)).remove(torch.tensor([0, 0, 1, 1], dtype=dtype))


def test_remove_takes_a_single_tuple_id():
    assert Gallery(torch.eye(3), ids=[(0, 1), 0, 1]).remove((0, 1)).ids.tolist() == [0, 1]


def test_ids_may_come_from_any_iterable():
    paths = {"a": 0, "b": 1, "c": 2}
    gallery = Gallery(torch.eye(3), paths.values(), paths.keys())
    assert gallery.remove(path for path in paths if path < "c").labels.tolist() == [2]


def test_timestamp_ids_are_not_converted_to_integers():
    timestamps = np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]")
    gallery = Gallery(torch.eye(2), ids=timestamps).add([1, 1], ids="text").add([2, 2])
    assert gallery.remove(timestamps[:1]).ids.tolist() == [timestamps[1], "text", 0]


def test_float64_input_is_not_rounded_to_float32():
    gallery = Gallery(torch.tensor([[2.0**30]]))
    assert gallery.search(np.array([2.0**30 + 3])).distances == 3
    assert gallery.add(np.array([[0.5]])).embeddings.dtype == torch.float32
    gallery.add(2.0**30 + np.array([[1], [2]]))
    assert gallery.search(np.array([2.0**30 + 2]), 3).distances.tolist() == [[0, 1, 2]]


def test_input_arrays_and_copies_share_no_state():
    embeddings, ids = torch.tensor([[0.0], [1]]), np.array([5, 6])
    gallery = Gallery(embeddings, ids=ids)
    embeddings[0], ids[0] = 9, 9
    copy.copy(gallery).remove(5)
    assert gallery.search([[0]], 1).ids == 5


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_results_are_scale_invariant(scale):
    embeddings, labels, queries = torch.randn(60, 4), np.arange(60) % 5, torch.randn(9, 4)
    gallery, scaled_gallery = Gallery(embeddings, labels), Gallery(scale * embeddings, labels)
    for rerank in (False, True):
        actual = scaled_gallery.search(scale * queries, 3, rerank)
        expected = gallery.search(queries, 3, rerank)
        np.testing.assert_equal(actual.ids, expected.ids)
        np.testing.assert_allclose(actual.distances / scale, expected.distances, rtol=1e-3)
    actual, expected = scaled_gallery.identify(scale * queries), gallery.identify(queries)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-3)


def test_empty_queries_give_empty_results():
    gallery, queries = Gallery(torch.randn(150, 2), np.arange(150) % 3), torch.empty(0, 2)
    for removed_id in range(2):
        assert gallery.search(queries).ids.shape == (0, 5)
        assert gallery.search(queries, rerank=True).ids.shape == (0, 5)
        assert gallery.identify(queries).known.shape == (0,)
        gallery.remove(removed_id)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gallery([[0]]).remove(0).search([[0]]), "the gallery is empty"),
        (lambda: Gallery([]), "embeddings is empty"),
        (lambda: Gallery([[0], [1]], ids=[3, 3]), "the id 3 is repeated"),
        (lambda: Gallery([[0]]).identify([[0]]), "has no labels"),
        (lambda: Gallery([[0]], ["-100"]).identify([[0]]), "every label is -100"),
        (lambda: Gallery([[0], [1]], [0, 0]).identify([[0]]), "at least 2 gallery classes"),
        (lambda: Gallery([[0]], index="nonsense"), "faiss has no index 'nonsense'"),
    ],
)
def test_unusable_gallery_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add", ([[1, 1]], [0], [1]), "the id 1 is repeated"),
        ("add", ([[1, 1, 1]], [0]), "embeddings has dimension 3 but the gallery has dimension 2"),
        ("add", ([[1, 1]],), "the gallery has labels"),
        ("add", ([[1, 1]], [0, 1]), "labels has 2 .* but embeddings has 1"),
        ("add", ([[1, 1]], [None]), "labels is missing at index 0"),
        ("add", ([[1, np.nan]], [0]), "NaN"),
        ("remove", ([0, "1"],), "no sample with the id '1'"),
        ("remove", (np.array([False, True]),), r"pass gallery.ids\[mask\]"),
        ("remove", (torch.tensor([False, True]),), "ids is a mask"),
        ("remove", ([0, True],), "ids is a mask"),
        ("search", ([[1]],), "queries has dimension 1"),
        ("search", ([[1, 1]], 0), "k must be a positive integer"),
        ("identify", ([[1, 1]], 5), "false_accept must be a fraction"),
        ("calibrate", ([[0.3, 0.1], [0.2, 0.7]], [0, 1]), "queries that are not in the gallery"),
    ],
)
def test_invalid_input_raises_and_changes_nothing(method, arguments, message):
    gallery = Gallery(torch.tensor([[0.3, 0.1], [0.2, 0.7]]), [0, 1])
    expected_state = repr(gallery.state())
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(gallery, method)(*arguments)
    assert repr(gallery.state()) == expected_state


def test_loaded_gallery_gives_the_same_results(tmp_path):
    labels = (np.arange(200) % 20).astype(str)
    embeddings = torch.randn(20, 16)[labels.astype(int)] + 0.7 * torch.randn(200, 16)
    gallery = Gallery(embeddings[:100], labels[:100])
    gallery.calibrate(embeddings[100:], labels[100:]).calibrate(torch.randn(50, 16), range(50, 100))
    gallery.add(embeddings[100], labels[100], "extra").remove([0, 99])
    torchml.save(gallery, tmp_path / "gallery.safetensors")
    loaded = torchml.load(tmp_path / "gallery.safetensors")
    for method, option in [
        (Gallery.search, 5),
        (Gallery.identify, 0.05),
        (Gallery.identify, "auto"),
    ]:
        actual, expected = method(loaded, embeddings, option), method(gallery, embeddings, option)
        np.testing.assert_equal(tuple(actual), tuple(expected))
    assert loaded.measure_error_rates() == gallery.measure_error_rates()
    assert loaded.add(embeddings[0], "new").ids[-1] == 100


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: torchml.fit_head(torch.randn(20, 3), np.arange(20) % 2),
        lambda: torchml.SCM().fit(torch.randn(20, 3).numpy()),
        lambda: TableModel(Columns({f"x{torch.rand(())}": 0.0}, {"kind": ["a", "b"]}), None),
    ],
)
def test_require_model_recognizes_a_loaded_model(make_model, tmp_path):
    torchml.save(model := make_model(), tmp_path / "model")
    torchml.save(Gallery(torch.eye(3), model=model), tmp_path / "gallery")
    gallery = torchml.load(tmp_path / "gallery")
    gallery.require_model(torchml.load(tmp_path / "model"))
    with pytest.raises(ValueError, match="made by another model"):
        gallery.require_model(make_model())


@pytest.mark.parametrize("change", [{"input_size": (3, 9, 9)}, {"mean": (0.5, 0.5, 0.5)}])
def test_require_model_rejects_other_preprocessing(change):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].preprocess = Preprocessing((3, 8, 8))
    gallery = Gallery(torch.eye(2), model=model)
    model[0].preprocess = Preprocessing(**{"input_size": (3, 8, 8)} | change)
    with pytest.raises(ValueError, match="preprocessing"):
        gallery.require_model(model)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("rerank", [False, True])
def test_identical_embeddings_have_correct_distances(count, rerank):
    neighbors = Gallery([[1.0, 1.0]] * count).search([[4.0, 5.0]], rerank=rerank)
    np.testing.assert_allclose(neighbors.distances, 5, rtol=1e-5)


@pytest.mark.parametrize("name", ["ids", "labels"])
def test_columns_are_read_only(name):
    gallery = Gallery(torch.eye(3), [4, 5, 6])
    with pytest.raises(ValueError, match="read-only"):
        getattr(gallery, name)[0] = 9
