import pytest
import torch

from torchml.search.neighbors import find_nearest_neighbors
from torchml.search.selection import select_top_k


@pytest.mark.parametrize("has_scaling", [False, True])
def test_search_of_a_large_gallery_is_exact(has_scaling, device):
    queries, gallery = torch.randn(300, 3).double(), torch.randn(4999, 3).double()
    queries, gallery = queries.to(device), gallery.to(device)
    vectors = 3 * torch.randn_like(queries) * has_scaling
    projections = vectors @ gallery.T - (vectors * queries).sum(1, keepdim=True)
    squared_distances = torch.cdist(queries, gallery).square() + projections.square()
    neighbors = find_nearest_neighbors(queries, gallery, 4, vectors if has_scaling else None)
    assert neighbors.equal(squared_distances.topk(4, largest=False).indices)


def test_grouped_selection_equals_topk(device):
    values = torch.randn(128, 2**15 + 7, device=device)
    values[::2, -1] = 9  # In the remainder after the last group.
    top_values, indices = select_top_k(values, 10)
    assert top_values.equal(values.topk(10).values)
    assert top_values.equal(values.gather(1, indices))
