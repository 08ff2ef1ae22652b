import numpy as np
import pytest
import torch

import torchml
from torchml.nn.losses.batch import IGNORE_INDEX


@pytest.mark.parametrize("with_gallery", [False, True])
def test_unlabeled_samples_change_no_score(with_gallery):
    x, y, groups = torch.randn(200, 8), torch.arange(200) % 7, torch.arange(200) % 3
    y[torch.rand(200) < 0.5] = IGNORE_INDEX

    def compute_scores(indices):
        queries, gallery = (
            (indices[indices < 80], indices[indices >= 80]) if with_gallery else (indices, None)
        )
        arguments = {"embeddings": x[queries], "labels": y[queries], "groups": groups[queries]}
        pair_results = (
            torchml.verification_scores(**arguments),
            torchml.match_threshold(x[queries], y[queries]),
        )
        if with_gallery:
            arguments |= {
                "gallery": x[gallery],
                "gallery_labels": y[gallery],
                "gallery_groups": groups[gallery],
            }
        table = torchml.query_scores(**arguments, rerank=True)
        return (
            pair_results,
            torchml.knn_accuracy(**arguments),
            queries.numpy()[table.index],
            table.to_numpy(),
        )

    np.testing.assert_equal(
        compute_scores(torch.arange(200)), compute_scores((y != IGNORE_INDEX).nonzero()[:, 0])
    )


def test_text_labels_may_be_partly_but_not_wholly_unlabeled():
    x = torch.arange(4.0)[:, None]
    assert torchml.knn_accuracy(x[:2], ["a", "-100"], x[2:], ["a", "b"], k=1) == 1
    assert torchml.knn_accuracy(x[:2], ["a", IGNORE_INDEX], x[2:], ["a", "b"], k=1) == 1
    with pytest.raises(ValueError, match="gallery_labels is -100 for every sample"):
        torchml.retrieval_scores(x[:2], [0, 1], x[2:], [IGNORE_INDEX] * 2)


def test_samples_of_the_query_group_do_not_vote_even_if_few_others_can():
    arguments = [[0.0]], [0], [[1.0], [2.0], [3.0]], [0, 0, 1]
    assert torchml.knn_accuracy(*arguments, groups=[5], gallery_groups=[5, 5, 6]) == 0
