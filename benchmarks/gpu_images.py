"""Images per second from JPEG files, in fine-tuning and extraction, against a plain timm loop.

Usage: python benchmarks/gpu_images.py [IMAGE_DIRECTORY] [--device cpu] [--stages 4] ...

Without a directory of class directories, it generates JPEG files with the count, resolution and
file size of CUB-200-2011. The weights are random, so nothing is downloaded. Every image is
extracted, and the first half of the classes is fine-tuned on.

The baseline is timm, a `DataLoader` with one worker per core and torchvision transforms, bfloat16
where the device supports it, channels-last, a `Linear`, `MultiSimilarityLoss` and fused AdamW.
Both sides have the same backbone parameters to train, frozen batch norms, batch size and image
size, and one untimed warm-up. Both times include starting workers and decoding. "Whole call" adds
what `fine_tune` does after the last epoch: it extracts features again and refits the head.
"""

import os
from argparse import ArgumentParser
from copy import deepcopy
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import timm
import torch
from accelerate import Accelerator
from PIL import Image
from pytorch_metric_learning.losses import MultiSimilarityLoss
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from torchml import fit_head
from torchml.datasets import ClassBalancedSampler, ImageFolder
from torchml.training import Backbone, ImageModel, extract_features, fine_tune
from torchml.training.images.extraction import should_use_bfloat16

N_CORES = len(os.sched_getaffinity(0))
IMAGES_PER_CLASS, EMBEDDING_DIM, N_WARMUP_IMAGES = 59, 512, 256


@cache
def create_texture():
    """Noise with the 1/f amplitude spectrum of a photograph, shape (1024, 1024, 3)."""
    rng, frequencies = np.random.default_rng(0), np.fft.fftfreq(1024)
    amplitudes = 1 / (np.hypot(*np.meshgrid(frequencies, frequencies)) + 1e-2)
    fields = np.fft.ifft2(amplitudes * np.exp(2j * np.pi * rng.random((4, 1024, 1024)))).real
    texture = (fields[0] + 0.3 * fields[1:]).transpose(1, 2, 0)
    return (100 + 25 * texture / texture.std()).clip(0, 200).astype(np.uint8)


def write_jpeg(root, index):
    label, rng = index // IMAGES_PER_CLASS, np.random.default_rng(index)
    height, width = [(375, 500), (333, 500), (400, 500), (500, 375)][index % 4]
    top, left = rng.integers(500, size=2)
    tint = np.random.default_rng(label).integers(55, size=3, dtype=np.uint8)
    (directory := root / f"{label:03}").mkdir(exist_ok=True)
    pixels = create_texture()[top : top + height, left : left + width] + tint
    Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=92)


def create_backbone(name, features, arguments):
    torch.manual_seed(0)
    backbone = Backbone(name, False, arguments.image_size, features)
    for parameter_name, parameter in backbone.named_parameters():
        if parameter_name.endswith(".gamma"):  # Layer scales start so small that no image matters.
            parameter.fill_(0.5)
    return backbone.to(arguments.device)


def create_baseline_loader(images, transform, arguments, **options):
    dataset = datasets.ImageFolder(images.root, transform)
    indices = {path: index for index, (path, _) in enumerate(dataset.samples)}
    subset = Subset(dataset, [indices[str(images.root / name)] for name in images.files])
    options |= {"num_workers": N_CORES, "multiprocessing_context": "fork"}
    return DataLoader(subset, pin_memory=arguments.device == "cuda", **options)


def run_baseline_network(network, inputs):
    weight = next(network.parameters())
    with torch.autocast(weight.device.type, torch.bfloat16, should_use_bfloat16(weight, 10**6)):
        inputs = inputs.to(weight.device, non_blocking=True)
        return network(inputs.contiguous(memory_format=torch.channels_last)).float()


@torch.inference_mode()
def extract_with_baseline(backbone, images, arguments):
    names = "input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode"
    transform = timm.data.create_transform(**{n: getattr(backbone.preprocess, n) for n in names})
    loader = create_baseline_loader(images, transform, arguments, batch_size=arguments.batch_size)
    return torch.cat([run_baseline_network(backbone.network, x) for x, _ in loader]).cpu()


def time_baseline_training(backbone, images, epochs, arguments):
    network = deepcopy(backbone).unfreeze(arguments.stages).network
    preprocessing, batch_size = backbone.preprocess, arguments.batch_size
    start = perf_counter()
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(preprocessing.input_size[1:], (0.5, 1)),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )
    # One pass holds every epoch, so the workers never stop prefetching.
    sampler = ClassBalancedSampler(images.labels, batch_size, seed=0)
    batches = [batch for _ in range(epochs) for batch in sampler]
    loader = create_baseline_loader(images, transform, arguments, batch_sampler=batches)
    head = nn.Linear(backbone.last_width, min(EMBEDDING_DIM, backbone.last_width))
    head, loss = head.to(arguments.device), MultiSimilarityLoss()
    parameters = [p for p in (*network.parameters(), *head.parameters()) if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    for inputs, labels in loader:
        optimizer.zero_grad()
        labels = labels.to(arguments.device, non_blocking=True)
        value = loss(head(run_baseline_network(network, inputs)), labels)
        value.backward()
        optimizer.step()
    value.item()
    return perf_counter() - start


def time_fine_tune(model, images, epochs, arguments):
    """Return the seconds from the call to the end of each epoch, and to its return."""
    model, epoch_ends = deepcopy(model), []
    options = {"batch_size": arguments.batch_size, "epochs": epochs, "progress": False}
    options["callbacks"] = [lambda *_: epoch_ends.append(perf_counter() - start)]
    options["accelerator"] = Accelerator(cpu=arguments.device == "cpu")
    start = perf_counter()
    fine_tune(model, images, arguments.stages, validation=np.zeros(len(images), bool), **options)
    return epoch_ends, perf_counter() - start


def time_extraction(extract, backbone, images, n_warmup_images):
    extract(backbone, images.subset(range(n_warmup_images)))
    start = perf_counter()
    features = extract(backbone, images)
    return features, perf_counter() - start


def print_result(work, n_images, seconds, baseline_seconds, note=""):
    rates = f"{n_images / baseline_seconds:,.1f} | {n_images / seconds:,.1f}"
    print(f"| {work} | {rates} | {baseline_seconds / seconds:.2f}x | {note} |", flush=True)


def benchmark_backbone(name, directory, arguments):
    backbones = {kind: create_backbone(name, kind, arguments) for kind in arguments.features}
    backbone = create_backbone(name, "last", arguments)
    images = ImageFolder.scan(directory, backbone.preprocess)
    images = images.subset(range(min(arguments.n_images, len(images))))
    is_train = images.labels <= images.labels.max() // 2
    train_images = images.subset(np.flatnonzero(is_train))
    n_warmup = min(N_WARMUP_IMAGES if arguments.device == "cuda" else 8, len(train_images))
    warmup_images = train_images.subset(range(n_warmup))
    epochs, batch_size = arguments.epochs, min(arguments.batch_size, len(train_images))
    n_samples = epochs * -(-len(train_images) // batch_size) * batch_size

    extract = partial(extract_with_baseline, arguments=arguments)
    expected, baseline_seconds = time_extraction(extract, backbone, images, n_warmup)
    models = {}
    for kind, backbone in backbones.items():
        features, seconds = time_extraction(extract_features, backbone, images, n_warmup)
        cosine = torch.cosine_similarity(features[:, -backbone.last_width :], expected).min()
        note = f"min cosine with the baseline's features {cosine:.5f}"
        print_result(f"extract {name}, {kind}", len(images), seconds, baseline_seconds, note)
        dimension = min(EMBEDDING_DIM, backbone.last_width)
        train_features, blocks = features[is_train].to(arguments.device), backbone.feature_blocks
        head = fit_head(train_features, train_images.labels, dimension, feature_blocks=blocks)
        models[kind] = ImageModel(backbone, head)

    if arguments.device == "cuda":
        time_baseline_training(backbone, warmup_images, 1, arguments)
    baseline_seconds = time_baseline_training(backbone, train_images, epochs, arguments)
    for kind, model in models.items():
        if arguments.device == "cuda":
            time_fine_tune(model, warmup_images, 1, arguments)
        epoch_ends, total = time_fine_tune(model, train_images, epochs, arguments)
        note = (
            f"first epoch {epoch_ends[0]:.2f} s, last {np.diff([0, *epoch_ends])[-1]:.2f} s; "
            f"whole call {baseline_seconds / total:.2f}x"
        )
        print_result(f"fine-tune {name}, {kind}", n_samples, epoch_ends[-1], baseline_seconds, note)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backbones", nargs="+", help="resnet50 dinov2, or resnet18 on a CPU")
    parser.add_argument("--features", nargs="+", default=["last", "all"])
    parser.add_argument("--n_images", type=int, default=11_788)
    parser.add_argument("--image_size", type=int, help="the backbone's own by default")
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--stages", type=int, default=1)
    arguments = parser.parse_args()
    is_cpu = arguments.device == "cpu"
    with TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        if not arguments.directory:
            create_texture()
            with get_context("fork").Pool(N_CORES) as pool:
                pool.map(partial(write_jpeg, directory), range(arguments.n_images))
        hardware = "CPU" if is_cpu else torch.cuda.get_device_name()
        print(f"Images per second (torch {torch.__version__}, {hardware}, {N_CORES} cores)\n")
        print("| work, features | baseline | torchml | ratio | note |\n" + "| --- " * 5 + "|")
        for name in arguments.backbones or (["resnet18"] if is_cpu else ["resnet50", "dinov2"]):
            benchmark_backbone(name, directory, arguments)


if __name__ == "__main__":
    main()
