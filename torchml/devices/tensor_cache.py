"""Cache a value for as long as the tensors that it was computed from stay the same."""

from typing import Any

from torch import Tensor

from torchml.devices.error_flags import is_claimed
from torchml.private_api.torch_internals import is_storage_unwritten, watch_storage


class TensorCache:
    """A value, with copies of its source tensors.

    Comparing the copies costs a pass over memory and a host-device synchronization, so it is done
    only after a source's storage may have been written.
    """

    def __init__(self, value: Any, sources: list[Tensor]) -> None:
        self.value, self._snapshots = value, [source.detach().clone() for source in sources]
        self._watch_sources(sources)

    def is_current(self, sources: list[Tensor]) -> bool:
        """Return whether `sources` have the values that the cache was built with."""
        if len(sources) != len(self._snapshots):
            return False
        if all(map(self._is_unwritten, sources, self._storages)):
            return True
        for source, copy in zip(sources, self._snapshots, strict=True):
            if source.dtype != copy.dtype or source.device != copy.device or not copy.equal(source):
                return False
        self._watch_sources(sources)
        return True

    def _is_unwritten(self, source: Tensor, storage: object) -> bool:
        is_same = source.untyped_storage() is storage and vars(storage).get("cache") is self._token
        return is_same and is_storage_unwritten(source) and not is_claimed(source)

    def _watch_sources(self, sources: list[Tensor]) -> None:
        # A storage has one copy-on-write flag, so only the cache that set it last may rely on it.
        self._token, self._storages = object(), [source.untyped_storage() for source in sources]
        for source, storage in zip(sources, self._storages, strict=True):
            if not is_claimed(source):
                vars(storage)["cache"] = self._token
                watch_storage(source)
