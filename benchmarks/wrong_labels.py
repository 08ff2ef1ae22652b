"""`RGMLClassifier` against other classifiers, and against cleanlab at detecting label noise.

Usage: python benchmarks/wrong_labels.py poster DATA
       python benchmarks/wrong_labels.py errors DATA CALTECH.npz PLOT.png
       python benchmarks/wrong_labels.py ranking DATA CALTECH.npz
       python benchmarks/wrong_labels.py detection FEATURES.npz...

DATA is the directory of tables. Each .npz file holds features `X` and class indices `y`, as
feature_sets.py writes them.
"""

import sys
import warnings
from pathlib import Path
from time import perf_counter

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, euclidean_distances
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tables import load_dataset
from timing import print_header, print_row

from torchml import RGML, RGMLClassifier
from torchml.datasets.tables.classic import add_label_noise
from torchml.plot import error_against_noise


def measure_errors(model, x, y, noise_rates, test_size, n_splits):
    errors = np.zeros(len(noise_rates))
    for seed in range(n_splits):
        x_train, x_test, y_train, y_test = train_test_split(
            x, y, test_size=test_size, stratify=y, random_state=seed
        )
        for index, rate in enumerate(noise_rates):
            model.fit(x_train, add_label_noise(y_train, rate, seed))
            errors[index] += 100 * (1 - model.score(x_test, y_test)) / n_splits
    return errors


def report_published_protocol(data_directory):
    noise_rates = (0, 0.05, 0.1, 0.15)
    models = {
        "`RGMLClassifier`": RGMLClassifier(),
        "linear discriminant": LinearDiscriminantAnalysis(),
        "quadratic discriminant": QuadraticDiscriminantAnalysis(),
        "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
    }
    print_header("Error, %", ["data", "classifier", *(f"{rate:.0%}" for rate in noise_rates)])
    for name in ("wine", "vehicle", "iris"):
        for title, model in models.items():
            errors = measure_errors(
                model, *load_dataset(name, data_directory), noise_rates, 0.5, 200
            )
            print_row([name, title, *(f"{error:.2f}" for error in errors)])
    for name in ("wine", "iris", "digits"):
        model = RGMLClassifier().fit(*load_dataset(name, data_directory))
        print(f"Label issues on clean {name}: {np.mean(model.label_confidence_ < 0.5):.2%}")


def load_large_datasets(data_directory, caltech_path):
    """Scale all features by one factor, which the baselines' default regularization needs."""
    names = "digits", "letters", "mnist4k", "isolet"
    datasets = {name: load_dataset(name, data_directory) for name in names}
    datasets["caltech"] = load_dataset(caltech_path.stem, caltech_path.parent)
    return {name: ((x - x.mean(0)) / x.std(), y) for name, (x, y) in datasets.items()}


def report_errors(data_directory, caltech_path, plot_path):
    noise_rates, errors = (0, 0.15, 0.3), {}
    models = {
        "RGMLClassifier": RGMLClassifier(),
        "RGML, 5-NN": make_pipeline(RGML(verbose=False), KNeighborsClassifier()),
        "Euclidean 5-NN": KNeighborsClassifier(),
        "logistic regression": LogisticRegression(),
    }
    print_header("Error at 0, 15 and 30% label noise, %", ["data", *models])
    for name, (x, y) in load_large_datasets(data_directory, caltech_path).items():
        errors[name] = {
            title: measure_errors(model, x, y, noise_rates, 0.3, 2)
            for title, model in models.items()
        }
        print_row([name, *(", ".join(f"{e:.1f}" for e in row) for row in errors[name].values())])
    error_against_noise(noise_rates, errors).savefig(plot_path, dpi=70)


def add_noise(x, y, noise_type, rate, seed):
    """Flip labels to a "uniform" random class, or to the "similar" class with the nearest mean."""
    y_noisy = add_label_noise(y, rate, seed)
    if noise_type == "uniform":
        return y_noisy
    distances = euclidean_distances([x[y == label].mean(0) for label in range(y.max() + 1)])
    return np.where(y_noisy != y, distances.argsort(1)[y, 1], y)


def report_ranking(data_directory, caltech_path):
    from cleanlab.rank import get_label_quality_scores  # The other reports do not need it.

    def create_cleanlab_scorer(model):
        return lambda x, y: get_label_quality_scores(
            y, cross_val_predict(model, x, y, method="predict_proba")
        )

    scorers = {
        "ours": lambda x, y: RGMLClassifier().fit(x, y).label_confidence_,
        "cleanlab, logistic": create_cleanlab_scorer(LogisticRegression()),
        "cleanlab, 10-NN": create_cleanlab_scorer(KNeighborsClassifier(10)),
    }
    print_header("Average precision (seconds), over 15 and 30% noise", ["data", "noise", *scorers])
    for name, (x, y) in load_large_datasets(data_directory, caltech_path).items():
        for noise_type in ("uniform", "similar"):
            results = np.zeros((len(scorers), 2))
            for seed, rate in enumerate((0.15, 0.3)):
                y_noisy = add_noise(x, y, noise_type, rate, seed)
                for result, score_labels in zip(results, scorers.values(), strict=True):
                    start, quality = perf_counter(), score_labels(x, y_noisy)
                    seconds = perf_counter() - start
                    result += average_precision_score(y_noisy != y, -quality) / 2, seconds / 2
            print_row([name, noise_type, *(f"{ap:.3f} ({seconds:.2f})" for ap, seconds in results)])


def report_detection(*feature_paths):
    noise_rates = (0, 0.05, 0.2)
    columns = (f"{rate:.0%} uniform noise" for rate in noise_rates)
    print_header("Flipped labels listed / flipped, and other labels listed", ["data", *columns])
    for path in feature_paths:
        (x, y), cells = load_dataset(path.stem, path.parent), []
        for rate in noise_rates:
            y_noisy = add_label_noise(y, rate, 0)
            is_listed = RGMLClassifier().fit(x, y_noisy).label_confidence_ < 0.5
            flipped, unchanged = is_listed[y_noisy != y], is_listed[y_noisy == y]
            cells.append(f"{flipped.sum()} / {len(flipped)}, {unchanged.sum()}")
        print_row([path.stem, *cells])


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)  # Logistic regression keeps its defaults.
    reports = {
        "poster": report_published_protocol,
        "errors": report_errors,
        "ranking": report_ranking,
        "detection": report_detection,
    }
    reports[sys.argv[1]](*map(Path, sys.argv[2:]))
