"""Table 1 of Collas et al. (2022), by its authors' protocol."""

from itertools import product
from typing import Any

import numpy as np
from sklearn.metrics import euclidean_distances
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import FunctionTransformer
from tqdm import tqdm

from torchml.datasets.tables.classic import add_label_noise
from torchml.estimators import GMML, ITML, LMNN, RGML, SCM

# The label noise rates, and the published test error in percent at each.
NOISE_RATES = (0.0, 0.05, 0.1, 0.15)
PUBLISHED_ERRORS = {
    "wine": {
        "Euclidean": (30.12, 30.40, 31.40, 32.40),
        "SCM": (10.03, 11.62, 13.70, 17.57),
        "ITML, identity": (3.12, 4.15, 5.40, 7.74),
        "ITML, SCM": (2.45, 4.76, 6.71, 10.25),
        "GMML": (2.16, 3.58, 5.71, 9.86),
        "LMNN": (4.27, 6.47, 7.83, 9.86),
        "Gaussian RGML": (2.07, 2.93, 5.15, 9.20),
        "Tyler RGML": (2.12, 2.90, 4.51, 8.31),
    },
    "vehicle": {
        "Euclidean": (38.27, 38.58, 39.46, 40.35),
        "SCM": (23.59, 24.27, 25.24, 26.51),
        "ITML, identity": (24.21, 23.91, 24.77, 26.03),
        "ITML, SCM": (23.86, 23.82, 24.89, 26.30),
        "GMML": (21.43, 22.49, 23.58, 25.11),
        "LMNN": (20.96, 24.23, 26.28, 28.89),
        "Gaussian RGML": (19.76, 21.19, 22.52, 24.21),
        "Tyler RGML": (19.90, 20.96, 22.11, 23.58),
    },
    "iris": {
        "Euclidean": (3.93, 4.47, 5.31, 6.70),
        "SCM": (12.57, 13.38, 14.93, 16.68),
        "ITML, identity": (3.04, 4.47, 5.31, 6.70),
        "ITML, SCM": (3.05, 13.38, 14.92, 16.67),
        "GMML": (2.60, 5.61, 9.30, 12.62),
        "LMNN": (3.53, 9.59, 11.19, 12.22),
        "Gaussian RGML": (2.47, 5.10, 8.90, 12.73),
        "Tyler RGML": (2.48, 2.96, 4.65, 7.83),
    },
}


def table1_errors(
    name: str, x: np.ndarray, y: np.ndarray, repeats: int = 200
) -> dict[str, list[float]]:
    """Reproduce Table 1 of Collas et al. (2022) on one dataset.

    Args:
        name: "wine", "vehicle" or "iris".
        x: Its unscaled features, of shape (n_samples, n_features).
        y: Its class indices, of shape (n_samples,).
        repeats: The number of stratified half-and-half splits.

    Returns:
        Each method's mean 5-NN test error in percent, at 0, 5, 10 and 15% label noise.
    """
    errors = {method: [0.0] * len(NOISE_RATES) for method in PUBLISHED_ERRORS[name]}
    runs = product(range(repeats), enumerate(NOISE_RATES))
    for seed, (rate_index, rate) in tqdm(runs, name, repeats * len(NOISE_RATES), leave=False):
        arrays = train_test_split(x, y, test_size=0.5, stratify=y, random_state=seed)
        x_train, x_test, y_train, y_test = arrays
        y_train = add_label_noise(y_train, rate, seed)
        # The authors' ITML failed on Iris with wrong labels, so they disabled its constraints.
        gamma = 0 if name == "iris" and rate else 1
        estimators = _create_estimators(x_train, len(np.unique(y)), gamma, seed)
        for method_errors, estimator in zip(errors.values(), estimators, strict=True):
            knn = KNeighborsClassifier(5).fit(estimator.fit_transform(x_train, y_train), y_train)
            error = 100 * (1 - knn.score(estimator.transform(x_test), y_test))
            method_errors[rate_index] += error / repeats
    return errors


def _create_estimators(x: np.ndarray, n_classes: int, gamma: float, seed: int) -> list[Any]:
    """Configure each method as in the paper, in the order of its table."""
    # The authors ran metric-learn, which bounds squared distances by unsquared Euclidean ones.
    bounds = tuple(np.percentile(euclidean_distances(x), (5, 95)))
    itml_params: Any = {"gamma": gamma, "bounds": bounds, "random_state": seed}
    # The protocol uses 75 constraints per ordered pair of classes.
    itml_params["n_constraints"] = 75 * n_classes * (n_classes - 1)
    return [
        FunctionTransformer(),
        SCM(),
        ITML("identity", **itml_params),
        ITML("covariance", **itml_params),
        GMML(t=0, shrinkage=0),
        LMNN(5, alpha=0),
        RGML("gaussian", shrinkage=0),
        RGML("tyler", shrinkage=0),
    ]
