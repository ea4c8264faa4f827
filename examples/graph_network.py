"""A graph network that labels digits from three examples of each, along edges between similar ones."""

import numpy as np
import research_data
from sklearn.neighbors import kneighbors_graph

import jaxnet as jn

options = research_data.options(__doc__)
x, x_test, y, y_test = research_data.digits(options.seed)
nodes, labels = np.concatenate([x, x_test]), np.concatenate([y, y_test])
near = kneighbors_graph(nodes, 8, include_self=True)
edges = np.stack((near + near.T).nonzero(), axis=1)
labelled = np.isin(range(len(nodes)), [np.flatnonzero(y == digit)[:3] for digit in range(10)])


@jn.graph
def network(nodes, edges):
    h, senders, receivers = jn.blocks.mlp([64, 10], dropout=0.5)(nodes), edges[:, 0], edges[:, 1]
    for _ in range(6):
        h = jn.SegmentSum(mean=True)(h[senders], receivers, h)
    return h


def accuracy(edges):
    data, epochs = {"nodes": nodes, "edges": edges}, 150 if options.quick else 500
    settings = {"loss": jn.losses.cross_entropy, "epochs": epochs, "seed": options.seed}
    model = jn.fit(network, data, labels, sample_weight=labelled, **settings).model
    return np.mean(model(data)[len(x) :].argmax(axis=1) == y_test)


score, baseline = accuracy(edges), accuracy(np.tile(np.arange(len(nodes))[:, None], 2))
print(f"accuracy on held-out nodes {score:.1%}; with each node linked only to itself {baseline:.1%}")
