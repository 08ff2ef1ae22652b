"""From image files to MAP@R on unseen classes, by the steps that `torchml run` takes.

Usage: python benchmarks/image_heads.py DATA FASHION_ROOT [BACKBONE [SET ...]]

DATA is as for feature_sets.py. Even-numbered classes train, and the others are scored.
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from heads import compute_map_at_r
from PIL import Image
from timing import DEVICE, print_header, print_row
from torch.nn.functional import normalize
from torchvision.datasets import FashionMNIST

from torchml import embed, fit_head
from torchml.datasets import ImageFolder, Preprocessing
from torchml.training import Backbone, extract_features

IMAGE_SIZES = {"caltech": 128, "grocery": 128, "orl": 128, "omniglot": 64, "fashion": 64}
PLACEHOLDER = Preprocessing((3, 1, 1))  # Replaced by the backbone's preprocessing.


def load_grocery(root):
    """Load the first 50 photos of each product, from the training and test sets together."""
    files = pd.concat(
        pd.read_csv(root / f"{name}.txt", header=None)[0] for name in ("train", "test")
    )
    files = files.groupby(files.str.split("/").str[-2].to_numpy()).head(50)
    return ImageFolder.from_files(
        root, files.tolist(), files.str.split("/").str[-2].tolist(), [], PLACEHOLDER
    )


def load_images(name, data, fashion_root, temporary_directory):
    if name == "caltech":
        return ImageFolder.scan(data / "caltech101", PLACEHOLDER)
    if name == "grocery":
        return load_grocery(data / "grocery")
    if name == "fashion":
        dataset = FashionMNIST(fashion_root, train=False, download=True)
        x, y = dataset.data[:2000].numpy(), dataset.targets[:2000].numpy()
    else:
        x, y = map(np.load(data / f"{name}.npz").get, "Xy")
        x, y = (
            (x.reshape(-1, 32, 32).swapaxes(1, 2), y) if name == "orl" else (x[y < 700], y[y < 700])
        )
    files = [f"{index}.png" for index in range(len(x))]
    for file, pixels in zip(files, x, strict=True):
        Image.fromarray(pixels).save(temporary_directory / file)
    return ImageFolder.from_files(
        temporary_directory, files, [f"{label:04}" for label in y], [], PLACEHOLDER
    )


def score_heads(backbone, images):
    features = extract_features(backbone, replace(images, preprocessing=backbone.preprocess))
    labels, train_mask, last_dim = images.labels, images.labels % 2 == 0, backbone.last_width
    embeddings = [features[~train_mask, -last_dim:]]
    for blocks in ([last_dim], backbone.feature_blocks):
        inputs = features[:, -sum(blocks) :]
        head = fit_head(inputs[train_mask], labels[train_mask], last_dim, feature_blocks=blocks)
        embeddings.append(embed(head, inputs[~train_mask])[0])
    embeddings.append(embeddings[-1][:, :64])
    return [compute_map_at_r(normalize(x), labels[~train_mask]) for x in embeddings]


def main(data, fashion_root, network="resnet18.a1_in1k", *names):
    print_header(network, ["images", "cosine", "last stage", "all stages", "first 64 outputs"])
    for name in names or IMAGE_SIZES:
        backbone = Backbone(network, image_size=IMAGE_SIZES[name], features="all").to(DEVICE)
        with TemporaryDirectory() as temporary_directory:
            scores = score_heads(
                backbone, load_images(name, Path(data), fashion_root, Path(temporary_directory))
            )
        print_row([name, *(f"{value:.1f}" for value in scores)])


if __name__ == "__main__":
    main(*sys.argv[1:])
