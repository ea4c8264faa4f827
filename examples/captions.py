"""Describe a scene: a convolutional encoder starts a recurrent decoder.

The scenes are composed: two Fashion-MNIST items at half size, side by side or one above the other, with a
caption from a template. Held-out scenes are made of the test set's items.
"""

import numpy as np
from decoding import END, PAD, START, Vocabulary
from fashion_data import arguments, load
from pictures import nearest_neighbour

import jaxnet as jn

ITEMS = "t-shirt,pair of trousers,pullover,dress,coat,sandal,shirt,sneaker,bag,boot".split(",")  # noqa: SIM905
LENGTH = 10
parser = arguments(__doc__)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
rng = np.random.default_rng(0)


def compose(images, labels, count):
    small = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4))
    scenes, captions = np.zeros((count, 28, 28, 1), np.uint8), []
    for scene in scenes:
        (first, second), place, beside = (
            rng.integers(len(small), size=2),
            rng.integers(15),
            rng.random() < 0.5,
        )
        if beside:
            scene[place : place + 14, :, 0] = np.hstack(small[[first, second]])
        else:
            scene[:, place : place + 14, 0] = np.vstack(small[[first, second]])
        relation = "left of" if beside else "above"
        captions.append(f"a {ITEMS[labels[first]]} {relation} a {ITEMS[labels[second]]}".split())
    return scenes, captions


train, test = load(options.folder)
x, captions = compose(*train, 2000 if options.quick else 60_000)
x_test, truth = compose(*test, 100 if options.quick else 1000)
vocabulary = Vocabulary(captions, 100)
ids = vocabulary.encode(captions, LENGTH)

blocks = [
    jn.Sequential(jn.Conv(n, (3, 3)), jn.MaxPool((2, 2)), jn.BatchNorm(), jn.ReLU()) for n in (16, 48, 96)
]
encoder = jn.Sequential(jn.Standardize(std=255), *blocks, jn.Flatten(), jn.Dense(128), jn.LayerNorm())


@jn.graph
def net(image, previous):
    seen = encoder(image, name="encoder")
    words = jn.Embedding(len(vocabulary.words), 32)(previous, name="words")
    h = jn.GRU(128, return_sequences=True)(words, seen, name="decoder")
    return jn.Dense(len(vocabulary.words))(h, name="logits")


real = ids != PAD
inputs, mask = {"image": x, "previous": ids[:, :-1]}, {"previous": real[:, :-1] & real[:, 1:]}
model = jn.fit(
    net, inputs, ids[:, 1:], mask=mask, loss=jn.losses.cross_entropy, epochs=8, batch_size=64
).model

guesses = jn.generate(model, x_test, start=START, end=END, max_new_tokens=LENGTH + 1)
for guess, caption in zip(guesses[:5], truth, strict=False):
    print(*vocabulary.decode(guess), "|", *caption)
score, baseline = (
    np.mean([vocabulary.decode(row) == caption for row, caption in zip(rows, truth, strict=True)])
    for rows in (guesses, nearest_neighbour(x, ids[:, 1:], x_test))
)
print(f"held-out captions that are wholly right {score:.1%}; the nearest known scene's {baseline:.1%}")
