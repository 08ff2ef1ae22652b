"""Atomic file replacement, serialized across threads and processes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

# Starts the name of every staging directory and lock file.
TEMPORARY_PREFIX = ".partial-"
# At four bytes per character, a staging name then fits the usual limit of 255 bytes.
_MAX_NAME_LENGTH = 56


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception.

    Other files that the block writes beside the temporary path are moved beside `path` first.
    """
    with stage_files(path) as staging_directory:
        yield staging_directory / path.name
        commit_files(staging_directory, path.parent, path.name)


@contextmanager
def stage_files(path: Path) -> Iterator[Path]:
    """Take the write lock of `path`, and yield an empty directory on the same file system.

    The directory's name depends only on `path`, so each write removes what a killed write left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.resolve()
    staging_directory = path.with_name(f"{TEMPORARY_PREFIX}{path.name[:_MAX_NAME_LENGTH]}")
    with hold_lock(path.with_name(f"{staging_directory.name}.lock")):
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(mode=0o700)  # The destination may be private.
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def commit_files(staging_directory: Path, output_directory: Path, *last_names: str) -> None:
    """Move every staged file to `output_directory`, ending with `last_names` in their order."""
    names = *sorted(set(os.listdir(staging_directory)) - set(last_names)), *last_names
    for name in names:
        prepare_replacement(staging_directory / name, output_directory / name)
    for name in names:
        os.replace(staging_directory / name, (output_directory / name).resolve())


def prepare_replacement(source: Path, destination: Path) -> None:
    """Flush `source` to disk, and give it the owner and mode of `destination`, if that exists."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    if destination.exists():
        status = destination.stat()
        # Any member of the group can keep the group, but only root can keep another owner.
        for owner in (-1, status.st_uid) if os.name == "posix" else ():
            with suppress(OSError):
                os.chown(source, owner, status.st_gid)
        shutil.copymode(destination, source)


@contextmanager
def hold_lock(lock_path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock, and delete its file afterward. The system frees it on a crash.

    Raises:
        filelock.Timeout: If `blocking` is False and the lock is held elsewhere.
    """
    lock = FileLock(lock_path, poll_interval=0.005).acquire(blocking=blocking)
    with ExitStack() as after_release, lock:
        try:
            yield
        finally:
            try:  # On POSIX, deleting it after the release could delete the next holder's file.
                lock_path.unlink(missing_ok=True)
            except PermissionError:  # Windows cannot delete it while any process holds it.
                after_release.enter_context(suppress(PermissionError))
                after_release.callback(lock_path.unlink, missing_ok=True)
