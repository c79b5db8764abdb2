"""One rank's place in the order that all keep: what it offers, and what a grant has it launch. It sends nothing."""

from collections.abc import Callable

from zeroshard._engine.schedule.passes import Break, Grant, Recorder, Run
from zeroshard._engine.schedule.protocol import ON_DEVICE, Ask, Counts, Key, Request, Response, busiest_group

GRACE_SECS = 60.0  # how long a gather that all ranks are likely to want waits for a late one
_FORWARD = ("train", "evaluate")  # the kinds of pass that add to no sum


class Order:
    def __init__(self, size: int, join: Callable[[Key], None], may_skip: Callable[[int], bool]) -> None:
        """`join` launches a granted transfer. `may_skip` asks whether a whole group leaves out its collective."""
        self.recorder, self.grant = Recorder(), Grant()
        self.counts: Counts = {}
        self.abandoned = 0  # backward passes since the last meeting
        self.served = 0  # gathers since then
        self._everyone = (1 << size) - 1
        self._group = 0  # this rank's, once the user's collectives have shown that all ranks are divided into groups
        self._join, self._may_skip = join, may_skip

    def end_pass(self, *, whole: bool, abandoned: bool) -> None:
        ended, failed = self.recorder.current, abandoned or not whole
        self.recorder.end(whole=not failed)
        self.abandoned += abandoned
        if abandoned or (failed and ended is not None and self.grant.within is ended):
            self.grant.failed = True
            self.grant.void |= abandoned or (ended is not None and ended.kind in _FORWARD)

    def want(self, request: Request) -> None:
        self.recorder.add(Break.CUT if request.ask == Ask.FETCH else (request.key, request.patience is None))
        request.served = self.served = self.served + (request.ask == Ask.GATHER)

    def offer(self, request: Request, clients: set[int]) -> Run | None:
        """Add to the request what should follow it, if that names only these clients."""
        run, current = self.recorder.expected(), self.recorder.current
        timed = request.patience is not None
        if run is None or not run.clients <= clients or (timed and self.grant.entries and self.grant.firm):
            return None
        request.offer = run.digest
        if timed and current is not None and current.kind == "train":
            request.patience = min(GRACE_SECS, request.timeout / 2)
        return run

    def granted(self, run: Run | None, request: Request) -> None:
        self.grant = Grant(run, firm=request.patience is None, within=self.recorder.current)

    def hear(self, response: Response) -> None:
        """Ranks that are all at one point may drop the rest of a grant. A timer must not decide that for a sum."""
        together = not (response.side or response.void or response.ask == Ask.SKIP)
        if response.ask == Ask.MEET or (together and response.firm >= self.grant.firm):
            self.grant = Grant()

    def met(self, response: Response, *, restart: bool) -> None:
        """Counts at a meeting depend on the program alone, and no grant is left, so the group may change here."""
        self._group = busiest_group(self.counts, self._everyone) if response.grouped else self._group
        self.counts = {} if restart else self.counts
        self.abandoned = self.served = 0
        self.recorder.met()

    def expect_collective(self, ranks: int, *, single: bool) -> Break:
        """Record a collective of the user's among these ranks, and return what it is to a grant."""
        kind = Break.CUT
        if single and ranks in (self._everyone, self._group):
            kind = Break.MARK if ranks == self._everyone else Break.GROUP_MARK
        self.recorder.add(kind)
        return kind

    def count(self, ranks: int, *, on_device: bool) -> None:
        """A new dict each time, since the monitor reads it on its own thread."""
        group = f"{ranks:x}" + ON_DEVICE * on_device
        self.counts = {**self.counts, group: self.counts.get(group, 0) + 1}

    def reach(self, goal: Key | Break) -> bool:
        """Launch what the grant has before a transfer or a break. Returns whether that transfer is then its next."""
        while isinstance(goal, Break) or not self.grant.holds(goal):
            self._launch_due()
            if goal is Break.GROUP_MARK or not self.grant.at(Break.GROUP_MARK):
                return False
            # No rank of the group can be in a collective of its own that should come after one of all ranks.
            if goal is not Break.MARK and not self._may_skip(self._group):
                return False
            self.pass_mark()
        self._launch_due(until=goal)
        return True

    def pass_mark(self) -> None:
        if self.grant.at(Break.GROUP_MARK):  # other groups cannot go on until this one has passed it
            self.count(self._everyone, on_device=False)
        self.grant.advance()

    def _launch_due(self, until: Key | None = None) -> None:
        while (key := self.grant.due()) is not None and key != until:
            self._join(key)
            self.grant.advance()
