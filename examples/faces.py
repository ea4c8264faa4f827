"""Who is this? A small convolutional network, trained on a few pictures of each person.

AT&T Laboratories Cambridge's Database of Faces (40 people, ten pictures each) has the layout that it reads.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pictures

import jaxnet as jn

SIZE, SHIFT = 32, 3
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="with one folder of pictures for each person")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
(x, y), (x_test, y_test), names = pictures.read_classes(options.folder, SIZE, "L")


def vary(key, batch):
    """Move each face a little, and mirror half of them."""

    def one(key, face):
        move, mirror = jax.random.split(key)
        wide = jnp.pad(face, [(SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)], mode="edge")
        face = jax.lax.dynamic_slice(wide, (*jax.random.randint(move, 2, 0, 2 * SHIFT + 1), 0), face.shape)
        return jnp.where(jax.random.bernoulli(mirror), face[:, ::-1], face)

    return batch._replace(x=jax.vmap(one)(jax.random.split(key, len(batch.x)), batch.x))


blocks = [
    jn.Sequential(jn.Conv(n, (3, 3)), jn.MaxPool((2, 2)), jn.BatchNorm(), jn.ReLU()) for n in (16, 32, 64)
]
net = jn.Sequential(
    jn.Standardize(x.mean(), x.std()), *blocks, jn.Flatten(), jn.Dropout(0.3), jn.Dense(len(names))
)
loss, epochs = jn.losses.CrossEntropy(label_smoothing=0.1), 15 if options.quick else 150
model = jn.fit(net, x, y, loss=loss, augment=vary, epochs=epochs, batch_size=40).model

score = np.mean(model(x_test).argmax(axis=1) == y_test)
baseline = np.mean(pictures.nearest_neighbour(x, y, x_test) == y_test)
print(f"accuracy on {len(y_test)} held-out pictures {score:.1%}; nearest neighbour {baseline:.1%}")
