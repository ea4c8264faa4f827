"""The container for models and checkpoints: a safetensors file with a format version and a checksum."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxnet.io.codec import Encoder, decode

FORMAT = 1
FilePath = str | os.PathLike[str]


class FileError(ValueError):
    """A file exists but cannot be used."""


def write(path: FilePath, **entries: Any) -> None:
    encoder = Encoder()
    contents = json.dumps({name: encoder.encode(value, name) for name, value in entries.items()})
    metadata = {
        "jaxnet_format": str(FORMAT),
        "contents": contents,
        "sha256": _checksum(contents, encoder.arrays),
    }
    _replace(Path(path).resolve(), safetensors.numpy.save(encoder.arrays, metadata))


def read(path: FilePath, names: Iterable[str], custom: Iterable[Any] = ()) -> dict[str, Any]:
    """The named entries of a file, once all of it is known to be intact."""
    if not Path(path).is_file():
        problem = IsADirectoryError if Path(path).is_dir() else FileNotFoundError
        raise problem(f"there is no file at '{Path(path).absolute()}'")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise FileError(f"'{path}' is truncated, damaged or not a safetensors file ({error})") from None
    if metadata.get("sha256") != _checksum(metadata.get("contents", ""), arrays):
        raise FileError(f"'{path}' is damaged: its checksum does not match. Restore it from a copy")
    contents = json.loads(metadata["contents"])
    for name in names:
        if name not in contents:
            raise FileError(f"'{path}' holds no {name}, only: {', '.join(contents)}")
    try:
        return {name: decode(contents[name], arrays, custom) for name in names}
    except (LookupError, TypeError) as error:
        raise FileError(f"cannot load '{path}': {error}") from error


def _check_format(path: FilePath, metadata: dict[str, str]) -> None:
    version = metadata.get("jaxnet_format", "")
    if not version.isdecimal() or int(version) < 1:
        raise FileError(f"'{path}' is damaged or not from jn.save. For PyTorch weights use jn.load_pytorch")
    if int(version) > FORMAT:
        raise FileError(
            f"'{path}' has the newer format {version}; this version reads {FORMAT}. Upgrade jaxnet-toolkit"
        )


def _checksum(contents: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(contents.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _replace(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either all of its old bytes or all of the new ones."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}; nothing was changed", str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partial(path: Path) -> None:
    """Delete what killed processes left of their attempts to write `path`."""
    for partial in path.parent.glob(f".{path.name}.*.partial"):
        partial.unlink(missing_ok=True)
