"""Weight decay finds the most probable weights under a zero-mean Gaussian prior."""

import numpy as np
import optax
from exhibit import main, panels

import jaxnet as jn

ROWS, NOISE, PRIOR_WIDTHS = 30, 1.0, np.geomspace(0.05, 5, 9)


def experiment(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, 4))
    y = x @ [2, 1, -0.5, -1.5] + NOISE * rng.normal(size=ROWS)

    def decaying(width):  # each step shrinks the weights; the loss has no penalty
        return optax.chain(optax.add_decayed_weights(NOISE**2 / (ROWS * width**2)), optax.sgd(0.05))

    runs = jn.fit_many(
        jn.Dense(1, bias=False),
        x,
        y,
        loss=jn.losses.half_squared_error,
        optimizer=decaying,
        grid={"width": PRIOR_WIDTHS},
        batch_size=None,
        epochs=1000,
        seeds=[seed],
    )
    modes = [np.linalg.solve(x.T @ x / NOISE**2 + np.eye(4) / w**2, x.T @ y / NOISE**2) for w in PRIOR_WIDTHS]
    return np.array([np.ravel(run.model.params["w"]) for run in runs]), np.array(modes)


def show(result):
    trained, modes = result
    print(f"trained weights differ from the posterior's mode by at most {abs(trained - modes).max():.1e}")
    ax = panels(1)
    lines, dots = (
        ax.semilogx(PRIOR_WIDTHS, modes, "-", color="0.5"),
        ax.plot(PRIOR_WIDTHS, trained, "o", color="C0"),
    )
    ax.set(xlabel="standard deviation of the prior", ylabel="weight")
    ax.legend([lines[0], dots[0]], ["posterior mode", "weight decay"], fontsize=8)


if __name__ == "__main__":
    main(experiment, show)
