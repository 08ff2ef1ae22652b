"""`retrieval_scores` against pytorch-metric-learning's evaluator with faiss.

Usage: python benchmarks/retrieval.py [SAMPLE_COUNT]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import torch
from memory import get_peak_megabytes
from pytorch_metric_learning.evaluation import AccuracyCalculator, FaissKNN
from timing import print_header, print_row

from torchml import retrieval_scores

EMBEDDING_DIM = 128


def score_with_torchml(embeddings, labels):
    return retrieval_scores(embeddings, labels)["map_at_r"]


def score_with_baseline(embeddings, labels):
    names = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    calculator = AccuracyCalculator(names, k="max_bin_count", knn_func=FaissKNN())
    return calculator.get_accuracy(embeddings, labels)[names[-1]]


def measure_evaluator(evaluate, sample_count, class_size):
    torch.manual_seed(0)
    labels = torch.arange(sample_count) // class_size
    noise = torch.randn(sample_count, EMBEDDING_DIM).mul_(1.5)
    embeddings = noise.add_(torch.randn(int(labels[-1]) + 1, EMBEDDING_DIM)[labels])
    start, score = perf_counter(), evaluate(embeddings, labels)
    return f"{score:.4f}", f"{perf_counter() - start:.1f}", f"{get_peak_megabytes():.0f}"


if __name__ == "__main__":
    sample_count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    columns = ["class size", "evaluator", "MAP@R", "seconds", "peak MB"]
    print_header(f"Retrieval scores of {sample_count:,} × {EMBEDDING_DIM}", columns)
    # One process per measurement, since the peak never falls.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for class_size in (10, 100):
            for name, evaluate in [("ours", score_with_torchml), ("baseline", score_with_baseline)]:
                future = pool.submit(measure_evaluator, evaluate, sample_count, class_size)
                print_row([class_size, name, *future.result()])
