"""A small transformer learns to predict the next byte of a text, and then writes its own."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

import jaxnet as jn

CONTEXT, WIDTH = 64, 96
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", type=Path, help="text, such as /usr/share/games/fortunes/*.u8")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
text = b"".join(path.read_bytes() for path in options.files if path.is_file())
if len(text) < 20_000:
    sys.exit(f"These files hold {len(text)} bytes. Name some that hold 20,000 or more.")

alphabet, ids = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
pieces = ids[: len(ids) - len(ids) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
held = np.arange(len(pieces)) // 10 % 20 == 0  # runs of ten pieces
train, test = pieces[~held], pieces[held]

net = jn.Sequential(
    jn.Embedding(len(alphabet), WIDTH),
    jn.LearnedPositions(CONTEXT),
    jn.blocks.transformer_encoder(WIDTH, depth=1 if options.quick else 3, hidden=256, causal=True),
    jn.Dense(len(alphabet)),
)
loss = jn.losses.cross_entropy
model = jn.fit(net, train[:, :-1], train[:, 1:], loss=loss, epochs=4, batch_size=32).model
score = jn.evaluate(model, test[:, :-1], test[:, 1:], loss=loss)["loss"] / np.log(2)

counts = np.full((len(alphabet),) * 3, 0.01, np.float32)
np.add.at(counts, (train[:, :-2], train[:, 1:-1], train[:, 2:]), 1)
baseline = -np.log2(
    (counts / counts.sum(axis=2, keepdims=True))[test[:, :-2], test[:, 1:-1], test[:, 2:]]
).mean()

written, half = test[:1, :CONTEXT], CONTEXT // 2
for key in jax.random.split(jax.random.key(0), 10):  # each time from the last half of its context
    more = jn.generate(model, written[:, -half:], max_new_tokens=half, temperature=0.7, key=key)
    written = np.hstack([written, more])
print(alphabet[written[0, CONTEXT:]].tobytes().decode(errors="replace"))
print(f"bits for each held-out byte {score:.2f}; from counts of the two bytes before it {baseline:.2f}")
