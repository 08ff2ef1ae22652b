"""The estimators on 60,000 samples, and on CNN features.

Usage: python benchmarks/scale.py fashion ROOT
       python benchmarks/scale.py features IMAGE_DIRECTORY
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import numpy as np
from memory import get_peak_megabytes
from timing import print_header, print_row
from torch.nn.functional import normalize
from torchvision.datasets import FashionMNIST

from torchml import LMNN, RGML, knn_accuracy
from torchml.datasets import ImageFolder
from torchml.training import Backbone, extract_features


def measure_fit(estimator, root):
    train, test = (FashionMNIST(root, is_train, download=True) for is_train in (True, False))
    x, queries = (split.data.flatten(1).numpy().astype(np.float32) for split in (train, test))
    initial_mb, start, cells = get_peak_megabytes(), perf_counter(), ["", ""]
    if estimator:
        estimator.fit(x, train.targets)
        cells = [f"{perf_counter() - start:.1f}", f"{get_peak_megabytes() - initial_mb:.0f}"]
        x, queries = (estimator.transform(split).astype(np.float32) for split in (x, queries))
    return [*cells, f"{100 - 100 * knn_accuracy(queries, test.targets, x, train.targets):.2f}"]


def report_fashion(root):
    print_header("Fashion-MNIST", ["metric", "seconds", "MB beyond the data", "3-NN error, %"])
    # One process per fit, since peak memory never decreases.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for estimator in (None, RGML(), LMNN(n_components=50), LMNN()):
            print_row(
                [estimator or "Euclidean", *pool.submit(measure_fit, estimator, root).result()]
            )


def report_features(directory):
    start, backbone = perf_counter(), Backbone(image_size=128)
    images = ImageFolder.scan(directory, backbone.preprocess)
    x, labels = normalize(extract_features(backbone, images)), images.labels
    print_header(f"{len(x):,} images", ["stage", "seconds"])
    print_row(["ResNet-18 features", f"{perf_counter() - start:.1f}"])
    for estimator in (RGML(), RGML("tyler"), LMNN()):
        start = perf_counter()
        estimator.fit(x, labels)
        print_row([estimator, f"{perf_counter() - start:.1f}"])


if __name__ == "__main__":
    {"fashion": report_fashion, "features": report_features}[sys.argv[1]](sys.argv[2])
