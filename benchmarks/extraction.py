"""Images per second from files to ResNet-18's features, against a single-process timm loop.

Usage: python benchmarks/extraction.py IMAGE_DIRECTORY [IMAGE_SIZE]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import timm
import torch
from timing import DEVICE, print_header, print_row
from torch.utils.data import DataLoader, Subset
from torchvision import datasets

from torchml.datasets import ImageFolder
from torchml.training import Backbone, extract_features

MODEL_NAME, N_IMAGES, N_WARMUP_IMAGES = "resnet18.a1_in1k", 1000, 256


def create_baseline_extractor(directory, image_size):
    model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0).eval().to(DEVICE)
    transform = timm.data.create_transform(
        image_size, interpolation="bicubic", crop_pct=1, crop_mode="squash"
    )
    images = datasets.ImageFolder(directory, transform)

    @torch.inference_mode()
    def extract_first_images(n_images):
        loader = DataLoader(Subset(images, range(n_images)), 64)
        return torch.cat([model(batch.to(DEVICE)).cpu() for batch, _ in loader])

    return extract_first_images


def create_torchml_extractor(directory, image_size, features, exact):
    backbone = Backbone(MODEL_NAME, image_size=image_size, features=features).to(DEVICE)
    images = ImageFolder.scan(directory, backbone.preprocess)

    def extract_first_images(n_images):
        return extract_features(backbone, images.subset(range(n_images)), exact=exact)

    return extract_first_images


def measure_throughput(create_extractor, *arguments):
    extract_first_images = create_extractor(*arguments)
    extract_first_images(N_WARMUP_IMAGES)
    start = perf_counter()
    extract_first_images(N_IMAGES)
    return N_IMAGES / (perf_counter() - start)


def main(directory, image_size="128"):
    print_header(f"Images per second at {image_size} pixels", ["loop", "images/s", "ratio"])
    # Each loop gets a new process, since the allocator's state affects the times.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:

        def measure_in_subprocess(create_extractor, *options):
            arguments = create_extractor, directory, int(image_size), *options
            return pool.submit(measure_throughput, *arguments).result()

        baseline = measure_in_subprocess(create_baseline_extractor)
        print_row(["plain timm", f"{baseline:.0f}", ""])
        for features, exact in ("last", False), ("all", False), ("all", True):
            throughput = measure_in_subprocess(create_torchml_extractor, features, exact)
            name = f'`features="{features}"`' + ", `exact=True`" * exact
            print_row([name, f"{throughput:.0f}", f"{throughput / baseline:.1f}x"])


if __name__ == "__main__":
    main(*sys.argv[1:])
