"""Class indices that carry their class names, so that two numberings can be aligned."""

from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.checks.labels import match_labels, to_label_array

# The tensor operations that select, copy or convert class indices without changing their meaning.
_PRESERVING_OPERATIONS = """__getitem__ chunk clone contiguous cpu cuda detach flatten flip int long
index_select masked_fill masked_fill_ masked_select numpy pin_memory repeat repeat_interleave
reshape share_memory_ split squeeze to type view""".split()  # noqa: SIM905


class ClassIndexArray(np.ndarray):
    """An array of indices into `classes`.

    Indexing, copying and concatenation preserve `classes`, and arithmetic drops it.
    """

    classes: Sequence[str] | None = None

    def __getitem__(self, index: Any) -> Any:
        return attach_classes(super().__getitem__(index), self.classes)

    def copy(self, order: Any = "C") -> Any:
        return attach_classes(super().copy(order), self.classes)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        result = np.asarray(self).astype(*args, **kwargs)
        return attach_classes(result, self.classes if result.dtype.kind in "iu" else None)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        return _align_concatenation(result, args[0]) if func is np.concatenate else result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> Any:
        return attach_classes, (np.asarray(self), self.classes)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class ClassIndexTensor(Tensor):
    """A tensor of indices into `classes`.

    Indexing, copying and concatenation preserve `classes`, and every other operation drops it.
    """

    classes: Sequence[str] | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Tensor.__torch_function__(func, (), args, kwargs)
        name, source = getattr(func, "__name__", None), args[0] if args else None
        if name in _PRESERVING_OPERATIONS:
            return attach_classes(result, get_classes(source))
        if result is source and isinstance(source, cls):  # In-place arithmetic.
            source.classes = None
        is_concatenation = args and name in ("cat", "concat", "concatenate", "hstack")
        return _align_concatenation(result, args[0]) if is_concatenation else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.load` rejects a subclass by default, but accepts a tensor with an attribute.
        tensor: Any = self.as_subclass(Tensor)
        tensor.classes = self.classes
        return tensor.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def attach_classes(labels: Any, classes: Sequence[str] | None) -> Any:
    """Return a view of an array or tensor of class indices that carries `classes`.

    Anything else, such as a scalar, is returned unchanged, as is everything if `classes` is None.
    """
    if isinstance(labels, tuple):  # The result of `split` or `chunk`.
        return tuple(attach_classes(chunk, classes) for chunk in labels)
    is_tensor = isinstance(labels, Tensor)
    if classes is None or not (is_tensor or isinstance(labels, np.ndarray)) or labels.ndim != 1:
        return labels
    view: Any = labels.as_subclass(ClassIndexTensor) if is_tensor else labels.view(ClassIndexArray)
    view.classes = classes
    return view


def get_classes(labels: Any) -> Sequence[str] | None:
    """Return the class names that `attach_classes` gave to `labels`, or None."""
    return getattr(labels, "classes", None)


def extend_classes(classes: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return `classes`, followed by those of the distinct `names` that match none of them."""
    return [*classes, *compress(names, match_labels(list(names), list(classes)) < 0)]


def align_class_indices(labels: Any, classes: Sequence[str] | None) -> Any:
    """Renumber `labels` of shape (n,) as indices into `classes`.

    Classes that only `labels` has get indices from `len(classes)` on, and negative labels are
    preserved. `labels` is returned unchanged unless both numberings are known.

    Examples:
        >>> labels = attach_classes(np.array([0, 1]), ["dog", "fox"])
        >>> align_class_indices(labels, ["cat", "dog"]).tolist()
        [1, 2]
    """
    source_classes = get_classes(labels)
    if classes is None or source_classes is None or source_classes == classes:
        return labels
    mapping, indices = match_labels(source_classes, classes), to_label_array(labels)
    mapping[mapping < 0] = len(classes) + np.arange((mapping < 0).sum())
    return np.where(indices < 0, indices, mapping[indices.clip(0).astype(int)])


def _align_concatenation(result: Any, chunks: Sequence[Any]) -> Any:
    """Renumber `result`, the concatenation of `chunks`, by their first numbering of each class."""
    numberings: list[Any] = list(dict.fromkeys(tuple(get_classes(x) or ()) for x in chunks))
    if not all(numberings):
        return result
    classes = list(reduce(extend_classes, numberings))
    if len(numberings) > 1:
        values = np.concatenate([to_label_array(align_class_indices(x, classes)) for x in chunks])
        result[:] = torch.from_numpy(values) if isinstance(result, Tensor) else values
    return attach_classes(result, classes)
