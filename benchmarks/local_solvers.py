"""The time to solve the published NCA, MLKR and LFDA against baselines, on standardized data.

Usage: python benchmarks/local_solvers.py DIRECTORY

Times are CPU seconds on one thread. Set PEER_CACHE to a directory to cache the baselines' fits.
"""

import inspect
import sys
import warnings
from pathlib import Path
from statistics import geometric_mean
from time import process_time

import numpy as np
import tables
import torch
from baselines import fit_cached_baseline, metric_learn
from scipy.linalg import subspace_angles
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from timing import print_header, print_row

from torchml import LFDA, MLKR, NCA
from torchml.functional import mlkr_objective, nca_objective
from torchml.functional.distances import squared_distances

NCA_DATASETS = ["digits", "mnist4k", "isolet", "letters", "banana", "ring", "splice"]
NCA_DATASETS += ["segment", "satimage", "spambase", "texture", "phoneme", "magic"]
COLUMNS = ["dataset", "samples", "baseline, s", "speedup"]


def measure_fit_seconds(estimator, x, y):
    """Return the minimum of two fits, since the first includes kernel warm-up."""
    times = []
    for _ in range(2):
        start = process_time()
        estimator.fit(x, y)
        times.append(process_time() - start)
    return min(times)


def compare_objective(title, names, splits, baseline, model, objective, directory):
    print_header(title, [*COLUMNS, "baseline value", "torchml value"])
    speedups = []
    for name in names:
        train, test, y, _ = next(splits(name, directory))
        x = tables.standardize_splits(train, test)[0]
        components, baseline_time = fit_cached_baseline(baseline, x, y)
        speedups.append(baseline_time / measure_fit_seconds(model, x, y))
        embeddings = (torch.tensor(x @ factor.T) for factor in (components, model.components_))
        values = (f"{objective(squared_distances(z), torch.tensor(y)):.5g}" for z in embeddings)
        print_row([name, len(x), f"{baseline_time:.3g}", f"{speedups[-1]:.1f}x", *values])
    print_row(["geometric mean", "", "", f"{geometric_mean(speedups):.1f}x", "", ""])


def patch_baseline_lfda():
    """Fix metric-learn 0.7, which indexes the wrong axis of the sorted distances for the scales."""
    scope = dict(vars(metric_learn.lfda))
    exec(inspect.getsource(metric_learn.LFDA).replace("axis=0)[:, k]", "axis=0)[k]"), scope)
    return scope["LFDA"]


def compare_lfda(directory):
    columns = [*COLUMNS, "degrees from the baseline", "degrees from the patched baseline"]
    print_header("LFDA against metric-learn", columns)
    speedups = []
    for name in ("vehicle", "letters", "ring", "satimage", "phoneme", "magic"):
        train, test, y, _ = next(tables.generate_splits(name, directory))
        x, y = tables.standardize_splits(train, test)[0][:5000], y[:5000]
        baseline, model = metric_learn.LFDA(2, k=4), LFDA(2, n_neighbors=4, shrinkage=0)
        baseline_time = measure_fit_seconds(baseline, x, y)
        speedups.append(baseline_time / measure_fit_seconds(model, x, y))
        baselines = baseline, patch_baseline_lfda()(2, k=4).fit(x, y)
        angles = (subspace_angles(model.components_.T, m.components_.T).max() for m in baselines)
        degrees = (f"{np.degrees(angle):.2g}" for angle in angles)
        print_row([name, len(x), f"{baseline_time:.3g}", f"{speedups[-1]:.1f}x", *degrees])
    print_row(["geometric mean", "", "", f"{geometric_mean(speedups):.1f}x", "", ""])


def main(directory):
    models = NeighborhoodComponentsAnalysis(random_state=0), NCA(alpha=0, verbose=False)
    title, names = "NCA against scikit-learn", NCA_DATASETS
    compare_objective(title, names, tables.generate_small_splits, *models, nca_objective, directory)
    models = metric_learn.MLKR(random_state=0), MLKR(alpha=0, verbose=False)
    title, names = "MLKR against metric-learn", ["friedman", "letters", "magic"]
    compare_objective(
        title, names, tables.generate_regression_splits, *models, mlkr_objective, directory
    )
    compare_lfda(directory)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="metric_learn|sklearn")
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
