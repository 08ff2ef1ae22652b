"""Time and peak memory of `fit_head` and `RGMLClassifier` on very many classes or features.

Usage: python benchmarks/large_fits.py
"""

from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import torch
from memory import get_peak_megabytes
from timing import print_header, print_row

import torchml

SIZES = (100_000, 32, 50_000), (100_000, 32, 20_000), (200, 20_000, 20)


def measure_fit(name, n_samples, n_features, n_classes):
    torch.manual_seed(0)
    y = torch.arange(n_samples) % n_classes
    x = torch.randn(n_classes, n_features)[y] + torch.randn(n_samples, n_features) / 2
    fit = torchml.fit_head if name == "fit_head" else torchml.RGMLClassifier().fit
    initial_peak, start = get_peak_megabytes(), perf_counter()
    fit(x, y)
    seconds, peak = perf_counter() - start, get_peak_megabytes()
    return f"{seconds:.1f}", f"{peak - initial_peak:,.0f}", f"{peak:,.0f}"


if __name__ == "__main__":
    print_header(
        "Large fits", ["fit", "samples", "features", "classes", "seconds", "MB added", "MB"]
    )
    # Each fit gets a new process, since the peak memory never decreases.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in ("fit_head", "RGMLClassifier"):
            for size in SIZES:
                cells = pool.submit(measure_fit, name, *size).result()
                print_row([f"`{name}`", *(f"{count:,}" for count in size), *cells])
