"""The container for models and checkpoints: a safetensors file with a format version and a checksum."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import jax
import numpy as np
import safetensors

from jaxnet.core.arrays import aligned_zeros, on_host
from jaxnet.io import limits, places
from jaxnet.io.codec import Encoder, decode
from jaxnet.io.places import FilePath

FORMAT = 1
_DTYPES = [np.dtype(kind) for kind in ("?", *"bBhHiIqQefdF", jax.numpy.bfloat16)]


class FileError(ValueError):
    """A file exists but cannot be used: it is damaged, cut short, too large, too new, or of another kind.

    The message says which, and what to do. A file that does not exist raises `FileNotFoundError` instead.

    Examples:
        >>> with open("model.safetensors", "w") as file:
        ...     print("not a model", file=file)
        >>> try:
        ...     jn.load("model.safetensors")
        ... except jn.FileError as error:
        ...     print(error)
        'model.safetensors' is truncated, damaged or not a safetensors file...
    """


def write(path: FilePath | None, **entries: Any) -> None:
    """Arrays are fetched and written one by one, where the safetensors library would need them all at once.

    Without a path nothing is written: the process only hands over its parts of arrays that others share.
    """
    encoder = Encoder()
    contents = json.dumps({name: encoder.encode(value, name) for name, value in entries.items()})
    arrays, header, size = dict(sorted(encoder.arrays.items())), {}, 0
    for name, array in arrays.items():
        if (kind := _name(array.dtype)) not in map(_name, _DTYPES):
            raise TypeError(f"cannot save '{name}', which has the dtype {array.dtype}. Convert it to floats")
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [size, size + array.nbytes]}
        size += array.nbytes

    def start(sha256: str) -> bytes:
        metadata = {"jaxnet_format": str(FORMAT), "contents": contents, "sha256": sha256}
        text = json.dumps({"__metadata__": metadata} | header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    checksum = _Checksum(contents)
    blank = start(checksum.text)
    try:
        limits.check_sizes(blank, len(blank) + size)
        limits.parse(contents)
    except ValueError as error:
        raise ValueError(f"cannot save '{path}', since it would not load: {error}") from None
    if path is None:
        for array in arrays.values():
            _fetched(array)
        return
    with places.replacing(path) as file:
        file.write(blank)
        for name, array in arrays.items():
            file.write(checksum.add(name, _fetched(array)))
        file.seek(0)
        file.write(start(checksum.text))  # as long as the blank, since every checksum has 64 digits


def _fetched(array: Any) -> np.ndarray:
    """An array's values, through a second handle on it: the first would keep them on the host for good."""
    if isinstance(array, jax.Array):
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(
            array.shape, array.sharding, shards, dtype=array.dtype
        )
    return on_host(array)


class Archive:
    """The entries of a file that is known to be intact.

    Args:
        custom: the user's own classes and functions, which are all that a file may name beyond jaxnet's.
        place: takes each array with its name as it is read, so that a device's copy can replace it.
    """

    def __init__(
        self,
        path: FilePath,
        custom: Iterable[Any] = (),
        place: Callable[[str, np.ndarray], Any] = lambda _, a: a,
    ) -> None:
        self.path, self._custom, self._arrays = path, [custom] if callable(custom) else list(custom), {}
        with places.local(path) as local, local.open("rb") as file:
            with self.blamed():
                limits.check_sizes(start := file.read(8), local.stat().st_size)
            with self.blamed("is truncated, damaged or not a safetensors file"):
                with safetensors.safe_open(local, "numpy"):  # which checks the header against the file
                    header = json.loads(file.read(int.from_bytes(start, "little")))
                metadata, offset = header.pop("__metadata__", None) or {}, file.tell()
                _check_format(path, metadata)
                checksum = _Checksum(metadata.get("contents", ""))
                for name in sorted(header):
                    checksum.add(name, array := _read(file, offset, header[name]))
                    self._arrays[name] = place(name, array)
        if metadata.get("sha256") != checksum.text:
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


def _read(file: BinaryIO, start: int, entry: dict[str, Any]) -> np.ndarray:
    """An array, in memory that JAX can take as it is. The library's own would be copied again."""
    dtype = next(dtype for dtype in _DTYPES if _name(dtype) == entry["dtype"])
    array = aligned_zeros(tuple(entry["shape"]), dtype)
    file.seek(start + entry["data_offsets"][0])
    file.readinto(array.reshape(-1).view(np.uint8).data)  # pyright: ignore[reportAttributeAccessIssue]
    return array


def _name(dtype: np.dtype) -> str:
    return {"bool": "BOOL", "bfloat16": "BF16"}.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")


def _check_format(path: FilePath, metadata: dict[str, str]) -> None:
    version = metadata.get("jaxnet_format", "")
    if not version.isdecimal() or int(version) < 1:
        raise FileError(f"'{path}' is damaged or not from jn.save. For PyTorch weights use jn.load_pytorch")
    if int(version) > FORMAT:
        raise FileError(
            f"'{path}' has the newer format {version}; this version reads {FORMAT}. Upgrade jaxnet-toolkit"
        )


class _Checksum:
    """Of the description, and then of each array in the order of their names."""

    def __init__(self, contents: str) -> None:
        self._digest = hashlib.sha256(contents.encode())

    def add(self, name: str, array: np.ndarray) -> memoryview:
        """The array's bytes, as they are stored."""
        data = np.asarray(array, array.dtype.newbyteorder("="), "C").reshape(-1).view(np.uint8).data
        self._digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        self._digest.update(data)
        return data

    @property
    def text(self) -> str:
        return self._digest.hexdigest()
