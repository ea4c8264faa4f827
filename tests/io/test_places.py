"""Local and remote files, with stand-ins for fsspec's drivers that are built on its memory file system."""

import errno
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jaxnet.io import places


class DriverError(Exception):
    """Like gcsfs's HttpError, it is not an OSError."""


class Store(MemoryFileSystem):
    """Records the requests that it is sent, and raises `failures[method]` if there is one."""

    protocol = "store"
    requests: list[str]
    failures: dict[str, BaseException]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])

    def request(self, method):
        self.requests.append(method)
        if method in self.failures:
            raise self.failures[method]

    def info(self, path, **options):
        self.request("info")
        return super().info(path, **options)

    def ls(self, path, detail=True, **options):
        self.request("ls")
        return super().ls(path, detail, **options)

    def isfile(self, path):
        return self._strip_protocol(path) in self.store

    def get_file(self, rpath, lpath, **options):
        self.request("get_file")
        Path(lpath).write_bytes(self.cat_file(rpath))

    def put_file(self, lpath, rpath, **options):
        self.request("put_file")
        self.pipe_file(rpath, Path(lpath).read_bytes())


class S3(Store):
    """As in s3fs, paths start with the bucket, `makedirs` creates one, and an upload does not."""

    protocol = "s3"

    @classmethod
    def _strip_protocol(cls, path):
        return path.rpartition("://")[2].strip("/")

    def makedirs(self, path, exist_ok=False):
        self.pseudo_dirs.append(path.partition("/")[0])

    def put_file(self, lpath, rpath, **options):
        if rpath.partition("/")[0] not in self.pseudo_dirs:
            raise FileNotFoundError("The specified bucket does not exist")
        super().put_file(lpath, rpath)


class Sftp(Store):
    """Writes in place, so that a failed upload leaves a part, and reports when a file was last read."""

    protocol = "sftp"

    def put_file(self, lpath, rpath, **options):
        self.pipe_file(rpath, Path(lpath).read_bytes()[:1])
        super().put_file(lpath, rpath)

    def mv(self, old, new):
        if new in self.store:
            self.request("overwrite")
        self.store[new] = self.store.pop(old)

    def info(self, path, **options):
        return super().info(path) | {"time": self.requests.count("get_file")}


class Unknown(fsspec.AbstractFileSystem):
    protocol = "unknown"


@pytest.fixture(autouse=True)
def drivers(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    fresh = {"store": {}, "pseudo_dirs": ["", "bucket"], "requests": [], "failures": {}}
    for name, value in fresh.items():
        monkeypatch.setattr(Store, name, value, raising=False)
    for driver in Store, S3, Sftp, Unknown:
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, driver.protocol, driver)
        driver.clear_instance_cache()


def write(path, data=b"old"):
    with places.replacing(path) as file:
        file.write(data)


def read(path):
    with places.local(path) as copy:
        return copy.read_bytes()


def claim(folder):
    with places.claimed(folder) as held:
        return held


@pytest.fixture(params=["", "file://", "memory://", "s3://bucket", "sftp://", "simplecache::s3://bucket"])
def folder(request, tmp_path):
    return f"{request.param}{tmp_path}/run"


def test_a_file_is_written_stamped_read_and_listed(folder):
    path = places.inside(folder, "b")
    assert places.stamp(path) is None
    assert places.files_in(folder) == []
    with pytest.raises(FileNotFoundError, match=r"there is no file at '.*run/b'"):
        read(path)
    assert claim(folder)
    write(path)
    first = places.stamp(path)
    assert read(path) == b"old"
    assert first
    assert places.stamp(path) == first
    write(path, b"new")
    assert places.stamp(path) != first
    assert read(path) == b"new"
    write(places.inside(folder, "a"))
    write(places.inside(folder, "below/c"))
    assert places.files_in(folder) == ["a", "b"]


def test_files_and_folders_are_not_taken_for_each_other(folder):
    write(path := places.inside(folder, "a"))
    with pytest.raises(IsADirectoryError):
        places.stamp(folder)
    with pytest.raises(NotADirectoryError):
        places.files_in(path)


@pytest.mark.parametrize("prefix", ["", "memory://"])
def test_a_folder_cannot_be_read(prefix, tmp_path):
    write(f"{prefix}{tmp_path}/a")
    with pytest.raises(IsADirectoryError):
        read(f"{prefix}{tmp_path}")


def test_a_writer_that_fails_changes_nothing(folder):
    write(path := places.inside(folder, "a"))
    with pytest.raises(KeyError), places.replacing(path) as file:
        file.write(b"half")
        raise KeyError
    assert read(path) == b"old"
    assert places.files_in(folder) == ["a"]


@pytest.mark.parametrize("error", [PermissionError("403"), OSError("503"), DriverError("quota")], ids=str)
@pytest.mark.parametrize(
    ("function", "method"),
    [(places.stamp, "info"), (places.files_in, "ls"), (read, "get_file"), (write, "put_file")],
)
def test_a_failed_request_is_not_an_absent_file(function, method, error):
    Store.failures[method] = error
    with pytest.raises(OSError, match=f"'store://run/a': {type(error).__name__}: {error}") as caught:
        function("store://run/a")
    assert not isinstance(caught.value, FileNotFoundError)
    assert caught.value.__cause__ is error


def test_missing_credentials_are_not_an_absent_file(monkeypatch):
    def connect(self):
        raise FileNotFoundError("key.json")

    monkeypatch.setattr(Store, "__init__", connect)
    with pytest.raises(OSError, match=r"cannot reach 'store://a'.*key\.json"):
        places.stamp("store://a")


@pytest.mark.slow
def test_an_http_error_is_not_an_absent_file():
    pytest.importorskip("aiohttp")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:]))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert places.stamp(f"{url}/404") is None
            with pytest.raises(OSError, match="Service Unavailable"):
                places.stamp(f"{url}/503")
        finally:
            server.shutdown()


@pytest.mark.parametrize("function", [places.stamp, read, places.files_in])
def test_a_local_failure_is_not_an_absent_file(function, monkeypatch):
    def deny(path, **_):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    Path("loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        function("loop")
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="secret"):
        patch.setattr(os, "stat", deny)  # file modes would not stop root
        patch.setattr(os, "scandir", deny)
        function("secret")


def test_each_operation_is_one_request():
    write("store://run/a")
    places.stamp("store://run/a")
    read("store://run/a")
    places.files_in("store://run")
    assert Store.requests == ["put_file", "info", "get_file", "ls"]


def test_a_readers_own_error_is_left_alone():
    write("store://a")
    with pytest.raises(KeyError), places.local("store://a"):
        raise KeyError


@pytest.mark.parametrize("prefix", ["file://", "local://", "simplecache::file://"])
def test_a_file_url_is_a_local_path(prefix, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    write(f"{prefix}{tmp_path}/a")
    assert synced
    with places.local(f"{prefix}{tmp_path}/a") as path:
        assert path == tmp_path / "a"
    with places.claimed(f"{prefix}{tmp_path}"):
        assert not claim(tmp_path)


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache", "simplecache::filecache"])
def test_a_chained_url_reaches_the_bucket_and_is_never_stale(cache, tmp_path):
    url = f"{cache}::s3://bucket/a"
    write(url)
    assert read("s3://bucket/a") == read(url) == b"old"
    first = places.stamp(url)
    write("s3://bucket/a", b"new")
    assert places.stamp(url) != first
    assert read(url) == b"new"
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["store://run/a", "dir://a::store://run"])
def test_remembered_listings_are_dropped(url, monkeypatch):
    write("store://run/a")
    monkeypatch.setattr(Store, "invalidate_cache", lambda self, path=None: self.request("invalidate"))
    places.stamp(url)
    assert Store.requests[-2:] == ["invalidate", "info"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("s3://bucket/run/", "s3://bucket/run/a"),
        ("memory://", "memory://a"),
        ("zip://run::s3://bucket/all.zip", "zip://run/a::s3://bucket/all.zip"),
        ("trial::3", "trial::3/a"),
    ],
)
def test_inside(given, expected):
    assert places.inside(given, "a") == expected


@pytest.mark.parametrize("url", ["s3://bucket/a", "simplecache::s3://bucket/a", "dir::s3://bucket/a"])
def test_a_url_that_went_through_pathlib_is_refused(url):
    with pytest.raises(ValueError, match="as a string"):
        write(Path(url))


@pytest.mark.parametrize("url", ["unknown://host/run", "zip://run::s3://bucket/all.zip"])
def test_other_file_systems_are_refused_before_any_work(url):
    for manager in places.claimed, places.replacing:
        with pytest.raises(OSError, match=f"'{url.partition(':')[0]}' is not known to"), manager(url):
            pytest.fail("it was not refused")


def test_a_mistyped_bucket_is_an_error_and_is_not_created():
    with pytest.raises(FileNotFoundError, match="there is no bucket 'bukcet'"):
        claim("s3://bukcet/run")
    with pytest.raises(OSError, match=r"'s3://bukcet/run/a'.*bucket does not exist"):
        write("s3://bukcet/run/a")
    assert "bukcet" not in Store.pseudo_dirs


@pytest.mark.parametrize("error", [PermissionError(), FileNotFoundError()], ids=["s3fs", "gcsfs"])
def test_a_claim_needs_no_rights_to_the_bucket_itself(error):
    Store.failures["info"] = error
    assert claim("s3://bucket/run")


def test_a_folders_marker_is_not_a_file(monkeypatch):
    entries = [{"name": name, "type": "file"} for name in ("bucket/run/", "bucket/run/a")]
    monkeypatch.setattr(S3, "ls", lambda *_, **__: entries)
    assert places.files_in("s3://bucket/run") == ["a"]


@pytest.mark.parametrize("method", ["put_file", "overwrite"])
def test_a_failed_save_over_sftp_keeps_the_old_file_and_a_claim_foresees_it(method):
    write("sftp://run/a")
    Store.failures[method] = OSError("unsupported")
    with pytest.raises(OSError, match="unsupported"):
        write("sftp://run/a", b"new")
    with pytest.raises(OSError, match="cannot replace files atomically in 'sftp://run'"):
        claim("sftp://run")
    assert read("sftp://run/a") == b"old"
    assert places.files_in("sftp://run") == ["a"]
