import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchml.datasets import hold_out, hold_out_groups, stratified_folds, untested_rows

LABELS = np.array(list("abcde")).repeat([40, 20, 10, 5, 1])


def test_folds_are_stratified_and_keep_groups_together():
    folds = stratified_folds(np.tile(LABELS, 3), np.tile(np.arange(76), 3)).reshape(3, -1)
    assert (folds == folds[0]).all()
    for label, count in zip("abcd", [8, 4, 2, 1], strict=True):
        assert np.bincount(folds[0, label == LABELS]).tolist() == [count] * 5


@pytest.mark.parametrize("whole_classes", [False, True])
def test_held_out_samples_have_positives_and_whole_groups(whole_classes):
    mask = hold_out(np.tile(LABELS, 2), np.tile(np.arange(76), 2), whole_classes=whole_classes)
    assert (mask[:76] == mask[76:]).all()
    classes, counts = np.unique(LABELS[mask[:76]], return_counts=True)
    if whole_classes:
        assert len(classes) == 2
        assert not np.isin(LABELS[~mask[:76]], classes).any()
    else:
        assert counts.tolist() == [8, 4, 2, 2]


@pytest.mark.parametrize("whole_classes", [False, True])
def test_unlabeled_samples_are_held_out_only_with_their_group(whole_classes):
    labels, groups = np.r_[["-100"] * 100, LABELS], np.r_[np.arange(100), np.arange(76)]
    mask, expected = (
        hold_out(*arguments, whole_classes=whole_classes)
        for arguments in [(labels, groups), [LABELS]]
    )
    assert mask.tolist() == [*expected, *[False] * 24, *expected]


def test_groups_that_differ_in_leading_zeros_stay_together():
    groups = [f"{index:0{digits}}" for digits in (1, 3) for index in range(76)]
    mask = hold_out(np.tile(LABELS, 2), groups)
    assert (mask[:76] == mask[76:]).all()
    train, test = np.random.default_rng(0).normal(size=(2, 2, 4))
    assert untested_rows(train, test, ["007", "8"], [7, None]).tolist() == [False, True]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), min_size=1), st.integers(0, 9))
def test_hold_out_groups_keeps_groups_whole_and_every_class_in_training(samples, seed):
    labels, groups = np.array(samples).T
    mask = hold_out_groups(labels, groups, share=0.4, seed=seed)
    assert not set(groups[mask]) & set(groups[~mask])
    assert set(labels[~mask]) == set(labels)
