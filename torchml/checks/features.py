"""Convert a tensor, an array or nested lists to a validated feature matrix."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = Tensor | ArrayLike


def to_float_tensor(values: Array) -> Tensor:
    """Convert dense `values` to a detached float tensor, in float64 if float32 would round."""
    try:
        x = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except TypeError:
        raise TypeError(
            f"features must be dense numbers, and this {type(values).__name__} is not. Convert a "
            "sparse matrix with toarray(), and columns of mixed types with astype(float)"
        ) from None
    # float32 represents integers exactly only up to 2**24.
    if not x.is_floating_point() and x.itemsize >= 4 and (x.double().abs() > 2**24).any():
        return x.double()
    return x.to(torch.promote_types(x.dtype, torch.float32))


def validate_features(values: Array, name: str, allow_empty: bool = False) -> Tensor:
    """Return `values` as a finite float32 or float64 tensor of shape (n_samples, n_features).

    Args:
        values: Features or embeddings.
        name: The argument's name in error messages.
        allow_empty: Whether n_samples may be 0.
    """
    x = to_float_tensor(values)
    if x.ndim != 2 or not x.shape[1] or not (len(x) or allow_empty):
        raise ValueError(f"{name} must have shape (n_samples, n_features), not {tuple(x.shape)}")
    if not x.sum().isfinite() and len(indices := (~x.isfinite().all(1)).nonzero()):
        problem = f"{name} contains NaN or infinite values, first in row {int(indices[0])}"
        raise ValueError(f"{problem}. Remove or impute them in the data")
    return x
