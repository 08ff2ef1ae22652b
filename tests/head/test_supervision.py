import torch
from sklearn.metrics import average_precision_score
from torch.testing import assert_close

from torchml.head.supervision import ClassSupervision, PairSupervision


def test_average_precision_matches_scikit_learn():
    match_mask = torch.eye(6, 9, dtype=torch.bool) | (torch.rand(6, 9) < 0.3)
    pairs, similarities = match_mask.nonzero() + torch.tensor([0, 6]), torch.randn(6, 9)
    batch = next(PairSupervision.from_pairs(pairs, torch.ones(len(pairs)), 15).sample_batches())
    expected = list(map(average_precision_score, match_mask, similarities))
    assert_close(batch.score_similarities(similarities), torch.tensor(expected).float())


def test_folds_hold_out_whole_classes():
    labels = torch.randint(40, (500,))
    folds = ClassSupervision.from_labels(torch.arange(500), labels, torch.ones(500)).folds
    holdout_classes = [set(labels[fold.holdout.queries].tolist()) for fold in folds]
    assert sum(map(len, holdout_classes)) == len(set.union(*holdout_classes)) == 40
    for fold, classes in zip(folds, holdout_classes, strict=True):
        assert set(labels[fold.train.sample_indices].tolist()) == set(range(40)) - classes


def test_query_labels_recover_the_classes():
    labels = torch.arange(60) % 6
    supervision = ClassSupervision.from_labels(torch.arange(60), labels, torch.ones(60))
    batch = next(supervision.sample_batches())
    actual, expected = batch.label_queries(), labels[batch.queries]
    assert (actual == actual[:, None]).equal(expected == expected[:, None])


def test_folds_never_train_on_a_reversed_holdout_pair():
    pairs = torch.arange(120).view(60, 2)
    folds = PairSupervision.from_pairs(
        torch.cat([pairs, pairs.flip(1)]), torch.ones(120), 120
    ).folds
    assert len(folds) == 3
    for fold in folds:
        assert not torch.isin(fold.train.matches, fold.holdout.queries).any()
