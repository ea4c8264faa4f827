"""The host's side of training: start a chunk of steps, prepare the next meanwhile, and book the results."""

import math
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np

from jaxnet.core.layer import Layer
from jaxnet.gradients.objective import make_objective
from jaxnet.runtime.model import Model
from jaxnet.training.data.examples import Examples
from jaxnet.training.data.feeds import Chunk
from jaxnet.training.evaluate import Scorer
from jaxnet.training.group import Group
from jaxnet.training.loop import divergence
from jaxnet.training.loop.checkpoints import Checkpoint
from jaxnet.training.loop.divergence import Stretch
from jaxnet.training.loop.ledger import Ledger, Weights, scores
from jaxnet.training.loop.progress import Progress
from jaxnet.training.options import Every
from jaxnet.training.run import DivergenceError, Reason, Run
from jaxnet.training.step.devices import leads, place
from jaxnet.training.step.program import Log
from jaxnet.training.step.step import Carry

_CHUNK_SECONDS = 0.4  # long enough to hide Python, short enough to answer Ctrl-C
_FIRST_CHUNK_FLOPS = 2e9
_STEP_OVERHEAD_FLOPS = 2e5


@dataclass
class Control:
    """What the caller shares with the loops that it runs."""

    progress: Progress
    interrupted: threading.Event = field(default_factory=threading.Event)


class Loop:
    """Trains one group. At any moment `runs()` gives the work done so far."""

    def __init__(self, group: Group, control: Control, checkpoint: Path | None, lone: bool) -> None:
        self.group, self.plan, self.control, self.lone = group, group.plan, control, lone
        self.options, self.data, self.objective = self.plan.options, self.plan.data, self.plan.step.objective
        self.stopped: Reason = "interrupted"
        # The carry and the ledger are only ever replaced together.
        self.done = group.start(), Ledger.empty(len(group.members), self.objective, self.plan.validates)
        self.checkpoint = checkpoint and Checkpoint(checkpoint, group)
        if self.checkpoint:
            self.done = self.checkpoint.resume(*self.done)
        self._scorers: dict[Layer, Scorer] = {}
        self._held = None
        if self.plan.layout.epochs and self.plan.validates:
            self._held = self.data.resident if self.data.held is None else self.data.resident_held
        self._shown = 0.0

    def train(self, deadline: float = math.inf) -> None:
        try:
            self.stopped = self._train(deadline)
        except KeyboardInterrupt:
            self.control.interrupted.set()
        if self.checkpoint:
            self.checkpoint.save(*self.done)

    def _train(self, deadline: float) -> Reason:
        plan, ledger = self.plan, self.done[1]
        feed = self.data.feed(
            [(member.seed, member.rows) for member in self.group.seats], plan.pieces, ledger.step
        )
        flops = plan.size * self.data.step_flops(self.group.members[0].rows) + _STEP_OVERHEAD_FLOPS
        # Each call has a cost, so a program that has run before starts at its known speed.
        speeds = plan.program.speeds if self.data.in_memory and self.data.devices is None else {}
        sizes = (
            flops,
            len(self.data.examples),
            len(self.data.held) if isinstance(self.data.held, Examples) else 0,
        )

        def steps_at(speed: float) -> int:
            return int(speed * min(_CHUNK_SECONDS, deadline - time.monotonic()))

        pace = max(1, int(_FIRST_CHUNK_FLOPS / flops), steps_at(speeds.get(sizes, 0)))
        recent: list[Stretch] = []
        upcoming: Chunk | None = None

        def fetch(step: int, epochs: int) -> Chunk:
            chunk = feed.next(*self._room(step, epochs, pace))
            return chunk if self.data.resident else chunk._replace(data=place(chunk.data, self.data.devices))

        while (ledger := self.done[1]).epochs < plan.epochs and ledger.active:
            if self.control.interrupted.is_set():
                return "interrupted"
            started = time.monotonic()
            chunk = upcoming or fetch(ledger.step, ledger.epochs)
            recent = [*recent[-1:], Stretch(self.done[0], chunk)]
            carry, log = plan.program.advance(self.done[0], self.group.traits, chunk, self._held)
            step, epochs = ledger.step + chunk.steps, ledger.epochs + len(chunk.ends)
            due = [c for c in self.options.callbacks if _is_due(c, chunk, epochs)]
            try:
                # A callback may change the source, so nothing is fetched past one.
                upcoming = fetch(step, epochs) if epochs < plan.epochs and not due else None
            finally:  # even if the source fails, the steps in flight are kept
                jax.block_until_ready(log)
                seconds = time.monotonic() - started
                self.done = carry, self._booked(carry, log, recent)
            speeds[sizes] = chunk.steps / (seconds + 1e-6)
            least = 1 if len(recent) > 1 else pace  # the first chunk's time may include compiling
            pace = max(steps_at(speeds[sizes]), least)
            self._show()
            pace, late, save, told = self._agreed(pace, time.monotonic() >= deadline, self._called_back(due))
            if save and self.checkpoint:
                self.checkpoint.save(*self.done)
            if (told or late) and self.done[1].epochs < plan.epochs:
                return "callback" if told else "time"
        return "epochs"

    def _room(self, step: int, epochs: int, pace: int) -> tuple[int, int]:
        """The most steps and epochs that the chunk starting here may cover."""
        callbacks: list[Every] = list(self.options.callbacks)
        watched = self.plan.validates or self.options.patience
        step_limits = [c.steps - step % c.steps for c in callbacks if c.steps]
        epoch_limits = [c.epochs - epochs % c.epochs for c in callbacks if c.epochs]
        epoch_limits += [self.plan.layout.epochs or 1] if watched else []
        return min([pace, *step_limits]), min([self.plan.epochs - epochs, *epoch_limits])

    def _booked(self, carry: Carry, result: Log, recent: list[Stretch]) -> Ledger:
        """The ledger after the latest chunk."""
        before, chunk, log = self.done[1], recent[-1].chunk, self.group.by_member(result)
        totals = log.totals[:, : chunk.steps]
        finite = np.isfinite(totals[..., self.objective.loss_columns]).all(axis=-1)
        finite_losses = np.where(finite.all(axis=1), chunk.steps, finite.argmin(axis=1))
        failed = [m for m in before.active if finite_losses[m] < chunk.steps or not log.finite[m]]

        def weights_at(member: int, epoch: int) -> Weights:
            if log.weights is None:
                return self.group.weights(carry, member)
            return jax.tree.map(lambda a: a[member, epoch].copy(), log.weights)

        validation = None
        if len(chunk.ends) and self.plan.validates:
            validation = (
                self._validated(carry) if log.validation is None else log.validation[:, : len(chunk.ends)]
            )
        with np.errstate(all="ignore"):
            ledger = before.extended(self.objective, totals, chunk.ends, validation)
        if self.options.patience and len(chunk.ends):
            ledger = ledger.judged(
                before.epochs, self.options.patience, self.options.tolerance or 0, weights_at
            )
        for member in failed:
            step, ending = (
                chunk.first + min(int(finite_losses[member]), chunk.steps - 1),
                ledger.endings[member],
            )
            if ending is not None and ending.steps <= step:
                continue  # it had stopped early by then
            if self.lone:
                raise self._diverged(
                    ledger, divergence.locate(self.group, self._held, recent, int(finite_losses[0]))
                )
            ledger = ledger.ended(member, "diverged", step, self.group.weights(recent[0].carry, member))
        return ledger

    def _validated(self, carry: Carry) -> np.ndarray:
        """Validation totals, taken batch by batch because the data is too large for one compiled call."""
        totals = np.full((len(self.group.members), 1, self.objective.columns), np.nan)
        for index in self.done[1].active:
            member, stacked = self.group.members[index], self.plan.layout.stacked
            if member.net not in self._scorers:
                objective = make_objective(member.net, self.options.loss, self.options.metrics)
                self._scorers[member.net] = Scorer(objective, None if stacked else self.data.devices)
            model = Model(
                member.net, *(place(self.group.weights(carry, index), None) if stacked else carry[:2])
            )
            totals[index, 0] = self._scorers[member.net].totals(
                model, self.data.held_batches(), member.held_rows
            )
        return totals

    def _diverged(self, ledger: Ledger, fault: divergence.Fault) -> DivergenceError:
        ledger = ledger.ended(0, "diverged", fault.steps, self.group.weights(fault.carry, 0))
        self.done = fault.carry, ledger
        return DivergenceError(fault.message)

    def _called_back(self, due: list[Every]) -> bool:
        """Run the callbacks, and tell whether they asked every remaining member to stop."""
        if not due or not leads(self.data.devices):
            return False
        carry, ledger = self.done
        present = [
            m for m, ending in enumerate(ledger.endings) if ending is None or ending.steps == ledger.step
        ]
        runs = {m: self._run(m, "running", self.group.weights(carry, m)) for m in present}
        answers = {m: [c.callback(run) for c in due] for m, run in runs.items()}
        stopping = [m for m in ledger.active if any(a is True or a is np.True_ for a in answers[m])]
        if stopping == ledger.active:
            return True
        if stopping and jax.process_count() > 1:
            raise ValueError("over several processes a callback can stop all members, but not some of them")
        for m in stopping:
            ledger = ledger.ended(m, "callback", ledger.step, ledger.kept[m] or self.group.weights(carry, m))
        self.done = carry, ledger
        return False

    def _agreed(self, pace: int, late: bool, told: bool) -> tuple[int, bool, bool, bool]:
        """Decisions that depend on a clock or a callback, made alike in every process."""
        save = bool(self.checkpoint and self.checkpoint.due)
        if self.data.devices is None:
            return pace, late, save, told
        votes = self.data.devices.gather([min(pace, 2**31), late, save, told])
        late, save, told = (bool(column.any()) for column in votes.T[1:])
        return int(votes[:, 0].min()), late, save, told

    def _show(self) -> None:
        ledger, rows = self.done[1], self.group.members[0].rows
        epochs = ledger.epochs if rows is None else ledger.step / self.data.steps_per_epoch(rows)
        note = f"step {ledger.step}" if self.lone else ""
        if self.lone and ledger.epochs:
            note = ", ".join(f"{name} {values[0, -1]:.4g}" for name, values in ledger.history.items())
        self.control.progress.advance((epochs - self._shown) * len(self.group.members), note)
        self._shown = epochs

    def runs(self) -> list[Run]:
        carry, ledger = self.done
        return [
            self._run(
                m, ending.reason if ending else self.stopped, ledger.kept[m] or self.group.weights(carry, m)
            )
            for m, ending in enumerate(ledger.endings)
        ]

    def _run(self, index: int, stopped: Reason, weights: Weights) -> Run:
        member, ledger = self.group.members[index], self.done[1]
        _, epochs, steps = ledger.endings[index] or (None, ledger.epochs, ledger.step)
        history = {name: values[index, :epochs].copy() for name, values in ledger.history.items()}
        best_epoch = int(scores(history).argmin()) if epochs else None
        model = Model(member.net, *place(weights, None))
        return Run(model, history, best_epoch, stopped, steps, member.settings, member.rows, member.held_rows)


def _is_due(callback: Every, chunk: Chunk, epochs: int) -> bool:
    if callback.steps:
        return (chunk.first + chunk.steps) % callback.steps == 0
    return chunk.steps in chunk.ends[-1:] and epochs % (callback.epochs or 1) == 0
