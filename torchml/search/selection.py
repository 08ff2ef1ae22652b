"""Top-k selection, with optional random tie-breaking."""

import numpy as np
import torch
from torch import Tensor

# Selecting among the maxima of groups of entries costs one more pass, which is a net loss for
# smaller groups. Larger ones slow the second selection, among the members of k groups.
_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 20, 64
# Below this entry count, an accelerator takes longer to launch the extra kernels than `topk` runs.
_MIN_ACCELERATOR_NUMEL = 2**22


def select_top_k(
    values: Tensor, k: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Compute `values.topk(k)`, faster if k is a small fraction of the columns.

    Args:
        values: Shape (n, n_columns).
        k: The number of entries to select in each row.
        generator: If not None, it puts equal values in a random order.

    Returns:
        The descending values and their column indices, both of shape (n, k).
    """
    if generator is not None:
        return _select_with_random_ties(values, k, generator)
    column_count = values.shape[1]
    group_size = min(int((column_count / k) ** 0.5), _MAX_GROUP_SIZE)
    is_launch_bound = not values.is_cpu and values.numel() < _MIN_ACCELERATOR_NUMEL
    if group_size < _MIN_GROUP_SIZE or is_launch_bound:
        return values.topk(k)
    # The top k are in the k groups with the largest maxima, or in the remainder after `end`.
    stride, end = column_count // group_size, column_count // group_size * group_size
    maxima = values[:, :end].unflatten(1, (group_size, stride)).amax(1)
    groups = maxima.topk(k, sorted=False).indices
    columns = groups.unsqueeze(2) + torch.arange(0, end, stride, device=values.device)
    remainder = torch.arange(end, column_count, device=values.device).expand(len(values), -1)
    columns = torch.cat([columns.flatten(1), remainder], 1)
    top_values, indices = values.gather(1, columns).topk(k)
    return top_values, columns.gather(1, indices)


def find_kth_largest_index(values: Tensor, k: int) -> Tensor:
    """Return the column index of each row's k-th largest value, or of any value equal to it.

    Args:
        values: Shape (n, n_columns).
        k: The rank, where 1 is the maximum.
    """
    if not values.is_cpu or values.shape[1] >= k * _MIN_GROUP_SIZE**2:
        return select_top_k(values, k)[1][:, -1]
    # On short rows `topk` mispredicts its branches, and NumPy's vectorized selection has few.
    array = values.numpy()
    return torch.from_numpy((array == np.partition(array, -k)[:, -k, None]).argmax(1))


def _select_with_random_ties(
    values: Tensor, k: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    def sample_like(tensor: Tensor) -> Tensor:
        return torch.rand(tensor.shape, generator=generator, device=tensor.device)

    top_values, indices = select_top_k(values, min(k + 1, values.shape[1]))
    equals_next = top_values[:, 1:] == top_values[:, :-1]
    top_values, indices = top_values[:, :k], indices[:, :k]
    if (has_boundary_tie := equals_next[:, k - 1 :].any(1)).any():
        # Larger values get priority 3, those equal to the k-th one in [1, 2), and the others 0.
        kth, subset = top_values[has_boundary_tie, -1:], values[has_boundary_tie]
        priorities = sample_like(subset).mul_(subset == kth).add_(subset >= kth)
        indices[has_boundary_tie] = select_top_k(priorities.add_(subset > kth, alpha=2), k)[1]
    if (has_tie := equals_next.any(1)).any():
        shuffled = indices[has_tie].gather(1, sample_like(top_values[has_tie]).argsort())
        order = values[has_tie.nonzero(), shuffled].argsort(descending=True, stable=True)
        indices[has_tie] = shuffled.gather(1, order)
    return top_values, indices
