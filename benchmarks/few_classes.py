"""The default head against the head on the last stage, on random draws of a few training classes.

Usage: python benchmarks/few_classes.py [--draws N] PATH [PATH ...]

A PATH is a directory with a subdirectory of images for each class, or an .npz with labels `y` and
the features `X` of `Backbone(features="all")`. Up to 25 classes outside each draw are scored.
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
from timing import print_header, print_row
from torch.nn.functional import normalize

from torchml import embed, fit_head, retrieval_scores
from torchml.datasets import ImageFolder
from torchml.training import Backbone, extract_features

CLASS_COUNTS, TEST_CLASS_COUNT = (5, 10, 20), 25


def load_features(path):
    if not path.is_dir():
        return tuple(torch.from_numpy(np.load(path)[key]) for key in "Xy")
    backbone = Backbone(features="all")
    images = ImageFolder.scan(path, backbone.preprocess)
    return extract_features(backbone, images), torch.from_numpy(images.labels)


def score_draw(features, labels, feature_blocks, n_classes, seed):
    """Return the MAP@R of cosine similarity, of the last-stage head and of the default head."""
    classes = torch.from_numpy(
        np.random.default_rng([seed, n_classes]).permutation(labels.unique())
    )
    train_mask = torch.isin(labels, classes[:n_classes])
    test_mask = torch.isin(labels, classes[n_classes : n_classes + TEST_CLASS_COUNT])
    last_dim = feature_blocks[-1]
    embeddings = [normalize(features[test_mask, -last_dim:])]
    for blocks in ([last_dim], feature_blocks):
        inputs = features[:, -sum(blocks) :]
        head = fit_head(inputs[train_mask], labels[train_mask], last_dim, feature_blocks=blocks)
        embeddings.append(embed(head, inputs[test_mask])[0])
    return [100 * retrieval_scores(x, labels[test_mask])["map_at_r"] for x in embeddings]


def main(paths, draws):
    blocks = Backbone(weights=False, image_size=64, features="all").feature_blocks
    columns = [
        "features",
        "classes",
        "cosine",
        "last stage",
        "default",
        "worst gain",
        "worst over cosine",
    ]
    print_header(f"MAP@R on unseen classes, mean of {draws} draws", columns)
    for path in paths:
        features, labels = load_features(path)
        for n_classes in CLASS_COUNTS:
            scores = [score_draw(features, labels, blocks, n_classes, s) for s in range(draws)]
            cosine, last, default = np.transpose(scores)
            means = (f"{values.mean():.1f}" for values in (cosine, last, default))
            worst_gains = (f"{(default - baseline).min():+.1f}" for baseline in (last, cosine))
            print_row([path.stem, str(n_classes), *means, *worst_gains])


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=5)
    main(**vars(parser.parse_args()))
