"""A convolutional network of under 100,000 parameters on Fashion-MNIST.

Its settings were chosen on held-out training rows, with --validate, which leaves the test set alone.
"""

import time

import jax
import jax.numpy as jnp
from fashion_data import arguments, load

import jaxnet as jn

parser = arguments(__doc__)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--validate", action="store_true", help="score on the last 6,000 training rows")
options = parser.parse_args()
(x, y), (x_test, y_test) = load(options.folder)
if options.validate:
    x, y, x_test, y_test = x[:-6000], y[:-6000], x[-6000:], y[-6000:]


def block(features, *pool):
    return jn.Sequential(jn.Conv(features, (3, 3), bias=False), *pool, jn.BatchNorm(), jn.ReLU())


def flip(key, batch):
    """Mirror half of the images."""
    mirrored = jax.random.bernoulli(key, shape=(len(batch.x), 1, 1))
    return batch._replace(x=jnp.where(mirrored, batch.x[:, :, ::-1], batch.x))


pool = jn.MaxPool((2, 2))
net = jn.Sequential(
    jn.Standardize(x.mean(), x.std()),
    jn.Reshape((28, 28, 1)),
    block(32, pool),
    block(32),
    block(64, pool),
    block(64),
    jn.Flatten(),
    jn.Dropout(0.2),
    jn.Dense(10),
)
loss, metrics = jn.losses.CrossEntropy(label_smoothing=0.1), [jn.metrics.accuracy]

started = time.perf_counter()
recipe = jn.Recipe(learning_rate=0.005, weight_decay=0.1)
model = jn.fit(
    net, x, y, loss=loss, optimizer=recipe, epochs=options.epochs, augment=flip, seed=options.seed
).model
size = sum(array.size for array in jax.tree.leaves(model.params))
print(f"trained {size:,} parameters in {time.perf_counter() - started:.0f} s")
accuracy = jn.evaluate(model, x_test, y_test, loss=loss, metrics=metrics)["accuracy"]
print(f"{'validation' if options.validate else 'test'} accuracy {accuracy:.2%}")
