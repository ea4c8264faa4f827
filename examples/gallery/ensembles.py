"""Different starts reach different minima, and their average beats the average member."""

import numpy as np
import optax
from exhibit import main, panels

import jaxnet as jn

LOSS, LINE = jn.losses.mean_squared_error, np.linspace(-2, 2, 200)[:, None]
PENALTY = jn.losses.L2(1e-4)  # without it, weights can grow for ever and never reach a minimum


def truth(x):
    return np.sin(6 * x) + x / 2


def experiment(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, size=(100, 1))
    y = truth(x) + 0.2 * rng.normal(size=x.shape)
    runs = jn.fit_many(
        jn.blocks.mlp([6, 1], activation=jn.Tanh()),
        x,
        y,
        loss=LOSS,
        penalty=PENALTY,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.1, 8000)),
        epochs=8000,
        seeds=range(16 * seed, 16 * seed + 16),
    )
    errors = [jn.evaluate(run.model, LINE, truth(LINE), loss=LOSS)["loss"] for run in runs]
    return runs, x, y, np.array(errors), jn.evaluate(runs.ensemble, LINE, truth(LINE), loss=LOSS)["loss"]


def show(result):
    runs, x, y, errors, together = result
    print("training losses:", np.sort(runs.table["loss"]).round(3))
    print(f"test error: average member {errors.mean():.3f}, best {errors.min():.3f}, ensemble {together:.3f}")
    left, right = panels(2)
    members = left.plot(LINE, np.hstack([run.model(LINE) for run in runs]), "-", color="C1", linewidth=0.6)
    lines = [members[0], *left.plot(LINE, runs.ensemble(LINE), "-", color="C0"), *left.plot(x, y, "k.", ms=3)]
    left.legend(lines, ["members", "ensemble", "data"], fontsize=8)
    left.set(xlabel="input", ylabel="output")
    right.plot(np.sort(errors), "o", color="C1")
    right.axhline(errors.mean(), color="C1", linestyle="--", label="average member")
    right.axhline(together, color="C0", label="ensemble")
    right.set(xlabel="member, best first", ylabel="test error")
    right.locator_params("x", integer=True)
    right.legend(fontsize=8)


if __name__ == "__main__":
    main(experiment, show)
