"""The example of a long run is killed without warning, and ends as if it had not been."""

import subprocess
import sys
import time
from pathlib import Path

from helpers import assert_close, assert_same_run

import jaxnet as jn

SCRIPT = Path(__file__).parents[2] / "examples" / "long_run.py"


def command(folder):
    return [sys.executable, SCRIPT, folder, "--epochs", "8"]


def test_it_resumes_bit_identically(tmp_path):
    killed, unbroken = (tmp_path / name / "checkpoint.safetensors" for name in ("killed", "unbroken"))
    with subprocess.Popen(command(killed.parent)) as process:
        while process.poll() is None and not killed.exists():
            time.sleep(0.01)
        process.kill()
    assert 0 < jn.load_run(killed).steps < 800
    for path in killed, unbroken:
        subprocess.run(command(path.parent), check=True)
    run, expected = jn.load_run(killed), jn.load_run(unbroken)
    assert_same_run(run, expected)
    assert_close(run.step_history, expected.step_history, 0)
    assert run.history["val_loss"][-1] < 2.5  # a guess among 256 bytes has 5.5
    assert (killed.parent / "curves.png").exists()
    events = b"".join(file.read_bytes() for file in (unbroken.parent / "tensorboard").iterdir())
    assert events.count(b"learning_rate") == 800
    assert len(SCRIPT.read_text().splitlines()) < 60
