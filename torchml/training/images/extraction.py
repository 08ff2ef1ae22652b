"""Extract a backbone's features from image files, with an optional on-disk cache.

A cache directory holds append-only shards. Each writer creates its own, so no lock is needed. A
record is the image's SHA-256 digest, its float32 features, and a CRC-32 of both and of the
directory's name.
"""

from collections.abc import Container, Iterator
from contextlib import nullcontext, suppress
from hashlib import file_digest, sha256
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, distributed
from tqdm.auto import tqdm

from torchml.datasets import ImageFolder
from torchml.evaluation import embed
from torchml.evaluation.batches import move_tensors
from torchml.linalg.precision import is_autocasting
from torchml.nn.distributed import all_gather_samples, is_distributed
from torchml.private_api.torch_internals import has_cpu_bfloat16
from torchml.training.backbone import Backbone
from torchml.training.images.decoding import ImageDecoder, normalize_pixels
from torchml.training.images.folding import fold_batch_norms

# Increment this whenever decoding or preprocessing changes the pixels, to invalidate the caches.
_DECODER_VERSION = 3
# With fewer images, batch norm folding and bfloat16 save too little time.
_MIN_IMAGES_TO_OPTIMIZE = 256
# The sizes in bytes of a SHA-256 digest and of a CRC-32.
_DIGEST_SIZE, _CHECKSUM_SIZE = 32, 4

StrPath = str | PathLike[str]


def extract_features(
    backbone: Backbone, images: ImageFolder, cache: StrPath | None = None, *, exact: bool = False
) -> Tensor:
    """Compute the features of every image, on the backbone's device.

    Under `torch.distributed`, each process computes one shard and all get the whole result.

    Args:
        backbone: The feature extractor.
        images: The image files and their preprocessing, without augmentation.
        cache: A directory that stores each feature vector under a hash of the image's bytes, the
            preprocessing, the backbone's weights and the precision. Features are recomputed if
            any of those changes, or if their record is corrupt.
        exact: Compute in the backbone's dtype. Otherwise 256 images or more are computed in
            bfloat16 if the device supports it natively, which changes features by about 1%.

    Returns:
        A float32 tensor on the CPU, of shape (len(images), backbone.width).
    """
    if images.augment:
        raise ValueError("features of random crops cannot be reused, so pass augment=False")
    weight, rank, world_size = next(backbone.parameters()), 0, 1
    if is_distributed():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    subset = images.subset(np.array_split(np.arange(len(images)), world_size)[rank])
    use_bfloat16 = not exact and should_use_bfloat16(weight, len(images))
    with torch.autocast(weight.device.type, torch.bfloat16) if use_bfloat16 else nullcontext():
        directory = Path(cache).expanduser() / _get_cache_key(backbone, images) if cache else None
        features = _compute_features(backbone, subset, directory, progress=rank == 0)
    return all_gather_samples(features.to(weight.device)).cpu() if world_size > 1 else features


def should_use_bfloat16(weight: Tensor, n_images: int) -> bool:
    """Whether bfloat16 autocast speeds up a network with this `weight`, and autocast is off."""
    has_few_images = n_images < _MIN_IMAGES_TO_OPTIMIZE
    if has_few_images or weight.dtype != torch.float32 or is_autocasting(weight):
        return False
    if weight.is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return weight.is_cpu and has_cpu_bfloat16()


def compute_backbone_fingerprint(backbone: Backbone, images: ImageFolder) -> str:
    """Hash the network, its weights and the preprocessing of `images`."""
    # Stopped runs store this hash, so its input must not change, the 1 included.
    settings = 1, backbone.name, images.preprocessing, backbone.network
    digest = sha256(repr(settings).encode())
    if backbone.features != "last":
        digest.update(backbone.features.encode())
    for value in backbone.state_dict().values():
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").digest()


def _get_cache_key(backbone: Backbone, images: ImageFolder) -> str:
    """Hash everything that determines an image's features, except the image."""
    weight = next(backbone.parameters())
    device_type = weight.device.type
    autocast_dtype = is_autocasting(weight) and torch.get_autocast_dtype(device_type)
    # torch can be set to compute float32 products and convolutions in TF32 or bfloat16.
    backends: Any = torch.backends
    matmul, conv = (backends.cuda, backends.cudnn) if weight.is_cuda else (backends.mkldnn,) * 2
    precision = weight.dtype, autocast_dtype, matmul.matmul.fp32_precision, conv.conv.fp32_precision
    decoding = _DECODER_VERSION, images.preprocessing.white, images.preprocessing.apply_icc
    fingerprint = compute_backbone_fingerprint(backbone, images)
    code = type(backbone), type(images), backbone.legacy_stages
    settings = fingerprint, code, decoding, device_type, precision
    return sha256(repr(settings).encode()).hexdigest()[:32]


def _compute_features(
    backbone: Backbone, images: ImageFolder, cache: Path | None, progress: bool
) -> Tensor:
    features = np.empty((len(images), backbone.width), np.float32)
    # With a cache, identical files share a key and are computed once.
    keys: list[Any] = [compute_file_digest(images.root / f) if cache else f for f in images.files]
    key_to_index = {key: index for index, key in enumerate(keys)}
    uncached, weight = key_to_index.copy(), next(backbone.parameters())
    for key, record in _read_records(cache, uncached, 4 * backbone.width) if cache else ():
        features[uncached.pop(key)] = np.frombuffer(record, np.float32)
    if len(uncached) >= _MIN_IMAGES_TO_OPTIMIZE:
        backbone = fold_batch_norms(backbone)
    # Half precision already moves the features far more than the faster resize does.
    decoder = ImageDecoder(images.subset(list(uncached.values())), not is_autocasting(weight))
    pending, shard_name = iter(uncached.values()), f"{uuid4().hex}.shard"
    is_hidden = not (progress and uncached)
    with tqdm(desc="Features", total=len(uncached), unit="image", disable=is_hidden) as pbar:
        for pixels, _ in decoder.iterate_batches(weight.device):
            indices = list(islice(pending, len(pixels)))
            inputs = normalize_pixels(move_tensors(pixels, weight.device), images.preprocessing)
            features[indices] = embed(backbone, inputs)[0].numpy()
            if cache:
                cache.mkdir(parents=True, exist_ok=True)  # The user may delete it at any time.
                records = (_add_checksum(cache, keys[i] + features[i].tobytes()) for i in indices)
                with (cache / shard_name).open("ab") as file:
                    file.writelines(records)
            pbar.update(len(pixels))
    for index, key in enumerate(keys):
        features[index] = features[key_to_index[key]]
    return torch.from_numpy(features)


def _read_records(cache: Path, keys: Container[bytes], size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield each digest in `keys` that has an intact record, with its `size` bytes of features."""
    for shard in sorted(cache.glob("*.shard")):
        with suppress(FileNotFoundError), shard.open("rb") as file:
            for offset in range(0, shard.stat().st_size, _DIGEST_SIZE + size + _CHECKSUM_SIZE):
                file.seek(offset)
                if (digest := file.read(_DIGEST_SIZE)) in keys:
                    record = digest + file.read(size + _CHECKSUM_SIZE)
                    if record == _add_checksum(cache, record[:-_CHECKSUM_SIZE]):
                        yield digest, record[_DIGEST_SIZE:-_CHECKSUM_SIZE]


def _add_checksum(cache: Path, payload: bytes) -> bytes:
    return payload + crc32(payload, crc32(cache.name.encode())).to_bytes(_CHECKSUM_SIZE)
