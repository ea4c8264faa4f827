"""A 784-256-128-10 network on Fashion-MNIST. Its settings were chosen on held-out training rows."""

import time

from fashion_data import arguments, load

import jaxnet as jn

parser = arguments(__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
(x, y), (x_test, y_test) = load(options.folder)

net = jn.Sequential(
    jn.Flatten(),
    jn.Standardize(x.mean(axis=0).ravel(), x.std()),
    jn.blocks.mlp([256, 128, 10], dropout=0.1),
)
loss, metrics = jn.losses.CrossEntropy(label_smoothing=0.1), [jn.metrics.accuracy]

started = time.perf_counter()
run = jn.fit(
    net,
    x,
    y,
    loss=loss,
    metrics=metrics,
    epochs=options.epochs,
    batch_size=256,
    validation=0.05,
    seed=options.seed,
)
print(f"trained in {time.perf_counter() - started:.0f} s")
print(f"validation accuracy {run.history['val_accuracy'][-1]:.2%}")
print(f"test accuracy {jn.evaluate(run.model, x_test, y_test, loss=loss, metrics=metrics)['accuracy']:.2%}")
