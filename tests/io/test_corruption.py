import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch

import torchml
from torchml.storage import archive

SAVED = Path(__file__).parents[1] / "saved"


def corrupt_each_byte(source, path, step=1):
    """Write `path` with each byte changed in turn, once by one bit and once at random."""
    content, generator = source.read_bytes(), np.random.default_rng(0)
    for index in range(0, len(content), step):
        for mask in (1 << generator.integers(8), generator.integers(1, 256)):
            path.write_bytes(
                content[:index] + bytes([content[index] ^ mask]) + content[index + 1 :]
            )
            yield


def test_any_corrupt_byte_raises(tmp_path):
    content = {"history": [{"loss": 0.25}], "states": {"weight": torch.eye(2)}, "seed": 7}
    archive.write(tmp_path / "intact", "checkpoint", content)
    assert archive.read(tmp_path / "intact")[1]["history"] == content["history"]
    for _ in corrupt_each_byte(tmp_path / "intact", tmp_path / "corrupt"):
        with pytest.raises(ValueError, match="corrupt "):
            archive.read(tmp_path / "corrupt")


@pytest.mark.parametrize("version", "01")
def test_corrupt_version_does_not_disable_the_checksum(version, tmp_path):
    content, field = (SAVED / "v2/head.safetensors").read_bytes(), '"format_version":"{}"'
    corrupted = content.replace(field.format(2).encode(), field.format(version).encode())
    (tmp_path / "corrupt").write_bytes(corrupted)
    with pytest.raises(ValueError, match="checksum does not match"):
        torchml.load(tmp_path / "corrupt")


@pytest.mark.parametrize("name", ["table", "stream", "head"])
def test_corrupt_format_1_file_raises_only_value_error(name, tmp_path):
    for _ in corrupt_each_byte(SAVED / f"v1/{name}.safetensors", tmp_path / "corrupt", step=29):
        with contextlib.suppress(ValueError):
            torchml.load(tmp_path / "corrupt")


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("LMNN", lambda b: b[:-8] + np.float64("nan").tobytes(), "NaN or infinite"),
        ("LMNN", lambda b: b.replace(b"[4,4]", b"[2,8]"), r"'components' has shape \(2, 8\)"),
        ("LMNN", lambda b: b.replace(b"<f8", b"<i8"), "damaged"),
        ("LMNN", lambda b: b.replace(b"alpha_", b"alphb_"), "unknown field 'alphb'"),
        ("head", lambda b: b[:-4] + np.float32(-1).tobytes(), "positive definite"),
    ],
)
def test_format_1_values_and_shapes_are_validated(name, edit, message, tmp_path):
    (tmp_path / "corrupt").write_bytes(edit((SAVED / f"v1/{name}.safetensors").read_bytes()))
    with pytest.raises(ValueError, match=f"corrupt .*{message}"):
        torchml.load(tmp_path / "corrupt")
