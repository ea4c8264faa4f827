"""The peak memory of training a causal transformer on one long sequence at a time. Linux only."""

import argparse
import multiprocessing
import resource
import time

import numpy as np

from benchmarks.report import table

IDS, WIDTH, DEPTH, HEADS, STEPS = 256, 128, 2, 4, 2


def train(length: int, backprop: str) -> list[str]:
    import jaxnet as jn

    blocks = jn.blocks.transformer_encoder(WIDTH, DEPTH, HEADS, 4 * WIDTH, causal=True)
    net = jn.Sequential(jn.Embedding(IDS, WIDTH), jn.LearnedPositions(length), blocks, jn.Dense(IDS))
    ids, start = np.random.default_rng(0).integers(IDS, size=(STEPS, length + 1)), time.perf_counter()
    options = {"batch_size": 1, "epochs": 1, "backprop": backprop, "progress": False}
    jn.fit(net, ids[:, :-1], ids[:, 1:], loss=jn.losses.cross_entropy, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [f"{length:,}", backprop, f"{peak:,.0f}", f"{time.perf_counter() - start:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_sequences", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[4096, 16_384])
    cases = [(n, backprop) for n in parser.parse_args().lengths for backprop in ("manual", "autodiff")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a fresh process for each
        lines = pool.starmap(train, cases, chunksize=1)
    print(table(f"Positions, Backward, Peak resident (MB), Seconds for {STEPS} steps and compiling", lines))


if __name__ == "__main__":
    main()
