"""Train on scikit-learn's handwritten digits, and write the model and a picture to out/."""

from pathlib import Path

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxnet as jn


def train(seed):
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, stratify=y, random_state=seed)
    net = jn.Sequential(jn.Standardize(x.mean(axis=0), x.std()), jn.blocks.mlp([256, 128, 10], dropout=0.3))
    scoring = {"loss": jn.losses.CrossEntropy(label_smoothing=0.1), "metrics": [jn.metrics.accuracy]}
    run = jn.fit(net, x, y, validation=0.1, seed=seed, **scoring)
    return run, jn.evaluate(run.model, x_test, y_test, **scoring)["accuracy"]


if __name__ == "__main__":
    run, accuracy = train(seed=0)
    print(f"accuracy on held-out rows: {accuracy:.1%}")

    Path("out").mkdir(exist_ok=True)
    jn.save("out/digits.safetensors", run.model)
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    for axis, name in zip(axes, ("loss", "accuracy"), strict=True):
        axis.plot(run.history[name], label="training")
        axis.plot(run.history[f"val_{name}"], label="validation")
        axis.set(xlabel="epoch", ylabel=name)
    axes[0].legend()
    figure.savefig("out/digits.png")
    print("wrote out/digits.safetensors and out/digits.png")
