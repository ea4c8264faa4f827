"""A small language model learns from an endless stream. Kill it at any time: the same command resumes."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np
import optax
from tensorboardX import SummaryWriter

import jaxnet as jn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=Path("out/long_run"))
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()
text = np.frombuffer("".join(topics.values()).encode(), np.uint8)  # Python's own language reference
train, held = np.split(text, [len(text) * 9 // 10])


def windows(text, rows):
    rng = np.random.default_rng(0)  # seeded in here, so that each call gives the same stream
    while True:
        ids = text[rng.integers(len(text) - 32, size=(rows, 1)) + np.arange(33)].astype(np.int32)
        yield ids[:, :-1], ids[:, 1:]


def log(run):
    steps = run.step_history["step"]
    for index in np.flatnonzero(steps > run.steps - 100):
        for name in "loss", "learning_rate", "norm":
            writer.add_scalar(name, run.step_history[name][index], steps[index])
    writer.add_scalar("val_loss", run.history["val_loss"][-1], run.steps)
    writer.flush()


body = jn.blocks.transformer_encoder(64, depth=2, heads=2, hidden=128, causal=True)
net = jn.Sequential(jn.Embedding(256, 64), jn.LearnedPositions(32), body, jn.Dense(256))
with SummaryWriter(options.folder / "tensorboard") as writer:
    run = jn.fit(
        net,
        lambda: windows(train, 16),
        loss=jn.losses.cross_entropy,
        epochs=options.epochs,
        steps_per_epoch=100,
        validation=next(windows(held, 256)),
        track=lambda step: {"norm": optax.tree.norm(step.grads)},
        callbacks=[log],
        checkpoint=options.folder,
    )
print(run)

figure, panels = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
for name, panel in zip(["loss", "learning_rate", "norm"], panels, strict=True):
    jn.plots.curves(run, name, by="step", ax=panel)
figure.savefig(options.folder / "curves.png")
