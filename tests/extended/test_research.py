"""Each research example's quick mode beats its baseline on held-out digits."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

CHECKS = {
    "vae": lambda found: found["score"] < 0.9 * found["baseline"] and found["run"].history["kl"][-1] > 2,
    "diffusion": lambda found: found["score"] < 0.85 * found["baseline"],
    "gan": lambda found: found["score"] < 0.92 * found["baseline"],
    "contrastive": lambda found: found["score"] > found["baseline"] + 0.02,
    "experts": lambda found: found["score"] > found["baseline"] + 0.03 and found["loads"].min() > 0.2,
    "graph_network": lambda found: found["score"] > found["baseline"] + 0.1,
}


@pytest.mark.parametrize("name", CHECKS)
def test_example(name, monkeypatch):
    script = EXAMPLES / f"{name}.py"
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    assert CHECKS[name](runpy.run_path(str(script), run_name="__main__"))
