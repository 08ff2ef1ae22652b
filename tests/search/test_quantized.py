import pytest
import torch

from torchml.search import candidates, quantized
from torchml.search.exclusions import NO_EXCLUSIONS, Exclusions
from torchml.search.neighbors import ExactSearch
from torchml.search.quantized import QuantizedSearch

COUNT, DIM, QUERY_COUNT = 3001, 50, 40


@pytest.fixture(params=["with_vnni", "without_vnni"], autouse=True)
def _kernel(request, monkeypatch):
    """Quantize small galleries in several tiles. The VNNI kernel has a fallback on any CPU."""
    if request.param == "without_vnni" and not quantized._HAS_INT8_KERNELS:
        pytest.skip("needs an x86 CPU")
    monkeypatch.setattr(quantized, "_HAS_INT8_KERNELS", True)
    monkeypatch.setattr(quantized, "_HAS_VNNI", request.param == "with_vnni")
    monkeypatch.setattr(quantized, "_MIN_GALLERY_SIZE", 0)
    monkeypatch.setattr(candidates, "_BLOCK_SIZE", 30)
    monkeypatch.setattr(quantized, "_TILE_NUMEL", 2**15)


def make_clusters(count):
    return torch.randn(count, DIM)[torch.arange(COUNT) % count] + 1e-3 * torch.randn(COUNT, DIM)


def assert_exact(search, k, excluded):
    queries, gallery = search.embeddings[:QUERY_COUNT], search.embeddings
    distances = torch.cdist(*(x.double() - gallery[0] for x in (queries, gallery)))
    distances[excluded.is_excluded(torch.arange(COUNT).expand(QUERY_COUNT, -1))] = torch.inf
    actual = distances.gather(1, search.find_neighbors(queries, k, excluded=excluded))
    torch.testing.assert_close(actual, distances.topk(k, largest=False)[0], rtol=1e-4, atol=1e-6)


DISTRIBUTIONS = {
    "gaussian": lambda: torch.randn(COUNT, DIM),
    "float64": lambda: torch.randn(COUNT, DIM).double() * 1e-3 + 1e6,
    "unequal dimensions": lambda: torch.randn(COUNT, DIM) * torch.logspace(-2, 0, DIM) + 50,
    "unequal norms": lambda: torch.randn(COUNT, DIM) * (0.5 + torch.rand(COUNT, 1)),
    "outlier": lambda: torch.randn(COUNT, DIM).index_fill(0, torch.tensor([999]), 1e6),
    "small tight classes": lambda: make_clusters(150),
    "large tight classes": lambda: make_clusters(3),
    "binary": lambda: torch.randint(2, (COUNT, DIM)).float(),
    "column-major": lambda: torch.randn(DIM, COUNT).mT,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_quantization_loses_no_neighbor(name):
    search, keys = QuantizedSearch(DISTRIBUTIONS[name]()), torch.arange(COUNT) % 7
    excluded = Exclusions(torch.arange(QUERY_COUNT) - 1, (keys[:QUERY_COUNT], keys))
    assert_exact(search, 5, excluded)
    indices = search.find_candidates(search.embeddings[:QUERY_COUNT], 5, excluded)
    fraction = (indices[:, 0] < 0).float().mean()  # The queries that need the full search.
    assert fraction > 0.9 if name == "large tight classes" else fraction < 0.5


@pytest.mark.parametrize("search_type", [ExactSearch, QuantizedSearch])
@pytest.mark.parametrize("allowed_count", [5, 300, 2500])
def test_mask_restricts_the_search(search_type, allowed_count):
    mask = torch.randperm(COUNT) >= allowed_count
    assert_exact(search_type(torch.randn(COUNT, DIM)), 5, Exclusions(mask=mask))


def test_overestimated_threshold_loses_no_neighbor(monkeypatch):
    def overestimate(scores, expected_count):
        return scores.amax(0).numpy()

    monkeypatch.setattr(quantized, "_estimate_thresholds", overestimate)
    assert_exact(QuantizedSearch(torch.randn(COUNT, DIM)), 5, NO_EXCLUSIONS)


def test_tied_candidates_are_shuffled():
    gallery = torch.randn(COUNT, DIM)
    gallery[:4] = gallery[0]
    queries = gallery[:1].expand(61, -1)  # The last block has one query.
    neighbors = QuantizedSearch(gallery).find_neighbors(queries, 1, shuffle_ties=True)
    assert neighbors.unique().tolist() == [0, 1, 2, 3]
