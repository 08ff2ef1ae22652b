"""Raise before an allocation that cannot fit in memory."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# Querying the free memory is too slow to do for smaller allocations.
_MIN_CHECKED_BYTES = 2**26
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def require_memory(
    n_bytes: float, operation: str, remedy: str, device: torch.device | str | None = None
) -> None:
    """Raise a `MemoryError` if the process cannot allocate `n_bytes` more.

    Args:
        n_bytes: The estimated peak allocation.
        operation: What needs the memory, for the error message.
        remedy: The alternative that the error message suggests.
        device: The device of the allocation, or None for torch's default.
    """
    if n_bytes <= _MIN_CHECKED_BYTES:
        return
    free_bytes = get_free_memory(torch.device(device or torch.get_default_device()))
    if n_bytes > free_bytes:
        problem = f"{operation} needs about {n_bytes / 1e9:,.1f} GB of memory"
        raise MemoryError(f"{problem}, but {free_bytes / 1e9:,.1f} GB is free. Use {remedy}")


def get_free_memory(device: torch.device) -> float:
    """Return the bytes that this process can allocate on `device`, or infinity if unknown."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    if device.type != "cpu":
        return float("inf")
    process = psutil.Process()
    usage, free_bytes = process.memory_info(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        free_bytes += _iterate_cgroup_free_bytes(usage.rss)
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used_bytes)
    return max(0, min(free_bytes))


def _iterate_cgroup_free_bytes(process_rss: int) -> Iterator[int]:
    """Yield the bytes that remain under each limit on this process's cgroup or its ancestors."""
    for line in _read_optional_file(_PROCESS_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # cgroup v1 names its controllers, and v2 does not.
        root = _CGROUP_ROOT / ("memory" if controllers else "")
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        usage_key = "total_rss" if controllers else "anon"
        for cgroup in (leaf := Path(path.lstrip("/")), *leaf.parents):
            if (limit := _read_optional_file(root / cgroup / limit_file)).isdigit():
                # Other processes count toward the limit. The page cache is reclaimable.
                lines = _read_optional_file(root / cgroup / "memory.stat").splitlines()
                yield int(limit) - int(dict(map(str.split, lines)).get(usage_key, process_rss))


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
