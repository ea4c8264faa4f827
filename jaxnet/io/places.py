"""Where files lie: on this machine, or at a URL such as `gs://bucket/run`, which fsspec reaches.

Only `FileNotFoundError` means that a file is absent. `isfile` and `exists` answer False after other failures
too, and a run that believed them would start afresh and overwrite its checkpoint.
"""

import os
import posixpath
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from jaxnet.core.extras import require_extra

FilePath = str | os.PathLike[str]

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+-]+:(?P<slashes>/+)")
_CACHES = {"simplecache", "filecache", "blockcache", "cached"}

# Saving is refused on all other file systems: fsspec promises neither atomic uploads nor atomic renames.
_BUCKETS = {"s3", "gs", "abfs"}  # an object appears only once it is whole
_RENAMING = {"sftp"}  # its driver's `mv` is a POSIX rename, which replaces the target atomically
_WRITABLE = _BUCKETS | _RENAMING | {"memory"}

_ACCESS_TIMES = {"time", "atime", "accessTime", "last_accessed_on"}  # keys of `info` that a read changes


def inside(folder: FilePath, name: str) -> str:
    """The path or URL of a file in a folder."""
    place = _parse(folder)
    if isinstance(place, Path):
        return str(place / name)
    # In a chain such as `zip://folder::s3://bucket/archive.zip`, the first URL names the folder.
    protocol, _, rest = place.partition("://")
    path, separator, container = rest.partition("::")
    return f"{protocol}://{posixpath.join(path, name)}{separator}{container}"


def stamp(path: FilePath) -> Any:
    """Something that changes whenever the file is written, or None if there is no file.

    Raises:
        OSError: if it is a folder, or if it is not known whether the file is there.
    """
    place = _parse(path)
    try:
        if isinstance(place, str):
            return _Remote(place).stamp()
        status = _file_status(place)
        return status.st_ino, status.st_mtime_ns
    except FileNotFoundError:
        return None


def files_in(folder: FilePath) -> list[str]:
    """The sorted names of the files directly in a folder. An absent folder has none.

    Raises:
        OSError: if the folder cannot be listed.
    """
    place = _parse(folder)
    try:
        if isinstance(place, str):
            return sorted(_Remote(place).file_names())
        with os.scandir(place) as entries:
            return sorted(entry.name for entry in entries if entry.is_file())
    except FileNotFoundError:
        return []


@contextmanager
def local(path: FilePath) -> Iterator[Path]:
    """The file on this machine, for as long as it is needed."""
    place = _parse(path)
    if isinstance(place, Path):
        _file_status(place)
        yield place
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        _Remote(place).download(copy)
        yield copy


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file to write. Whatever happens, `path` holds either all of its old bytes or all of the new ones.

    Raises:
        OSError: before anything is written, if the file system cannot promise that.
    """
    place = _parse(path)
    if isinstance(place, str):
        remote = _Remote(place, writing=True)
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "copy")
            with copy.open("wb") as file:
                yield file
            remote.upload(copy)
        return
    path = place.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(_partial_name(path.name))
    try:
        with partial.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}; nothing was changed", str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def claimed(folder: FilePath) -> Iterator[bool]:
    """Hold a folder for one run, and clear it of killed runs' partial files. False if another run holds it.

    Remote folders, Windows and some network disks have no such locks, and there every claim succeeds.

    Raises:
        OSError: if the folder is in a missing bucket, or on a file system that cannot save atomically.
    """
    folder = _parse(folder)
    if isinstance(folder, str):
        _Remote(folder, writing=True).check_folder()
        yield True
        return
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not unlock it while a data loader's forked workers share the handle.
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)
            except BlockingIOError:
                yield False
                return
            except OSError:  # this disk has no locks
                pass
        for partial in folder.glob(".*.safetensors.*.partial"):
            partial.unlink(missing_ok=True)
        yield True


def _parse(path: FilePath) -> Path | str:
    """A local path as a `Path`, or a remote URL as a string.

    Caches are dropped from a chained URL, since they would serve a file that has since been replaced.
    """
    given = os.fspath(path)
    *wrappers, target = given.split("::")
    kept = [link for link in wrappers if link.removesuffix("://") not in _CACHES]
    text = "::".join([*kept, target])
    url = _URL.match(text)
    if url is None:
        return Path(text).expanduser()
    if url["slashes"] == "/":
        raise ValueError(
            f"'{given}' looks like a URL that pathlib has taken a slash from. Give it as a string"
        )
    protocol, _, rest = text.partition("://")
    if protocol not in ("file", "local"):
        return text
    if sys.platform == "win32":
        rest = re.sub(r"^/(?=[A-Za-z]:)", "", rest)  # file:///C:/folder
    return Path(rest).expanduser()


def _file_status(path: Path) -> os.stat_result:
    """The status of a regular file. Anything else at the path is an error."""
    try:
        status = path.stat()
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no file at '{path.absolute()}'") from None
    if stat.S_ISDIR(status.st_mode):
        raise _is_a_folder(path.absolute())
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"'{path.absolute()}' is not a regular file")
    return status


def _is_a_folder(path: FilePath) -> IsADirectoryError:
    return IsADirectoryError(f"there is no file at '{path}': it is a folder")


def _partial_name(name: str) -> str:
    return f".{name}.{secrets.token_hex(4)}.partial"


def _protocols(driver: type) -> set[str]:
    """The protocols of a driver and of its base classes, so that a subclass is treated like its base."""
    found: set[str] = set()
    for base in driver.__mro__:
        protocol = vars(base).get("protocol")
        if isinstance(protocol, str):
            found.add(protocol)
        elif isinstance(protocol, tuple | list):
            found.update(protocol)
    return found


class _Remote:
    """A file or folder at a URL. Whatever its driver raises becomes an `OSError` that names the URL."""

    def __init__(self, url: str, writing: bool = False) -> None:
        require_extra("cloud", f"'{url}'", "fsspec")
        import fsspec

        protocol = url.partition(":")[0]
        self.url = url
        self.protocols = _protocols(fsspec.get_filesystem_class(protocol))
        if writing and not self.protocols & _WRITABLE:
            raise OSError(
                f"cannot save to '{url}': '{protocol}' is not known to replace a file atomically. "
                "Save to a local path, or to an s3://, gs://, az:// or sftp:// URL"
            )
        with self._request("reach"):
            self.system, self.path = fsspec.url_to_fs(url)
            self.system.invalidate_cache()  # fsspec reuses file systems, which remember listings

    def stamp(self) -> str:
        with self._request("read", may_be_absent=True):
            info = self.system.info(self.path)
            if "memory" in self.protocols and info["type"] == "file":  # its `info` has no time of writing
                info |= {"modified": self.system.modified(self.path)}
        if info["type"] == "directory":
            raise _is_a_folder(self.url)
        return repr({key: info[key] for key in sorted(info) if key not in _ACCESS_TIMES})

    def file_names(self) -> list[str]:
        with self._request("list", may_be_absent=True):
            entries = self.system.ls(self.path, detail=True)
        paths = [entry["name"] for entry in entries if entry["type"] != "directory"]
        if paths == [self.path]:  # fsspec lists a file as itself
            raise NotADirectoryError(f"'{self.url}' is a file, not a folder")
        # An object whose name ends in a slash only marks a folder.
        return [posixpath.basename(path) for path in paths if not path.endswith("/")]

    def download(self, copy: Path) -> None:
        with self._request("read", may_be_absent=True):
            self.system.get_file(self.path, str(copy))
        if copy.is_dir():  # what `get_file` makes of a folder
            raise _is_a_folder(self.url)

    def upload(self, copy: Path) -> None:
        """`put_file` makes any folders that it needs. `makedirs` would also create a mistyped bucket."""
        with self._request("save to"):
            if self.protocols & _RENAMING:
                self._upload_and_rename(copy, self.path)
            else:
                self.system.put_file(str(copy), self.path)

    def check_folder(self) -> None:
        """Raise now what the first save into this folder would raise after hours of training."""
        if self.protocols & _BUCKETS:
            self._check_bucket()
        elif self.protocols & _RENAMING:
            self._check_rename()

    def _check_bucket(self) -> None:
        bucket = self.path.partition("/")[0]
        try:
            try:
                self.system.info(bucket)
            except FileNotFoundError:  # gcsfs also says so of an empty bucket whose settings it may not read
                self.system.ls(bucket)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"cannot save to '{self.url}': there is no bucket '{bucket}'") from error
        except Exception:
            # Credentials may cover the folder but not its bucket. Other failures recur when a file is read.
            return

    def _check_rename(self) -> None:
        """Replace a scratch file, since some servers cannot rename onto an existing one."""
        scratch = posixpath.join(self.path, _partial_name("probe"))
        with tempfile.TemporaryDirectory() as folder, self._request("replace files atomically in"):
            empty = Path(folder, "empty")
            empty.touch()
            try:
                self.system.put_file(str(empty), scratch)
                self._upload_and_rename(empty, scratch)
            finally:
                self._discard(scratch)

    def _upload_and_rename(self, copy: Path, target: str) -> None:
        folder, name = posixpath.split(target)
        partial = posixpath.join(folder, _partial_name(name))
        try:
            self.system.put_file(str(copy), partial)
            self.system.mv(partial, target)
        except BaseException:
            self._discard(partial)
            raise

    def _discard(self, path: str) -> None:
        with suppress(Exception):  # a failure here would hide the one that matters
            self.system.rm_file(path)

    @contextmanager
    def _request(self, action: str, may_be_absent: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = self._cause(error)
            if may_be_absent and isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(f"there is no file at '{self.url}'") from error
            raise OSError(f"cannot {action} '{self.url}': {type(cause).__name__}: {cause}") from error

    def _cause(self, error: Exception) -> BaseException:
        """What went wrong. The HTTP driver's `info` wraps every failure in a `FileNotFoundError`."""
        cause = error.__cause__
        if "http" in self.protocols and cause is not None and getattr(cause, "status", None) != 404:
            return cause
        return error
