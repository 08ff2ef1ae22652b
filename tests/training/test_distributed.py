import json
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

WORKER = Path(__file__).with_name("distributed_worker.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def test_two_processes_match_one_process_on_the_concatenated_batch(
    tmp_path, photos, tiny_weights, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ["run", photos, "--model.backbone=test_resnet", f"--model.weights={tiny_weights}"]
    command += ["--model.image_size=32", "--model.unfreeze=1", "--train.epochs=2"]
    command += [f"--data.cache={tmp_path}", f"--out={tmp_path / 'run'}"]
    # The timeout only ends a deadlock, so it allows for a loaded machine.
    subprocess.run([*TORCHRUN, WORKER, tmp_path, *command], check=True, timeout=600)
    first, second = (torch.load(tmp_path / rank) for rank in "01")
    assert_close(first, second, atol=0, rtol=0)
    assert not torch.isin(*(torch.load(tmp_path / f"indices{rank}") for rank in "01")).any()
    expected = runpy.run_path(str(WORKER))["compute_results"]([slice(None)], 0)
    assert_close(first, expected, atol=1e-6, rtol=0, check_device=False)
    assert (first["rgml"][1]["class_scatter"] - torch.eye(6)).abs().max() > 0.01
    assert len(json.loads((tmp_path / "run/scores.json").read_text())["epochs"]) == 2
