"""Teach a pretrained ResNet-18 new classes: first a new head alone, then the last two stages with it."""

import argparse
from pathlib import Path

import numpy as np
import pictures

import jaxnet as jn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="with one folder of pictures for each class")
parser.add_argument("--size", type=int, default=112, help="pictures are scaled to this many pixels a side")
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
(x, y), (x_test, y_test), names = pictures.read_classes(options.folder, 32 if options.quick else options.size)

resnet = jn.cut(jn.pretrained_resnet(18), "pool")
scale = jn.Standardize(255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225]))
features = jn.Model(
    jn.Sequential(scale, resnet=resnet.net), {"resnet": resnet.params}, {"resnet": resnet.state}
)
loss = jn.losses.CrossEntropy(label_smoothing=0.1)

# The features do not change while the head learns, so they are computed once.
head = jn.fit(jn.Dense(len(names)), features(x), y, loss=loss, epochs=10, batch_size=32).model
net = jn.Sequential(scale, resnet=resnet.net, head=head.net)
probe = jn.Model(net, features.params | {"head": head.params}, features.state)
tuned = jn.fit(
    probe,
    x,
    y,
    loss=loss,
    optimizer=jn.Recipe(learning_rate=5e-4),
    # Statistics of small batches of other pictures would change the features under the new head.
    freeze=["resnet/stem", "resnet/stage_[12]", "*batchnorm*"],
    epochs=1 if options.quick else 6,
    batch_size=32,
).model

score = np.mean(tuned(x_test).argmax(axis=1) == y_test)
baseline = np.mean(pictures.nearest_neighbour(x, y, x_test) == y_test)
print(f"new head alone {np.mean(probe(x_test).argmax(axis=1) == y_test):.1%}")
print(f"accuracy on {len(y_test)} held-out pictures {score:.1%}; nearest neighbour {baseline:.1%}")
