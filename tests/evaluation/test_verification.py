import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.spatial.distance import pdist
from sklearn.metrics import roc_auc_score, roc_curve

from torchml import match_threshold, verification_scores
from torchml.evaluation import verification


def make_blobs(count, class_count):
    labels = torch.randint(class_count, (count,))
    return torch.randn(class_count, 8)[labels] + torch.randn(count, 8), labels


def is_equal_pair(values):
    return pdist(np.c_[values]) == 0


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("has_ties", [False, True])
def test_scores_agree_with_scikit_learn(has_ties, has_groups):
    (x, y), groups = make_blobs(300, 12), torch.randint(3, (300,))
    x = (3 * x).round() if has_ties else x + 1e3
    keep_mask = ~(is_equal_pair(y) & is_equal_pair(groups) & has_groups)
    is_match, similarities = is_equal_pair(y)[keep_mask], -pdist(x.double())[keep_mask]
    fmr, tmr, _ = roc_curve(is_match, similarities, drop_intermediate=False)
    expected = {
        "auroc": roc_auc_score(is_match, similarities),
        "eer": brentq(lambda rate: 1 - rate - np.interp(rate, fmr, tmr), 0, 1),
        **{f"fnmr_at_fmr_{rate}": 1 - tmr[fmr <= rate].max() for rate in (0.1, 0.01, 0.001)},
    }
    actual = verification_scores(x, y, groups=groups if has_groups else None)
    assert actual == pytest.approx(expected, abs=1e-6)


def test_a_sample_of_the_pairs_gives_the_same_answers(monkeypatch):
    x, y = make_blobs(1200, 40)
    x[:500], y[:500] = 0.7 * torch.randn(500, 8), 99
    scores, threshold = verification_scores(x, y), match_threshold(x, y)
    monkeypatch.setattr(verification, "_MAX_PAIR_COUNT", 50_000)
    assert verification_scores(x, y) == pytest.approx(scores, abs=0.03)
    assert match_threshold(x, y) == pytest.approx(threshold, rel=0.03)


@pytest.mark.parametrize("rate", [0.1, 0.01, 0.001])
def test_the_threshold_holds_on_new_classes(rate):
    def measure_false_match_rate():
        threshold, (x, y) = match_threshold(*make_blobs(500, 150), rate), make_blobs(500, 150)
        return (pdist(x)[~is_equal_pair(y)] < threshold).mean()

    assert np.mean([measure_false_match_rate() for _ in range(12)]) == pytest.approx(rate, rel=0.15)


def test_duplicates_change_nothing():
    x, y = make_blobs(100, 10)
    indices = torch.cat([torch.arange(100), torch.randint(20, (200,))])
    assert verification_scores(x[indices], y[indices]) == pytest.approx(verification_scores(x, y))
    assert match_threshold(x[indices], y[indices]) == pytest.approx(match_threshold(x, y))


def test_a_collapsed_model_scores_chance():
    scores = verification_scores(torch.ones(40, 3), torch.arange(40) // 4)
    assert (scores["auroc"], scores["eer"], scores["fnmr_at_fmr_0.01"]) == (0.5, 0.5, 1)


def test_pairs_that_tie_at_the_threshold_are_rejected():
    x, y = torch.randint(2, (300, 12)).float(), torch.arange(300)
    assert (torch.pdist(x) <= match_threshold(x, y, 0.05)).float().mean() <= 0.05


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (match_threshold, ([0, 0],), "only one class"),
        (match_threshold, ([0, 1], 1), "false_match must be a fraction"),
        (verification_scores, ([0, 1],), "no positive pairs"),
    ],
)
def test_bad_input_names_its_cause(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function([[0], [1]], *arguments)
