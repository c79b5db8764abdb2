"""What a budget fixes at `shard`: its bytes, the stage, the optimizer's place, and how the first step runs."""

import bisect
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from zeroshard._budget import messages
from zeroshard._budget.footprint import Habits, footprint_of
from zeroshard._budget.options import Options, offloading_is_free
from zeroshard._budget.planner import Choice, Footprint, Profile, fastest
from zeroshard._config import Config
from zeroshard._engine.device import HOST
from zeroshard._engine.device.room import free_bytes
from zeroshard._errors import ConfigError
from zeroshard._plan import Layout

_AUTO_SHARE = 0.9  # the rest is for the allocator's fragments, and what NCCL and the libraries allocate later
_WHOLE_SHARE = 0.1  # of the budget: whole weights up to this size are not worth stage 3's work in each forward
_STEP_SHARE = 0.9  # of the budget, for a step on the device
_BLIND_SHARE = 0.5  # of the room, for state that is placed with no measurement to go by
_HOST_SHARE = 0.3  # of the host's free memory, for state that is offloaded only in case


@dataclass(frozen=True)
class Room:
    """Alike on all ranks, so that all choose alike."""

    budget: int
    taken: int  # on the device, by anything but the model's state
    host: int  # free, for each rank


@dataclass(frozen=True)
class Start:
    room: Room
    options: Options
    choice: Choice  # until the first training pass
    rung: int  # for that pass
    whole_bytes: float  # what stage 2 would add, if a larger budget would choose it

    def least(self, need: float) -> int:
        """The least budget under which the frugal step fits, if it needs this much at the present stage."""
        return int(np.ceil(need + self.whole_bytes * (self.whole_bytes <= _WHOLE_SHARE * need)))


def room_for(model_bytes: int, config: Config, device: torch.device, meet: Callable[[Any], list[Any]]) -> Room:
    """`model_bytes` is what `shard` will add to the device in buffers, less what it will free in parameters."""
    allocated, budget = torch.accelerator.memory_allocated(device), config.memory_budget
    if budget == "auto":
        budget = int(_AUTO_SHARE * (allocated + free_bytes(device)))
    notes = meet([budget, allocated + model_bytes, free_bytes(HOST), socket.gethostname()])
    budgets, taken, free, hosts = zip(*notes, strict=True)
    return Room(min(budgets), max(*taken, 0), min(free) // max(map(hosts.count, set(hosts))))


def bytes_to_come(model: nn.Module, sharded: Sequence[torch.Tensor], device: torch.device) -> int:
    """For `room_for`."""

    def total(tensors: Any, *, there: bool) -> int:
        return sum(t.nbytes for t in tensors if t.layout == torch.strided and (t.device == device) == there)

    return total(model.buffers(), there=False) - total(sharded, there=True)


def start(config: Config, layouts: Sequence[Layout], blocks: int, habits: Habits | None, room: Room) -> Start:
    """`habits` is None for a model that comes without an optimizer. Raises `ConfigError` if nothing could fit."""
    rank = max(range(len(layouts[0].cuts) - 1), key=lambda rank: _owned(layouts, rank))
    whole = sum(layout.size * layout.kind.compute.itemsize for layout in layouts)
    given = "stage" in config.model_fields_set
    if not given:
        roomy = whole <= _WHOLE_SHARE * room.budget and not _asks_for_stage_3(config)
        config = config.model_copy(update={"stage": 2 if roomy else 3})

    def counted(config: Config, **known: Any) -> tuple[Options, Footprint]:
        options = Options(config, layouts, blocks)
        return options, footprint_of(layouts, rank, options, habits or Habits(), **known)

    options, footprint = counted(_with_optimizer_placed(config, lambda config: counted(config)[1], room))
    blind = room.taken + _BLIND_SHARE * (room.budget - room.taken)
    choice = options.frugal._replace(rung=_first_rung(footprint, blind - room.taken, room))
    begun = Start(room, options, choice, choice.rung, whole * (not given and config.stage == 3))
    if habits is None:  # it may never be stepped, nor measured, and another model may follow it
        _, footprint = counted(options.config, trained=[False] * len(layouts))
        profile = Profile.blank(blocks, room.taken + footprint.gathered.max())
        chosen = fastest(footprint, profile, blind)
        choice = options.frugal._replace(rung=chosen.rung, prefetch=chosen.prefetch)
        begun = Start(room, options, choice, begun.rung, begun.whole_bytes)
    _require_fit(begun, footprint, layouts)
    return begun


def _owned(layouts: Sequence[Layout], rank: int) -> int:
    places = ((layout.cuts, rank % (len(layout.cuts) - 1)) for layout in layouts if layout.kind.scope == "tensor")
    return sum(cuts[place + 1] - cuts[place] for cuts, place in places)


def _asks_for_stage_3(config: Config) -> bool:
    return bool(config.memory.parameter_offloading or config.kept_units or config.prefetch_units is not None)


def _with_optimizer_placed(config: Config, count: Callable[[Config], Footprint], room: Room) -> Config:
    """The device, if a step fits there: then the state may rest anywhere, and move later, and no bit changes."""
    memory, free = config.memory, offloading_is_free(config, "optimizer_offloading")
    if memory.step_on_device or not (free or memory.optimizer_offloading is False):
        return config
    if memory.step_on_device is None:
        on_device = config.model_copy(update={"memory": {"step_on_device": True}})
        last = (footprint := count(on_device)).rung(footprint.frugal.rung)
        if not free or room.taken + last.resident + last.stepping <= _STEP_SHARE * room.budget:
            return on_device
    if not free:
        return config
    leaves = memory.step_on_device is None or count(config).rung(0).resident > _BLIND_SHARE * (room.budget - room.taken)
    return config.model_copy(update={"memory": {"optimizer_offloading": leaves}})


def _first_rung(footprint: Footprint, blind: float, room: Room) -> int:
    """Nothing is known of the batch yet, so all the state leaves the device, unless the host is short of memory."""
    rungs, everything = range(footprint.frugal.rung + 1), footprint.rung(0).resident
    affordable = bisect.bisect_right(
        rungs, _HOST_SHARE * room.host, key=lambda r: everything - footprint.rung(r).resident
    )
    needed = bisect.bisect_left(rungs, True, key=lambda rung: footprint.rung(rung).resident <= blind)
    return min(max(affordable - 1, needed), rungs[-1])


def _require_fit(begun: Start, footprint: Footprint, layouts: Sequence[Layout]) -> None:
    """By what any step needs, whatever its batch."""
    rung, room = footprint.rung(footprint.frugal.rung), begun.room
    compute, exact = np.array([[x.size * x.kind.compute.itemsize, x.size * x.kind.exact.itemsize] for x in layouts]).T
    backward = (footprint.reduced > 0) * (compute + footprint.reduced * (begun.options.config.stage > 1))
    passing = max(exact.max(), backward.max(), rung.stepping)  # `shard` itself holds one unit's exact values at a time
    if (need := room.taken + rung.resident + passing) > room.budget:
        largest = layouts[int(np.maximum(exact, backward).argmax())].name
        parts = {"state": rung.resident, f"work on one unit, the largest being {largest}": passing}
        parts["what is on the device already, and the model's buffers"] = room.taken
        config = begun.options.settings(footprint.frugal)
        raise ConfigError(messages.unmet(room.budget, begun.least(need), parts, config, measured=False))
