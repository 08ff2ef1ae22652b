from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from torchml import embed, fit_head, load, retrieval_scores, save
from torchml.datasets.tables.classic import add_label_noise
from torchml.head.metric_fit import MetricFit
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, SubspaceMahalanobis


def create_features(n_classes, class_size, seed):
    """Classes differ in every feature, and the first eight have a high within-class variance."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(n_classes * class_size) % n_classes
    noise = torch.randn(len(labels), 48, generator=generator) * torch.tensor([3] * 8 + [0.6] * 40)
    return 2 + torch.randn(n_classes, 48, generator=generator)[labels] + noise, labels


def score_unseen_classes(head, create_dataset=create_features):
    x, y = create_dataset(40, 10, 99)
    return retrieval_scores(normalize(x if head is None else head(x).detach()), y)["map_at_r"]


@pytest.mark.parametrize(
    ("n_classes", "class_size", "min_gain"),
    [(5, 2, -0.01), (5, 50, 0.02), (50, 2, 0.05), (150, 8, 0.3)],
)
def test_head_beats_cosine_on_unseen_classes(n_classes, class_size, min_gain):
    assert (
        score_unseen_classes(fit_head(*create_features(n_classes, class_size, 0)))
        > score_unseen_classes(None) + min_gain
    )


def test_cross_validation_finds_a_shared_discriminative_subspace(monkeypatch):
    def create_low_rank(n_classes, class_size, seed):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.arange(n_classes * class_size) % n_classes
        x = torch.randn(len(labels), 64, generator=generator)
        x[:, :6] += 2 * torch.randn(n_classes, 6, generator=generator)[labels]
        return x, labels

    validated = score_unseen_classes(fit_head(*create_low_rank(40, 10, 0)), create_low_rank)
    monkeypatch.setattr("torchml.head.supervision._MIN_VALIDATION_CLASSES", 100)
    assert (
        validated
        > score_unseen_classes(fit_head(*create_low_rank(40, 10, 0)), create_low_rank) + 0.1
    )


def test_label_noise_keeps_most_of_the_gain():
    x, y = create_features(30, 30, 0)
    clean, noisy = (
        score_unseen_classes(fit_head(x, labels))
        for labels in (y, add_label_noise(y.numpy(), 0.2, 0))
    )
    assert noisy - score_unseen_classes(None) > 0.9 * (clean - score_unseen_classes(None))


def test_head_is_deterministic_scale_invariant_and_trainable(fit, device):
    x, y = (tensor.to(device) for tensor in create_features(20, 6, 0))
    state = torch.get_rng_state()
    with torch.inference_mode():
        head = fit_head(x * 1, y)
    assert torch.get_rng_state().equal(state)
    assert not head.training
    renamed = fit_head(x * 1e25, np.char.mod("c%d", y.cpu()))
    assert_close(torch.pdist(head(x)), torch.pdist(renamed(x)), atol=1e-3, rtol=0)
    losses = fit(head.train(), LMNNLoss(), x, y, count=10)
    assert losses[-1] < losses[0]


def test_state_dict_is_interchangeable_with_an_unfitted_head(tmp_path):
    x, y = create_features(8, 8, 0)
    head, unfitted = fit_head(x, y), MetricHead(Mahalanobis(48)).eval()
    ordered, unordered, initial_state = head(x), unfitted(x), deepcopy(unfitted.state_dict())
    save(head, tmp_path / "head")
    assert_close(load(tmp_path / "head").export()(x), ordered)
    unfitted.load_state_dict(head.state_dict())
    head.load_state_dict(initial_state)
    assert_close((unfitted(x), head(x)), (ordered, unordered))


def test_leading_outputs_equal_the_smaller_head_and_beat_the_trailing_ones():
    x, y = create_features(60, 10, 0)
    full, small = fit_head(x, y), fit_head(x, y, out_features=16)
    assert_close(normalize(full(x)[:, :16]), small(x), atol=1e-4, rtol=0)
    assert (
        score_unseen_classes(small)
        > score_unseen_classes(lambda inputs: full(inputs)[:, -16:]) + 0.2
    )


def test_sample_weight_is_scale_invariant_and_zero_drops_a_sample():
    x, y = create_features(20, 8, 0)
    weights = torch.rand(160).index_fill(0, torch.arange(120, 160), 0)
    head = fit_head(x, y, sample_weight=weights)
    assert_close(head(x), fit_head(x[:120], y[:120], sample_weight=4 * weights[:120])(x))


def test_low_weight_samples_do_not_determine_the_metric():
    (x, y), (other_x, other_y) = create_features(15, 10, 0), create_features(15, 30, 1)
    x, y = torch.cat([x, other_x.flip(1)]), torch.cat([y, other_y + 15])
    weighted = fit_head(x, y, sample_weight=torch.where(y < 15, 1, 1e-3))
    assert score_unseen_classes(weighted) > score_unseen_classes(fit_head(x, y)) + 0.02


def test_noise_block_gets_a_low_weight():
    def add_noise_block(n_classes, class_size, seed):
        x, y = create_features(n_classes, class_size, seed)
        noise = torch.randn(len(x), 60, generator=torch.Generator().manual_seed(seed + 1))
        return torch.cat([normalize(noise), normalize(x + 8)], 1), y

    assert score_unseen_classes(None, add_noise_block) < 0.05
    assert score_unseen_classes(
        fit_head(*add_noise_block(30, 8, 0)), add_noise_block
    ) > 0.8 * score_unseen_classes(fit_head(*create_features(30, 8, 0)))


def test_pairs_with_a_query_offset_and_unpaired_documents():
    def create_corpus(count, seed):
        """A query is its document, shifted, with high noise in a few features."""
        x, _ = create_features(count, 2, seed)
        return x[:count] + torch.linspace(-3, 3, 48), x[count:]

    def compute_recall(head):
        queries, documents = (normalize(head(x)) for x in create_corpus(300, 9))
        return ((queries @ documents.T).argmax(1) == torch.arange(300)).float().mean()

    queries, documents = create_corpus(400, 0)
    pairs = np.arange(150)[:, None] + [0, 150]
    head = fit_head(torch.cat([queries[:150], documents]), pairs=pairs)
    assert compute_recall(head) > max(0.9, compute_recall(lambda x: x) + 0.3)


@pytest.mark.parametrize("count", [1, 2, 40])
def test_pairs_may_be_few_duplicated_or_reversed(count):
    x, _ = create_features(40, 2, 0)
    pairs = torch.arange(count)[:, None] + torch.tensor([0, 40])
    assert_close(fit_head(x, pairs=pairs.repeat(2, 1))(x), fit_head(x, pairs=pairs)(x))
    assert fit_head(x, pairs=torch.cat([pairs, pairs.flip(1)]))(x).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [0, 0, 1]}, "labels has 3 rows but features has 4"),
        ({"labels": [7] * 4}, "only one class"),
        ({"labels": range(4)}, "no two of the 4 rows"),
        ({"labels": [0, 0, 1, 1], "features": torch.full((4, 3), torch.nan)}, "NaN"),
        ({"labels": [0, 0, 1, 1], "out_features": 5}, "out_features=5 exceeds"),
        ({}, "exactly one of labels and pairs"),
        ({"labels": [0, 0, 1, 1], "pairs": [[0, 1]]}, "exactly one of labels and pairs"),
        ({"pairs": [[0, 1], [2, 4]]}, r"pair 1 is \[2, 4\], which points outside the 4 rows"),
        ({"pairs": [[0, -1]]}, "points outside"),
        ({"pairs": [0, 1]}, "must have shape"),
        ({"pairs": [[0.5, 1]]}, "row numbers"),
        ({"pairs": [[1, 1]]}, "to itself"),
        ({"labels": [0, 0, 1, 1], "feature_blocks": [1, 1]}, "sum to the 3 features"),
        ({"labels": [0, 0, 1, 1], "feature_blocks": [4, -1]}, "positive integers"),
        ({"labels": [0, 0, 1, 1], "feature_blocks": 3}, "positive integers"),
        ({"pairs": [[0, 1]], "sample_weight": [1] * 4}, "each of the 1 pairs"),
        ({"labels": [0, 0, 1, 1], "sample_weight": [1, -2, 1, 1]}, "not negative, but entry 1"),
        ({"labels": [0, 0, 1, 1], "sample_weight": [0] * 4}, "0 everywhere"),
        ({"labels": [0, 0, 1, 1], "sample_weight": [1, 1, 0, 0]}, "above 0 has only one class"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_head(**{"features": torch.rand(4, 3)} | arguments)


def test_subspace_layer_equals_the_full_layer(monkeypatch):
    (x, y), (queries, _) = create_features(10, 3, 0), create_features(5, 2, 1)
    full = fit_head(x, y)
    monkeypatch.setattr("torchml.head.layers.MAX_SQUARE_FEATURES", 40)
    subspace = fit_head(x, y)
    assert isinstance(subspace.layer, SubspaceMahalanobis)
    assert_close(torch.pdist(subspace(queries)), torch.pdist(full(queries)), atol=1e-4, rtol=0)
    assert_close(subspace(queries)[:, :30], full(queries)[:, :30], atol=1e-4, rtol=0)
    assert_close(subspace.export()(queries), subspace(queries), atol=1e-5, rtol=0)


def test_high_dimensional_head_is_small_and_saves_and_trains(fit, tmp_path):
    x, y = torch.randn(12, 8000), torch.arange(12) % 3
    save(fit_head(x, y), tmp_path / "head")
    assert (tmp_path / "head").stat().st_size < 1e6
    head = load(tmp_path / "head")
    assert_close(head(x), fit_head(x, y)(x))
    losses = fit(head.train(), LMNNLoss(), x, y.sort().values, count=5)
    assert losses[-1] < losses[0]
    assert embed(fit_head(x, y, 50), x)[0].shape == (12, 50)


def test_duplicate_samples_count_once():
    x, y = create_features(20, 5, 0)
    assert_close(fit_head(x.repeat(3, 1), y.repeat(3))(x), fit_head(x, y)(x), atol=1e-3, rtol=0)


def test_unlabeled_samples_are_ignored():
    x, y = create_features(20, 9, 0)
    y[120:] = -100
    assert_close(fit_head(x, y)(x), fit_head(x[:120], y[:120])(x))
    with pytest.raises(ValueError, match="every sample has the label -100"):
        fit_head(x[120:], y[120:])
    with pytest.raises(ValueError, match="only one class, 3"):
        fit_head(x, y.where(y == 3, -100))


def test_text_label_minus_100_means_unlabeled():
    x, y = create_features(6, 9, 0)
    y[36:] = -100
    assert_close(fit_head(x, y.numpy().astype(str))(x), fit_head(x[:36], y[:36])(x))


def test_head_that_loses_on_the_folds_falls_back_to_cosine(monkeypatch):
    def prepare_harmful_phase(fit):
        scales = torch.logspace(0, -30, len(fit.components)).clamp_min(1e-2)
        return lambda level: scales.diag()

    monkeypatch.setattr(MetricFit, "prepare_rank_reduction", prepare_harmful_phase)
    x, y = create_features(20, 8, 0)
    assert_close(torch.pdist(fit_head(x, y)(x)), torch.pdist(normalize(x)), atol=1e-4, rtol=0)
