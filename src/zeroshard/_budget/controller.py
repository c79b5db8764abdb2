"""`memory_budget` during training: measure a frugal step, relax, and turn frugal again before a step that needs more.

A rank turns frugal alone, since only it sees its batch. Relaxing is for all ranks, after a step.
Trained models on one accelerator are all frugal while one of them is measured, and share the room that is left.
"""

import bisect
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from zeroshard._budget import messages, planner, sharing
from zeroshard._budget.footprint import Habits, footprint_of
from zeroshard._budget.gauges import Allocator, Gauge, Tally, state_bytes
from zeroshard._budget.meter import Meter
from zeroshard._budget.planner import Choice, Footprint, Profile
from zeroshard._budget.start import Start
from zeroshard._config import Config
from zeroshard._engine import adoption_of
from zeroshard._engine.runtime import Engine, Life
from zeroshard._engine.state import Unit
from zeroshard._errors import ConfigError

_log = logging.getLogger("zeroshard")
_UNSEEN_FACTOR = 2.0  # what a site that has never been measured is taken to do to a step's needs
_PATIENCE = 10  # steps of other models, after which a measurement that has seen no further pass is given up

# The elements of a site's inputs, and those times the elements of a sample, since attention grows with the square.
Load = tuple[int, int]


class Controller:
    _all: ClassVar[list[weakref.ref["Controller"]]] = []  # on accelerators, since a CPU counts each model apart

    def __init__(
        self, start: Start, engine: Engine, sizes: list[int], optimizers: int, apply: Callable[[Config], None]
    ) -> None:
        """`sizes` has each block's parameters. `apply` puts settings into effect."""
        self.gauge: Gauge = Tally(engine, start.room.taken) if start.room.cpu else Allocator(engine.device.where)
        self.meter: Meter | None = None
        self._start, self._options, self._budget = start, start.options, start.room.budget
        self._engine, self._sizes, self._apply = engine, sizes, apply
        self._habits, self._optimizers = Habits(), optimizers
        self._footprint = self._count()
        self._profile: Profile | None = None  # of the largest batches so far
        self._loads: defaultdict[int, set[Load]] = defaultdict(set)  # those batches, by site
        self._measured: Profile | None = None  # in this step
        self._measured_loads: defaultdict[int, set[Load]] = defaultdict(set)
        self._measured_steps = self._others_steps = 0  # the latter since this model's last training pass
        self._current = self._agreed = start.choice
        self._planned_for: float = self._budget  # this model's share, when the ranks agreed
        self._stale = True  # whether the next pass must be measured
        self._graph_lives = self._watching = False
        self._calls = self._most_calls = 0  # of outermost sites, with no backward pass between them; and as measured
        self._entries = self._most_entries = 0  # likewise, of blocks
        self._reported = self._owes_report = False
        self._idle, self._first, self._warned = True, True, False  # `_idle` holds from a step until the next forward
        self._raised: Profile | None = None  # the profile, after the device has held more than it allows for
        self._trains = any(unit.kind.trainable for unit in engine.units)
        if not start.room.cpu:
            self._all[:] = [*(each for each in self._all if each() is not None), weakref.ref(self)]
        engine.unsharder.ceiling = self._budget
        if not self._trains:
            self._report(logging.WARNING)

    @property
    def relaxed(self) -> bool:
        return self._current != self._options.frugal

    @property
    def amid_training(self) -> bool:
        """Whether a pass awaits its backward. What runs meanwhile with autograd off, as a teacher, is part of it."""
        return self._calls > 0 and self._engine.unsharder.keeper is None

    def before_training(self, site: int, inputs: list[Tensor], *, outermost: bool, block: int | None) -> None:
        """At the entry of an outermost site or of a block, in a training pass."""
        if not self._trains:
            return
        self._others_steps = 0
        self._calls += outermost
        self._entries += block is not None
        expected = self._expected(site, load := _load_of(inputs), outermost=outermost)
        short = (self._stale and self.meter is None) or not (expected is None or self._fits(expected, self._current))
        if self._engine.policy.strict and not self._engine.policy.whole_parameters:  # ranks must gather alike
            short = outermost and any(self._meet("forward()", short))
        if short:
            self._stale = True
            self._spare(expected, self._options.frugal)
            for each in (*others, self) if (others := self._neighbours()) else ():
                each._make_way()
            if self.meter is None and not self._graph_lives:
                self.meter = Meter(self._engine, self.gauge, self._sizes)
        if self.meter is not None:
            self._measured_loads[site].add(load)
            self._most_calls = max(self._most_calls, self._calls)
            self._most_entries = max(self._most_entries, self._entries)
            if outermost or short:
                self.meter.begin_forward()
            if block is not None:
                self.meter.enter(block, inputs)
        if block is not None:
            self._watch_for_backward(inputs)

    def before_evaluation(self, site: int, inputs: list[Tensor]) -> None:
        """At the entry of an outermost site or of its first block, in any other pass."""
        if not (self._optimizers or self._reported):  # there may never be a step
            self._report(logging.WARNING)
        if self.meter is not None:
            self.meter.pause()
        if self._profile is not None and (factor := self._factor(site, _load_of(inputs))) > 1:
            blank, strict = Profile.blank(len(self._sizes)), self._engine.policy.strict
            expected = replace(blank, forward=self._profile.grown(factor).forward)
            if not self._fits(expected, self._current):
                self._spare(expected, self._current if strict else self._options.frugal)

    def start_over(self) -> None:
        """More parameters are trained than before, so no measurement holds any longer."""
        self._profile, self._raised, self._stale, self._trains = None, None, True, True
        self._loads.clear()

    def abandon_pass(self) -> None:
        """It has failed. What was measured of it says nothing of its batch, and the loop may go on with another."""
        if self.meter is not None:
            self.meter, self._measured_steps = None, 0
            self._measured_loads.clear()
        self._end_pass()
        self.gauge.restart()

    def after_forward(self, results: list[Tensor]) -> None:
        if self.meter is not None and self._engine.unsharder.keeper is None:  # `generate` takes what room there is
            for result in results:
                self.meter.note(result)
            self.meter.end_forward()

    def step_note(self) -> bool:
        """Whether this rank has news, after which all choose anew."""
        if self.meter is not None:
            return self._measured_steps + 1 >= self._optimizers
        if self._profile is not None and not self._stale and (over := self.gauge.peak() - self._budget) > 0:
            self._allow_for(replace(self._profile.grown(by=over), at_rest=self._profile.at_rest))
        if self._raised is not None:
            return True
        return self._profile is not None and not self._stale and self._terms(self._profile)[1] != self._planned_for

    def begin_step(self, optimizers: Sequence[Optimizer]) -> None:
        if self.meter is None:
            return
        finished, self._measured_steps = self.step_note(), self._measured_steps + 1
        self._optimizers = len(optimizers)
        if not finished:  # another optimizer's passes may follow
            self.meter.pause()
            return
        self._measured, self.meter, self._measured_steps = self.meter.finish(), None, 0
        whole = any((adoption := adoption_of(each)) and adoption.view is None for each in optimizers)
        self._habits = replace(Habits.of(optimizers), whole=whole * (3 + 2 * self._first))
        self._footprint = self._count()
        # The first step makes the optimizer's state, which had best be made where it will stay.
        rung = planner.fastest(self._footprint, *self._terms(self._with(self._measured))).rung
        self._use(self._current._replace(rung=rung))
        self.gauge.restart()

    def end_step(self, call: str, notes: list[bool]) -> None:
        self._idle = True
        self._end_pass()
        for each in self._neighbours():
            each._others_steps += 1
            if each.meter and each._others_steps >= _PATIENCE:
                each.abandon_pass()
        if any(notes):
            self._agree(call)
        elif not self._stale:
            self._use(self._agreed)

    def _expected(self, site: int, load: Load, *, outermost: bool) -> Profile | None:
        """What this pass will need, if that may be more than has been measured."""
        if (profile := self._profile) is None:
            return None
        factor, growth = self._factor(site, load), 0.0
        beside = self._calls > self._most_calls  # an earlier pass still awaits its backward, as none did when measured
        if outermost and not self._stale and (self._idle or beside):
            ours = self._footprint.rung(self._current.rung).resident + self._engine.unsharder.held_bytes()
            if self._idle and (top := self.gauge.peak()) > self._budget:
                self._allow_for(replace(profile, in_step=max(profile.in_step, top - ours)))
            growth = self.gauge.now() - ours - profile.at_rest
            if beside:  # whole gradients then wait until backward has been through both passes
                growth = max(growth, planner.held(profile, self._current).sum()) + self._footprint.reduced.sum()
        elif not self._stale and (more := self._entries - self._most_entries) > 0:  # as in a model that loops
            growth = more * planner.held(profile, self._current)[1:-1].max() * max(factor, 1)
            growth += self._footprint.reduced.sum() * (self._most_entries <= len(self._sizes) < self._entries)
        self._idle = False
        return profile.grown(max(factor, 1), max(growth, 0)) if factor > 1 or growth > 0 else None

    def _factor(self, site: int, load: Load) -> float:
        """How many times as much as a measured batch this one may need."""
        factors = (max(load[0] / known[0], load[1] / known[1]) for known in self._loads[site])
        return min(factors, default=_UNSEEN_FACTOR)

    def _fits(self, profile: Profile, choice: Choice) -> bool:
        return planner.peak(self._footprint, profile, choice) <= self._budget

    def _spare(self, expected: Profile | None, choice: Choice) -> None:
        """Take up the choice, with no more of the state offloaded than must be."""
        rungs = range(self._current.rung, self._options.frugal.rung + 1)
        if (profile := expected or self._profile) is None:
            rung = max(self._start.rung, rungs[0])
        else:
            first = bisect.bisect_left(rungs, True, key=lambda r: self._fits(profile, choice._replace(rung=r)))
            rung = rungs[min(first, len(rungs) - 1)]
        if self.meter is not None:
            self.meter.pause()
        self._use(choice._replace(rung=rung))

    def _neighbours(self) -> list["Controller"]:
        """The other models on this device whose training has begun."""
        others = (each for reference in self._all if (each := reference()) is not None and each is not self)
        return [
            each
            for each in others
            if each._engine.device.where == self._engine.device.where
            and each._engine.lifetime.state is Life.AWAKE
            and not each._engine.session.failure
            and (each.meter or each._profile)
        ]

    def _make_way(self) -> None:
        """Hold as little as in the first step, so that a measurement shows what the device cannot do without."""
        choice = self._current if self._engine.policy.strict else self._options.frugal
        if (choice := choice._replace(rung=max(self._start.rung, self._current.rung))) != self._current:
            if self.meter is not None:
                self.meter.pause()
            self._use(choice)

    def _waits(self) -> bool:
        """For a neighbour's measurement. One without an optimizer may never be stepped, so only a first step does."""
        return any(each.meter and (each._optimizers or self._first) for each in self._neighbours())

    def _terms(self, profile: Profile) -> tuple[Profile, float]:
        """The profile to choose by, and the peak that it may come to."""
        footprint, waits = self._footprint, self._waits()
        others = [sharing.claim_of(each._footprint, each._profile) for each in self._neighbours() if each._profile]
        if not (others or waits):
            return profile, self._budget
        level = sharing.levelled(footprint, profile)
        if waits:
            resting = self._options.frugal._replace(rung=self._start.rung)
            return level, min(planner.peak(footprint, level, resting), self._budget)
        return level, sharing.share_of(self._budget, sharing.claim_of(footprint, profile), others)

    def _use(self, choice: Choice) -> None:
        if choice != self._current:
            self._current = choice
            self._apply(self._options.settings(choice))

    def _watch_for_backward(self, inputs: list[Tensor]) -> None:
        """A measurement must not begin while activations of an earlier pass are alive."""
        self._graph_lives = True
        if not self._watching and (node := next((x.grad_fn for x in inputs if x.grad_fn is not None), None)):
            self._watching = True
            node.register_prehook(lambda gradients: self._end_pass())

    def _end_pass(self) -> None:
        self._graph_lives, self._watching, self._calls, self._entries = False, False, 0, 0

    def _allow_for(self, profile: Profile) -> None:
        """The device has held more than the budget, for a reason that no measurement has shown."""
        self.gauge.restart()
        if self._fits(profile, self._options.frugal):
            self._raised = profile if self._raised is None else profile.merged(self._raised)
        else:
            self._warn(self._unmet(profile)[1])

    def _with(self, measured: Profile) -> Profile:
        """What has come to stay on the device since the earlier measurements is there for their batches too."""
        if (earlier := self._profile) is None:
            return measured
        return measured.merged(earlier.grown(by=max(measured.at_rest - earlier.at_rest, 0)))

    def _count(self, *, stepped: bool = False) -> Footprint:
        engine, units = self._engine, self._engine.units
        trained = [unit.kind.trainable or unit.gradient.total is not None for unit in units]
        seen = [_state_multiple(engine, unit) for unit in units]
        usual = max(seen) or self._habits.state * (not (stepped and self._habits.whole))
        layouts, states = [unit.layout for unit in units], [multiple or usual for multiple in seen]
        place = engine.transfers.routes[0].peers.rank
        return footprint_of(layouts, place, self._options, self._habits, trained=trained, states=states)

    def _take_in(self) -> tuple[int, str] | None:
        """Bring the profile up to date after a step. Returns `_unmet`, if even the frugal step is too much."""
        self._profile, self._raised = self._raised or self._profile, None
        if (measured := self._measured) is None:
            return None
        self._habits = replace(self._habits, whole=min(self._habits.whole, 3))
        self._footprint, self._measured = self._count(stepped=True), None
        loads, self._measured_loads = self._measured_loads, defaultdict(set)
        # The optimizer may have made state that is not sharded, and may have needed more than was thought.
        top, rung = self.gauge.restart(), self._footprint.rung(self._current.rung)
        lasting = self.gauge.now() - state_bytes(self._engine) - self._engine.unsharder.held_bytes() - measured.in_step
        measured = measured.grown(by=max(lasting, 0))
        profile = self._with(replace(measured, in_step=max(measured.in_step, top - rung.resident - rung.stepping)))
        if not self._fits(profile, self._options.frugal):
            return self._unmet(profile)  # the next step is measured too, since this batch may have been an exception
        self._profile, self._stale = profile, False
        for site, more in loads.items():
            self._loads[site] |= more
        return None

    def _agree(self, call: str) -> None:
        """Each rank proposes the fastest choice that fits it, and all take the fastest of those that fits all."""
        unmet, footprint, frugal = self._take_in(), self._footprint, self._options.frugal
        profile, self._planned_for = self._terms(
            self._profile or Profile.blank(len(self._sizes), self._start.room.taken)
        )
        waits, own = self._waits(), frugal if unmet else planner.fastest(footprint, profile, self._planned_for)
        proposals, complaints = zip(*self._meet(call, [list(own), unmet and list(unmet)]), strict=True)
        choices = sorted({Choice(*proposal) for proposal in proposals})
        if any(complaints):
            choices = [frugal]
        elif len(choices) > 1:
            choices += [planner.most_frugal_of(choices), frugal]
            fits = planner.allowed(footprint, profile, self._planned_for)
            costs = [planner.cost(footprint, profile, choice) if fits(choice) else None for choice in choices]
            votes = zip(choices, zip(*self._meet(call, costs), strict=True), strict=True)
            choices = [min((max(costs), choice) for choice, costs in votes if None not in costs)[1]]
        first, changed, self._first, self._agreed = self._first, choices[0] != self._agreed, False, choices[0]
        if self.meter is None:
            self._use(self._agreed)
            self.gauge.restart()
        if any(complaints):
            _, complaint = max(filter(None, complaints))
            if first:
                raise ConfigError(complaint)
            self._warn(complaint, everywhere=False)
        elif waits:
            self._owes_report |= first
        elif first or changed or self._owes_report:
            self._report(logging.WARNING if first or self._owes_report else logging.INFO)

    def _unmet(self, profile: Profile) -> tuple[int, str]:
        """The least budget that would do, and the message."""
        frugal = self._options.frugal
        need, state = planner.peak(self._footprint, profile, frugal), self._footprint.rung(frugal.rung).resident
        parts = {"state": state, "activations, and work on one unit": need - state - profile.at_rest}
        parts["the model's buffers, and what the program holds"] = profile.at_rest
        least, config = self._start.least(need, profile.in_step), self._options.settings(frugal)
        return least, messages.unmet(self._budget, least, parts, config, cpu=self._options.cpu, measured=True)

    def _meet(self, call: str, note: Any) -> list[Any]:
        return self._engine.session.meet(f"memory_budget, at {call}", note, timeout=self._engine.policy.timeout)

    def _warn(self, message: str, *, everywhere: bool = True) -> None:
        if not self._warned and (everywhere or self._engine.session.rank == 0):
            _log.warning("%s", message)
        self._warned = True

    def _report(self, level: int) -> None:
        self._reported, self._owes_report = True, False
        if self._engine.session.rank == 0:
            _log.log(level, "%s", messages.chose(self._budget, self._options.settings(self._agreed)))


def _load_of(inputs: list[Tensor]) -> Load:
    shapes = [(x.numel(), 1 if x.is_nested else x.shape[1:].numel()) for x in inputs]
    return 1 + sum(total for total, _ in shapes), 1 + sum(total * sample for total, sample in shapes)


def _state_multiple(engine: Engine, unit: Unit) -> float:
    """The optimizers' state over the values that have any, or 0."""
    values = sum(m.stop - m.start for m in unit.members if any(each.states.get(m) for each in engine.optimizers))
    state = sum(tensor.nbytes for each in engine.optimizers for tensor in each.tensors(unit) if tensor.dim())
    return state / (values * unit.kind.exact.itemsize) if values else 0.0
