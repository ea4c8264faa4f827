"""Files that are intact by their checksum, but were not written by jaxnet."""

import copy
import hashlib
import json
import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import CE, assert_close, blobs, initial

import jaxnet as jn
import jaxnet.sklearn

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOADERS = {"model": jn.load, "ensemble": jn.load, "checkpoint": jn.load, "estimator": jaxnet.sklearn.load}
ODD_VALUES = [None, True, -1, 0, 10**30, 0.5, float("nan"), "", "os.system", [], {}, {"array": "x"}]
ODD_VALUES += [{"tuple": []}, {"function": "exit"}, {"builtin": "Layer", "fields": {}}]


def parts(name, folder=FIXTURES):
    with safetensors.safe_open(folder / f"{name}.safetensors", "numpy") as file:
        return json.loads(file.metadata()["contents"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def checksum(contents, arrays):
    """As the manual describes it."""
    parts = (json.dumps([n, a.dtype.name, a.shape]).encode() + a.tobytes() for n, a in sorted(arrays.items()))
    return hashlib.sha256(contents.encode() + b"".join(parts)).hexdigest()


def seal(path, contents, arrays):
    text = contents if isinstance(contents, str) else json.dumps(contents)
    metadata = {"jaxnet_format": "1", "contents": text, "sha256": checksum(text, arrays)}
    path.write_bytes(safetensors.numpy.save(arrays, metadata))
    return path


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


def garbled(original, rng):
    contents = copy.deepcopy(original)
    (parent, key), (other, other_key) = rng.sample([*places(contents)], 2)
    parent[key] = rng.choice([rng.choice(ODD_VALUES), copy.deepcopy(other[other_key])])
    if rng.random() < 0.2:
        del parent[key]
    return contents


def arrays_of(loaded):
    model = getattr(loaded, "model_", loaded)
    return jax.tree.leaves((model.params, model.state))


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.slow
def test_damaged_bytes_give_an_error_or_the_same_model(name, tmp_path):
    data, rng, path = (FIXTURES / f"{name}.safetensors").read_bytes(), random.Random(0), tmp_path / "file"
    original, refused = jn.load(FIXTURES / f"{name}.safetensors"), 0
    for _ in range(400):
        start, cut = rng.randrange(len(data)), rng.choice([0, 1, 1, 8, len(data)])
        path.write_bytes(data[:start] + rng.randbytes(rng.choice([0, 1, cut % 9])) + data[start + cut :])
        try:
            loaded = jn.load(path)
        except jn.FileError:
            refused += 1
        else:
            assert loaded.net == original.net
            assert all(map(np.array_equal, arrays_of(loaded), arrays_of(original), strict=True))
    assert refused > 300


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.slow
def test_resealed_descriptions_give_an_error_or_keep_every_array(name, tmp_path):
    """A changed setting makes another model, which only its sender could tell from the first."""
    (original, arrays), rng, refused = parts(name), random.Random(0), 0
    expected = arrays_of(LOADERS[name](FIXTURES / f"{name}.safetensors"))
    for _ in range(300):
        try:
            loaded = LOADERS[name](seal(tmp_path / "file", garbled(original, rng), arrays))
        except jn.FileError:
            refused += 1
        else:
            pairs = zip(arrays_of(loaded), expected, strict=True)
            assert all(np.array_equal(a, b) for a, b in pairs)
    assert refused > 100


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.slow
def test_a_resealed_checkpoint_gives_an_error_or_a_run_that_can_be_shown(released, tmp_path):
    jn.fit(jn.Dense(3), *blobs(9), loss=CE, epochs=2, checkpoint=tmp_path)
    (original, arrays), rng = parts("checkpoint", FIXTURES if released else tmp_path), random.Random(0)
    refused = 0
    for _ in range(300):
        try:
            run = jn.load_run(seal(tmp_path / "file", garbled(original, rng), arrays))
        except jn.FileError:
            refused += 1
        else:
            assert repr(run).startswith("Run(epochs=")
            assert isinstance(run.steps, int)
    assert refused > 50


def test_nothing_that_a_file_names_is_imported_or_called(tmp_path):
    calls = []

    def mine(**arguments):
        calls.append(arguments)

    contents, arrays = parts("model")
    for kind, name in ("builtin", "this.d"), ("custom", "this.d"), ("function", "this.d"), ("custom", "mine"):
        path = seal(tmp_path / "file", contents | {"net": {kind: name, "fields": {}}}, arrays)
        with pytest.raises(jn.FileError):
            jn.load(path, custom=[mine])
    assert not calls
    assert "this" not in sys.modules


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and makes a sparse file")
@pytest.mark.slow
def test_files_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    layer = '{"builtin": "ReLU", "fields": {}},'
    seal(tmp_path / "deep", '{"net": ' + "[" * 500 + "]" * 500 + "}", {})
    seal(tmp_path / "deeper", "[" * 10**6, {})
    seal(tmp_path / "layers", '{"net": {"list": [' + layer * 100_001 + "0]}}", {})
    seal(tmp_path / "items", "[" + "[]," * 3_000_000 + "0]", {})
    for name, header, size in ("header", 2**26 + 1, 2**27), ("size", 8, 2**36):
        with open(tmp_path / name, "wb") as file:
            file.write(header.to_bytes(8, "little"))
            file.truncate(size)
    script = """
import pathlib, resource, sys, pytest, jaxnet as jn
from jaxnet import *  # the cap is on top of all that can be imported
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    pytest.raises(jn.FileError, jn.load, path).match("the limit of")
    path.unlink()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert not [*tmp_path.iterdir()]


def test_what_is_saved_also_loads(tmp_path):
    x, net = blobs(2)[0], jn.Dense(2)
    arrays = initial(net, x).params
    for depth in range(1, 71):
        net, arrays = jn.Sequential(inner=net), {"inner": arrays}
        if depth == 64:
            jn.save(tmp_path / "model", jn.Model(net, arrays, {}))
    with pytest.raises(ValueError, match="would not load"):
        jn.save(tmp_path / "model", jn.Model(net, arrays, {}))
    with pytest.raises(ValueError, match="'params/stray' belongs to no node"):
        jn.save(tmp_path / "model", jn.Model(net, {"stray": arrays}, {}))
    assert_close(jn.load(tmp_path / "model")(x), initial(jn.Dense(2), x)(x))
