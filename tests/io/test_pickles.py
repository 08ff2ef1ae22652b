"""Whole objects that the release of format 1 pickled, as `torch.save(model)` and joblib do."""

import warnings

import pytest
import torch
from PIL import Image
from torch.testing import assert_close


@pytest.fixture(scope="module")
def saved(repository):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trying to unpickle estimator")  # scikit-learn's version.
        return torch.load(repository / "tests/saved/v1_pickles/all.pt", weights_only=False)


def test_layers_and_losses_keep_their_outputs(saved):
    x, y = saved["x"], saved["y"]
    for module, outputs in saved["modules"].values():
        assert_close(module(x), outputs)
    lmnn, rgml, multi_task_loss = saved["losses"]
    assert lmnn(x, y) > 0
    assert_close(multi_task_loss(x[:, None], y[:, None]), rgml(x, y))
    assert saved["preprocessing"](Image.new("L", (9, 9))).shape == (3, 4, 4)


def test_estimators_keep_their_outputs(saved):
    features = saved["x"].double().numpy()
    for name, (estimator, outputs) in saved["estimators"].items():
        # A stream holds only statistics, so it is solved again, to the solver's tolerance.
        tolerance = 1e-3 if name == "stream" else 1e-12
        assert_close(estimator.transform(features), outputs, atol=tolerance, rtol=0)
    classifier, probabilities = saved["classifier"]
    assert_close(classifier.predict_proba(features + 1), probabilities, atol=1e-5, rtol=1e-4)
