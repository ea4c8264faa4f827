"""A batch that is split among the cores trains as a whole one does."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from helpers import CE, assert_same_run

import jaxnet as jn
from jaxnet.kernel import replicas
from jaxnet.training import plan

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((50, 6, 4), np.float32), np.arange(50) % 3
MASK = np.arange(6)[None] <= np.arange(50)[:, None] % 6
NET = jn.Sequential(jn.Conv(5, (3,)), jn.Dropout(0.3), jn.GRU(4), head=jn.Dense(3))
OPTIONS = {"loss": CE, "optimizer": optax.sgd(0.3, 0.5), "epochs": 3, "batch_size": 15}


@pytest.fixture(autouse=True)
def several_cores():
    if replicas.max_replicas() < 2:
        pytest.skip("needs the kernel and two cores")


@pytest.fixture
def split(monkeypatch):
    """Fits as if the work were large, and gives the run and whether replicas took part."""

    def fit(*arguments, each=1, **options):
        calls, together = [], replicas.run_replicas
        with monkeypatch.context() as patch:
            patch.setattr(plan, "_most_microbatches", lambda *_: 3)
            patch.setattr(plan, "_microbatches_per_replica", lambda *_: each)
            patch.setattr(replicas, "run_replicas", lambda *given: calls.append(given) or together(*given))
            return jn.fit(*arguments, **OPTIONS | options), bool(calls)

    return fit


def raising(x, add_loss):
    add_loss("size", (x**2).mean(-1))
    return x + 0.1


CASES = {
    "masks and weights": (NET, {"mask": MASK, "sample_weight": RNG.random(50) * (Y > 0), "validation": 0.2}),
    "frozen, with a penalty": (
        NET,
        {"freeze": "conv_0", "penalty": jn.losses.L2(0.1), "metrics": [jn.metrics.accuracy]},
    ),
    "own code": (jn.Sequential(jn.Flatten(), jn.Dense(3), jn.Function(raising)), {"backprop": "autodiff"}),
    "a line search": (jn.Sequential(jn.Flatten(), jn.Dense(3)), {"optimizer": optax.lbfgs(), "epochs": 1}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 0)) for i, n in enumerate(CASES)]
)
def test_the_result_is_that_of_whole_batches(split, name):
    net, options = CASES[name]
    run, shared = split(net, X, Y, each=1 + (name == "own code"), **options)
    assert shared
    assert_same_run(run, jn.fit(net, X, Y, **OPTIONS | options), 1e-4)
    assert_same_run(split(net, X, Y, each=1 + (name == "own code"), **options)[0], run)


@pytest.mark.parametrize(
    "unit",
    [
        jn.BatchNorm(),
        jn.Function(lambda x: x - x.mean(0, keepdims=True)),
        jn.Function(lambda x: jax.debug.print("{}", x.shape) or x),
    ],
    ids=["statistics", "mixing", "printing"],
)
def test_some_units_need_the_whole_batch(split, unit):
    assert not split(jn.Sequential(jn.Dense(3), unit), X[:30, 0], Y[:30], epochs=1)[1]


def test_a_diverging_run_is_traced_to_its_node(split):
    net = jn.Sequential(jn.Dense(3), root=jn.Function(jax.numpy.sqrt))
    with pytest.raises(jn.DivergenceError, match="root"):
        split(net, X[:, 0], Y)


FIT = """
import atexit, jax, numpy as np, jaxnet as jn

def fit():
    x = np.random.default_rng(0).normal(size=(512, 128))
    net = jn.Sequential(jn.Dense(256), jn.ReLU(), jn.Dense(3))
    print(jn.fit(net, x, x[:, :3], loss=jn.losses.mean_squared_error, batch_size=256, epochs=3).steps)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "jax.config.update('jax_cpu_enable_async_dispatch', False); fit()",
        "jax.config.update('jax_debug_nans', True); fit()",
        "jn.fit; atexit.register(fit)",
    ],
)
def test_it_trains_in_unusual_processes(script):
    assert subprocess.check_output([sys.executable, "-c", FIT + script], text=True, timeout=300) == "6\n"
