"""The host's side of training: start a chunk of steps, prepare the next meanwhile, and book the results."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.arrays import on_host
from jaxnet.core.config import changed, is_library_code
from jaxnet.runtime.model import Model
from jaxnet.runtime.watching import stale
from jaxnet.training.data.feeds import Chunk
from jaxnet.training.loop import divergence
from jaxnet.training.loop.divergence import Stretch
from jaxnet.training.loop.ledger import Ledger
from jaxnet.training.loop.monitor import read_monitor
from jaxnet.training.loop.pacing import Pace
from jaxnet.training.loop.progress import Progress
from jaxnet.training.loop.reserve import Reserve, spilled
from jaxnet.training.loop.signals import Signals
from jaxnet.training.loop.validation import epoch_scores
from jaxnet.training.options import Every, LoopOptions
from jaxnet.training.prepare import Member, first_carry
from jaxnet.training.run import DivergenceError, Latest, Reason, Run
from jaxnet.training.step.carry import Carry, Weights
from jaxnet.training.step.program import Log, joined
from jaxnet.training.trainer import Trainer


class Loop:
    """Trains members that go through one trainer's calls together. At any moment `runs()` is the work so far.

    Args:
        carries: first carries that exist already, by seed. They are taken out, so that their memory is freed.
        raises: whether divergence is an error, and not just the end of that member.
    """

    def __init__(
        self,
        trainer: Trainer,
        members: list[Member],
        carries: dict[int, Carry],
        options: LoopOptions,
        checkpoint: Any,
        raises: bool,
    ) -> None:
        self.trainer, self.options, self.checkpoint, self.raises = trainer, options, checkpoint, raises
        self.stopped: Reason = "interrupted"
        monitor = read_monitor(
            options.monitor, trainer.step.objective.terms, trainer.validates, is_library_code(trainer.step)
        )
        self.ledger = Ledger(len(members), monitor, options.patience, options.tolerance)
        if checkpoint and checkpoint.exists:
            carries.clear()
            self.group, self.carry = checkpoint.resume(trainer, members, self.ledger)
        else:
            self.group = trainer.group(members)
            self.carry = trainer.start(
                self.group, [carries.pop(m.seed, None) or self._first_carry(m) for m in members]
            )
        self._reserve = Reserve(self._first_weights, trainer.devices) if trainer.donates else None
        self._watch = trainer.watch() if options.callbacks or trainer.data.streams else None
        self._booked = True  # whether the ledger has caught up with the carry
        self._recent: list[Stretch] = []  # the last two chunks, to replay after divergence
        self._scorers, self._epochs_shown = {}, 0.0

    def train(self, deadline: float, progress: Progress, signals: Signals) -> None:
        """Train until there is a reason to stop, and save the checkpoint."""
        try:
            self.stopped = self._train(deadline, progress, signals)
        except KeyboardInterrupt:
            signals.stop.set()
        if self.checkpoint and self._booked:
            self.checkpoint.save(self.trainer, self.group, self.carry, self.ledger)

    def _train(self, deadline: float, progress: Progress, signals: Signals) -> Reason:
        trainer, ledger = self.trainer, self.ledger
        watched = trainer.validates or trainer.overall or self.options.patience
        pace = Pace(
            trainer.flops,
            0 if trainer.devices.spread else trainer.speed,
            deadline,
            trainer.epochs,
            (trainer.layout.epochs or 1) if watched else None,
            self.options.callbacks,
        )
        feed, upcoming = trainer.feed(self.group, ledger.step, ledger.in_epoch), None

        def fetch(step: int, epochs: int) -> Chunk:
            return trainer.batching.sent(feed.next(*pace.room(step, epochs)), by_rows=trainer.size == 1)

        while ledger.epochs < trainer.epochs and ledger.active:
            started, chunk = time.monotonic(), upcoming or fetch(ledger.step, ledger.epochs)
            step, epochs = ledger.step + chunk.steps, ledger.epochs + len(chunk.ends)
            due, last = pace.due(chunk, epochs), epochs >= trainer.epochs
            with signals.deferred(trainer.donates):
                carry, logs = trainer.advance(self.carry, self.group, chunk)
                if trainer.donates:  # the old carry is gone, so there is no way back
                    self.carry, self._booked = carry, False
                try:
                    # The device is busy meanwhile. A callback may change the source, so it comes first.
                    upcoming = None if last or due else fetch(step, epochs)
                finally:  # even if the source fails, the steps in flight are kept
                    logs = [(steps, trainer.by_member(log)) for steps, log in logs]  # waits for the device
                    log = joined(logs, len(self.group.members), len(chunk.ends))
                    trainer.speed = chunk.steps / (time.monotonic() - started + 1e-6)
                    pace.timed(trainer.speed)
                    self._book(chunk, carry, log, signals)
            self._show(progress)
            # A source is read ahead, so a change that it makes could not take effect at the right step.
            if self._watch and (trainer.data.streams or last) and (name := self._watch.changed(last)):
                raise ValueError(stale(name))
            told = self._call_back(due)
            save, reason = self._agree(pace, signals.stop.is_set(), told)
            if save:
                self.checkpoint.save(trainer, self.group, self.carry, ledger)
            if reason and ledger.epochs < trainer.epochs:
                return reason
        return "epochs"

    def _agree(self, pace: Pace, interrupted: bool, told: bool) -> tuple[bool, Reason | None]:
        """Whether to save, and any reason to stop. Clocks and signals differ, so all processes vote."""
        save, late = bool(self.checkpoint and self.checkpoint.due), time.monotonic() >= pace.deadline
        votes = self.trainer.devices.gather([min(pace.steps, 2**31), save, interrupted, told, late])
        pace.steps = int(votes[:, 0].min())
        save, interrupted, told, late = (bool(column.any()) for column in votes[:, 1:].T)
        return save, "interrupted" if interrupted else "callback" if told else "time" if late else None

    def _book(self, chunk: Chunk, carry: Carry, log: Log, signals: Signals) -> None:
        """Enter a chunk in the ledger, and take on the carry after it."""
        trainer, ledger, active = self.trainer, self.ledger, self.ledger.active
        finite = np.ones((len(log.finite), chunk.steps), bool)
        for losses in trainer.step.losses(log.totals):
            finite &= np.isfinite(losses)
        # For each member, how many steps came before the first whose loss is not finite.
        finite_losses = np.where(finite.all(axis=1), chunk.steps, finite.argmin(axis=1))

        def weights_at(member: int, epoch: int) -> Weights:
            if log.weights is None:
                return self._kept(carry, member)
            return jax.tree.map(lambda a: a[member, epoch].copy(), log.weights)

        def latest(member: int) -> Weights:
            return trainer.step.weights(carry) if trainer.size == 1 else self._weights(carry, member)

        scores = (
            epoch_scores(trainer, self.group, log, active, latest, self._scorers) if len(chunk.ends) else {}
        )
        with signals.deferred():
            self._recent = [] if trainer.donates else [*self._recent[-1:], Stretch(self.carry, chunk)]
            ledger.add_steps(log.totals, chunk.ends, trainer.step.means, scores, weights_at)
            self.carry, self._booked = carry, True
            for member in active:
                good, ending = int(finite_losses[member]), ledger.endings[member]
                step = chunk.first + min(good, chunk.steps - 1)
                sound = good == chunk.steps and log.finite[member]
                if not sound and (ending is None or ending.steps > step):  # it may have stopped early by then
                    self._diverge(member, step, good, chunk)
        if self._reserve and ledger.active and ledger.epochs < trainer.epochs:
            self._reserve.offer(ledger.step, partial(self._weights, carry), len(self.group.members))

    def _diverge(self, member: int, step: int, finite_losses: int, chunk: Chunk) -> None:
        if self._reserve:
            fault = divergence.from_reserve(self._reserve, member, step, finite_losses == chunk.steps)
        elif self.raises:
            fault = divergence.locate(self.trainer, self.group, self._recent, finite_losses)
        else:
            fault = divergence.Fault("", self._weights(self._recent[0].carry, member), step)
        self.ledger.end(member, "diverged", fault.steps, fault.weights)
        if self.raises:
            raise DivergenceError(fault.message)

    def _call_back(self, due: list[Every]) -> bool:
        """Run the callbacks, and tell whether they asked every remaining member to stop."""
        ledger, stopping = self.ledger, []
        if not due:
            return False
        for member, ending in enumerate(ledger.endings):
            if ending is None or ending.steps == ledger.step:
                run = self._run(member, "running", self._shown_weights(member))
                answers = [every.callback(run) for every in due if self.trainer.devices.leads]
                stopping += [member] if ending is None and any(map(_is_true, answers)) else []
        if self._watch and self._watch.changed():
            self.trainer.reread()
            self._scorers = {}
        if stopping == ledger.active:
            return True
        if stopping and self.trainer.devices.spread:
            raise ValueError("over several processes a callback can stop all members, but not some of them")
        for m in stopping:
            ledger.end(m, "callback", ledger.step, ledger.kept[m] or self._kept(self.carry, m))
        return False

    def _show(self, progress: Progress) -> None:
        if not progress.shown:
            return
        ledger, members, epochs = self.ledger, self.group.members, self.ledger.epochs
        if members[0].rows is not None:
            epochs = ledger.step / self.trainer.data.steps_per_epoch(members[0].rows)
        note = f"step {ledger.step}"
        if ledger.epochs:
            note = ", ".join(f"{name} {values[0, -1]:.4g}" for name, values in ledger.history.items())
        progress.advance((epochs - self._epochs_shown) * len(members), note if self.raises else "")
        self._epochs_shown = epochs

    def _first_carry(self, member: Member) -> Carry:
        data = self.trainer.data
        return first_carry(
            member.start, member.seed, data.source.first, self.trainer.devices, data.options.batch_size
        )

    def _first_weights(self, index: int) -> Weights:
        carries = [self._first_carry(member) for member in self.group.members]
        return self._weights(self.trainer.start(self.group, carries), index)

    def _weights(self, carry: Carry, index: int) -> Weights:
        step = self.trainer.code.at(self.group.members[index].varied)
        return step.weights(self.trainer.carry_of(carry, index))

    def _kept(self, carry: Carry, index: int) -> Weights:
        """Weights that the next chunk will not overwrite."""
        return spilled(self._weights(carry, index)) if self.trainer.donates else self._weights(carry, index)

    def _shown_weights(self, index: int) -> Weights:
        """Weights for a callback, which runs in one process and may keep them."""
        weights, devices = self._weights(self.carry, index), self.trainer.devices
        if devices.spread and devices.shard:
            return jax.tree.map(lambda array: on_host(array).copy(), weights)
        return jax.tree.map(jnp.copy, weights) if self.trainer.donates else weights

    def runs(self) -> list[Run]:
        ledger, devices = self.ledger, self.trainer.devices

        def weights(index: int) -> Weights:
            if (kept := ledger.kept[index]) is None:
                return self._weights(self.carry, index)
            if self.trainer.size == 1 and all(isinstance(a, np.ndarray) for a in jax.tree.leaves(kept)):
                return devices.hand_over(devices.place(kept, weights=True))
            return kept

        return [
            self._run(m, e.reason if e else self.stopped, weights(m)) for m, e in enumerate(ledger.endings)
        ]

    def _run(self, index: int, stopped: Reason, weights: Weights) -> Run:
        member, ledger, running = self.group.members[index], self.ledger, stopped == "running"
        _, epochs, steps = ledger.endings[index] or (None, ledger.epochs, ledger.step)
        history = {name: _given(values[index, :epochs], running) for name, values in ledger.history.items()}
        best = ledger.best_epochs[index] if running or not epochs else ledger.monitor.scores(history).argmin()
        params, state = jax.tree.map(jnp.asarray, weights)
        model = Model(member.net(self.trainer.shapes), params, state, self.trainer.data.source.columns)
        latest = Latest()
        # A later fit can go on from the carry only if it belongs to this model and will not be overwritten.
        if (ledger.kept[index] is None or running) and not (running and self.trainer.donates):
            carry, earlier = self.trainer.carry_of(self.carry, index), member.earlier
            latest = Latest(carry, self.group.draws[index], earlier.steps + steps, earlier.epochs + epochs)
        settings, best_epoch = member.settings, int(best) if epochs else None
        run = Run(model, history, best_epoch, stopped, steps, settings, member.rows, member.held_rows)
        return changed(run, latest=latest)


def _given(values: np.ndarray, shared: bool) -> np.ndarray:
    """A copy for the user or, since a callback comes again and again, a view that cannot be changed."""
    return np.broadcast_to(values, values.shape) if shared else values.copy()


def _is_true(answer: Any) -> bool:
    """Whatever else a callback returns, such as a number that it has logged, is no request to stop."""
    return answer is True or (
        getattr(answer, "dtype", None) == np.bool_ and np.size(answer) == 1 and bool(answer)
    )
