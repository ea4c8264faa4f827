"""Which of the compiler's tunings suits a program. The rules read shapes alone, so that results repeat."""

from jaxnet.core import walk
from jaxnet.core.cost import Cost
from jaxnet.core.device import Tuning, on_cpu
from jaxnet.core.layer import Layer

_BRIEF_FLOPS = 2e7  # up to here, waking threads takes about as long as the work
_TALL_ROWS, _TALL_FLOPS = 512, 3e7  # below these, Eigen's threads cost more than its kernels gain


def _has(net: Layer, products: str) -> bool:
    """Layers whose matrix products are "tall" or "short" say so in an attribute `_products`."""
    return any(getattr(layer, "_products", None) == products for _, layer in walk.layers(net))


def forward_tuning(net: Layer, cost: Cost, rows: int) -> Tuning:
    flops = rows * cost.flops
    if on_cpu() and flops <= _BRIEF_FLOPS:
        return "one thread"
    return "tall products" if flops >= _TALL_FLOPS and (rows >= _TALL_ROWS or _has(net, "tall")) else None


def step_tuning(net: Layer, bfloat16: bool) -> Tuning:
    """Eigen trains convolutions faster in float32. For dense layers alone it loses as often as it wins."""
    return "tall products" if _has(net, "tall") and not _has(net, "short") and not bfloat16 else None
