"""`fit_head` from matching pairs alone.

Usage: python benchmarks/pair_heads.py DATA FEATURES

DATA has scifact.npz and grocery/, and FEATURES is the output directory of feature_sets.py.
"""

import sys
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import torch
from accuracy import create_optimizer
from heads import (
    INITIALIZATIONS,
    LEARNING_RATES,
    SEEDS,
    STEP_COUNTS,
    compute_map_at_r,
    create_baseline_head,
    load_class_split,
)
from pytorch_metric_learning.losses import MultiSimilarityLoss, SupConLoss
from timing import print_header, print_row
from torch.nn.functional import normalize

from torchml import fit_head
from torchml.datasets import ImageFolder
from torchml.evaluation import pair_scores
from torchml.training import Backbone, extract_features


def print_scores(name, score_model, heads, baseline=""):
    print_row(
        [name, f"{score_model(normalize):.1f}", baseline, f"{mean(map(score_model, heads)):.1f}"]
    )


def run_caltech(path):
    x, y, queries, labels = load_class_split(path)

    def fit_on_random_pairs(seed):
        generator = np.random.default_rng(seed)
        classes = generator.choice(y.numpy(), 1000)
        pairs = [
            generator.choice(np.flatnonzero(y == label), 2, replace=False) for label in classes
        ]
        return fit_head(x, pairs=np.array(pairs))

    print_scores(
        "Caltech, 1,000 pairs, MAP@R",
        lambda model: compute_map_at_r(model(queries), labels),
        map(fit_on_random_pairs, SEEDS),
    )


def run_scifact(path):
    data = np.load(path)
    embeddings = torch.tensor(np.vstack([data["documents"], data["queries"]])).float()
    n_documents = len(data["documents"])
    train, test = (data[f"{name}_pairs"] + [n_documents, 0] for name in ("train", "test"))
    indices = np.union1d(np.arange(n_documents), train)
    head = fit_head(embeddings[indices], pairs=np.searchsorted(indices, train))
    unseen = test[~np.isin(test[:, 1], train[:, 1])]
    for name, pairs in ("SciFact, nDCG@10", test), ("its documents in no training pair", unseen):

        def score_model(model, pairs=pairs):
            return 100 * pair_scores(model(embeddings), pairs, range(n_documents))["ndcg_at_10"]

        print_scores(name, score_model, [head])


def run_grocery(root):
    backbone = Backbone(image_size=128)

    def extract_files(files):
        images = ImageFolder.from_files(
            root, list(files), [""] * len(files), [], backbone.preprocess
        )
        return extract_features(backbone, images)

    train, test = (pd.read_csv(root / f"{name}.txt", header=None) for name in ("train", "test"))
    catalog = extract_files(pd.read_csv(root / "classes.csv").iloc[:, 4].str.lstrip("/"))
    photos, queries, targets = (
        extract_files(train[0]),
        extract_files(test[0]),
        torch.tensor(train[1]),
    )

    def score_model(model):
        predictions = (normalize(model(queries)) @ normalize(model(catalog)).T).argmax(1)
        return 100 * (predictions.numpy() == test[1]).mean()

    def train_baseline(initialization, loss, lr):
        head = create_baseline_head(512, initialization)
        optimizer, products = create_optimizer(head, loss, lr), torch.arange(len(catalog))
        for step in range(1, STEP_COUNTS[-1] + 1):
            batch = torch.randperm(len(photos))[:128]
            optimizer.zero_grad()
            loss(
                head(photos[batch]), targets[batch], ref_emb=head(catalog), ref_labels=products
            ).backward()
            optimizer.step()
            if step in STEP_COUNTS:
                yield score_model(head)

    configs = product(INITIALIZATIONS, (SupConLoss(), MultiSimilarityLoss()), LEARNING_RATES)
    best = max(max(train_baseline(*config)) for config in configs)
    pairs = torch.stack([torch.arange(len(photos)), len(photos) + targets], 1)
    head = fit_head(torch.cat([photos, catalog]), pairs=pairs)
    print_scores("Grocery photos against the catalog, Recall@1", score_model, [head], f"{best:.1f}")


if __name__ == "__main__":
    data, features = map(Path, sys.argv[1:])
    print_header("From pairs", ["task", "cosine", "best baseline", "`fit_head`"])
    run_caltech(features / "caltech_resnet18.npz")
    run_scifact(data / "scifact.npz")
    run_grocery(data / "grocery")
