"""A readers-writer lock, which the standard library lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, Lock


class ReadWriteLock:
    """Admits many readers or one writer. A waiting writer blocks new readers. Not reentrant."""

    def __init__(self) -> None:
        self._writer_lock, self._condition, self._reader_count = Lock(), Condition(), 0

    @contextmanager
    def acquire_shared(self) -> Iterator[None]:
        with self._writer_lock, self._condition:
            self._reader_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._reader_count -= 1
                self._condition.notify()

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        with self._writer_lock, self._condition:
            self._condition.wait_for(lambda: not self._reader_count)
            yield
