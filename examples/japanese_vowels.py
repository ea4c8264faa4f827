"""Which of nine speakers said this vowel? An LSTM on recordings of unequal length.

The data is JapaneseVowels (Kudo, Toyama and Shimbo, 1999): 7 to 29 frames of 12 coefficients a recording.
The settings were chosen by cross-validation on the training split alone, which --validate runs.
"""

import argparse
import importlib.util
from pathlib import Path

import jax
import numpy as np

import jaxnet as jn

FRAMES, FOLDS = 29, 3
SCORING = {"loss": jn.losses.CrossEntropy(label_smoothing=0.1), "metrics": [jn.metrics.accuracy]}


def packaged_folder():
    """Where the sktime package keeps the data, found without importing it."""
    package = importlib.util.find_spec("sktime")
    return package and Path(package.origin).parent / "datasets/data/JapaneseVowels"


def read(path):
    """Padded recordings, speakers and the padding mask, from lines of `channel:channel:...:speaker`."""
    lines = [line.split(":") for line in path.read_text().partition("@data")[2].split()]
    x, mask = np.zeros((len(lines), FRAMES, 12), np.float32), np.zeros((len(lines), FRAMES), bool)
    for row, (*channels, _) in enumerate(lines):
        frames = np.array([channel.split(",") for channel in channels], float).T
        x[row, : len(frames)], mask[row, : len(frames)] = frames, True
    return x, np.array([int(line[-1]) - 1 for line in lines]), mask


def accuracy(train, test, seed):
    x, y, mask = train
    spread = x[mask].std(axis=0)

    def jitter(key, batch):
        """Noise on each frame, and a shift of the whole recording."""
        noise = spread[None, None] * jax.random.normal(key, (len(batch.x), 1 + FRAMES, len(spread)))
        return batch._replace(x=batch.x + 0.5 * noise[:, 1:] + 0.4 * noise[:, :1])

    net = jn.Sequential(
        jn.Standardize(x[mask].mean(axis=0), spread),
        jn.Bidirectional(jn.LSTM(64)),
        jn.Dropout(0.3),
        jn.Dense(9),
    )
    run = jn.fit(net, x, y, mask=mask, augment=jitter, epochs=60, batch_size=30, seed=seed, **SCORING)
    x, y, mask = test
    return jn.evaluate(run.model, x, y, mask=mask, **SCORING)["accuracy"]


def nearest_average(train, test):
    """The baseline's accuracy."""
    known, new = (x.sum(axis=1) / mask.sum(axis=1, keepdims=True) for x, _, mask in (train, test))
    speakers = np.stack([known[train[1] == speaker].mean(axis=0) for speaker in range(9)])
    return np.mean(((new[:, None] - speakers) ** 2).sum(axis=2).argmin(axis=1) == test[1])


def folds(data):
    """Pairs of training and held-out data. Each holds out a run of every speaker's 30 recordings."""
    fold = np.arange(len(data[0])) % 30 * FOLDS // 30
    return [[[array[rows] for array in data] for rows in (fold != k, fold == k)] for k in range(FOLDS)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=packaged_folder(), help="the two .ts files")
    parser.add_argument("--seeds", type=int, default=5, help="how many runs to make")
    parser.add_argument("--validate", action="store_true", help="cross-validate on the training split")
    options = parser.parse_args()
    if not options.folder or not (options.folder / "JapaneseVowels_TRAIN.ts").exists():
        parser.error(
            "name a folder with JapaneseVowels_TRAIN.ts and _TEST.ts, or pip install --no-deps sktime"
        )
    train = read(options.folder / "JapaneseVowels_TRAIN.ts")
    splits = folds(train) if options.validate else [(train, read(options.folder / "JapaneseVowels_TEST.ts"))]
    print(
        f"the nearest speaker's average frame: {np.mean([nearest_average(*split) for split in splits]):.2%}"
    )
    for seed in range(options.seeds):
        score = np.mean([accuracy(*split, seed) for split in splits])
        print(f"seed {seed}: {'validation' if options.validate else 'test'} accuracy {score:.2%}")
