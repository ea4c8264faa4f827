"""Which of the compiler's tunings suits a program. The rules read shapes alone, so that results repeat."""

from jaxnet.core import walk
from jaxnet.core.layer import Layer
from jaxnet.runtime.cost import Cost
from jaxnet.runtime.device import Tuning, on_cpu

_BRIEF_FLOPS = 2e7  # up to here, waking threads takes about as long as the work
_TALL_ROWS, _TALL_FLOPS = 512, 3e7  # below these, Eigen's threads cost more than its kernels gain


def has_products(net: Layer, shape: str) -> bool:
    """Layers whose matrix products are "tall" or "short" say so in an attribute `_products`."""
    return any(getattr(layer, "_products", None) == shape for _, layer in walk.layers(net))


def forward_tuning(net: Layer, cost: Cost, rows: int) -> Tuning:
    flops = rows * cost.flops
    if on_cpu() and flops <= _BRIEF_FLOPS:
        return "one thread"
    tall = flops >= _TALL_FLOPS and (rows >= _TALL_ROWS or has_products(net, "tall"))
    return "tall products" if tall else None


def step_tuning(net: Layer, bfloat16: bool) -> Tuning:
    """Eigen trains convolutions faster in float32. For dense layers alone it loses as often as it wins."""
    tall = has_products(net, "tall") and not has_products(net, "short")
    return "tall products" if tall and not bfloat16 else None
