"""Time, peak memory and test error on 100,000 and on 1,000,000 samples with 20 features.

Usage: python benchmarks/million.py [LMNN] [RGMLClassifier] [fit_head]

The ten classes have two clusters each, and the training labels have 5% noise. Times are
CPU seconds on one thread, and memory is that of the whole process.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from time import process_time

import numpy as np
import torch
from memory import get_peak_megabytes
from timing import print_header, print_row

import torchml

TEST_SIZE, GALLERY_SIZE = 5000, 100_000


def make_dataset(n_samples, seed):
    model_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    centers, mixing = 1.6 * model_rng.normal(size=(20, 8)), model_rng.normal(size=(20, 20))
    clusters, x = rng.integers(20, size=n_samples), rng.normal(size=(n_samples, 20))
    x[:, :8] += centers[clusters]
    return x @ mixing, clusters % 10


def measure_fit(name, n_samples):
    torch.set_num_threads(1)
    (x, y), (x_test, y_test) = make_dataset(n_samples, 1), make_dataset(TEST_SIZE, 2)
    gallery, gallery_labels = make_dataset(GALLERY_SIZE, 3)
    y[::20] = np.random.default_rng(0).integers(10, size=len(y[::20]))
    start = process_time()
    model = torchml.fit_head(x, y) if name == "fit_head" else getattr(torchml, name)().fit(x, y)
    seconds, peak = process_time() - start, get_peak_megabytes()
    if name == "RGMLClassifier":
        accuracy = model.score(x_test, y_test)
    else:
        # Both sizes use the same gallery, so that only the metric differs.
        embed = model.transform if name == "LMNN" else lambda x: torchml.embed(model, x)[0]
        accuracy = torchml.knn_accuracy(embed(x_test), y_test, embed(gallery), gallery_labels)
    return f"{seconds:.1f}", f"{peak:,.0f}", f"{100 - 100 * accuracy:.2f}"


if __name__ == "__main__":
    print_header("Large datasets", ["fit", "samples", "seconds", "peak MB", "test error, %"])
    # One process per fit, since peak memory never decreases.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in sys.argv[1:] or ("LMNN", "RGMLClassifier", "fit_head"):
            for n_samples in (100_000, 1_000_000):
                cells = pool.submit(measure_fit, name, n_samples).result()
                print_row([f"`{name}`", f"{n_samples:,}", *cells])
