"""What a diagnosis can find, with the usual remedy for each."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxnet.inspection import tables

REMEDIES = {
    "no better than a constant": (
        "Mend any other fault listed here. If there is none, check that the network can memorise a few rows, "
        "then train for longer at the rate that jn.find_rate gives."
    ),
    "underfitting": "Mend any other fault listed here. If there is none, train longer or widen the network.",
    "unrelated targets": (
        "Check that x and y are in the same order, and that x holds what decides y. Shuffle both or neither."
    ),
    "ignored class": "Give that class more weight with fit's class_weight=, or lower its threshold.",
    "identical units": "Start from random weights, as the default initialiser does.",
    "no activation": "Put an activation such as jn.ReLU() after each hidden layer.",
    "too much dropout": "The rate is the share to drop, not the share to keep. Try 0.1 to 0.5.",
    "bottleneck": "Give this layer more units.",
    "limited outputs": "End the network with a Dense layer, without this activation.",
    "unused outputs": "Give the last layer one output for each class.",
    "badly scaled targets": "Standardise the targets, or use the default optimiser, which adapts to them.",
    "stale statistics": "Train for more steps, or let BatchNorm's averages follow the batches faster.",
    "too much regularisation": "Divide the penalty or the weight decay by 10 or more.",
    "frozen weights": "Check that the weights which are left free can do the task, or free more of them.",
    "no hidden layer": "Add a Dense layer and an activation such as jn.ReLU() before it.",
    "too few steps": "Train for more epochs, or with smaller batches.",
    "not finite": "Lower the learning rate or clip gradients; guard any log, root or division of your own.",
    "badly scaled inputs": "Put jn.Standardize(mean, std) first, with the statistics of the training rows.",
    "dead units": "Start again with a lower learning rate, or use jn.LeakyReLU or jn.GELU.",
    "saturated units": "Start from smaller weights, scale the inputs, or normalise before this node.",
    "vanishing gradients": "Use rectifiers with the default initialiser, jn.Residual or normalisation.",
    "exploding gradients": (
        "Use the default initialiser, jn.Residual with normalisation, or optax.clip_by_global_norm."
    ),
    "no gradient": (
        "Something between these weights and the loss blocks the gradient: dead units, weights of zero, "
        "rounding or stop_gradient. Or they lead to an output that has no loss."
    ),
    "overfitting": "Stop early with patience=, add weight decay, dropout or data, or use a smaller network.",
    "rate too high": "Divide the learning rate by 10, or let jn.find_rate(run, x, y, loss=...) choose it.",
    "rate too low": (
        "Multiply the learning rate by 10, let jn.find_rate(run, x, y, loss=...) choose it, or train longer."
    ),
}


class Finding(NamedTuple):
    """A fault, the path of its node (empty if it has none), and the numbers that show it."""

    kind: str
    path: str
    evidence: str

    @property
    def remedy(self) -> str:
        return REMEDIES[self.kind]

    def __str__(self) -> str:
        place = f" at '{self.path}'" if self.path else ""
        lines = f"{self.kind.capitalize()}{place}: {self.evidence}.", f"  {self.remedy}"
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def at_first_node(kind: str, evidence: dict[str, str]) -> list[Finding]:
    """One finding for all these nodes, since the later ones often follow from the first."""
    if not evidence:
        return []
    first, *others = evidence
    return [Finding(kind, first, evidence[first] + (f". Likewise {listed(others)}" if others else ""))]


def without_repeats(findings: list[Finding]) -> tuple[Finding, ...]:
    """The first of each kind at each node."""
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.path), finding)
    return tuple(first.values())


def listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `jn.diagnose` found. Like a list of its `findings`, it can be iterated, and is false if empty."""

    findings: tuple[Finding, ...]
    had_data: bool = True

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __repr__(self) -> str:
        if self.findings:
            return "\n".join(map(str, self.findings))
        if self.had_data:
            return "No faults found."
        return (
            "The history shows no fault. To tell whether the model has learned anything, pass x, y and loss."
        )

    def _repr_html_(self) -> str:
        if not self.findings:
            return f"<p>{self}</p>"
        rows = [(*finding, finding.remedy) for finding in self.findings]
        return tables.as_html([("fault", "node", "evidence", "remedy"), *rows], words=4)
