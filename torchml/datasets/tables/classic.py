"""Classic tabular datasets, and synthetic label noise."""

from math import ceil
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from sklearn.datasets import fetch_openml, load_iris, load_wine

from torchml.checks.labels import encode_labels

_VEHICLE_OPENML_ID = 54


def load_classic_table(
    name: Literal["wine", "vehicle", "iris"], root: str | PathLike[str] = "data"
) -> tuple[np.ndarray, np.ndarray]:
    """Load a classic dataset.

    Args:
        name: The dataset. Vehicle is Statlog Vehicle Silhouettes (Turing Institute, via UCI).
        root: The directory of vehicle.csv, whose last column is the label. Without that file,
            Vehicle is downloaded there from OpenML.

    Returns:
        Unscaled features of shape (n_samples, n_features), and class indices of shape (n_samples,).
    """
    if name != "vehicle":
        return {"wine": load_wine, "iris": load_iris}[name](return_X_y=True)
    path = Path(root, "vehicle.csv")
    options = {"data_id": _VEHICLE_OPENML_ID, "data_home": root, "n_retries": 0}
    try:
        frame = pd.read_csv(path) if path.exists() else fetch_openml(**options).frame
    except OSError as error:
        raise OSError(f"cannot read {path}, or download Vehicle from OpenML ({error})") from None
    return frame.iloc[:, :-1].to_numpy(float), pd.factorize(frame.iloc[:, -1], sort=True)[0]


def add_label_noise(labels: np.ndarray, rate: float, seed: int) -> np.ndarray:
    """Return a copy of `labels` with symmetric label noise.

    Args:
        labels: Shape (n_samples,). The label -100 is never changed or assigned.
        rate: The fraction of labeled samples, rounded up, that move to a random other class.
        seed: Selects the samples and their new classes.
    """
    generator, noisy_labels = np.random.default_rng(seed), np.array(labels)
    class_indices, classes = encode_labels(labels)
    labeled_indices = np.flatnonzero(class_indices >= 0)
    flipped = generator.permutation(labeled_indices)[: ceil(round(rate * len(labeled_indices), 6))]
    offsets = generator.integers(1, len(classes), len(flipped))
    noisy_labels[flipped] = classes[(class_indices[flipped] + offsets) % len(classes)]
    return noisy_labels
