"""How training's time and peak memory grow at ten times the size, and what the backward pass costs."""

import resource
import statistics
import sys
import timeit
from dataclasses import replace

from benchmarks.report import table
from benchmarks.waits import in_fresh_process
from benchmarks.workloads import MAIN, Workload, mlp

DENSE = Workload((100,), mlp(200, 200, 10), batch=128, steps=400)
SEQUENCE = Workload((30, 16), (("lstm", 64), *mlp(10)), batch=64, steps=40)
SIZES = {
    "100-200-200-10, 51,200 rows": DENSE,
    "10x the rows": replace(DENSE, steps=4000),
    "10x the width": replace(DENSE, layers=mlp(2000, 2000, 10)),
    "10x the depth": replace(DENSE, layers=mlp(*[200] * 20, 10)),
    "LSTM of 64, 30 steps, 2,560 rows": SEQUENCE,
    "10x the steps": replace(SEQUENCE, shape=(300, 16)),
}


def epoch(name: str) -> tuple[float, float, float]:
    """Seconds for one epoch with and without compilation, and the process's peak in MB."""
    from benchmarks.contenders.jaxnet import Jaxnet

    contender = Jaxnet(SIZES[name], *SIZES[name].data(), None)
    first, again = timeit.repeat(lambda: contender.train(1), number=1, repeat=2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return first, again, peak / (2**20 if sys.platform == "darwin" else 2**10)


def passes(name: str) -> list[float]:
    """Microseconds for a batch's forward pass, and for both passes by each path."""
    import jax

    import jaxnet as jn
    from benchmarks.contenders.jaxnet import Jaxnet

    x, y = (jax.device_put(array[: MAIN[name].batch]) for array in MAIN[name].data())
    model = Jaxnet(MAIN[name], x, y, None).model
    both = [jn.value_and_grad(model.net, jn.losses.cross_entropy, backprop=b) for b in ("manual", "autodiff")]
    # Unused results are not computed, so the loss alone is the forward pass.
    functions = [lambda *args: both[1](*args)[0], *both]

    def timed(function):
        call = lambda: jax.block_until_ready(function(model.params, model.state, x, y))  # noqa: E731
        return 1e6 * timeit.timeit(call, number=5) / 5

    functions = [jax.jit(function) for function in functions]
    rounds = [[timed(function) for function in functions] for _ in range(16)]
    return [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]


def main() -> None:
    rows = []
    for name, workload in SIZES.items():
        first, again, peak = in_fresh_process("benchmarks.scaling", f"epoch({name!r})")
        work = workload.flops * workload.steps / 1e9
        rows.append([name, f"{work:,.0f}", f"{first:.2f}", f"{again:.2f}", f"{peak:,.0f}"])
    print(table("One epoch, GFLOP, First (s), Again (s), Peak (MB)", rows), end="\n\n")
    rows = []
    for name in "mlp", "wide", "cnn", "lstm", "transformer":
        forward, *both = in_fresh_process("benchmarks.scaling", f"passes({name!r})")
        rows.append([name, f"{forward:,.0f}", *(f"{total / forward - 1:.1f}" for total in both)])
    print(table("Workload, Forward (µs), Backward over forward, The same by autodiff", rows))


if __name__ == "__main__":
    main()
