import math
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    layer: Any
    x: Any
    mask: Any = None
    custom: tuple = ()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, math.prod(shape)]).normal(size=shape)


def lengths(*real, total):
    """The mask of rows with these numbers of real positions."""
    return np.arange(total) < np.array(real)[:, None]
