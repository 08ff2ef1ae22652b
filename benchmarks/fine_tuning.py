"""Fine-tune ResNet-18's last stage as `torchml run` does, and with pytorch-metric-learning.

Usage: python benchmarks/fine_tuning.py IMAGE_DIRECTORY

Even-numbered classes train, and the others are scored. The network trains in bfloat16. For the
baselines, its frozen stages run once for each seed's augmented batches, which they all share.
"""

import sys
from copy import deepcopy
from dataclasses import replace
from itertools import product
from statistics import mean

import numpy as np
import torch
from accuracy import BASELINES, create_optimizer
from heads import compute_map_at_r
from timing import DEVICE, print_header, print_row
from torch import nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from torchml import embed, fit_head
from torchml.datasets import ClassBalancedSampler, ImageFolder, validation_rows
from torchml.training import Backbone, ImageModel, extract_features, fine_tune
from torchml.training.accelerators import create_accelerator

EPOCHS, BASELINE_LEARNING_RATES = 5, (1e-4, 3e-4, 1e-3)


def run_in_bfloat16(network, inputs):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return network(inputs.to(DEVICE, memory_format=torch.channels_last))


def score_fine_tune(backbone, train_images, test_images):
    """Return MAP@R on the test images before and after fine-tuning."""
    features = extract_features(backbone, train_images)
    labels, blocks = train_images.labels, backbone.feature_blocks
    head = fit_head(features.to(DEVICE), labels, backbone.last_width, feature_blocks=blocks)
    model = ImageModel(backbone, head)

    def score_model():
        return compute_map_at_r(
            embed(model.head, extract_features(backbone, test_images))[0], test_images.labels
        )

    before, is_validation = score_model(), validation_rows(train_images.names, whole_classes=True)
    torch.manual_seed(0)
    accelerator = create_accelerator("bf16")
    fine_tune(
        model, train_images, validation=is_validation, features=features, accelerator=accelerator
    )
    return before, score_model()


def score_baselines(network, train_images, test_images):
    """Return the scores of each (loss, learning rate). The best gets two more seeds."""
    frozen_stages = nn.Sequential(*list(network.children())[:7])
    last_stage = nn.Sequential(network.layer4, network.global_pool)
    test_activations = [run_in_bfloat16(frozen_stages, x) for x, _ in DataLoader(test_images, 64)]

    def train_and_score(name, lr, batches):
        stage, head = deepcopy(last_stage).requires_grad_(), nn.Linear(512, 512)
        loss = BASELINES[name](len(train_images.classes), 512)
        optimizer = create_optimizer(nn.Sequential(stage, head).to(DEVICE), loss.to(DEVICE), lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        for x, y in batches:
            optimizer.zero_grad()
            loss(head(run_in_bfloat16(stage, x).float()), y.to(DEVICE)).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            features = torch.cat([run_in_bfloat16(stage, x) for x in test_activations]).float()
            return compute_map_at_r(normalize(head(features)), test_images.labels)

    settings = list(product(BASELINES, BASELINE_LEARNING_RATES))
    scores = {setting: [] for setting in settings}
    for seed in range(3):
        torch.manual_seed(seed)
        sampler = ClassBalancedSampler(train_images.labels)
        loader = DataLoader(replace(train_images, augment=True), batch_sampler=sampler)
        batches = [(run_in_bfloat16(frozen_stages, x), y) for _ in range(EPOCHS) for x, y in loader]
        for setting in settings:
            scores[setting].append(train_and_score(*setting, batches))
        settings = [max(settings, key=scores.get)]
    return scores


def main(directory):
    backbone = Backbone("resnet18.a1_in1k", image_size=128, features="all").to(DEVICE)
    images = ImageFolder.scan(directory, backbone.preprocess)
    splits = [images.subset(np.flatnonzero(images.labels % 2 == parity)) for parity in (0, 1)]
    before, after = score_fine_tune(deepcopy(backbone), *splits)
    print_header("MAP@R on unseen classes", ["recipe", "learning rate", "seeds", "MAP@R"])
    print_row(["`fit_head` on the frozen backbone", "", "", f"{before:.1f}"])
    print_row(["`fine_tune`", "0.0001", 1, f"{after:.1f}"])
    for (name, lr), values in score_baselines(backbone.network, *splits).items():
        print_row([name, f"{lr:g}", len(values), f"{mean(values):.1f}"])


if __name__ == "__main__":
    main(sys.argv[1])
