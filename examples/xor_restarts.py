"""How often does a 2-2-1 network learn noisy XOR? 1,000 restarts of plain SGD, in one call."""

import time

import jax
import numpy as np
import optax

import jaxnet as jn

corners = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], np.float32)
truth = np.array([0.9, 0.1, 0.9, 0.1])
rng = np.random.default_rng(0)
drawn = rng.integers(4, size=80_000)  # 20,000 batches of 4
x, y = corners[drawn], rng.random(len(drawn)) < truth[drawn]

started = time.perf_counter()
runs = jn.fit_many(
    jn.blocks.mlp([2, 1]),
    x,
    y,
    loss=jn.losses.binary_cross_entropy,
    optimizer=optax.sgd(0.02),
    batch_size=4,
    epochs=1,
    seeds=range(1000),
)
print(f"trained {len(runs)} networks in {time.perf_counter() - started:.1f} s")

errors = np.array([abs(jax.nn.sigmoid(run.model(corners)[:, 0]) - truth).max() for run in runs])
print(f"{np.mean(errors < 0.03):.1%} end within 0.03 of the truth at all four inputs")
print(f"{np.mean(errors < 0.1):.1%} end within 0.1; the others are in local minima")
