import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score, ndcg_score

from torchml import class_scores, query_scores, retrieval_scores

NAMES = ["map", "mrr", "recall_at_3", "precision_at_4", "ndcg_at_5", "ndcg_at_999", "r_precision"]


def compute_reference_scores(distances, is_positive):
    """Score one query with scikit-learn, or from the definition."""
    hits = is_positive[distances.argsort()]
    return [
        average_precision_score(is_positive, -distances),
        1 / (1 + hits.argmax()),
        hits[:3].any(),
        hits[:4].sum() / 4,
        ndcg_score([is_positive], [-distances], k=5),
        ndcg_score([is_positive], [-distances]),
        hits[: hits.sum()].mean(),
    ]


@pytest.mark.filterwarnings("ignore:.*queries cannot be scored")
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("gallery", [None, slice(16, 40), slice(8, 40)], ids=str)
def test_each_query_agrees_with_an_independent_implementation(gallery, has_groups, device):
    rng = np.random.default_rng(0)
    x, y, groups = (
        rng.normal(size=(40, 3)),
        rng.integers(9, size=40),
        rng.integers(3, size=40),
    )
    data = [torch.tensor(x[:16], device=device), y[:16]]
    options = {"groups": groups[:16]} if has_groups else {}
    if gallery:
        data += [x[gallery], y[gallery]]
        options |= {"gallery_groups": groups[gallery]} if has_groups else {}
    expected, gallery_indices = {}, np.arange(40)[gallery or slice(16)]
    for query in range(16):
        is_same_group = (
            (y[gallery_indices] == y[query])
            & (groups[gallery_indices] == groups[query])
            & has_groups
        )
        indices = gallery_indices[(gallery_indices != query) & ~is_same_group]
        if (is_positive := y[indices] == y[query]).any():
            expected[query] = compute_reference_scores(
                cdist(x[[query]], x[indices])[0], is_positive
            )
    table = query_scores(*data, scores=NAMES, **options)
    assert table.index.tolist() == list(expected)
    np.testing.assert_allclose(table[NAMES], list(expected.values()), atol=1e-6)
    assert retrieval_scores(*data, scores=NAMES, **options) == pytest.approx(
        dict(table[NAMES].mean())
    )


@given(st.integers(0, 2**31), st.booleans())
def test_duplicates_and_sample_order_change_no_score(seed, rerank):
    torch.manual_seed(seed)
    x, y = torch.randn(40, 4).double(), torch.arange(40) % 5
    shuffled = torch.cat([torch.randperm(40), torch.randint(40, (20,))])
    expected = pytest.approx(retrieval_scores(x, y, scores=NAMES, rerank=rerank))
    assert retrieval_scores(x[shuffled], y[shuffled], scores=NAMES, rerank=rerank) == expected
    assert retrieval_scores(x, y, x[shuffled], y[shuffled], scores=NAMES, rerank=rerank) == expected


def test_a_collapsed_model_scores_as_a_random_one():
    y = torch.arange(600) // 60
    collapsed = retrieval_scores(torch.ones(600, 4), y, scores=NAMES)
    assert collapsed == pytest.approx(
        retrieval_scores(torch.randn(600, 40), y, scores=NAMES), abs=0.06
    )


def test_class_scores_report_the_most_frequent_confusion():
    x, y = [[0.1], [1.2], [2.5], [2.9], [9.3], [9.7]], ["a", "a", "a", "b", "b", "b"]
    table = class_scores(x, y, scores=["precision_at_1"])
    assert table.loc["a"].tolist() == [pytest.approx(2 / 3), 3, "b", 1]
    assert class_scores(x[:2] + x[4:], y[:2] + y[4:])["confused_with"].tolist() == [None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": ["recall@5"]}, "no score 'recall@5'.*recall_at_K"),
        ({"scores": ["recall_at_0"]}, "no score"),
        ({"scores": []}, "scores is empty"),
        ({"groups": [0]}, "groups has 1 rows but embeddings has 2"),
        ({"groups": [0, 0]}, "in another group"),
        ({"gallery_groups": [0, 0]}, "both groups and gallery_groups"),
        ({"gallery": [[0]], "gallery_labels": [0], "groups": [0, 1]}, "both groups and"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        retrieval_scores([[0], [1]], [0, 0], **options)
