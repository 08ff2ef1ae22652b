"""Compute the embeddings of a dataset."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from torchml.checks.class_indices import attach_classes, get_classes
from torchml.devices.loading import get_loader_options
from torchml.evaluation.batches import call_model, collect_tensors, map_tensors, split_batch
from torchml.linalg import promote_to_float32
from torchml.manifolds import ManifoldParameter

_CONTAINER_TYPES = Mapping, list, tuple


@torch.no_grad()
def embed(
    model: nn.Module,
    data: Dataset[Any] | DataLoader[Any] | Tensor | np.ndarray,
    *,
    batch_size: int = 256,
) -> tuple[Tensor, Any]:
    """Embed all of `data` in evaluation mode, and then restore the mode of each module.

    Args:
        model: Any module. Inputs are moved to its device, and floating-point ones to its dtype.
        data: A `Dataset` or `DataLoader` of (input, label) pairs, of dicts or of bare inputs, or
            a tensor or array of inputs.
        batch_size: Samples per forward pass, unless `data` is a `DataLoader`.

    Returns:
        CPU embeddings of shape (n_samples, embedding_dim), and the labels in the same order: a
        tensor for numbers, an array for text, or None if the data has none. If each sample has a
        list, tuple or dict of labels, the result is that container, with n_samples per entry. The
        labels of an `ImageFolder` carry its class names, by which the scores compare two datasets.

    Examples:
        >>> dataset = torch.utils.data.TensorDataset(torch.ones(5, 3), torch.arange(5))
        >>> embeddings, labels = embed(nn.Linear(3, 2), dataset)
        >>> embeddings.shape, labels.tolist()
        (torch.Size([5, 2]), [0, 1, 2, 3, 4])
    """
    if isinstance(data, tuple):
        raise TypeError("data is a tuple. For inputs with labels, pass TensorDataset(x, y)")
    # A metric stays in float32 inside a half-precision model, so prefer a Euclidean parameter.
    weights = (p for p in model.parameters() if p.is_floating_point())
    reference = min(weights, key=lambda p: isinstance(p, ManifoldParameter), default=None)

    batches: Any = data
    if isinstance(data, Tensor | np.ndarray):
        slices = (data[start : start + batch_size] for start in range(0, len(data), batch_size))
        batches = (x if isinstance(x, Tensor) else torch.from_numpy(x.copy()) for x in slices)
    elif not isinstance(data, DataLoader):
        device = torch.get_default_device() if reference is None else reference.device
        options = get_loader_options(data, batch_size, device)
        options["generator"] = torch.Generator()  # Otherwise the global random state advances.
        batches = DataLoader(data, batch_size, collate_fn=_collate_samples, **options)

    def move_to_model(x: Tensor) -> Tensor:
        if reference is None:
            return x
        return x.to(reference.device, reference.dtype if x.is_floating_point() else None)

    modes = {module: module.training for module in model.modules()}
    embeddings, labels = [], []
    try:
        model.eval()
        for batch in batches:
            inputs, batch_labels = split_batch(batch, model)
            if not collect_tensors(inputs):
                raise TypeError(f"data must yield tensors or (tensor, label) pairs: {type(inputs)}")
            outputs = call_model(model, map_tensors(move_to_model, inputs))
            embeddings.append(promote_to_float32(outputs).cpu())
            labels += [] if batch_labels is None else [batch_labels]
    finally:
        for module, training in modes.items():
            module.training = training
    if not embeddings:
        raise ValueError("data is empty, so there is nothing to embed")
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    classes = get_classes(getattr(data, "labels", None))
    all_labels = attach_classes(_concatenate_labels(labels), classes) if labels else None
    return torch.cat(embeddings), all_labels


def _collate_samples(samples: Sequence[Any]) -> Any:
    """Collate like `default_collate`, but allow missing values among text labels."""
    if isinstance(samples[0], _CONTAINER_TYPES):
        return _map_fields(_collate_samples, samples)
    is_numeric = not any(sample is None or isinstance(sample, str) for sample in samples)
    return default_collate(list(samples)) if is_numeric else np.array(samples, dtype=object)


def _concatenate_labels(batches: Sequence[Any]) -> Any:
    """Concatenate the labels of `batches`, preserving their nested structure."""
    if all(isinstance(batch, Tensor) for batch in batches):
        return torch.cat(list(batches)).cpu()
    # A list holds either one label per sample, or one batch per task.
    entry = first[0] if isinstance(first := batches[0], list | tuple) else 0
    if isinstance(first, Mapping) or isinstance(entry, _CONTAINER_TYPES) or np.ndim(entry):
        return _map_fields(_concatenate_labels, batches)
    labels = [x for batch in batches for x in (batch.tolist() if torch.is_tensor(batch) else batch)]
    # NumPy would turn a NaN among text into the string "nan".
    is_mixed = len({isinstance(label, str) for label in labels}) > 1
    return np.array(labels, dtype=object if is_mixed else None)


def _map_fields(function: Callable[[Sequence[Any]], Any], containers: Sequence[Any]) -> Any:
    """Return one container like `containers`, with `function` of each field's values."""
    if isinstance(first := containers[0], Mapping):
        return {key: function([container[key] for container in containers]) for key in first}
    return getattr(first, "_make", type(first))(map(function, zip(*containers, strict=True)))
