"""The shared-subspace experiments: 3-NN accuracy by 2-fold cross-validation."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.preprocessing import FunctionTransformer
from tqdm import tqdm

from torchml.datasets import ImageFolder, Preprocessing
from torchml.estimators import ITML, LMNN, SCM, MultiTaskLMNN, SharedSubspaceLMNN
from torchml.evaluation import embed, knn_accuracy
from torchml.search.voting import score_class_membership
from torchml.training import Backbone, extract_features

PUBLISHED_IRIS_ACCURACIES = {"SCM": 0.89, "ITML": 0.96, "LMNN": 0.89, "SharedSubspaceLMNN": 0.96}

LabeledArrays = tuple[np.ndarray, np.ndarray]


def subspace_accuracies(
    x: np.ndarray, y: np.ndarray, repeats: int = 20, pca: int | None = None, one_vs_all: bool = True
) -> tuple[dict[str, float], SharedSubspaceLMNN, LabeledArrays, LabeledArrays]:
    """Compare `SharedSubspaceLMNN` with its baselines by repeated 2-fold cross-validation.

    Args:
        x: Features of shape (n_samples, n_features).
        y: Labels of shape (n_samples,).
        repeats: The number of repetitions.
        pca: The number of principal components to keep in each fold, or None to skip PCA.
        one_vs_all: Whether to include the baselines that learn one metric per class.

    Returns:
        Each method's mean 3-NN accuracy, and the last fold's model, training set and test set.
    """
    model, scores = SharedSubspaceLMNN(verbose=False), defaultdict(list)
    folds = RepeatedStratifiedKFold(n_splits=2, n_repeats=repeats, random_state=0)
    for train_indices, test_indices in tqdm(folds.split(x, y), total=2 * repeats, leave=False):
        reducer = PCA(pca, random_state=0) if pca else FunctionTransformer()
        train = reducer.fit_transform(x[train_indices]), y[train_indices]
        test = reducer.transform(x[test_indices]), y[test_indices]
        for name, accuracy in _score_baselines(train, test, one_vs_all):
            scores[name].append(accuracy)
        scores["SharedSubspaceLMNN"].append(model.fit(*train).score(*test))
    return {name: float(np.mean(values)) for name, values in scores.items()}, model, train, test


def image_rows(
    folder: Path, classes: int | None, features: str, cache: str | None = None
) -> LabeledArrays:
    """Load the features and labels of a directory of images, without near-duplicates.

    Args:
        folder: A directory with one subdirectory per class.
        classes: The number of classes to load, or None for all.
        features: "pixels" for 32 × 32 RGB values, or "resnet18" for L2-normalized features.
        cache: The feature cache's directory, as in `extract_features`.

    Returns:
        Features of shape (n_images, n_features), and class names of shape (n_images,).
    """
    images = ImageFolder.scan(folder, Preprocessing((3, 32, 32)))
    images = images.subset(np.flatnonzero(images.labels < (classes or np.inf)))
    # Duplicates in both folds would inflate the scores.
    images = images.subset(np.sort(np.unique(images.copy_groups(), return_index=True)[1]))
    if features == "pixels":
        return embed(torch.nn.Flatten(), images)[0].numpy(), images.names
    backbone = Backbone("resnet18.a1_in1k", image_size=128)
    preprocessing = replace(backbone.preprocess, white=images.preprocessing.white)
    vectors = extract_features(backbone, replace(images, preprocessing=preprocessing), cache)
    return torch.nn.functional.normalize(vectors).numpy(), images.names


def _score_baselines(
    train: LabeledArrays, test: LabeledArrays, one_vs_all: bool
) -> Iterator[tuple[str, float]]:
    estimators = {"ITML": ITML(verbose=False), "LMNN": LMNN(verbose=False)}
    for name, estimator in {"Euclidean": FunctionTransformer(), "SCM": SCM(), **estimators}.items():
        gallery = estimator.fit_transform(*train)
        yield name, knn_accuracy(estimator.transform(test[0]), test[1], gallery, train[1])
    if one_vs_all:
        for name, estimator in estimators.items():
            yield f"{name}, one-vs-all", _score_one_vs_all(estimator, train, test)
        yield "MultiTaskLMNN", MultiTaskLMNN(verbose=False).fit(*train).score(*test)


def _score_one_vs_all(estimator: Any, train: LabeledArrays, test: LabeledArrays) -> float:
    """Fit one metric per class, and combine their votes as the multi-task estimators do."""
    classes, scores = np.unique(train[1]), []
    for name in classes:
        model = clone(estimator).fit(train[0], train[1] == name)
        queries, gallery = (torch.tensor(model.transform(x)) for x, _ in (test, train))
        scores.append(score_class_membership(queries, gallery, torch.tensor(train[1] == name), 3))
    return float(np.mean(classes[torch.stack(scores).argmax(0).numpy()] == test[1]))
