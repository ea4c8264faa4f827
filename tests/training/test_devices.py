import os
import socket
import subprocess
import sys

import jax
import optax
import pytest
from helpers import CE, assert_close, assert_same_run, blobs, noisy_net

import jaxnet as jn

X, Y = blobs(91)
OPTIONS = {
    "loss": CE,
    "optimizer": optax.adam(0.03),
    "batch_size": 17,
    "validation": 0.2,
    "patience": 3,
    "epochs": 6,
}


@pytest.mark.parametrize(
    "changes",
    [{}, {"accumulate": 2}, {"x": [(X[:40], Y[:40]), (X[40:], Y[40:])], "y": None, "validation": (X, Y)}],
    ids=["plain", "microbatches", "stream"],
)
@pytest.mark.slow
def test_several_devices_equal_one(changes):
    arguments = {"x": X, "y": Y} | OPTIONS | changes
    assert_same_run(jn.fit(noisy_net(), devices="all", **arguments), jn.fit(noisy_net(), **arguments), 1e-4)


def test_first_weights_are_on_the_device_of_their_key():
    device = jax.devices()[1]
    params, _ = jn.Dense(3).init(jax.device_put(jax.random.key(0), device), X)
    assert params["w"].devices() == {device}


def test_the_rows_really_are_shared_out():
    shards = set()

    def note(x):
        jax.debug.inspect_array_sharding(
            x, callback=lambda sharding: shards.add(sharding.shard_shape(x.shape))
        )
        return x

    net = jn.Sequential(jn.Dense(3), jn.Function(note))
    jn.fit(net, X[:90], Y[:90], loss=CE, batch_size=18, epochs=1, devices=3)
    assert shards == {(6, 3)}


def test_too_many_devices():
    with pytest.raises(ValueError, match="devices=9, but JAX has 3"):
        jn.fit(noisy_net(), X, Y, loss=CE, devices=9)


WORKER = """
import os, signal, sys, jax, numpy as np, optax
address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
import jaxnet as jn
from jaxnet.io import archive
from training.test_devices import OPTIONS, X, Y, noisy_net

write = archive.write
archive.write = lambda path, **entries: (path and print("wrote"), write(path, **entries))
options = OPTIONS | {"devices": "all", "checkpoint": folder, "callbacks": [lambda run: print("called")]}
jn.fit(noisy_net(), X, Y, **options | {"epochs": 2})
run = jn.fit(noisy_net(), X, Y, **options)
runs = jn.fit_many(noisy_net(), X, Y, seeds=[1, 2, 0], devices="all", **OPTIONS)
archive.write = write
jn.save(f"{folder}/lone-{index}", run.model)
jn.save(f"{folder}/member-{index}", runs[2].model)

divided = OPTIONS | {"devices": "all", "shard": True, "checkpoint": f"{folder}/divided"}
jn.fit(noisy_net(), X, Y, **divided | {"epochs": 2})
model = jn.fit(noisy_net(), X, Y, callbacks=[lambda run: run.model(X)], **divided).model
assert model.params["dense_0"]["w"].addressable_shards[0].data.shape == (4, 4)
assert np.allclose(model(X), run.model(X), atol=1e-3)
jn.save(f"{folder}/whole", model)

pauses = {"callbacks": [print]}, {"checkpoint": f"{folder}/alone"}
for change in *pauses, {"optimizer": optax.adam(0.1)}, {"x": X + 1}:
    try:
        jn.fit(noisy_net(), **{"x": X, "y": Y, "devices": "all"} | OPTIONS | ({} if index else change))
    except jn.DataError as error:
        print("refused:", error)


def batches():
    if index and next(passes) == 3:
        os.kill(os.getpid(), signal.SIGINT)
    yield X, Y


passes = iter(range(10**6))
endless = {"loss": OPTIONS["loss"], "optimizer": optax.sgd(0.1), "devices": "all", "epochs": 10**6}
print(jn.fit(noisy_net(), batches, **endless).stopped)
"""


@pytest.mark.slow
def test_two_processes_equal_one_device_and_one_of_them_prints_and_writes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, "-c", WORKER, address, str(index), tmp_path] for index in (0, 1)]
    workers = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    try:
        first, second = (worker.communicate(timeout=240)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert ("wrote" in first, first.count("called"), "wrote" in second, "called" in second) == (
        True,
        6,
        False,
        False,
    )
    for output in first, second:
        assert (output.count("refused: the processes differ"), output.split()[-1]) == (4, "interrupted")
    expected = jn.fit(noisy_net(), X, Y, **OPTIONS).model
    for name in "lone-0", "lone-1", "member-0", "member-1", "whole":
        assert_close(jn.load(tmp_path / name).params, expected.params, 1e-4)
