from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import distributed

from torchml.datasets import ClassBalancedSampler


def test_rare_and_common_classes_are_drawn_evenly():
    labels = [f"class {k}" for k in range(10) for _ in range(4)] + ["class 0"] * 2000
    drawn = Counter()
    for batch in ClassBalancedSampler(labels, batch_size=8, rows_per_class=4):
        counts = Counter(labels[index] for index in batch)
        assert list(counts.values()) == [4, 4]
        drawn.update(counts)
    assert max(drawn.values()) < 2 * min(drawn.values())


@given(st.lists(st.integers(0, 8), min_size=1, max_size=80), st.integers(4, 40))
def test_batches_are_full_and_repeat_no_sample(labels, batch_size):
    sampler = ClassBalancedSampler(labels, batch_size)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert all(len(set(batch)) == len(batch) == min(batch_size, len(labels)) for batch in batches)


def test_seed_and_epoch_determine_the_batches():
    labels = list(range(20)) * 5
    sampler, resumed = (ClassBalancedSampler(labels, 16, seed=1) for _ in range(2))
    first, second = list(sampler), list(sampler)
    resumed.set_epoch(1)
    assert first != second == list(resumed)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="rows_per_class"):
        ClassBalancedSampler([0, 1], batch_size=2, rows_per_class=3)
    with pytest.raises(ValueError, match="empty"):
        ClassBalancedSampler([])


@pytest.mark.parametrize("singleton_count", [10, 500, 5000])
def test_singletons_fill_at_most_half_a_batch_and_are_all_drawn(singleton_count):
    labels = np.r_[np.arange(500) // 10, 50 + np.arange(singleton_count)]
    sampler = ClassBalancedSampler(labels, 32, seed=0)
    batches = [*sampler, *sampler]
    assert min((labels[batch] < 50).mean() for batch in batches) >= 0.5
    assert len(np.unique(labels[batches])) == 50 + singleton_count


@given(st.lists(st.integers(1, 6), min_size=1, max_size=60), st.integers(4, 40))
def test_epoch_covers_every_class_with_a_positive_pair(sizes, batch_size):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    drawn = labels[list(ClassBalancedSampler(labels, batch_size))]
    assert set(drawn.ravel()) >= {k for k, size in enumerate(sizes) if size > 1}


@pytest.mark.parametrize("seeds", [(0, 0, 0), (0, 1, 2)])
@pytest.mark.parametrize("sizes", [[2] * 60, [40] * 3, [9] * 9 + [1] * 60])
def test_each_process_draws_pairs_from_a_disjoint_shard(sizes, seeds, monkeypatch):
    labels, drawn = np.repeat(np.arange(len(sizes)), sizes), []
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 3)
    for rank, seed in enumerate(seeds):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        batches = list(ClassBalancedSampler(labels, 16, seed=seed))
        assert np.shape(batches) == (-(-len(labels) // 16), 16)
        assert all(len(set(labels[batch])) <= 10 for batch in batches)
        drawn += list(np.unique(batches))
    assert len(drawn) == len(set(drawn))
    assert set(labels[drawn]) == set(labels)


@pytest.mark.parametrize("world_size", [1, 2])
def test_unlabeled_samples_are_ignored(world_size, monkeypatch):
    monkeypatch.setattr("torchml.datasets.sampler.is_distributed", lambda: world_size > 1)
    monkeypatch.setattr(distributed, "get_world_size", lambda: world_size)
    monkeypatch.setattr(distributed, "get_rank", lambda: 0)
    labels = np.tile([-200, -100, 3, -100, 7], 12)
    labeled = np.flatnonzero(labels != -100)
    expected = [
        labeled[batch].tolist() for batch in ClassBalancedSampler(labels[labeled], 8, seed=0)
    ]
    assert list(ClassBalancedSampler(labels, 8, seed=0)) == expected
    assert set(ClassBalancedSampler(labels.astype(str)).classes[labels == -100]) == {-100}
    with pytest.raises(ValueError, match="all -100"):
        ClassBalancedSampler([-100] * 8)
