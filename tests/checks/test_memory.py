import numpy as np
import psutil
import pytest
import torch

import torchml
from torchml import nn
from torchml.checks import memory
from torchml.checks.memory import require_memory

HUGE_FEATURES = np.broadcast_to(np.float32(1), (10**8, 4000))
LABELS = np.broadcast_to(0, 10**8)
REQUESTS = {
    **{
        name: lambda name=name: getattr(torchml, name)().fit(HUGE_FEATURES, LABELS)
        for name in set(torchml.estimators.__all__) & set(torchml.__all__)
    },
    "TripletLMNN": lambda: torchml.TripletLMNN().fit(HUGE_FEATURES.reshape(-1, 4, 4000)),
    "pairs": lambda: torchml.GMML().fit(HUGE_FEATURES.reshape(-1, 2, 4000)),
    "a batch": lambda: torchml.SCM().partial_fit(HUGE_FEATURES),
    "fit_head": lambda: torchml.fit_head(HUGE_FEATURES, LABELS),
    "fit_head, many features": lambda: torchml.fit_head(HUGE_FEATURES.T, LABELS[:4000]),
    "constraints": lambda: torchml.ITML(n_constraints=10**12).fit(np.eye(4), [0, 0, 1, 1]),
    "Mahalanobis": lambda: nn.Mahalanobis(10**6),
    "LowRankMahalanobis": lambda: nn.LowRankMahalanobis(10**7, 10**6),
    "MultiTaskMahalanobis": lambda: nn.MultiTaskMahalanobis(4000, 10**5),
    "RGMLLoss": lambda: nn.RGMLLoss(10**6, 2000, structure="full"),
    "a loss's batch": lambda: nn.LMNNLoss()(torch.rand(10**6, 2), torch.arange(10**6)),
}


@pytest.mark.parametrize("name", sorted(REQUESTS))
def test_oversized_request_raises_with_estimate_and_remedy(name):
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GB .* is free\. Use \w"):
        REQUESTS[name]()


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's limits")
def test_process_rlimit_is_respected():
    process = psutil.Process()
    original_limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 3 * 10**8, original_limits[1]))
    try:
        require_memory(10**8, "this", "less")
        with pytest.raises(MemoryError, match=r"0\.3 GB is free"):
            require_memory(5 * 10**8, "this", "less")
    finally:
        process.rlimit(psutil.RLIMIT_AS, original_limits)


def test_meta_device_needs_no_memory():
    assert nn.Mahalanobis(10**6, device="meta").weight.is_meta


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's limits")
@pytest.mark.parametrize("limited_cgroup", ["slurm/job/step", "slurm/job", "."])
@pytest.mark.parametrize(
    ("line", "mount", "limit", "no_limit", "usage_key"),
    [
        ("0::", ".", "memory.max", "max", "anon"),
        ("4:memory:", "memory", "memory.limit_in_bytes", 2**63 - 4096, "total_rss"),
    ],
)
def test_ancestor_cgroup_limit_is_respected(
    line, mount, limit, no_limit, usage_key, limited_cgroup, tmp_path, monkeypatch
):
    (tmp_path / "cgroup").write_text(f"7:cpu,cpuacct:/other\n{line}/slurm/job/step\n")
    sizes = {"slurm/job/step": no_limit, "slurm": no_limit, "other": 1} | {
        limited_cgroup: 3 * 10**8
    }
    for group, size in sizes.items():
        (tmp_path / mount / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / mount / group / limit).write_text(f"{size}\n")
    (tmp_path / mount / limited_cgroup / "memory.stat").write_text(
        f"file 90000000\n{usage_key} 100000000\n"
    )
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    require_memory(1.9e8, "this", "less")
    with pytest.raises(MemoryError, match=r"0\.2 GB is free"):
        require_memory(2.1e8, "this", "less")
