"""Stochastic descent approaches batch descent as the rate goes to zero."""

import numpy as np
import optax
from exhibit import main, panels
from jax.flatten_util import ravel_pytree

import jaxnet as jn

ROWS, RATES = 20, np.array([0.03, 0.01, 0.003, 0.001, 0.0003])


def experiment(seed):
    x = np.random.default_rng(seed).normal(size=(ROWS, 2))
    y = np.sin(x[:, 0]) * x[:, 1]

    def weights(rate, batch_size):
        # The loss is a mean, so a batch's rate grows with its size. Smaller rates get more epochs.
        runs = jn.fit_many(
            jn.blocks.mlp([4, 1], activation=jn.Tanh()),
            x,
            y,
            loss=jn.losses.half_squared_error,
            optimizer=lambda rate: optax.sgd(rate),
            grid={"rate": [rate * batch_size]},  # unlike a constant, a grid's value needs no new compilation
            batch_size=batch_size,
            epochs=round(0.6 / rate),
            seeds=[seed],
        )
        return ravel_pytree(runs[0].model.params)[0]

    return np.array([np.linalg.norm(weights(rate, 1) - weights(rate, ROWS)) for rate in RATES])


def show(gaps):
    for rate, gap in zip(RATES, gaps, strict=True):
        print(f"rate {rate:<6} distance between the two sets of weights {gap:.5f}")
    ax = panels(1)
    ax.loglog(RATES, gaps, marker="o", label="measured")
    ax.loglog(RATES, gaps[-1] * RATES / RATES[-1], label="in proportion to the rate")
    ax.set(xlabel="learning rate", ylabel="distance from batch descent")
    ax.legend()


if __name__ == "__main__":
    main(experiment, show)
