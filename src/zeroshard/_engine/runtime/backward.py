"""One model's part in backward passes, from the first gradient of a unit to the meeting that ends the pass."""

from dataclasses import dataclass

from zeroshard._engine.device import plain
from zeroshard._engine.runtime.lifetime import Lifetime
from zeroshard._engine.runtime.meetings import Meetings
from zeroshard._engine.runtime.reductions import Reductions, Surface, Usage
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.runtime.unsharder import Unsharder
from zeroshard._engine.schedule import Session
from zeroshard._engine.state import Phase, Unit
from zeroshard._errors import RankError

_CLEARED = "cleared"
_NO_USAGE: Usage = {}


@dataclass(eq=False)
class Backward:
    session: Session
    lifetime: Lifetime
    _units: list[Unit]
    _transfers: Transfers
    _meetings: Meetings
    _unsharder: Unsharder
    _reductions: Reductions
    _surface: Surface
    syncing: bool = True  # False inside no_sync()
    cleared: int = -1  # the last turn whose gradients all ranks have cleared
    _announced: int = -1  # and this rank

    @property
    def number(self) -> int:
        return self._transfers.number

    def begin(self, unit: Unit) -> None:
        self.vacate()
        self._reductions.begin(unit)

    def complete(self, unit: Unit) -> None:
        """Autograd has nothing more for the unit."""
        self._unsharder.let_go(unit)
        with plain():
            self._reductions.complete(unit, syncing=self.syncing)

    def abandon(self) -> None:
        self._reductions.abandon()

    def end_alone(self) -> None:
        """A pass inside `no_sync()`, which no meeting ends."""
        self._reductions.drain()
        self._unsharder.rest()

    @staticmethod
    def end_together(models: "list[Backward]") -> None:
        """The meeting that ends a pass: one for all models of a session, as ranks may have reached different ones."""
        session, call = models[0].session, "the end of a backward pass"
        session.check_free(call)
        # A dropped model may be freed at any moment, so all ranks leave it out. The others are held meanwhile.
        leases = {model: model.lifetime.lease() for model in reversed(models)}
        with plain():
            note = {str(model.number): lease and model._meetings.flush() for model, lease in leases.items()}
            with session.meeting(call, note, models[0]._transfers.policy.timeout, brief=True) as meeting:
                refusal = None
                for model in models:
                    usages = [note.get(str(model.number), _NO_USAGE) for note in meeting.notes]
                    try:
                        if None not in usages:
                            model._meetings.finalize(usages)
                    except RankError as error:  # all ranks find the same, and may go on
                        refusal = error
                if refusal:
                    raise refusal

    def vacate(self, *, announce: bool = False) -> None:
        """From `zero_grad()` until backward, a gradient shard needs no memory, and activations can have it.

        A rank that has not cleared its gradients yet may still read the others' shards, so they go once all ranks have
        announced it. That needs a device's caching allocator. Stage 1's gradients stay whole, as DDP's do.
        """
        turn, policy = self._meetings.turn, self._transfers.policy
        if announce and self._announced < turn:
            self._announced = turn
            if self._transfers.device.caches and not (policy.whole_gradients or policy.offload_optimizer == 1):
                for unit in self._units:
                    self._surface.notice(unit)
                if all(unit.gradient.phase is Phase.FINAL and not unit.gradient.present for unit in self._units):
                    self.session.announce(self.number, _CLEARED, turn)
        if self.cleared == turn:
            self.cleared = -1
            for gradient in (unit.gradient for unit in self._units):
                if gradient.total is not None and gradient.phase is Phase.FINAL and not gradient.total.tier.offloaded:
                    gradient.total.vacate()
