"""Fine-tune MiniLM to tell which of the named files a text is from. Lines of `%` part their texts."""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import jaxnet as jn

NAME, files = "sentence-transformers/all-MiniLM-L6-v2", sys.argv[1:] or sys.exit(__doc__)
pairs = [(t, i) for i, file in enumerate(files) for t in Path(file).read_text("utf-8").split("\n%\n")]
x = np.array([e.ids[:48] for e in Tokenizer.from_pretrained(NAME).encode_batch([t for t, _ in pairs])])
y, test = np.array([i for _, i in pairs]), np.arange(len(x)) % 5 == 0  # the tokenizer pads with id 0
model = jn.pretrained(NAME, classes=len(files))
run = jn.fit(
    model, x[~test], y[~test], mask=x[~test] > 0, loss=jn.losses.cross_entropy, epochs=3, batch_size=16
)
score = np.mean(run.model(x[test], mask=x[test] > 0).argmax(axis=1) == y[test])
print(f"held-out accuracy {score:.1%}; the commonest class {np.bincount(y[test]).max() / test.sum():.1%}")
