"""`Gallery` and its thresholds: re-ranking, error rates, speed, memory and scaling.

Usage: python benchmarks/search.py {reranking,identify,error_rates} FEATURES.npz...
       python benchmarks/search.py false_rejects TABLE.csv...
       python benchmarks/search.py {speed,memory,index,scaling}

FEATURES hold features `X` and classes `y`, as feature_sets.py writes them. A head is fitted on half
of the classes, and everything is measured on the others. A TABLE has the column `label`.
"""

import io
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import faiss
import numpy as np
import pandas as pd
import torch
from memory import get_peak_megabytes
from sklearn.linear_model import LogisticRegression
from timing import measure_call, print_header, print_row
from torch.nn.functional import normalize

import torchml
from torchml import Gallery
from torchml.cli import main

GALLERY_SHAPES = (200_000, 128), (20_000, 768)
MAX_QUERY_COUNT = 1500
FITTED_HEAD = "100, fitted head"


def load_features(path):
    arrays = np.load(path)
    return torch.tensor(arrays["X"]).float(), np.unique(arrays["y"], return_inverse=True)[1]


def fit_and_embed(x, y, train_mask):
    return torchml.embed(torchml.fit_head(x[train_mask], y[train_mask]), x)[0]


def embed_unseen_classes(path):
    """Embed the odd-numbered classes, with a head fitted on the others and without a head."""
    x, y = load_features(path)
    is_odd = y % 2 == 1
    embeddings = {"head": fit_and_embed(x, y, ~is_odd)[is_odd], "cosine": normalize(x[is_odd])}
    return embeddings, y[is_odd] // 2


def sample_classes(y, mask, fraction, rng):
    classes = rng.permutation(np.unique(y[mask]))
    return np.isin(y, classes[: round(fraction * len(classes))])


def sample_gallery(y, class_size, rng):
    """Return a mask of `class_size` samples of each class, or of 70% if that is None."""
    mask = np.zeros(len(y), bool)
    for indices in (rng.permutation(np.flatnonzero(y == label)) for label in np.unique(y)):
        mask[indices[: class_size or int(0.7 * len(indices))]] = True
    return mask


def sample_queries(mask, rng):
    return rng.permutation(np.flatnonzero(mask))[:MAX_QUERY_COUNT]


def benchmark_reranking(*paths):
    class_sizes, names = (None, 5, 2, 1), ["map_at_r", "precision_at_1", "recall_at_5"]
    columns = [
        "70%",
        "5 samples",
        "2 samples",
        "1 sample",
        "worst precision at 1",
        "worst Recall@5",
    ]
    print_header("MAP@R and its gain, by gallery samples per class", ["features", "", *columns])
    for path in paths:
        embeddings, y = embed_unseen_classes(path)
        for method, z in embeddings.items():
            scores = np.zeros((len(class_sizes), 2, len(names)))
            for index, seed in np.ndindex(len(class_sizes), 5):
                in_gallery = sample_gallery(
                    y, class_sizes[index], rng := np.random.default_rng(seed)
                )
                queries = sample_queries(~in_gallery, rng)
                data = z[queries], y[queries], z[in_gallery], y[in_gallery]
                result = torchml.retrieval_scores(*data, scores=names, rerank=True)
                scores[index] += 100 * np.reshape(list(result.values()), (2, -1)) / 5
            gains = scores[:, 1] - scores[:, 0]
            cells = [f"{a:.1f} {b:+.1f}" for a, b in zip(scores[:, 0, 0], gains[:, 0], strict=True)]
            print_row([path.stem, method, *cells, *(f"{gain:+.1f}" for gain in gains.min(0)[1:])])


def benchmark_identify(*paths):
    columns = [
        "identify",
        "nearest neighbor",
        "accuracy",
        "logistic regression",
        "calibration error",
    ]
    print_header("Known-class queries, %", ["features", "gallery", *columns])
    for path in paths:
        embeddings, y = embed_unseen_classes(path)
        for class_size in (None, 5):
            generators = map(np.random.default_rng, range(5))
            runs = [score_identify(embeddings["head"], y, class_size, rng) for rng in generators]
            cells = (f"{100 * score:.1f}" for score in np.mean(runs, 0))
            print_row([path.stem, f"{class_size} samples" if class_size else "70%", *cells])


def score_identify(z, y, class_size, rng):
    in_gallery, is_known = sample_gallery(y, class_size, rng), sample_classes(y, y >= 0, 0.5, rng)
    known, unknown = sample_queries(is_known & ~in_gallery, rng), sample_queries(~is_known, rng)
    gallery = Gallery(z[in_gallery & is_known], y[in_gallery & is_known])
    result, false_accept = gallery.identify(z[known]), gallery.identify(z[unknown]).known.mean()
    is_correct, nearest = result.labels == y[known], gallery.search(z[known], 1)
    # The baseline's threshold is set on the test queries, to give the same false-accept rate.
    threshold = np.quantile(gallery.search(z[unknown], 1).distances, false_accept)
    baseline = (nearest.labels[:, 0] == y[known]) & (nearest.distances[:, 0] < threshold)
    # Logistic regression's C is chosen on the test queries.
    models = (LogisticRegression(C=c, max_iter=300) for c in (1, 10, 100))
    models = (model.fit(gallery.embeddings.numpy(), gallery.labels) for model in models)
    logistic_accuracy = max(model.score(z[known].numpy(), y[known]) for model in models)
    bin_errors = np.bincount((10 * result.confidence).astype(int), result.confidence - is_correct)
    scores = (is_correct & result.known).mean(), baseline.mean(), is_correct.mean()
    return *scores, logistic_accuracy, abs(bin_errors).sum() / len(known)


def benchmark_error_rates(*paths):
    columns = ["false match 1%", "0.1%", "false accept 5%", "1%"]
    columns += ["5%, training gallery", "the same, calibrated"]
    print_header("Measured over requested rate: mean (maximum)", ["features", *columns])
    for path in paths:
        x, y = load_features(path)
        seeds = range(10 if len(x) < 10_000 else 5)
        ratios = np.array(
            [measure_rate_ratios(x, y, np.random.default_rng(seed)) for seed in seeds]
        )
        print_row(
            [path.stem, *(f"{values.mean():.2f} ({values.max():.1f})" for values in ratios.T)]
        )


def measure_rate_ratios(x, y, rng):
    """As a run does, set thresholds on training classes that a second head leaves out."""
    train = sample_classes(y, y >= 0, 0.5, rng)
    inner = sample_classes(y, train, 2 / 3, rng)
    z, inner_z, holdout = fit_and_embed(x, y, train), fit_and_embed(x, y, inner), train & ~inner
    test = sample_queries(~train, rng)
    distances = torch.cdist(z[test], z[test]).numpy()[y[test, None] != y[test]]
    ratios = [
        (distances < torchml.match_threshold(inner_z[holdout], y[holdout], rate)).mean() / rate
        for rate in (0.01, 0.001)
    ]
    is_known = sample_classes(y, ~train, 0.5, rng)
    in_gallery = is_known & sample_gallery(y, None, rng)
    gallery, unknown = (
        Gallery(z[in_gallery], y[in_gallery]),
        sample_queries(~train & ~is_known, rng),
    )
    ratios += [gallery.identify(z[unknown], rate).known.mean() / rate for rate in (0.05, 0.01)]
    gallery = Gallery(z[train], y[train])
    ratios.append(gallery.identify(z[test], 0.05).known.mean() / 0.05)
    gallery.calibrate(inner_z[holdout], y[holdout], stand_in=Gallery(inner_z[inner], y[inner]))
    return *ratios, gallery.identify(z[test], 0.05).known.mean() / 0.05


def benchmark_false_rejects(*paths):
    columns = ["table", "held-out rows", "the same, shifted by 10 standard deviations"]
    print_header('Rows that `predict` calls "unknown", %: mean (maximum) of 3 splits', columns)
    for path in paths:
        rates = 100 * np.array([measure_unknown_rates(path, seed) for seed in range(3)])
        print_row([path.stem, *(f"{values.mean():.1f} ({values.max():.1f})" for values in rates.T)])


def measure_unknown_rates(path, seed):
    table = pd.read_csv(path)
    test = table.sample(frac=0.25, random_state=seed)
    features = test.drop(columns="label")
    with TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        table.drop(test.index).to_csv(f"{directory}/train.csv", index=False)
        queries = pd.concat([features, features + 10 * features.std()])
        queries.to_csv(f"{directory}/test.csv", index=False)
        main(["run", f"{directory}/train.csv", f"--out={directory}/run"])
        main(["predict", f"{directory}/run", f"{directory}/test.csv", f"--out={directory}/out.csv"])
        return 1 - pd.read_csv(f"{directory}/out.csv").known.to_numpy().reshape(2, -1).mean(1)


def make_embeddings(sample_count, dimension, class_size):
    """Draw Gaussian embeddings, in classes of about `class_size` if that exceeds 1."""
    generator = torch.Generator().manual_seed(0)
    embeddings = torch.randn(sample_count, dimension, generator=generator)
    if class_size > 1:
        centers = torch.randn(sample_count // class_size, dimension, generator=generator)
        for block in embeddings.split(4096):  # In place, to keep the peak memory low.
            block.mul_(0.5).add_(centers[torch.randint(len(centers), (len(block),))])
    return embeddings


def make_head_embeddings(sample_count, dimension):
    """Embed unseen classes of 100 samples with a head fitted on 200 others."""
    torch.manual_seed(0)
    labels = torch.randint(sample_count // 100, (sample_count,))
    # As in a backbone's features, the variance between classes decays across dimensions.
    scales = torch.arange(1, 2 * dimension + 1) ** -0.5
    centers = 4 * scales * torch.randn(sample_count // 100 + 200, 2 * dimension)
    train_labels = torch.arange(-200, 0).repeat(20)
    train = centers[train_labels] + torch.randn(len(train_labels), 2 * dimension) / 2
    head = torchml.fit_head(train, train_labels + 200, dimension)
    return torchml.embed(head, centers[labels] + torch.randn(sample_count, 2 * dimension) / 2)[0]


def benchmark_speed():
    columns = ["gallery", "class size", "queries", "faiss ms", "ours ms", "ratio", "same neighbors"]
    print_header("The 10 nearest neighbors", columns)
    cases = [(*shape, size) for shape in GALLERY_SHAPES for size in (1, 100, 5000)]
    for count, dimension, class_size in [*cases, (200_000, 128, FITTED_HEAD)]:
        if class_size == FITTED_HEAD:
            embeddings = make_head_embeddings(1000 + count, dimension)
        else:
            embeddings = make_embeddings(1000 + count, dimension, class_size)
        queries, embeddings = embeddings.split([1000, count])
        gallery, baseline = Gallery(embeddings), faiss.IndexFlatL2(dimension)
        baseline.add(embeddings.numpy())
        for batch in (queries.numpy(), queries[:1].numpy()):
            baseline_seconds, (_, expected_ids) = measure_call(baseline.search, batch, 10)
            seconds, neighbors = measure_call(gallery.search, batch, 10)
            agreement = np.mean(np.sort(neighbors.ids) == np.sort(expected_ids))
            cells = [f"{1e3 * baseline_seconds:.2f}", f"{1e3 * seconds:.2f}"]
            cells += [f"{baseline_seconds / seconds:.1f}x", f"{agreement:.2%}"]
            print_row([f"{count:,} × {dimension}", class_size, len(batch), *cells])


def measure_reranking_cost(dimension):
    embeddings = make_embeddings(100_000, dimension, 20)
    initial_megabytes, start = get_peak_megabytes(), perf_counter()
    Gallery(embeddings).search(embeddings[:1000], 10, rerank=True)
    return f"{perf_counter() - start:.0f}", f"{get_peak_megabytes() - initial_megabytes:.0f}"


def benchmark_memory():
    print_header("Re-ranking 100,000 samples", ["dimension", "seconds", "MB beyond the data"])
    # One process per measurement, since the peak never falls.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for dimension in (128, 768):
            print_row([dimension, *pool.submit(measure_reranking_cost, dimension).result()])


def benchmark_index():
    print_header("1,000 queries among 1,000,000 × 128", ["index", "build s", "ms", "recall"])
    queries, embeddings = make_embeddings(1_001_000, 128, 100).split([1000, 1_000_000])
    exact_ids = None
    for description in (None, "IVF1024,SQ8"):
        start = perf_counter()
        (gallery := Gallery(embeddings, index=description)).search(queries[0])
        build_seconds = perf_counter() - start
        seconds, neighbors = measure_call(gallery.search, queries)
        exact_ids = neighbors.ids if exact_ids is None else exact_ids
        recall = (neighbors.ids[:, :, None] == exact_ids[:, None]).any(2).mean()
        cells = f"{build_seconds:.1f}", f"{1e3 * seconds:.0f}", f"{recall:.1%}"
        print_row([description or "none", *cells])


def benchmark_scaling():
    """Time rounds of one `add` and one `identify`. A repeated `identify` times the search alone."""
    columns = ["rounds", "total", "searches", "beyond the searches"]
    print_header("Processor seconds, from a gallery of 1,000 × 64 in 100 classes", columns)
    torch.manual_seed(0)
    labels = np.arange(11_000) % 100
    embeddings, queries = torch.randn(100, 64)[labels] + 0.7 * torch.randn(2, 11_000, 64)
    gallery, seconds = Gallery(embeddings[:1000], labels[:1000]), np.zeros((10_000, 2))
    gallery.identify(queries[0])
    for index in range(1000, 11_000):
        start = process_time()
        gallery.add(embeddings[index], labels[index]).identify(queries[index])
        middle = process_time()
        gallery.identify(queries[index])
        seconds[index - 1000] = middle - start, process_time() - middle
    totals = [seconds[:round_count].sum(0) for round_count in (1000, 10_000)]
    small, large = (np.r_[total, total[0] - total[1]] for total in totals)
    for name, values in [("1,000", small), ("10,000", large), ("ratio", large / small)]:
        print_row([name, *(f"{value:.1f}" for value in values)])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".* queries cannot be scored")
    globals()[f"benchmark_{sys.argv[1]}"](*map(Path, sys.argv[2:]))
