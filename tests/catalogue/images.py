import numpy as np

import jaxnet as jn
from catalogue.case import Case, lengths, normal

sequences, images, volumes = normal(4, 7, 2), normal(2, 5, 4, 2), normal(2, 3, 2, 3, 2)
mask = np.concatenate([lengths(7, 4, 0, total=7), lengths(4, total=7)[:, ::-1]])

CASES = {
    "conv": Case(jn.Conv(3, (3, 3)), images),
    "conv strided padded": Case(jn.Conv(3, (3,), stride=2), sequences, mask),
    "conv grouped 3-D": Case(jn.Conv(4, (2, 1, 2), (2, 1, 1), (1, 0, (2, 0)), (1, 1, 2), 2, False), volumes),
    "conv transpose": Case(jn.ConvTranspose(4, (3, 2), stride=2, groups=2), images),
    "conv transpose padded": Case(jn.ConvTranspose(3, (3,), stride=2, padding="valid"), sequences, mask),
    "locally connected padded": Case(jn.LocallyConnected(4, (3,), stride=2, groups=2), sequences, mask),
    "max pool": Case(jn.MaxPool((2, 2)), images),
    "max pool overlapping padded": Case(jn.MaxPool((3,), stride=2, padding="same"), sequences, mask),
    "average pool padded": Case(
        jn.AveragePool((3, 2), stride=2, padding="same"), images, lengths(5, 2, total=5)
    ),
    "global average pool padded": Case(jn.GlobalAveragePool(), sequences, mask),
    "global max pool padded": Case(jn.GlobalMaxPool(), sequences, mask),
    "upsample": Case(jn.Upsample((2, 3)), images),
}
