"""The baselines metric-learn and PyLMNN, patched to run on current scikit-learn and SciPy."""

import os
import sys
from functools import wraps
from time import process_time
from unittest.mock import MagicMock

import numpy as np
import scipy.optimize
import sklearn.utils.extmath
from joblib import Memory
from sklearn.base import clone
from threadpoolctl import threadpool_limits

sys.modules["GPyOpt"] = sys.modules["GPyOpt.methods"] = MagicMock()  # Only its tuner needs this.
sklearn.utils.extmath.stable_cumsum = np.cumsum  # For metric-learn's pair thresholds.

import metric_learn  # noqa: E402
import pylmnn.lmnn  # noqa: E402

__all__ = ["PyLMNN", "fit_cached_baseline", "metric_learn"]


def _rename_finite_keyword(check):
    @wraps(check)
    def wrapper(*args, force_all_finite=True, **kwargs):
        return check(*args, ensure_all_finite=force_all_finite, **kwargs)

    return wrapper


def _minimize(x0, options, **kwargs):
    return scipy.optimize.minimize(x0=x0.ravel(), options={"maxiter": options["maxiter"]}, **kwargs)


metric_learn._util.check_array = _rename_finite_keyword(metric_learn._util.check_array)
metric_learn._util.check_X_y = _rename_finite_keyword(metric_learn._util.check_X_y)
pylmnn.lmnn.minimize = _minimize
PyLMNN = pylmnn.lmnn.LargeMarginNearestNeighbor


@Memory(os.environ.get("PEER_CACHE"), verbose=0).cache
def fit_cached_baseline(estimator, *data):
    """Return a baseline's L and single-thread CPU seconds, cached in the directory $PEER_CACHE."""
    with threadpool_limits(1):
        start = process_time()
        return clone(estimator).fit(*data).components_, process_time() - start
