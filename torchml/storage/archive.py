"""The file format: a safetensors file whose metadata holds nested values as JSON.

Tensors and numeric arrays are stored under their dotted path in the content. In the JSON, a list
is a list, and every object is a type tag with its value, such as {"tensor": "state.weight"}.
The checksum is the SHA-256 of the whole file, computed with its own digits set to zero.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from hashlib import sha256
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any, BinaryIO, NamedTuple
from uuid import UUID

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from torchml.storage.files import write_atomically

FORMAT_VERSION = 3
# The exceptions that content of an unexpected structure causes.
STRUCTURE_ERRORS = LookupError, TypeError, AttributeError, RuntimeError, SyntaxError
# Replaces the 64 hexadecimal digits of the checksum while the file is hashed.
_ZERO_CHECKSUM = "0" * 64
# A safetensors file starts with its header length, as a little-endian 64-bit integer.
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


class Archive(NamedTuple):
    """A decoded file.

    Attributes:
        kind: What the content describes, such as "module" or "checkpoint".
        content: The nested values, with tensors on the CPU.
        version: The format version that the file was written in.
        checksum: The file's checksum, or None in version 1.
    """

    kind: str
    content: dict[str, Any]
    version: int
    checksum: str | None


def write(path: Path, kind: str, content: dict[str, Any]) -> str:
    """Replace `path` atomically with an archive of `content`, and return its checksum."""
    with write_atomically(path) as temporary_path:
        return write_in_place(temporary_path, kind, content)


def write_in_place(path: Path, kind: str, content: dict[str, Any]) -> str:
    """Like `write`, for a `path` that is already in a staging directory."""
    tensors: dict[str, Tensor] = {}
    metadata = {"format_version": str(FORMAT_VERSION), "torchml": kind, "checksum": _ZERO_CHECKSUM}
    metadata["content"] = json.dumps(_encode_value(content, "", tensors, {}))
    data = safetensors.torch.save(tensors, metadata)
    checksum = sha256(data).hexdigest()
    with path.open("wb") as file:
        file.write(data)
        file.seek(data.index(_format_checksum_entry(_ZERO_CHECKSUM)))
        file.write(_format_checksum_entry(checksum))
    return checksum


def read(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the `kind` and `content` of `read_archive(path)`."""
    return read_archive(path)[:2]


def read_archive(path: Path) -> Archive:
    """Read and verify a file. It is opened once, so a concurrent `write` does not affect it.

    Raises:
        ValueError: If the file is corrupt, has a newer format, or was not saved by torchml.
    """
    with _open_file(path) as file:
        metadata = _read_metadata(file)
        if not {"torchml", "checksum"} & metadata.keys():
            raise NotImplementedError("holds weights, but was not saved by torchml")
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise NotImplementedError(f"has the newer format version {version}. Upgrade torchml")
        header_end = file.tell()
        file.seek(0)
        data = file.read()
        # Corruption of only the version, or of only the checksum's key, leaves this check on.
        if version != 1 or "checksum" in metadata:
            entry, zero_entry = map(_format_checksum_entry, (metadata["checksum"], _ZERO_CHECKSUM))
            digest = sha256(data[:header_end].replace(entry, zero_entry, 1))
            digest.update(memoryview(data)[header_end:])
            if digest.hexdigest() != metadata["checksum"]:
                raise ValueError("its checksum does not match")
        tensors = safetensors.torch.load(data)
        del data
        for name, tensor in tensors.items():
            tensors[name] = tensor.clone()  # A tensor over a Python buffer cannot be resized.
            if version == 1 and tensor.is_floating_point() and not tensor.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinite values")
        content = _decode_value(json.loads(metadata["content"]), tensors)
        return Archive(metadata["torchml"], content, version, metadata.get("checksum"))


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file, without reading or verifying its tensors."""
    with _open_file(path) as file:
        return _read_metadata(file)


def is_archive(path: Path) -> bool:
    """Whether torchml wrote this safetensors file, even if it has been corrupted since."""
    return bool({"torchml", "checksum"} & read_metadata(path).keys())


@contextmanager
def _open_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path`, and turn each decoding error into a `ValueError` that names it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        with path.open("rb") as file:
            yield file
    except NotImplementedError as error:  # The file may be intact.
        raise ValueError(f"{path} {error}") from None
    except (SafetensorError, ValueError, *STRUCTURE_ERRORS) as error:
        raise ValueError(f"{path} is truncated, damaged or not a torchml file ({error})") from None


def _read_metadata(file: BinaryIO) -> dict[str, str]:
    header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if header_length > _MAX_HEADER_BYTES:
        raise ValueError("it has no safetensors header")
    return json.loads(file.read(header_length)).get("__metadata__") or {}


def _format_checksum_entry(checksum: str) -> bytes:
    return f'"checksum":"{checksum}"'.encode()


def _encode_value(value: Any, path: str, tensors: dict[str, Tensor], arrays: dict[int, Any]) -> Any:
    """Convert nested values to tagged JSON, and add their numeric arrays to `tensors`.

    `arrays` maps the `id` of each array seen so far to its path and the array.
    """

    def encode_child(key: Any, child: Any) -> Any:
        return _encode_value(child, f"{path}.{key}".lstrip("."), tensors, arrays)

    def encode_items(values: Any) -> list[Any]:
        return [encode_child(index, item) for index, item in enumerate(values)]

    match value:
        case np.datetime64():
            return {"datetime": str(value.astype("datetime64[us]"))}
        case np.generic():
            return _encode_value(value.item(), path, tensors, arrays)
        case None | bool() | int() | float() | str():
            return value
        case list():
            return encode_items(value)
        case tuple():
            return {"tuple": encode_items(value)}
        case dict():
            return {"dict": [[key, encode_child(key, item)] for key, item in value.items()]}
        case Tensor():
            tensors[path] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": path}
        case np.ndarray() if value.dtype.kind in "OUS":
            return {"values": [value.dtype.str, value.shape, encode_items(value.ravel())]}
        case np.ndarray():
            # An array that occurs twice, such as a gallery shared by tasks, is stored once.
            name, _ = arrays.setdefault(id(value), (path, value))
            if name == path:
                numeric = value.view(np.int64) if value.dtype.kind in "mM" else value
                tensors[name] = torch.from_numpy(numeric.copy())
            return {"array": [name, value.dtype.str]}
        case _ if type(value).__name__ == "Interval":  # A label from `pandas.cut`.
            return {"interval": encode_items([value.left, value.right, value.closed])}
        case bytes():
            return {"bytes": value.hex()}
        case PurePath():
            return {"path": value.as_posix()}
        case UUID():
            return {"uuid": value.hex}
        case date():
            return {"datetime" if isinstance(value, datetime) else "date": value.isoformat()}
        case np.random.RandomState():
            return {"random": encode_items(value.get_state())}
    raise TypeError(f"{path} is a {type(value).__name__}, which cannot be saved without pickle")


def _decode_value(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case list():
            return [_decode_value(item, tensors) for item in node]
        case {"tuple": items}:
            return tuple(_decode_value(items, tensors))
        case {"dict": items}:
            return {key: _decode_value(value, tensors) for key, value in items}
        case {"tensor": name}:
            return tensors[name]
        case {"array": [name, dtype]}:
            # Only datetime64 and timedelta64 are stored in another dtype.
            casting: Any = "unsafe" if np.dtype(dtype).kind in "mM" else "no"
            return tensors[name].numpy().astype(dtype, casting=casting, copy=False)
        case {"values": [dtype, shape, items]}:
            return np.fromiter(_decode_value(items, tensors), dtype, len(items)).reshape(shape)
        case {"interval": arguments}:
            return import_module("pandas").Interval(*_decode_value(arguments, tensors))
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"path": text}:
            return Path(text)
        case {"uuid": digits}:
            return UUID(digits)
        case {"datetime": text}:
            return datetime.fromisoformat(text)
        case {"date": text}:
            return date.fromisoformat(text)
        case {"random": state}:
            generator = np.random.RandomState()
            generator.set_state(tuple(_decode_value(state, tensors)))
            return generator
        case dict():
            raise KeyError(*node)
    return node
