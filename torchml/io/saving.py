"""Save a model to a file or a run directory, and load it."""

import os
import weakref
from contextlib import suppress
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from torchml import search
from torchml.io import modules
from torchml.io.migrations import migrate_content
from torchml.io.schemas import GALLERY, require_fields
from torchml.storage import archive
from torchml.storage.files import commit_files, prepare_replacement, stage_files

MODEL_FILE, SAMPLES_FILE = "model.safetensors", "training_rows.safetensors"
GALLERY_FILE = "gallery.safetensors"
# Holds the new training data while `save_run` replaces the model file.
_PENDING_SAMPLES_FILE = f".pending-{SAMPLES_FILE}"

# For each live object, by `id`: the checksum of each file when the object last matched that file.
_known_checksums: dict[int, dict[Path, str | None]] = {}


def save(model: Any, path: str | PathLike[str]) -> None:
    """Write a model or a gallery to one safetensors file.

    An existing file is replaced atomically and keeps its permissions.

    Args:
        model: A fitted estimator, a `TableModel`, a `Gallery`, or a module made of torchml's
            layers and networks.
        path: The file to write.

    Raises:
        OSError: If `model` was loaded from `path`, and the file has changed since. For a
            `Gallery`, an earlier save to `path` counts as a load.

    Examples:
        >>> import tempfile, torchml
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     torchml.save(torchml.nn.Mahalanobis(4), f"{directory}/layer.safetensors")
        ...     torchml.load(f"{directory}/layer.safetensors").in_features
        4
    """
    if (path := Path(path)).is_dir():
        raise IsADirectoryError(f"{path} is a directory. Name a file, such as {MODEL_FILE}")
    with stage_files(path) as staging_directory:
        _require_unchanged_file(model, path)
        checksum = _write_model(model, staging_directory / path.name, None)
        commit_files(staging_directory, path.parent)
        _record_checksum(model, path, checksum)


def save_run(model: Any, folder: str | PathLike[str]) -> None:
    """Write model.safetensors, with any training data apart in training_rows.safetensors.

    The two files change together: after an interruption, and during the call, `load` returns
    either the previous model or the new one, with its own training data.

    Args:
        model: As for `save`.
        folder: The output directory.
    """
    model_path, samples_path = Path(folder, MODEL_FILE), Path(folder, SAMPLES_FILE)
    with stage_files(model_path) as staging_directory:
        _require_unchanged_file(model, model_path)
        _resolve_pending_samples(model_path)
        staged_samples = staging_directory / _PENDING_SAMPLES_FILE
        checksum = _write_model(model, staging_directory / MODEL_FILE, staged_samples)
        if has_samples := staged_samples.exists():
            # A new file of training data is as private as the model file, which may have held it.
            prepare_replacement(
                staged_samples, samples_path if samples_path.exists() else model_path
            )
            os.replace(staged_samples, model_path.with_name(_PENDING_SAMPLES_FILE))
        try:
            commit_files(staging_directory, model_path.parent)
        finally:
            _resolve_pending_samples(model_path)
        if not has_samples:  # Any such file belongs to the previous model.
            samples_path.unlink(missing_ok=True)
        _record_checksum(model, model_path, checksum)


def load(path: str | PathLike[str]) -> Any:
    """Load a model or a gallery. Nothing is unpickled or downloaded.

    Args:
        path: A file that `save` wrote, or a run directory.

    Returns:
        The saved object, on the CPU. A module is in evaluation mode.

    Raises:
        ValueError: If the file is corrupt, has a newer format, or holds no model.
    """
    if (path := Path(path)).is_dir() and not (path := path / MODEL_FILE).exists():
        raise FileNotFoundError(f"{path.parent} has no {MODEL_FILE}, so it is not a finished run")
    while True:
        kind, content, version, checksum = archive.read_archive(path)
        if kind not in ("module", "estimator", "table", "gallery"):
            raise ValueError(f"{path} holds a {kind}, not a model")
        samples_checksum = _get_samples_checksum(content)
        training_data = _read_training_data(path, samples_checksum) if samples_checksum else None
        # A concurrent `save_run` may have replaced both files after the first was read.
        if training_data or not samples_checksum or _read_checksum(path) == checksum:
            break
    samples_path = path.with_name(SAMPLES_FILE)
    if samples_checksum and not training_data and samples_path.exists():
        raise ValueError(f"{samples_path} holds the training rows of another model")
    try:
        content = migrate_content(kind, content, version)
        if kind == "module":
            model: Any = modules.deserialize_module(content)
        elif kind == "gallery":
            require_fields("the gallery", content, GALLERY)
            model = search.Gallery.from_state(content)
        else:
            from torchml.io.fitted import deserialize_model

            model = deserialize_model(kind, content, samples_path, training_data)
    except (ValueError, *archive.STRUCTURE_ERRORS) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error
    _record_checksum(model, path, checksum, is_load=True)
    return model


def _write_model(model: Any, path: Path, samples_path: Path | None) -> str:
    """Write `path`, and any training data to `samples_path` if it is set. Return the checksum."""
    if isinstance(model, nn.Module):
        return archive.write_in_place(path, "module", modules.serialize_module(model))
    if isinstance(model, search.Gallery):
        return archive.write_in_place(path, "gallery", model.state())
    from torchml.io.fitted import serialize_model  # A module needs no scikit-learn or pandas.

    return archive.write_in_place(path, *serialize_model(model, samples_path))


def _read_checksum(path: Path) -> str | None:
    return archive.read_metadata(path).get("checksum")


def _get_samples_checksum(content: dict[str, Any]) -> str | None:
    """The checksum of the separate file with a model's training data, if it has one."""
    location = (content.get("estimator") or content).get("training_rows")
    return None if location in ("included", "left out") else location


def _read_training_data(model_path: Path, checksum: str) -> dict[str, Any] | None:
    """Read the training data with `checksum`, from beside `model_path` or its symlink target."""
    # A concurrent save renames the pending file to `SAMPLES_FILE`, so try the pending file first.
    names = _PENDING_SAMPLES_FILE, SAMPLES_FILE
    for path, name in product([model_path, model_path.resolve()], names):
        with suppress(FileNotFoundError):
            if (saved := archive.read_archive(path.with_name(name))).checksum == checksum:
                return saved.content
    return None


def _resolve_pending_samples(model_path: Path) -> None:
    """Complete a `save_run` that has replaced the model file, or else roll it back."""
    if not (pending_path := model_path.with_name(_PENDING_SAMPLES_FILE)).exists():
        return
    content = archive.read(model_path)[1] if model_path.exists() else {}
    if _get_samples_checksum(content) == _read_checksum(pending_path):
        os.replace(pending_path, model_path.with_name(SAMPLES_FILE).resolve())
    else:
        pending_path.unlink()


def _require_unchanged_file(model: Any, path: Path) -> None:
    checksums, key = _known_checksums.get(id(model), {}), path.resolve()
    if key in checksums and path.exists() and _read_checksum(path) != checksums[key]:
        advice = "Load the file again and repeat your changes, or delete it to overwrite it"
        raise OSError(f"{path} has changed since this object was loaded or saved. {advice}")


def _record_checksum(model: Any, path: Path, checksum: str | None, is_load: bool = False) -> None:
    # A save alone enables the `_require_unchanged_file` check only for a `Gallery`, whose file may
    # have concurrent writers. Other models may overwrite each other at one path.
    checksums = _known_checksums.get(id(model), {})
    if is_load or path.resolve() in checksums or isinstance(model, search.Gallery):
        if not checksums:
            weakref.finalize(model, _known_checksums.pop, id(model), None)
        _known_checksums.setdefault(id(model), {})[path.resolve()] = checksum
