"""The container for models and checkpoints: a safetensors file with a format version and a checksum."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxnet.io import limits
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
    data = safetensors.numpy.save(encoder.arrays, metadata)
    try:
        limits.check_sizes(data, len(data))
        limits.parse(contents)
    except ValueError as error:
        raise ValueError(f"cannot save '{path}', since it would not load: {error}") from None
    write_atomically(path, data)


class Archive:
    """The entries of a file that is known to be intact.

    Args:
        custom: the user's own classes and functions, which are all that a file may name beyond jaxnet's.
    """

    def __init__(self, path: FilePath, custom: Iterable[Any] = ()) -> None:
        self.path, self._custom = path, [custom] if callable(custom) else list(custom)
        if not Path(path).is_file():
            problem = IsADirectoryError if Path(path).is_dir() else FileNotFoundError
            raise problem(f"there is no file at '{Path(path).absolute()}'")
        with open(path, "rb") as raw, self.blamed():
            limits.check_sizes(raw.read(8), Path(path).stat().st_size)
        with self.blamed("is truncated, damaged or not a safetensors file"):
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_format(path, metadata)
                self._arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            intact = metadata.get("sha256") == _checksum(metadata.get("contents", ""), self._arrays)
        if not intact:
            raise FileError(f"'{path}' is damaged: its checksum does not match. Restore it from a copy")
        with self.blamed():
            self._contents = {**limits.parse(metadata["contents"])}

    def __contains__(self, name: str) -> bool:
        return name in self._contents

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise FileError(f"'{self.path}' holds no {name}, only {[*self._contents]!r:.200}")
        with self.blamed():
            return decode(self._contents[name], name, self._arrays, self._custom)

    @contextmanager
    def blamed(self, verdict: str = "cannot be loaded") -> Iterator[None]:
        """A file may hold anything, so any error in reading it is the file's."""
        try:
            yield
        except FileError:
            raise
        except Exception as error:
            raise FileError(f"'{self.path}' {verdict}: {str(error) or type(error).__name__:.500}") from error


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


def write_atomically(path: FilePath, data: bytes) -> None:
    """Whatever happens, `path` holds either all of its old bytes or all of the new ones."""
    path = Path(path).resolve()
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
