"""Frozen features of images and of sentences, for the head benchmarks.

Usage: python benchmarks/feature_sets.py DATA FASHION_ROOT WORDNET OUT

DATA has caltech101/, grocery/, banking77.npz, omniglot.npz and orl.npz.
WORDNET is WordNet 3.0's data.noun (Princeton University). OUT gets an .npz of features `X` and
labels `y` for each dataset and network.
"""

import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from image_heads import load_grocery
from torch.nn.functional import interpolate, normalize
from torchvision import transforms
from torchvision.datasets import FashionMNIST, ImageFolder
from transformers import AutoModel, AutoTokenizer

from torchml import datasets
from torchml.training import Backbone, extract_features

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def load_image_datasets(data, fashion_root):
    """Yield each dataset's name, uint8 images, labels and input size."""
    transform = transforms.Compose([transforms.Resize((128, 128)), transforms.PILToTensor()])
    caltech = ImageFolder(data / "caltech101", transform)
    yield "caltech", torch.stack([image for image, _ in caltech]), np.array(caltech.targets), 128
    omniglot = np.load(data / "omniglot.npz")
    mask = omniglot["y"] < 700
    yield "omniglot", torch.tensor(omniglot["X"][mask])[:, None], omniglot["y"][mask], 64
    faces = np.load(data / "orl.npz")
    yield "orl", torch.tensor(faces["X"]).view(-1, 1, 32, 32).mT, faces["y"], 128
    fashion = FashionMNIST(fashion_root, train=False, download=True)
    yield "fashion", fashion.data[:2000, None], fashion.targets[:2000].numpy(), 64


def compute_image_features(network, images, image_size):
    if network == "dinov2":
        model = AutoModel.from_pretrained("facebook/dinov2-small")
        image_size -= image_size % 14
    else:
        model = timm.create_model(f"{network}.a1_in1k", pretrained=True, num_classes=0)
    model.eval().to(memory_format=torch.channels_last)
    features = []
    for batch in images.split(32):
        batch = (interpolate(batch / 255, image_size, mode="bilinear") - MEAN) / STD
        output = model(batch.contiguous(memory_format=torch.channels_last))
        features.append(output.pooler_output if network == "dinov2" else output)
    return torch.cat(features)


def embed_definitions(path):
    """Embed up to 20 noun definitions for each of 800 hypernyms, with MiniLM."""
    groups = defaultdict(list)
    for line in path.read_text().splitlines():
        if match := re.search(r" @ (\d+) n.*\| ([^;]*)", line):
            groups[match[1]].append(match[2])
    selected = [texts[:20] for texts in groups.values() if len(texts) >= 12][:800]
    texts, name = [text for group in selected for text in group], "all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(f"sentence-transformers/{name}")
    model, features = AutoModel.from_pretrained(f"sentence-transformers/{name}").eval(), []
    for start in range(0, len(texts), 32):
        tokens = tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        features.append((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(features), np.repeat(range(len(selected)), [len(group) for group in selected])


def compute_stage_means(images):
    """Return ResNet-18's last stage, and all four, each normalized, centered and of variance 1."""
    backbone = Backbone(image_size=128, features="all")
    features = extract_features(backbone, replace(images, preprocessing=backbone.preprocess))
    blocks = features.split(backbone.feature_blocks, 1)
    means = [blocks[index] for index in (0, 4, 8, -1)]
    centered = [block - block.mean(0) for block in map(normalize, means)]
    return means[-1], torch.cat(
        [block / block.square().sum(1).mean().sqrt() for block in centered], 1
    )


@torch.inference_mode()
def main(data, fashion_root, wordnet, output_directory):
    def save(name, features, labels):
        np.savez(output_directory / name, X=features, y=labels)

    output_directory.mkdir(exist_ok=True)
    questions, products = np.load(data / "banking77.npz"), load_grocery(data / "grocery")
    save("banking77_minilm", questions["X"].astype("float32"), questions["y"])
    save("wordnet_minilm", *embed_definitions(wordnet))
    for name, features in zip(("resnet18", "stages"), compute_stage_means(products), strict=True):
        save(f"grocery_{name}", features, products.labels)
    objects = datasets.ImageFolder.scan(data / "caltech101", products.preprocessing)
    save("caltech_stages", compute_stage_means(objects)[1], objects.labels)
    for name, images, labels, size in load_image_datasets(data, fashion_root):
        for network in ["resnet18"] if name == "omniglot" else ["resnet18", "dinov2", "resnet50"]:
            save(f"{name}_{network}", compute_image_features(network, images, size), labels)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
