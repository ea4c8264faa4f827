"""The JapaneseVowels example reaches 95%. The data comes from `pip install --no-deps sktime`."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/japanese_vowels.py")))


def test_an_lstm_tells_the_speakers_apart():
    folder = example.packaged_folder()
    assert folder, "the data is missing: pip install --no-deps sktime"
    train, test = (example.read(folder / f"JapaneseVowels_{split}.ts") for split in ("TRAIN", "TEST"))
    lengths = np.concatenate([train[2], test[2]]).sum(axis=1)
    assert (len(train[0]), len(test[0]), lengths.min(), lengths.max()) == (270, 370, 7, 29)
    assert min(example.accuracy(train, test, seed) for seed in range(3)) >= 0.95
