import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.base import clone

import torchml
from torchml import RGML, SCM


@pytest.mark.parametrize(
    "estimator", [SCM(), RGML(shrinkage=0), RGML(shrinkage=0.3), RGML()], ids=repr
)
@pytest.mark.parametrize("n_features", [5, 90])
@pytest.mark.parametrize("batch_size", [1, 16])
def test_partial_fit_matches_fit(estimator, n_features, batch_size, clusters):
    x, y = clusters(width=n_features)
    x, y = np.c_[x + 1e6, np.full(len(x), 0.1)], np.array(["c", "a", "b"])[y]
    streamed, order = clone(estimator), y.argsort(kind="stable")[::-1]
    for start in range(0, len(x), batch_size):
        streamed.partial_fit(
            x[order[start : start + batch_size]], y[order[start : start + batch_size]]
        )
    full_fit = clone(estimator).fit(x, y)
    np.testing.assert_allclose(
        pdist(streamed.transform(x)), pdist(full_fit.transform(x)), rtol=0.01
    )
    if isinstance(estimator, RGML):
        assert streamed.classes_.tolist() == ["a", "b", "c"]
        np.testing.assert_allclose(streamed.class_scatter_, full_fit.class_scatter_, atol=0.05)


def test_memory_is_bounded_and_saved_stream_resumes(clusters, tmp_path):
    x, y = clusters((20_000, 20_000))
    model, sizes = RGML(shrinkage=0.01), []
    for indices in np.split(np.arange(40_000), 4):
        assert model.partial_fit(x[indices], y[indices]).components_.shape == (5, 5)
        torchml.save(model, tmp_path / "model")
        model = torchml.load(tmp_path / "model")
        sizes.append((tmp_path / "model").stat().st_size)
    assert sizes[-1] < 1.01 * sizes[1]
    expected = RGML(shrinkage=0.01).fit(x, y).scatter_
    np.testing.assert_allclose(model.scatter_, expected, rtol=0.02, atol=0.02)


def test_invalid_batch_raises_and_preserves_state(clusters):
    x, y = clusters()
    model = RGML().partial_fit(x, y)
    before = model.components_
    for features, labels, message in [(x[:, :2], y, "2 features"), (x, y[1:], "74 rows")]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(features, labels)
    assert model.components_ is before
    assert not hasattr(RGML("tyler"), "partial_fit")
    with pytest.raises(AttributeError, match="partial_fit") as caught:
        model.fit(x, y).partial_fit(x, y)
    assert "no running sums" in str(caught.value.__cause__)
    single_class = RGML().partial_fit(x[y == 0], y[y == 0])
    assert not hasattr(single_class, "components_")
    with pytest.raises(ValueError, match="only one class"):
        single_class.transform(x)
