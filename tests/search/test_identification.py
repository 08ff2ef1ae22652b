import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from torchml import Gallery, load, save
from torchml.checks.class_indices import attach_classes
from torchml.search import class_votes, format_error_rates
from torchml.search.exclusions import Exclusions
from torchml.search.neighbors import ExactSearch
from torchml.search.thresholds import estimate_upper_threshold


def make_blobs(class_count, class_size, std=0.8, first_label=0, dimension=16):
    labels = np.arange(class_count * class_size) % class_count
    centers = torch.randn(class_count, dimension)
    return centers[labels] + std * torch.randn(len(labels), dimension), labels + first_label


def test_votes_are_kernel_ridge_regression_on_the_included_samples(monkeypatch):
    monkeypatch.setattr(class_votes, "_MEAN_PENALTY", 0)
    (embeddings, labels), queries = make_blobs(4, 10), torch.randn(7, 16)
    classes = torch.from_numpy(labels)
    votes = class_votes.ClassVotes(ExactSearch(embeddings), classes)
    predictions, _, top_votes = votes.predict(queries, Exclusions(keys=(torch.zeros(7), classes)))
    reference = KernelRidge(alpha=class_votes._RIDGE, kernel="rbf", gamma=votes.bandwidth**-2)
    expected = reference.fit(embeddings[labels > 0], np.eye(4)[labels[labels > 0]]).predict(queries)
    np.testing.assert_equal(predictions, expected.argmax(1))
    np.testing.assert_allclose(top_votes, np.sort(expected)[:, :-3:-1], atol=1e-4)


def test_false_accept_rate_and_confidence_are_calibrated(device):
    (embeddings, labels), unknown_queries = make_blobs(150, 10), make_blobs(1000, 1)[0]
    gallery = Gallery(embeddings[:750], labels[:750], device=device)
    for rate in (0.05, 0.3):
        assert gallery.identify(unknown_queries, rate).known.mean() == pytest.approx(rate, rel=0.35)
    result = gallery.identify(embeddings[750:])
    is_correct, is_confident = result.labels == labels[750:], result.confidence > 0.8
    assert result.known.mean() > 0.25
    for mask in (is_confident, ~is_confident):
        assert result.confidence[mask].mean() == pytest.approx(is_correct[mask].mean(), abs=0.07)


@pytest.mark.parametrize(
    ("class_count", "class_size", "std", "dimension"),
    [(2, 12, 0.5, 16), (2, 12, 0.3, 2), (3, 8, 0.1, 2), (2, 12, 0.02, 2), (2, 1, 0.5, 4)],
)
def test_false_accept_rate_holds_with_few_classes(class_count, class_size, std, dimension):
    rates = []
    for _ in range(15):
        gallery = Gallery(*make_blobs(class_count, class_size, std, dimension=dimension))
        rates.append(gallery.identify(make_blobs(200, 1, std, dimension=dimension)[0]).known.mean())
    assert np.mean(rates) < 0.06


@pytest.mark.parametrize(("class_count", "std"), [(1, 1), (2, 2), (5, 1), (30, 3)])
def test_auto_bounds_false_rejects_with_few_or_overlapping_classes(class_count, std):
    embeddings, labels = make_blobs(class_count, 900 // class_count, std, dimension=4)
    gallery = Gallery(embeddings[:300], labels[:300]).calibrate(
        embeddings[300:600], labels[300:600]
    )
    assert 0.92 < gallery.identify(embeddings[600:], "auto").known.mean() < 1
    assert not gallery.identify(embeddings[600:] + 20 * std, "auto").known.any()
    rates = gallery.measure_error_rates()
    assert rates.bounds_false_rejects is True
    assert rates.false_reject <= 0.05
    assert "bounds false rejects at 5%" in format_error_rates(rates)


def test_auto_keeps_the_false_accept_rate_with_many_classes_and_reports_both_rates():
    (embeddings, labels), unknown = make_blobs(100, 10, std=0.5), make_blobs(400, 2, 0.5, 100)
    gallery = Gallery(embeddings[:400], labels[:400])
    assert gallery.measure_error_rates()[:2] == (None, None)
    gallery.calibrate(embeddings[400:700], labels[400:700])
    for has_held_out_classes in (False, True):
        is_known = gallery.identify(embeddings[700:], "auto").known
        np.testing.assert_equal(is_known, gallery.identify(embeddings[700:], 0.05).known)
        rates = gallery.measure_error_rates()
        assert rates.has_held_out_classes == has_held_out_classes
        assert rates.false_reject == pytest.approx(1 - is_known.mean(), abs=0.04)
        false_accept = gallery.identify(make_blobs(600, 1, 0.5)[0]).known.mean()
        assert rates.false_accept == pytest.approx(false_accept, abs=0.04)
        gallery.calibrate(*unknown)
    assert f"False accepts: {rates.false_accept:.1%}" in format_error_rates(rates)


@pytest.mark.parametrize(
    ("class_size", "noise", "new_labels"),
    [(1, 0, [50, 51, 52]), (1, 0.02, [50, 51, 52]), (8, 0.02, [50, 51, 52]), (8, 0.4, [9, 10, 11])],
)
def test_few_duplicated_or_mislabeled_samples_leave_the_threshold(class_size, noise, new_labels):
    centers, labels = torch.randn(40, 32), np.arange(40 * class_size) % 40
    embeddings = centers[labels] + 0.4 * torch.randn(len(labels), 32)
    # Queries at all distances from a class resolve any move of the threshold.
    queries = centers[20:].repeat(15, 1) + torch.linspace(0, 2, 300)[:, None] * torch.randn(300, 32)
    gallery = Gallery(embeddings, labels)
    expected = gallery.identify(queries).known.mean()
    extra = (embeddings if noise < 0.1 else centers)[:3] + noise * torch.randn(3, 32)
    gallery = Gallery(torch.cat([embeddings, extra]), np.r_[labels, new_labels])
    assert gallery.identify(queries).known.mean() == pytest.approx(expected, abs=0.04)


def test_mislabeled_calibration_queries_leave_the_threshold():
    (embeddings, labels), (unknown, unknown_labels) = (
        make_blobs(30, 12, 0.3),
        make_blobs(20, 5, 0.3, 50),
    )
    gallery = Gallery(embeddings[:180], labels[:180])
    expected = gallery.calibrate(unknown, unknown_labels).identify(embeddings[190:]).known.mean()
    gallery.calibrate(torch.cat([unknown, embeddings[180:187]]), np.r_[unknown_labels, 50:57])
    assert gallery.identify(embeddings[190:]).known.mean() == pytest.approx(expected, abs=0.02)


def test_changes_take_effect_before_the_next_calibration(device):
    embeddings, labels = make_blobs(40, 12, std=0.2)
    queries, is_initial = embeddings[:40], (np.arange(480) >= 40) & (labels < 39)
    gallery = Gallery(embeddings[is_initial], labels[is_initial], device=device)
    assert not gallery.identify(queries[39]).known
    identifier = gallery._store.identifier
    gallery.add(embeddings[79::40], labels[79::40]).remove(gallery.ids[gallery.labels == 0])
    actual = gallery.add(queries[1], -100).identify(queries)
    assert gallery._store.identifier is identifier
    assert actual.known.tolist() == [False] + [True] * 39
    expected = Gallery(gallery.embeddings, gallery.labels).identify(queries)
    np.testing.assert_equal(actual.labels, expected.labels)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=0.05)


def test_empty_changes_do_not_affect_calibration():
    embeddings, labels = make_blobs(30, 12)
    expected, actual = (
        Gallery(embeddings[:180], labels[:180]),
        Gallery(embeddings[:180], labels[:180]),
    )
    actual.identify(embeddings[0])
    actual.remove([]).identify(embeddings[0])
    rates = [
        x.calibrate(embeddings[180:], labels[180:]).measure_error_rates()
        for x in (expected, actual)
    ]
    assert rates[0] == rates[1]


def test_examples_count_once_their_class_is_first_added():
    embeddings, labels = make_blobs(130, 3, std=0.2)
    gallery = Gallery(embeddings[1:130] + 3, labels[1:130]).set_examples(embeddings, labels)
    assert gallery.identify(embeddings[0]).labels != 0
    assert gallery.add(embeddings[0] + 3, 0).identify(embeddings[0]).labels == 0


def test_removing_one_duplicate_keeps_the_other():
    embeddings, labels = make_blobs(200, 1)
    gallery = Gallery(embeddings.repeat(2, 1), np.tile(labels, 2))
    for removed_ids, is_known in [([], True), ([7], True), ([207], False)]:
        assert gallery.remove(removed_ids).identify(embeddings[7]).known == is_known


@pytest.mark.parametrize(
    ("class_count", "size", "dimension"), [(2, 100, 2), (3, 5, 2), (5, 20, 16)]
)
def test_separated_classes_are_known_and_distant_queries_are_not(class_count, size, dimension):
    embeddings, labels = make_blobs(class_count, 2 * size, 1e-3, dimension=dimension)
    count = class_count * size
    gallery = Gallery(embeddings[:count], labels[:count])
    result = gallery.identify(embeddings[count:])
    np.testing.assert_equal(result.labels, labels[count:])
    assert result.known.all()
    result = gallery.identify(torch.tensor([[1e2], [1e9]]) * torch.ones(dimension))
    assert not result.known.any()
    assert (result.confidence < 0.5).all()


def test_class_between_others_on_a_line_is_known():
    labels = torch.arange(160) % 4
    embeddings = torch.randn(160, 2) + 9 * labels[:, None]
    gallery = Gallery(embeddings[:80], labels[:80])
    assert gallery.identify(embeddings[80:], "auto").known.mean() > 0.9
    # These classes cover over 5% of their region of the plane, so that rate rejects their edges.
    assert gallery.identify(embeddings[80:], 0.05).known.mean() > 0.75


def test_duplicates_change_no_result():
    (embeddings, labels), queries = make_blobs(20, 6), torch.randn(50, 16)
    indices = np.r_[:120, torch.randint(120, (200,))]
    actual = Gallery(embeddings[indices], labels[indices]).identify(queries)
    np.testing.assert_allclose(actual, Gallery(embeddings, labels).identify(queries), atol=1e-5)


def test_spellings_of_one_label_are_one_class():
    (embeddings, labels), queries = make_blobs(8, 12), torch.randn(20, 16)
    expected = Gallery(embeddings[:64], labels[:64]).calibrate(embeddings[64:], labels[64:])
    actual = Gallery(embeddings[:32], labels[:32]).add(embeddings[32:64], labels[32:64].astype(str))
    actual.calibrate(embeddings[64:], labels[64:].astype(str))
    np.testing.assert_equal(tuple(actual.identify(queries)), tuple(expected.identify(queries)))


def test_collapsed_model_accepts_no_query():
    result = Gallery(torch.ones(40, 3), np.arange(40) % 4).identify(torch.ones(1, 3))
    assert not result.known
    assert result.confidence < 0.5


def test_calibration_corrects_overly_separated_gallery_classes():
    centers, labels = torch.randn(200, 16), np.arange(800) % 200
    embeddings = centers[labels] + 0.3 * torch.randn(800, 16)

    def make_unknown_queries(class_count):
        return centers[torch.randint(class_count, (600,))] + 0.8 * torch.randn(600, 16)

    def measure_false_accept(gallery, class_count):
        return gallery.identify(make_unknown_queries(class_count), 0.2).known.mean()

    mask = labels < 100
    gallery = Gallery(embeddings[mask], labels[mask])
    assert measure_false_accept(gallery, 100) > 0.6
    gallery.calibrate(make_unknown_queries(100), range(1000, 1600))
    assert measure_false_accept(gallery, 100) == pytest.approx(0.2, abs=0.06)
    gallery.add(embeddings[~mask], labels[~mask])
    assert measure_false_accept(gallery, 200) == pytest.approx(0.2, abs=0.1)
    # The stand-in comes from another model, here one with another scale.
    stand_in, gallery = Gallery(9 * embeddings[mask], labels[mask]), Gallery(embeddings, labels)
    gallery.calibrate(9 * make_unknown_queries(100), range(1000, 1600), stand_in)
    assert measure_false_accept(gallery, 200) == pytest.approx(0.2, abs=0.1)


def test_calibration_corrects_overconfidence_from_near_duplicates():
    embeddings, labels = make_blobs(40, 21, std=1.3)
    gallery = Gallery(embeddings[:40].repeat(5, 1) + 0.5 * torch.randn(200, 16), labels[:200])

    def measure_overconfidence():
        result = gallery.identify(embeddings[440:])
        return result.confidence.mean() - (result.labels == labels[440:]).mean()

    assert measure_overconfidence() > 0.15
    gallery.calibrate(embeddings[40:440], labels[40:440])
    assert abs(measure_overconfidence()) < 0.06


@pytest.mark.parametrize(("class_count", "class_size"), [(10, 40), (25, 30), (30, 1)])
def test_upper_threshold_keeps_its_rate_on_average(class_count, class_size):
    rng, classes = np.random.default_rng(0), np.arange(class_count).repeat(class_size)
    scores = rng.normal(size=(400, class_count))[:, classes] + rng.normal(size=(400, len(classes)))
    thresholds = torch.tensor([estimate_upper_threshold(draw, classes, 0.05) for draw in scores])
    assert 0.6 < torch.special.ndtr(-thresholds / 2**0.5).mean() / 0.05 < 1.2


def test_unlabeled_samples_are_searched_but_do_not_affect_identify():
    (embeddings, labels), (unknown, unknown_labels) = make_blobs(8, 12), make_blobs(6, 5, 0.8, 8)
    queries = embeddings[64:]
    expected = Gallery(embeddings[:64], labels[:64]).calibrate(unknown, unknown_labels)
    actual = Gallery(queries, [-100] * 32).add(embeddings[:64], labels[:64])
    actual.calibrate(torch.cat([queries + 0.1, unknown]), np.r_[[-100] * 32, unknown_labels])
    np.testing.assert_equal(tuple(actual.identify(queries)), tuple(expected.identify(queries)))
    assert (actual.search(queries, 1).labels == -100).all()


def test_false_accept_of_one_accepts_every_query():
    assert Gallery([[0.0], [1.0]], ["a", "a"]).identify([[1e6]], 1).known.all()


def test_examples_classify_queries_while_their_class_is_in_the_gallery(tmp_path):
    embeddings, labels = make_blobs(130, 6, std=0.2)
    gallery, queries = Gallery(embeddings[:130] + 3, labels[:130]), embeddings[130:260]
    assert gallery.identify(queries).known.mean() < 0.2
    save(gallery.set_examples(embeddings[260:], labels[260:]), tmp_path / "gallery.safetensors")
    gallery = load(tmp_path / "gallery.safetensors")
    result = gallery.identify(queries)
    assert (result.known & (result.labels == labels[:130])).all()
    assert gallery.search(queries, 200).ids.shape == (130, 130)
    assert 0 not in gallery.remove([0]).identify(queries).labels
    assert gallery.add(embeddings[0] + 3, 0).identify(queries[0]).labels == 0


def test_class_indices_of_another_directory_are_renumbered(tmp_path):
    gallery = Gallery(torch.eye(4)[:2], attach_classes(torch.tensor([0, 1]), ["cat", "dog"]))
    save(gallery, tmp_path / "gallery.safetensors")
    gallery = load(tmp_path / "gallery.safetensors")
    gallery.add(torch.eye(4)[2:], attach_classes(torch.tensor([0, 1]), ["dog", "fox"]))
    gallery.add(torch.ones(2, 4), attach_classes(np.array([0, 1]), ["ant", "fox"]))
    assert gallery.labels.tolist() == [0, 1, 1, 2, 3, 2]


def test_gallery_samples_at_another_precision_are_not_held_out():
    embeddings, labels = make_blobs(10, 10)
    with pytest.raises(ValueError, match="not in the gallery"):
        Gallery(embeddings, labels).calibrate(embeddings + 0.01 * torch.randn(100, 16), labels)
