"""Find the embeddings that were computed from the same input."""

import torch
from torch import Tensor

from torchml.checks.copies import find_first_occurrences
from torchml.checks.copies.samples import drop_coincidental_matches, find_equal_samples


def find_duplicate_embeddings(embeddings: list[Tensor], labels: Tensor) -> Tensor:
    """Find, for each embedding, the first one with its label that it duplicates.

    Equal embeddings are duplicates, unless the model evidently maps different inputs to one point.

    Args:
        embeddings: Tensors of shape (n_i, embedding_dim), which are indexed as if concatenated.
        labels: Class indices of shape (sum of n_i,), on the CPU.

    Returns:
        Indices of the shape of `labels`. An embedding that is no duplicate has its own index.
    """
    embeddings = [tensor.cpu() for tensor in embeddings]  # Some devices lack median and float64.
    count, identity = len(labels), torch.arange(len(labels))
    first_equal = find_equal_samples(embeddings, _get_relative_precision(embeddings))
    if first_equal.equal(identity):
        return identity
    first_in_class = find_first_occurrences(labels * count + first_equal)
    tensor_indices = torch.repeat_interleave(torch.tensor([len(tensor) for tensor in embeddings]))
    first_in_tensor = find_first_occurrences(first_in_class + tensor_indices * count)
    # At least a quarter of the embeddings duplicate an earlier one in their own tensor.
    has_many_duplicates = 4 * (first_in_tensor != identity).sum() >= count
    if has_many_duplicates and first_in_class.equal(find_first_occurrences(labels)):
        return identity  # Each class has collapsed to a point.
    # True duplicates seldom have conflicting labels, so many conflicts indicate a collapse.
    has_conflict = torch.isin(first_equal, first_equal[first_in_class != first_equal])
    equal_count = (first_equal.bincount()[first_equal] > 1).sum()
    is_collapsed = has_conflict & (2 * has_conflict.sum() > equal_count)
    is_coincidence = drop_coincidental_matches(first_equal, torch.cat(embeddings)) == identity
    return first_in_class.where(~is_collapsed & ~is_coincidence, identity)


def _get_relative_precision(tensors: list[Tensor]) -> float:
    """Return the relative error between `tensors` if only some were cast to half precision."""
    for dtype in (torch.bfloat16, torch.float16):
        if len({tensor[:8].to(dtype).to(tensor).equal(tensor[:8]) for tensor in tensors}) > 1:
            return 2 * torch.finfo(dtype).eps
    return 0
