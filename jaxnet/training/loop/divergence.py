"""After NaN or infinity: replaying the latest steps to find where it began, and the last good weights."""

import bisect
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.core.layer import Context
from jaxnet.gradients.objective import Batch
from jaxnet.runtime.faults import first_fault
from jaxnet.training.data.feeds import Chunk
from jaxnet.training.group import Group
from jaxnet.training.step.program import draw, training_key
from jaxnet.training.step.step import Carry


class Stretch(NamedTuple):
    """A chunk of steps with the carry that it started from."""

    carry: Carry
    chunk: Chunk


class Fault(NamedTuple):
    """What went wrong, and the carry after the last `steps` steps that can be trusted."""

    message: str
    carry: Carry
    steps: int


def locate(group: Group, held: Batch | None, recent: list[Stretch], finite_losses: int) -> Fault:
    """Examine a lone member whose latest chunk went wrong after this many steps with a finite loss."""
    plan, latest = group.plan, recent[-1].chunk

    @cache
    def after(step: int) -> tuple[Carry, bool]:
        carry, chunk = recent[-1] if step >= latest.first else recent[0]
        steps = step - chunk.first
        carry, log = plan.program.advance(
            carry, group.traits, chunk._replace(steps=steps, ends=chunk.ends[:0]), held
        )
        return carry, bool(log.finite)

    step = latest.first + finite_losses
    if after(step)[1]:
        cause = (
            f"the loss is not finite in step {step + 1}: {_blame_output(group, after(step)[0], latest, step)}"
        )
        good = max(step - 1, recent[0].chunk.first)
    else:
        steps = range(latest.first, step)
        good = (
            step - 1
            if after(step - 1)[1]
            else latest.first + bisect.bisect(steps, False, key=lambda s: not after(s)[1]) - 1
        )
        good = max(good, latest.first)
        cause = f"step {good + 1} left {_blame_weights(group, after(good + 1)[0])} not finite"
    mend = (
        "Lower the learning rate, clip gradients or scale the inputs. "
        "This error's run.model has the last good weights"
    )
    return Fault(f"training diverged: {cause}. {mend}", after(good)[0], good)


def _blame_output(group: Group, carry: Carry, chunk: Chunk, step: int) -> str:
    plan, (member,) = group.plan, group.members
    key = jax.random.fold_in(training_key(member.seed), step)
    batch, _ = draw(
        jax.device_put(jax.device_get(chunk.data)), chunk.order[0, step - chunk.first], plan.layout
    )
    batch = plan.step.augmented(batch, key)
    return first_fault(member.net, *group.weights(carry, 0), batch.x, Context(True, key, batch.mask))


def _blame_weights(group: Group, carry: Carry) -> str:
    params, state = group.weights(carry, 0)
    bad = [
        path
        for path, leaf in (paths.flatten(params) | paths.flatten(state)).items()
        if not np.isfinite(leaf).all()
    ]
    order = {path: index for index, (path, _) in enumerate(walk.nodes(group.members[0].net))}
    bad.sort(key=lambda path: max(order.get(node, -1) for node in paths.ancestors(path)))
    return f"'{bad[0]}'" + (f" and {len(bad) - 1} later arrays" if len(bad) > 1 else "")
