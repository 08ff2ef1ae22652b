"""Summaries of a run's data, model and loss, by which a checkpoint detects a different run.

Arrays are projected to a few numbers instead of hashed, so that another machine's rounding errors
do not count as a difference. Checkpoints store these values, so changing one needs a migration.
"""

import inspect
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from torchml.datasets import ClassBalancedSampler
from torchml.evaluation.batches import split_batch

Fingerprint = dict[str, Any]

_SAMPLE_FIELDS = "inputs", "labels", "pairing of inputs and labels"
# The number of samples whose inputs are fingerprinted in a lazily loaded dataset. A higher count
# detects smaller changes, but each sample is loaded three times.
_INPUT_SAMPLE_COUNT = 32
# Samples per read of an in-memory dataset, and the batch size assumed if a loader has none.
_CHUNK_SIZE = 256
# Past this many samples, labels are loaded for at most an epoch, since some datasets are endless.
_MIN_LABEL_COUNT = 10_000


def find_difference(saved: Fingerprint, current: Fingerprint) -> str | None:
    """Describe the first field of `saved` that `current` lacks or contradicts. None matches all."""
    for name, value in saved.items():
        if name not in current:
            return f"it had the unknown key {name!r}"
        if value is not None and current[name] is not None and not _is_close(value, current[name]):
            values = f" ({value}, not {current[name]})" if isinstance(value, str | int) else ""
            return f"the difference is in its {name}{values}"
    return None


def compute_module_fingerprint(module: Any) -> Fingerprint:
    """Return the classes of the submodules, their constructor arguments, and the frozen weights."""
    fields: Fingerprint = {"class": getattr(module, "__name__", type(module).__name__)}
    if not isinstance(module, nn.Module):
        return fields
    fields["submodules"] = [type(submodule).__name__ for submodule in module.modules()]
    for path, submodule in module.named_modules():
        constructors = (base.__init__ for base in type(submodule).__mro__)  # type: ignore[misc]
        arguments = {name for init in constructors for name in inspect.signature(init).parameters}
        for name, value in vars(submodule).items():
            values = value if isinstance(value, tuple | list) else [value]
            if name in arguments and all(isinstance(x, int | float | str) for x in values):
                fields[f"{path}.{name}".lstrip(".")] = repr(value)
            elif isinstance(value, tuple) and value and isinstance(value[0], nn.Module):
                # `MultiTaskLoss` stores its wrapped loss in a tuple, which `named_modules` skips.
                inner = compute_module_fingerprint(value[0])
                fields |= {f"{path} inner {key}".strip(): x for key, x in inner.items()}
    frozen = [_project_value(p) for p in module.parameters() if not p.requires_grad]
    return fields | {"frozen weights": np.array(frozen)}


def compute_data_fingerprint(data: Any) -> Fingerprint:
    """Summarize a dataset or loader. A field is None if it is undefined or not reproducible."""
    loader = data if isinstance(data, DataLoader) else DataLoader(data)
    dataset: Any = loader.dataset
    fields = dict.fromkeys(["length", "sampler indices", "class sizes", *_SAMPLE_FIELDS])
    with suppress(TypeError, LookupError):  # A dataset need not have a length or integer indices.
        length = fields["length"] = len(dataset)
        if isinstance(dataset, IterableDataset):
            return fields
        indices = _get_sampler_indices(sampler := loader.batch_sampler or loader.sampler)
        is_all = indices is None or (len(indices) == length and indices[-1] == length - 1)
        fields["sampler indices"] = [] if is_all else [zlib.crc32(ascii(indices).encode())]
        if isinstance(sampler, ClassBalancedSampler):
            fields["class sizes"] = np.unique(sampler.classes, return_counts=True)[1].tolist()
        if _is_in_memory(dataset):
            chunks = (dataset[chunk.tolist()] for chunk in torch.arange(length).split(_CHUNK_SIZE))
            return fields | _summarize_projections(
                np.hstack([[*map(_project_samples, x[:2])] for x in chunks])
            )
        # Keep only the fields that repeat under one seed. Read all labels only if they are also
        # independent of the seed.
        first, second, reseeded = (_summarize_lazily(dataset, seed) for seed in (0, 0, 1))
        fields |= {name: x for name, x in first.items() if _is_close(x, second[name])}
        if _is_close(first["labels"], reseeded["labels"]):
            labels = _project_stored_labels(dataset)
            fields["labels"] = np.cos(_load_labels(loader, indices) if labels is None else labels)
    return fields


def _is_close(a: Any, b: Any) -> bool:
    if not isinstance(a, np.ndarray):
        return a == b
    return a.shape == np.shape(b) and (not a.size or np.allclose(a, b, 1e-5, 1e-4 * a.std()))


def _project_value(value: Any) -> float:
    """Reduce a tensor, a string or a collection of those to one number."""
    match value:
        case Tensor():
            return float(_project_samples(value.detach().to_dense()[None])[0])
        case str():
            return zlib.crc32(ascii(value).encode()) / 2**32
        case Mapping():
            return _project_value(list(value.values()))
        case tuple() | list():
            return _project_value(np.array([_project_value(item) for item in value]))
    array = np.asarray(value)
    return (
        _project_value(torch.from_numpy(array.astype(float))) if array.dtype.kind in "biuf" else 0.0
    )


def _project_samples(samples: Tensor) -> np.ndarray:
    """Project each sample onto one fixed pseudorandom direction."""
    flat = samples.detach().cpu().reshape(len(samples), -1).real.double().nan_to_num(0, 0, 0)
    return flat.numpy() @ np.cos(np.arange(flat.shape[1]) ** 1.5)


def _summarize_projections(projections: np.ndarray) -> Fingerprint:
    """Sort the (2, n_samples) projections of inputs and labels, so that order does not matter."""
    inputs, labels = projections[0], np.cos(projections[-1])
    return dict(zip(_SAMPLE_FIELDS, np.sort([inputs, labels, inputs * labels]), strict=True))


def _summarize_lazily(dataset: Any, seed: int) -> Fingerprint:
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), _INPUT_SAMPLE_COUNT)).round()
    with _fork_random_state(seed):
        samples = (split_batch(dataset[int(index)], nn.Identity()) for index in indices)
        return _summarize_projections(
            np.array([[*map(_project_value, sample)] for sample in samples]).T
        )


def _get_sampler_indices(sampler: Any) -> list[Any] | None:
    """Return the sorted indices that a sampler lists. Iterating over it would change its state."""
    if isinstance(sampler, torch.utils.data.WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.cpu()).tolist()
    if isinstance(sampler, Sequence | np.ndarray | Tensor):
        return np.unique(np.concatenate([*sampler]) if np.ndim(sampler[0]) else sampler).tolist()
    for name in "batch_sampler", "sampler", "indices":
        if hasattr(sampler, name):
            return _get_sampler_indices(getattr(sampler, name))
    return None


def _is_in_memory(dataset: Any) -> bool:
    cls = type(dataset)
    return _is_in_memory(dataset.dataset) if cls is Subset else cls is TensorDataset


def _project_stored_labels(dataset: Any) -> np.ndarray | None:
    """Project the labels that a dataset exposes as `targets` or `labels`, if it does."""
    if type(dataset) is Subset:
        labels = _project_stored_labels(dataset.dataset)
        return None if labels is None else labels[np.asarray(dataset.indices)]
    with suppress(TypeError, ValueError):  # The attribute may hold anything.
        labels = np.asarray(getattr(dataset, "targets", getattr(dataset, "labels", None)))
        if len(labels) == len(dataset):
            if labels.dtype.kind in "biuf":
                return _project_samples(torch.from_numpy(labels.astype(float)))
            classes, class_indices = np.unique(labels, return_inverse=True)
            return np.array([*map(_project_value, classes)])[class_indices]
    return None


def _load_labels(loader: Any, indices: Sequence[Any] | None) -> np.ndarray:
    """Project the labels in a pass over the dataset, with the workers of `loader`."""
    indices = indices or range(len(loader.dataset))
    epoch_size = len(loader) * (getattr(loader.batch_sampler, "batch_size", None) or _CHUNK_SIZE)
    indices = indices[:: max(1, len(indices) // max(epoch_size, _MIN_LABEL_COUNT))]
    names = "num_workers", "worker_init_fn", "multiprocessing_context"
    options: Any = {name: getattr(loader, name) for name in names} | {"collate_fn": _project_label}
    with _fork_random_state(0):
        return np.fromiter(DataLoader(loader.dataset, None, sampler=indices, **options), float)


def _project_label(sample: Any) -> float:
    return _project_value(split_batch(sample, nn.Identity())[1])


@contextmanager
def _fork_random_state(seed: int) -> Iterator[None]:
    """Make random augmentation reproducible, and restore the caller's generators afterward."""
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for set_seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
            set_seed(seed)
        yield
