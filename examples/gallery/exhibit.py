"""What the scripts of the gallery share: their command line, their figure and their data."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits


def main(experiment, show):
    """Run `experiment(seed)`, let `show` print and draw its result, and save the picture."""
    parser = argparse.ArgumentParser(description=experiment.__globals__["__doc__"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    show(experiment(options.seed))
    path = options.out / f"{Path(parser.prog).stem}.png"
    plt.savefig(path, dpi=90)
    print(f"wrote {path}")


def panels(count, rows=1):
    """Axes side by side, whose lines differ in dashes as well as in colour-blind safe colours."""
    plt.rc(
        "axes",
        prop_cycle=plt.cycler(color=["#0072B2", "#E69F00", "#009E73", "#CC79A7"], ls=["-", "--", "-.", ":"]),
    )
    return plt.subplots(
        rows, count, figsize=(min(2.6 + 2.8 * count, 10.5), 3.2 * rows), layout="constrained"
    )[1]


def digits(seed):
    """scikit-learn's 1,797 handwritten digits, shuffled, as rows of 64 pixels from 0 to 1."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(x))
    return (x[order] / 16).astype(np.float32), y[order]
