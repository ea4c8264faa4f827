import numpy as np

import jaxnet as jn
from catalogue.case import Case, lengths, normal

rows, sequences, mask = normal(4, 3), normal(3, 5, 4), lengths(5, 2, 0, total=5)
ids = np.array([2, 0, 2, 3])
neighbours, known = np.array([[1, 3], [0, 0], [2, 9], [9, 9]]), lengths(2, 2, 1, 0, total=2)


@jn.graph
def operators(a, b):
    h = jn.Dense(4)(a)
    return (1 - h) * abs(b) / (h**2 + 1) ** 0.5 - 2**-h + 3 / (b[..., :1] ** 2 + 1) - a / (b**2 + a**2)


@jn.graph
def indexed(x):
    return {"picked": x[:, -1, None, ::-2], "pair": (x[:, 1:4:2] @ x[:, :4], x[..., 0])}


@jn.graph
def centred_softmax(x):
    """A shift changes no softmax, so finite differences agree that it has no gradient."""
    return jn.Softmax()(x - jn.StopGradient()(x[:, :1]))


CASES = {
    "operators": Case(operators, {"a": sequences, "b": normal(3, 5, 4, seed=1)}, {"a": mask, "b": mask}),
    "indexing": Case(indexed, sequences),
    "gather": Case(jn.Gather(), (rows, ids)),
    "gather padded": Case(jn.Gather(), (rows, neighbours), (None, known)),
    "segment sum": Case(jn.SegmentSum(), (rows, ids, normal(4, 1))),
    "segment mean padded": Case(
        jn.SegmentSum(mean=True), (normal(4, 2, 3), neighbours, ids), (None, known, None)
    ),
    "elu": Case(jn.ELU(0.7), rows),
    "softplus": Case(jn.Softplus(), rows),
    "swiglu": Case(jn.GLU(jn.SiLU()), sequences, mask),
    "stop gradient": Case(centred_softmax, rows),
    "stochastic depth": Case(jn.StochasticDepth(0.4), normal(6, 2, 3)),
    "transpose": Case(jn.Transpose((0, 2, 3, 1)), normal(3, 2, 4, 5)),
    "pad": Case(jn.Pad(((0, 0), (2, 1)), 0.5), normal(3, 5, 2, 2), mask),
}
