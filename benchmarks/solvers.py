"""The time to solve each published objective, and the value reached, against baselines.

Usage: python benchmarks/solvers.py DIRECTORY [COMPARISON ...]

DIRECTORY has the datasets that scikit-learn lacks. After a baseline times out on a dataset with
over 100 features, the larger datasets with over 100 features are skipped.
"""

import resource
import signal
import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from baselines import PyLMNN, metric_learn
from objectives import RGMLObjective, itml_objective, lmnn_objective
from sklearn.metrics import euclidean_distances
from tables import TUNING_DATASETS, generate_splits
from timing import measure_call, print_header, print_row

from torchml import ITML, LMNN, RGML

MEMORY_LIMIT_BYTES = 16 * 2**30


# Each make_*_case returns three functions: fit torchml, fit the baseline, and evaluate a result.
def make_lmnn_case(baseline, x, y):
    return (
        lambda: LMNN(alpha=0, verbose=False).fit(x, y),
        lambda: baseline(random_state=0).fit(x, y),
        lambda model: lmnn_objective(model.components_, x, y),
    )


def make_itml_case(x, y):
    """Both solvers get the pairs and bounds that metric-learn would choose."""
    n_pairs = 20 * len(np.unique(y)) ** 2
    indices = metric_learn.Constraints(y).positive_negative_pairs(n_pairs, random_state=0)
    pairs, signs = metric_learn.constraints.wrap_pairs(x, indices)
    is_distinct = (pairs[:, 0] != pairs[:, 1]).any(1)
    pairs, signs = pairs[is_distinct], signs[is_distinct]
    bounds = np.percentile(euclidean_distances(x[:2000]), (5, 95))
    return (
        lambda: ITML(bounds=bounds, verbose=False).fit(pairs, signs),
        lambda: metric_learn.ITML().fit(pairs, signs, bounds=bounds),
        lambda model: itml_objective(model.components_, pairs, signs == 1, bounds),
    )


def make_rgml_case(likelihood, sample_pairs, x, y):
    objective = RGMLObjective(x, y, likelihood == "tyler")

    def evaluate_result(result):
        matrices = (result.scatter_, result.class_scatter_) if isinstance(result, RGML) else result
        return objective.evaluate(*matrices)

    model = RGML(likelihood, shrinkage=0, verbose=False)
    return lambda: model.fit(x, y), lambda: objective.minimize(sample_pairs), evaluate_result


# The title, the case, and the baseline's timeout in seconds.
COMPARISONS = {
    "pylmnn": ("LMNN vs PyLMNN", partial(make_lmnn_case, PyLMNN), 60),
    "lmnn": ("LMNN vs metric-learn", partial(make_lmnn_case, metric_learn.LMNN), 60),
    "itml": ("ITML vs metric-learn", make_itml_case, 60),
    "gaussian": ("Gaussian RGML vs published", partial(make_rgml_case, "gaussian", True), 20),
    "tyler": ("Tyler RGML vs published", partial(make_rgml_case, "tyler", True), 20),
    "gaussian-lean": ("Gaussian RGML vs pymanopt", partial(make_rgml_case, "gaussian", False), 20),
    "tyler-lean": ("Tyler RGML vs pymanopt", partial(make_rgml_case, "tyler", False), 20),
}


def raise_timeout(*_):
    raise TimeoutError


def run_comparison(title, make_case, timeout, data_directory):
    columns = ["dataset", "baseline, s", "torchml, s", "speedup", "baseline value", "torchml value"]
    print_header(title, columns)
    speedups, failed_shapes = [], []
    for name in TUNING_DATASETS:
        x, _, y, _ = next(generate_splits(name, data_directory))
        if any(x.shape[1] > 100 < dim and len(x) >= n_samples for n_samples, dim in failed_shapes):
            continue
        fit, fit_baseline, evaluate_result = make_case(x, y)
        signal.alarm(timeout)
        try:
            baseline_seconds, baseline_result = measure_call(fit_baseline)
            signal.alarm(0)
            baseline_value = evaluate_result(baseline_result)
        except (TimeoutError, MemoryError, np.linalg.LinAlgError, torch.linalg.LinAlgError) as exc:
            signal.alarm(0)
            failed_shapes.append(x.shape)
            print_row([name, type(exc).__name__, f"{measure_call(fit)[0]:.3g}", "", "", ""])
            continue
        seconds, result = measure_call(fit)
        speedups.append(speedup := baseline_seconds / seconds)
        values = (f"{value:.8g}" for value in (baseline_value, evaluate_result(result)))
        print_row([name, f"{baseline_seconds:.3g}", f"{seconds:.3g}", f"{speedup:.1f}x", *values])
    print_row(["geometric mean", "", "", f"{geometric_mean(speedups):.1f}x", "", ""])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="metric_learn|pylmnn|sklearn")
    signal.signal(signal.SIGALRM, raise_timeout)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for key in sys.argv[2:] or COMPARISONS:
        run_comparison(*COMPARISONS[key], Path(sys.argv[1]))
