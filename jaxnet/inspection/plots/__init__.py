"""Pictures of networks and their training. Each draws on `ax`, or on new axes, and returns the axes.

They need the `plot` extra, which installs matplotlib. Show a picture with `matplotlib.pyplot.show()`, or save
it with `ax.figure.savefig("picture.png")`. Layers that draw random numbers get a fixed key.
"""

from jaxnet.inspection.plots.circuits import logit_lens, patching
from jaxnet.inspection.plots.evidence import attribution, saliency
from jaxnet.inspection.plots.insides import attention, feature_maps, gates
from jaxnet.inspection.plots.network import gradient_flow, graph, weights
from jaxnet.inspection.plots.responses import confusion, preferred_input
from jaxnet.inspection.plots.spaces import animate_decision_surface, animate_hidden, decision_surface, hidden
from jaxnet.inspection.plots.training import curves, rates, sweep

__all__ = [
    "animate_decision_surface",
    "animate_hidden",
    "attention",
    "attribution",
    "confusion",
    "curves",
    "decision_surface",
    "feature_maps",
    "gates",
    "gradient_flow",
    "graph",
    "hidden",
    "logit_lens",
    "patching",
    "preferred_input",
    "rates",
    "saliency",
    "sweep",
    "weights",
]
