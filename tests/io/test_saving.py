import json
import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import assert_close, blobs, initial, noisy_net

import jaxnet as jn

X = blobs(4)[0]


@pytest.fixture
def saved(tmp_path):
    jn.save(tmp_path / "model.safetensors", initial(noisy_net(), X))
    return tmp_path / "model.safetensors"


@dataclass(frozen=True)
class Shift(jn.Layer):
    by: tuple

    def init(self, key, x):
        return {"parts": [jnp.ones(()), {"inner": jnp.ones(2, jnp.bfloat16)}]}, {"calls": jnp.zeros((), int)}

    def forward(self, params, state, x, ctx):
        return x + sum(self.by) * params["parts"][0], state, None


def test_a_users_layer_loads_when_its_class_is_supplied(tmp_path):
    model = initial(
        jn.Sequential(
            jn.Dense(2, initializer=jax.nn.initializers.orthogonal()), Shift([1, 2.5]), jn.Function(jnp.sin)
        ),
        X,
    )
    jn.save(tmp_path / "new" / "model", model)
    with pytest.raises(jn.FileError, match=r"Pass custom=\[Shift\]"):
        jn.load(tmp_path / "new" / "model")
    loaded = jn.load(tmp_path / "new" / "model", custom=[Shift, jnp.sin])
    assert_close(loaded(X), model(X), 0)
    assert jax.tree.map(lambda a: a.dtype, (loaded.params, loaded.state)) == jax.tree.map(
        lambda a: a.dtype, (model.params, model.state)
    )


def test_functions_that_could_be_confused_are_not_saved(tmp_path):
    net = jn.Sequential(jn.Function(lambda x: x + 1), jn.Function(lambda x: x * 2))
    with pytest.raises(ValueError, match="two different functions"):
        jn.save(tmp_path / "model", initial(net, X))


def test_any_memory_order_and_float64_survive(tmp_path):
    w = np.random.default_rng(0).normal(size=(2, 4)).T
    jn.save(tmp_path / "model", jn.Model(jn.Dense(2, bias=False), {"w": w}, {}))
    assert_close(jn.load(tmp_path / "model").params["w"], w, 0)


def test_it_is_a_plain_safetensors_file_with_the_usual_permissions(saved, tmp_path):
    assert {"params/dense_0/w", "state/batchnorm_0/mean"} <= safetensors.numpy.load_file(saved).keys()
    (tmp_path / "other").touch()
    assert saved.stat().st_mode == (tmp_path / "other").stat().st_mode
    saved.chmod(0o600)
    jn.save(saved, jn.load(saved))
    assert saved.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_no_changed_byte_goes_unnoticed(saved):
    data = saved.read_bytes()
    for position in range(len(data)):
        saved.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        with pytest.raises(jn.FileError, match="damaged"):
            jn.load(saved)


def test_other_bad_files(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        jn.load(tmp_path / "missing")
    arrays, data = safetensors.numpy.load_file(saved), saved.read_bytes()
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    for contents, message in [
        (data[:-1], "truncated"),
        (b"", "truncated"),
        (safetensors.numpy.save(arrays), "not from jn.save"),
        (safetensors.numpy.save(arrays, metadata | {"jaxnet_format": "2"}), "newer format 2"),
    ]:
        saved.write_bytes(contents)
        with pytest.raises(jn.FileError, match=message):
            jn.load(saved)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="nothing was changed"):
        jn.save(saved, initial(jn.Dense(1), X))
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


@pytest.mark.slow
def test_a_fresh_process_loads_layers_that_it_has_not_named_and_may_begin_under_jit(tmp_path):
    x = np.float32([[1, 2, 3]])
    net = jn.Sequential(jn.Dense(4, initializer=jn.initializers.small), jn.RMSNorm(), jn.Remat(jn.GELU()))
    model = jn.Model(net, *net.init(jax.random.key(0), x))
    jn.save(tmp_path / "model", model)
    script = """
import sys, jax, numpy as np, jaxnet as jn
x = np.float32([[1, 2, 3]])
jax.jit(lambda: jn.Model(jn.ReLU(), {}, {})(x))()
model = jn.load(sys.argv[1])
np.save(sys.argv[2], [jax.jit(lambda: model(x))(), model(x)])
try:
    model(x * np.nan)
except jn.DataError:
    sys.exit(0)
sys.exit("the model took itself to be under jit")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model", tmp_path / "y.npy"], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [model(x)] * 2, atol=1e-6)


def test_importing_changes_no_setting_and_loads_nothing_optional():
    script = """
import sys, jax, optax
before = jax.config.values
from jaxnet import *
assert jax.config.values.items() >= before.items()
assert not {"matplotlib", "sklearn", "pandas", "torch", "huggingface_hub"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 2)  # fails if the backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)
