"""What users wait for besides training steps. Each case runs in a fresh process, with compilation."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.report import table
from benchmarks.worker import ROOT, environment
from benchmarks.workloads import MAIN, Workload, mlp

ONE_STEP = {name: MAIN[name] for name in ("tiny", "table", "mlp", "cnn", "lstm", "transformer")}
ONE_STEP["1,000-step LSTM"] = Workload((1000, 8), (("lstm", 64), *mlp(10)), batch=16, steps=1)


def seconds(call) -> float:
    import jax

    start = perf_counter()
    jax.block_until_ready(call())
    return perf_counter() - start


def importing() -> dict[str, float]:
    """What each statement adds to jax, optax and the statements before it."""
    import optax  # noqa: F401

    statements = "import jaxnet", "from jaxnet import Dense, ReLU, Sequential, fit", "from jaxnet import *"
    return {statement: seconds(partial(exec, statement, {})) for statement in statements}


def first_step(name: str, library: str) -> dict[str, float]:
    """From a description of the network to the loss of its first step."""
    import jax

    from benchmarks.contenders.flax import Flax
    from benchmarks.contenders.jaxnet import Jaxnet

    workload, build = ONE_STEP[name], {"jaxnet": Jaxnet, "Flax": Flax}[library]
    x, y = (array[: 2 * workload.batch] for array in workload.data())
    platform = jax.numpy.zeros(1).device.platform
    return {
        f"{name}: init and two steps, {library}": seconds(lambda: build(workload, x, y, platform).train(1))
    }


def resnet(depth: int) -> dict[str, float]:
    import numpy as np

    import jaxnet as jn

    x, y = np.random.default_rng(0).random((4, 64, 64, 3), np.float32), np.arange(4)
    net, loss = jn.blocks.resnet(depth, 10), jn.losses.cross_entropy
    call = lambda: jn.fit(net, x, y, loss=loss, epochs=1).model  # noqa: E731
    return {f"ResNet-{depth}: init and one step, jaxnet": seconds(call)}


def calls() -> dict[str, float]:
    import jax

    import jaxnet as jn
    from benchmarks.contenders.jaxnet import Jaxnet

    x, y = MAIN["mlp"].data()
    contender = Jaxnet(MAIN["mlp"], x, y, jax.numpy.zeros(1).device.platform)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        cases = {
            "init": lambda: contender.net.init(jax.random.key(0), x),
            f"evaluate on {len(x):,} rows": lambda: jn.evaluate(
                contender.model, x, y, loss=jn.losses.cross_entropy
            ),
            "save": lambda: jn.save(path, contender.model),
            "load": lambda: jn.load(path),
            "check_gradients": lambda: jn.check_gradients(contender.net, x[:4]).ok,
        }
        return {
            f"mlp: {name}, {turn}": seconds(call)
            for name, call in cases.items()
            for turn in ("first", "again")
        }


def digits(library: str) -> dict[str, float]:
    """The demo beside scikit-learn's MLP of the same sizes, each with its own way of stopping."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from examples.digits import train

    def classic():
        x, y = load_digits(return_X_y=True)
        x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, stratify=y, random_state=0)
        model = make_pipeline(StandardScaler(), MLPClassifier((256, 128), random_state=0))
        return model.fit(x, y).score(x_test, y_test)

    start = perf_counter()
    accuracy = train(0)[1] if library == "jaxnet" else classic()
    return {f"digits demo, {library}, to {accuracy:.1%}": perf_counter() - start}


CASES = {
    "import": ["importing()"],
    "first": [f"first_step({name!r}, {library!r})" for name in ONE_STEP for library in ("jaxnet", "Flax")],
    "resnet": ["resnet(18)", "resnet(152)"],
    "calls": ["calls()"],
    "digits": ["digits('jaxnet')", "digits('scikit-learn')"],
}


def in_fresh_process(module: str, call: str):
    """The value of a call in the module. Python may cache bytecode, as it does for users."""
    code = f"from {module} import *; import json; print(json.dumps({call}))"
    env = environment() | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waits", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="the median of N (default: 3)")
    args = parser.parse_args()
    times: dict[str, list[float]] = {}
    for call in [call for case in args.only for call in CASES[case]] * args.rounds:
        for name, value in in_fresh_process("benchmarks.waits", call).items():
            times.setdefault(name, []).append(value)
    print(table("Wait, Seconds", [[name, f"{statistics.median(all):.3f}"] for name, all in times.items()]))


if __name__ == "__main__":
    main()
