import subprocess
import sys
from pathlib import Path


def test_device_results_match_cpu_with_few_synchronizations(tmp_path, device, monkeypatch):
    """The "cpu" case runs on a simulated accelerator."""
    if device.type == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS's deterministic setting.
    script = Path(__file__).with_name("checks.py")
    command = [sys.executable, "-W", "error::UserWarning", script, device.type]
    subprocess.run(command, check=True, timeout=600, cwd=tmp_path)
