import os
import random
import subprocess
import sys
import time

import optax
from helpers import CE, assert_same_run, blobs

import jaxnet as jn


def train(folder, **options):
    """The wide layer makes a save take long enough for kills to land inside it."""
    net = jn.blocks.mlp([512, 512, 3], dropout=0.1)
    return jn.fit(
        net, *blobs(), loss=CE, optimizer=optax.adam(1e-3), batch_size=16, checkpoint=folder, **options
    )


WORKER = """
import sys, jax
jax.config.update("jax_compilation_cache_dir", sys.argv[2])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
import jaxnet as jn
from jaxnet.training import checkpoint
from test_kill import train

checkpoint.Checkpoint.due = True
train(sys.argv[1], epochs=10**6, callbacks=[jn.Every(lambda run: print(run.steps, flush=True), steps=1)])
"""


def test_fifty_kills_at_random_moments_lose_nothing(tmp_path):
    folder, moments, during_a_save = tmp_path / "run", random.Random(0), 0
    command, environment = (
        [sys.executable, "-c", WORKER, folder, tmp_path / "cache"],
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    saved = 0
    for _ in range(50):
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
            try:
                first, second = int(worker.stdout.readline()), int(worker.stdout.readline())
                time.sleep(moments.uniform(0, 0.05))
            finally:
                worker.kill()
        assert first > saved
        saved = second - 1
        during_a_save += any(folder.glob(".*.partial"))
        assert jn.load(folder / "checkpoint.safetensors").params
    print(f"{during_a_save} kills left a partly written file")
    epochs = saved // 6 + 100
    assert_same_run(train(folder, epochs=epochs), train(None, epochs=epochs))
    assert [path.name for path in folder.iterdir()] == ["checkpoint.safetensors"]
