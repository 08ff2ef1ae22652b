"""A run and its directory, which is new or holds the same run, stopped before it finished."""

import json
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from filelock import Timeout

from torchml import io
from torchml.pipelines.config import CONFIG_FILE, HASH_PREFIX, RunConfig, flatten_settings
from torchml.pipelines.options import is_run_directory, validate_options
from torchml.storage.archive import FORMAT_VERSION
from torchml.storage.files import TEMPORARY_PREFIX, commit_files, hold_lock, write_atomically

ReportFunction = Callable[[str], object]

SCORES_FILE, CHECKPOINT_FILE, _LOCK_FILE = "scores.json", "checkpoint.safetensors", ".lock"
_PATH_KEYS = {"data": ("path", "pairs", "test", "gallery", "root"), "model": ("weights",)}


class RunResult(NamedTuple):
    """A finished run.

    Attributes:
        directory: The run directory.
        model: The saved model.
        scores: The content of scores.json. It is empty on every process but the main one.
    """

    directory: Path
    model: Any
    scores: dict[str, Any]


class Run:
    """Inside `open_directory`, results are written to `staging_path` and published by `commit`.

    Args:
        config: Its `out` is the run directory. By default a new one is created under runs/.
        job: As in `validate_options`.
        report: Receives each line of output.

    Attributes:
        start_version: The format version of the release that started the run.
    """

    def __init__(self, config: RunConfig, job: str, report: ReportFunction) -> None:
        validate_options(config, job)
        self.config, self.report, self.start_version = config, report, FORMAT_VERSION
        self.path = Path(config.out or "")

    @property
    def staging_path(self) -> Path:
        return self.path / f"{TEMPORARY_PREFIX}results"

    @contextmanager
    def open_directory(self, data_hash: str) -> Iterator[None]:
        """Lock the directory and record the config. Clean up on an error before a checkpoint.

        Args:
            data_hash: Identifies the inputs, which a resumed run must share with the stopped one.
        """
        settings, is_new = _resolve_settings(self.config), not self.path.exists()
        if not self.config.out:
            self.path, is_new = _create_numbered_directory(self.config), True
        (path := self.path).mkdir(parents=True, exist_ok=True)
        _require_resumable(path, settings, data_hash)
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* queries cannot be scored")  # Reported once.
            if is_new:
                stack.callback(lambda: None if any(path.iterdir()) else path.rmdir())
            try:
                stack.enter_context(hold_lock(path / _LOCK_FILE, blocking=False))
            except Timeout:
                raise OSError(f"{path} is in use by a run that is still going") from None
            _require_resumable(path, settings, data_hash)  # Another run may have just finished.
            _remove_temporary_files(path)
            stack.callback(_remove_temporary_files, path)
            header = _format_hash_line(settings, data_hash)
            header += f"# It was started in format version {self.start_version}"
            with write_atomically(path / CONFIG_FILE) as temporary_path:
                temporary_path.write_text(f"{header}\n{yaml.safe_dump(settings, sort_keys=False)}")
            self.staging_path.mkdir()
            try:
                yield
            except (ValueError, OSError, MemoryError):
                if _list_files(path) == [CONFIG_FILE]:
                    (path / CONFIG_FILE).unlink()
                raise

    def commit(self, model: Any, scores: dict[str, Any], gallery: Any = None) -> RunResult:
        """Save the results, and publish the staged files, ending with the model and scores.json."""
        io.save_run(model, self.staging_path)
        if gallery is not None:
            io.save(gallery, self.staging_path / io.GALLERY_FILE)
        (self.staging_path / SCORES_FILE).write_text(json.dumps(scores, indent=2) + "\n")
        commit_files(self.staging_path, self.path, io.MODEL_FILE, SCORES_FILE)
        (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
        self.report(f"Saved the run in {self.path}")
        return RunResult(self.path, model, scores)


def _remove_temporary_files(path: Path) -> None:
    for entry in path.glob(f"{TEMPORARY_PREFIX}*"):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _format_hash_line(settings: dict[str, Any], data_hash: str) -> str:
    """The hash detects a change to the data, or an edit of the recorded config."""
    digest = sha256(repr([data_hash, _select_result_settings(settings)]).encode()).hexdigest()
    return f"{HASH_PREFIX}{digest[:32]}\n"


def _resolve_settings(config: RunConfig) -> dict[str, Any]:
    """Return the sections that training reads, as JSON types with absolute paths."""
    settings = json.loads(json.dumps(asdict(config), default=str))
    for name, keys in _PATH_KEYS.items():
        paths = {key: settings[name][key] for key in keys}
        settings[name] |= {key: str(Path(path).absolute()) for key, path in paths.items() if path}
    return {name: settings[name] for name in ("data", "model", "loss", "train")}


def _select_result_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that affect the result, by dotted key."""
    return {key: value for key, value in flatten_settings(settings).items() if key != "data.cache"}


def _create_numbered_directory(config: RunConfig) -> Path:
    name = Path(config.data.path).resolve().stem if config.data.path else config.data.name
    for number in count(1):
        with suppress(FileExistsError):
            (path := Path("runs", f"{name}-{number}")).mkdir(parents=True)
            break
    return path


def _list_files(path: Path) -> list[str]:
    names = (entry.name for entry in path.iterdir())
    return [name for name in names if not name.startswith((TEMPORARY_PREFIX, _LOCK_FILE))]


def _require_resumable(path: Path, settings: dict[str, Any], data_hash: str) -> None:
    """Raise unless the directory is unused, or holds an unfinished run of the same inputs."""
    files, is_run = _list_files(path), is_run_directory(path)
    if not files or (is_run and files == [CONFIG_FILE]):
        return
    if not is_run or SCORES_FILE in files:
        content = "a finished run" if is_run else "other files"
        raise FileExistsError(f"{path} holds {content}, so name a new directory with --out")
    recorded = yaml.safe_load(text := (path / CONFIG_FILE).read_text())
    # A key that is newer than the run counts as its default. A migration sets model.features.
    expected = _select_result_settings(_resolve_settings(RunConfig()))
    expected |= {"model.features": settings["model"]["features"]} | flatten_settings(recorded)
    for key, value in _select_result_settings(settings).items():
        if expected[key] != value:
            cause = f"{path} was started with {key}={expected[key]}, not {value}"
            raise ValueError(f"{cause}. Use that setting, or name a new directory with --out")
    if not text.startswith(_format_hash_line(recorded, data_hash)):
        raise ValueError(f"the data, weights or config have changed since {path} was started")
