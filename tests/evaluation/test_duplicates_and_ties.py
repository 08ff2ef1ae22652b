import pytest
import torch

from torchml import SCM, knn_accuracy, retrieval_scores


def compute_scores(*data):
    return retrieval_scores(*data) | {"knn": knn_accuracy(*data)}


def add_rounding_noise(x):
    return x + 1e-6 * torch.randn_like(x)


@pytest.mark.parametrize("duplicate", [torch.clone, add_rounding_noise])
def test_duplicates_change_no_score(duplicate):
    x, y = torch.randn(200, 16) + 3, torch.arange(200) // 10
    indices = torch.cat([torch.arange(200), torch.randint(200, (400,))])[torch.randperm(600)]
    expected = pytest.approx(compute_scores(x, y))
    assert compute_scores(duplicate(x[indices]), y[indices]) == expected
    assert compute_scores(duplicate(x[indices]), y[indices], x, y) == expected
    assert compute_scores(x, y, duplicate(x[indices]), y[indices]) == expected


def test_a_query_whose_only_match_is_itself_is_counted_as_unscored():
    x, y = torch.randn(40, 8), torch.arange(40).clamp_max(10)
    with pytest.warns(UserWarning, match="10 of the 40 queries"):
        retrieval_scores(x.repeat(2, 1), y.repeat(2))
    with pytest.raises(ValueError, match="none can be scored"):
        retrieval_scores(x, torch.arange(40), x, torch.arange(40))


@pytest.mark.parametrize("value", [0.0, 0.37])
def test_a_collapsed_embedding_scores_chance_in_any_order(value):
    x, y = torch.full((1000, 8), value), (torch.arange(1000) >= 900).long()
    scores = compute_scores(x, y)
    assert scores == compute_scores(x, y.flip(0)) == compute_scores(x, y[torch.randperm(1000)])
    assert scores["precision_at_1"] == pytest.approx(0.82, abs=0.03)
    assert scores["r_precision"] == pytest.approx(0.82, abs=0.01)
    assert scores["knn"] == pytest.approx(0.9 * 0.972 + 0.1 * 0.028, abs=0.02)
    assert SCM().fit(torch.randn(20, 8)).score(x, y) == scores["knn"]


def test_partly_collapsed_embedding_is_scored_on_all_samples():
    y = torch.arange(400) // 20
    x = (10 * torch.randn(20, 8)[y] + torch.randn(400, 8)).where(y[:, None] < 10, 0.37)
    assert compute_scores(x, y)["precision_at_1"] == pytest.approx(0.55, abs=0.04)


def test_ties_within_the_ranking_are_broken_uniformly():
    # Every query is equidistant from a positive and a negative, and further from another positive.
    queries = torch.arange(1, 401.0)[:, None] * torch.tensor([0.0, 1])
    gallery = torch.tensor([[1.0, 0], [-1, 0], [0, -9]])
    scores = retrieval_scores(queries, [0] * 400, gallery, [0, 1, 0])
    assert scores["precision_at_1"] == pytest.approx(0.5, abs=0.07)
    assert scores["r_precision"] == 0.5


@pytest.mark.parametrize("class_size", [4, 50])
@pytest.mark.parametrize("make_centers", [torch.eye, lambda count: torch.randn(count, 5)])
def test_a_point_for_each_class_is_perfect(class_size, make_centers):
    y, centers = torch.arange(20).repeat(class_size), make_centers(20)
    assert compute_scores(centers[y], y) == pytest.approx(
        dict.fromkeys(compute_scores(centers[y], y), 1)
    )
    assert retrieval_scores(centers[y], y, centers, torch.arange(20))["map_at_r"] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_query_does_not_find_itself_in_a_gallery_of_half_precision(dtype):
    embeddings, labels = torch.randn(200, 16), torch.arange(200) // 10
    scores = retrieval_scores(embeddings[::4], labels[::4], embeddings.to(dtype), labels)
    assert scores["precision_at_1"] < 0.25


def test_one_duplicate_among_singletons_is_not_a_perfect_score():
    order = torch.arange(51) % 50
    with pytest.raises(ValueError, match="none can be scored"):
        retrieval_scores(torch.randn(50, 8)[order], order)
