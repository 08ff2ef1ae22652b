import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from torchml import Gallery, nn
from torchml.pipelines import RunConfig, TrainConfig
from torchml.pipelines.run import CHECKPOINT_FILE, CONFIG_FILE, Run

CONFIG = RunConfig(out="run")


@contextmanager
def open_run(config, data_hash):
    with (run := Run(config, "small_cnn", print)).open_directory(data_hash):
        yield run


def test_results_appear_together_or_not_at_all():
    def stage_results(error):
        with open_run(CONFIG, "data") as run:
            (run.staging_path / "classes.csv").touch()
            if error:
                raise error
            run.commit(nn.Mahalanobis(2), {}, Gallery([[0.0, 1.0]]))

    with pytest.raises(KeyboardInterrupt):
        stage_results(KeyboardInterrupt)
    assert os.listdir("run") == [CONFIG_FILE]
    stage_results(None)
    expected = [
        "classes.csv",
        CONFIG_FILE,
        "gallery.safetensors",
        "model.safetensors",
        "scores.json",
    ]
    assert sorted(os.listdir("run")) == expected
    with pytest.raises(FileExistsError, match="holds a finished run"):
        stage_results(None)


def test_key_newer_than_a_stopped_run_counts_as_its_default(monkeypatch):
    @dataclass
    class NewerConfig(TrainConfig):
        new_key: int = 0

    with open_run(CONFIG, "data") as run:
        (run.path / CHECKPOINT_FILE).touch()
    monkeypatch.setattr("torchml.pipelines.run.RunConfig", lambda: RunConfig(train=NewerConfig()))
    for value, data_hash, message in (1, "data", r"new_key=0, not 1"), (0, "other", "changed"):
        config = replace(CONFIG, train=NewerConfig(new_key=value))
        with pytest.raises(ValueError, match=message), open_run(config, data_hash):
            pass
    for _ in range(2):
        with open_run(replace(CONFIG, train=NewerConfig()), "data"):
            assert "new_key: 0" in Path("run", CONFIG_FILE).read_text()


@pytest.mark.parametrize("simulate_windows", [False, True])
def test_lock_excludes_a_second_run_and_is_deleted(simulate_windows, monkeypatch):
    unlink = Path.unlink

    def unlink_unless_locked(path, missing_ok=False):
        if path.name.endswith(".lock"):
            try:
                with FileLock(path, timeout=0):
                    pass
            except Timeout:
                raise PermissionError(f"{path} is being used by another process") from None
        unlink(path, missing_ok)

    if simulate_windows:
        monkeypatch.setattr(Path, "unlink", unlink_unless_locked)
    with pytest.raises(ValueError, match="invalid"), open_run(CONFIG, "data"):
        raise ValueError("invalid input")
    assert not Path("run").exists()
    with open_run(CONFIG, "data"):
        with pytest.raises(OSError, match="still going"), open_run(CONFIG, "data"):
            pass
        assert Path("run/.lock").exists()
    assert os.listdir("run") == [CONFIG_FILE]
