"""How a program runs fastest on a CPU. The rules read shapes alone, never a clock, so that results repeat."""

import jax
import numpy as np

from jaxnet.core.layer import Params
from jaxnet.kernel import replicas
from jaxnet.runtime.cost import Cost
from jaxnet.runtime.device import on_cpu

_BRIEF_FLOPS = 2e7  # up to here, waking threads takes about as long as the work

# Each piece of a batch reads all the weights and writes their gradients, so its forward pass needs this much
# work for each weight. A core's piece needs less while its own copy of the weights stays in its cache.
_FLOPS_PER_WEIGHT, _FLOPS_PER_CACHED_WEIGHT, _CACHED_WEIGHTS = 600, 100, 2**19
_PIECE_FLOPS = 4e6
_PIECE_BYTES = 2**25  # of intermediate values, which then stay in the last-level cache
_TEAM_WEIGHTS = 2**23  # in the copies of all cores together


def is_brief(cost: Cost, rows: int) -> bool:
    """Whether a forward pass is best left to one thread."""
    return on_cpu() and rows * cost.flops <= _BRIEF_FLOPS


def cores(cost: Cost, params: Params, rows: int) -> int:
    """Among how many cores to split a batch whose rows do not affect each other."""
    if jax.enable_x64.value or any(array.dtype != np.float32 for array in jax.tree.leaves(params)):
        return 1
    per_weight = _FLOPS_PER_CACHED_WEIGHT if cost.weights <= _CACHED_WEIGHTS else _FLOPS_PER_WEIGHT
    most = min(_most_pieces(cost, rows, per_weight), _TEAM_WEIGHTS // max(cost.weights, 1))
    return min(most, replicas.max_replicas()) if most > 1 else 1


def turns(cost: Cost, rows: int) -> int:
    """In how many pieces one core best takes these rows, if they do not affect each other."""
    most = min(_most_pieces(cost, rows, _FLOPS_PER_WEIGHT), int(rows * cost.bytes / _PIECE_BYTES))
    return max((count for count in range(1, most + 1) if rows % count == 0), default=1)


def _most_pieces(cost: Cost, rows: int, flops_per_weight: int) -> int:
    most = rows * cost.flops / max(_PIECE_FLOPS, flops_per_weight * cost.weights)
    return min(int(most), rows // 2) if on_cpu() else 1
