"""What a budget fixes at `shard`: its bytes, the stage, the optimizer's place, and how the first step runs."""

import bisect
import math
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zeroshard._budget import messages
from zeroshard._budget.footprint import Habits, footprint_of
from zeroshard._budget.options import Options, offloading_is_free
from zeroshard._budget.planner import Choice, Footprint, Profile, fastest
from zeroshard._config import Config
from zeroshard._config.settings import optimizer_share
from zeroshard._engine.device import HOST
from zeroshard._engine.device.room import free_bytes
from zeroshard._errors import ConfigError
from zeroshard._lazy import is_lazy
from zeroshard._plan import Layout, Plan
from zeroshard._torch_private import local_of

Meet = Callable[[Any], list[Any]]  # gives all ranks' notes

_AUTO_SHARE = 0.9  # the rest is for the allocator's fragments, and what NCCL and the libraries allocate later
_AUTO_SHARE_OF_HOST = 0.5  # on a CPU, whose count leaves out the heap's fragments and the rest of the program
_WHOLE_SHARE = 0.03  # of the budget: whole weights up to this size are not worth stage 3's work in each forward
_STEP_SHARE = 0.8  # of the budget, for a step on the device
_SLACK = 1.01  # on the least budget that is named, since no two runs are quite alike
_BLIND_SHARE = 0.5  # of the room, for state that is placed with no measurement to go by
_HOST_SHARE = 0.3  # of the host's free memory, for state that is offloaded only in case


@dataclass(frozen=True)
class Room:
    """Alike on all ranks, so that all choose alike."""

    budget: int
    taken: int  # on the device, by anything but the model's state
    host: int  # free, for each rank
    cpu: bool = False
    in_place: bool = False  # as for `Options`


@dataclass(frozen=True)
class Start:
    room: Room
    options: Options
    choice: Choice  # until the first training pass
    rung: int  # for that pass
    # What a larger budget might choose at `shard`, and then need: stage 2's weights, and a step on the device.
    whole_bytes: float
    visit_bytes: float

    def least(self, need: float, in_step: float) -> int:
        """The least budget under which the frugal step fits, if it needs this much as things were fixed now."""
        whole = 2 * self.whole_bytes * (self.whole_bytes <= _WHOLE_SHARE * need)  # with autocast's copies, say
        if self.visit_bytes and self.room.taken + self.visit_bytes <= _STEP_SHARE * (need + whole):
            need = max(need, in_step + self.visit_bytes)
        return math.ceil(_SLACK * (need + whole))


def room_for(model: nn.Module, plan: Plan, config: Config, device: torch.device, meet: Meet) -> Room:
    """A meeting."""
    sharded = {id(parameter) for parameter in plan.parameters.values()}
    freed, buffers = _bytes_of(t for t in plan.parameters.values() if t.device == device), list(model.buffers())
    if cpu := device == HOST:
        others = (t for t in model.parameters() if id(t) not in sharded and id(t) not in plan.packed_ids)
        taken, whole = _bytes_of([*buffers, *others]), 0 if is_lazy(model) else freed
    else:
        allocated = torch.accelerator.memory_allocated(device)
        taken = allocated - freed + _bytes_of(t for t in buffers if t.device != device)
        whole = allocated + free_bytes(device) if config.memory_budget == "auto" else 0
    wholes, takens, frees, hosts = zip(*meet([whole, taken, free_bytes(HOST), socket.gethostname()]), strict=True)
    host, budget = min(frees) // max(Counter(hosts).values()), config.memory_budget
    if not isinstance(budget, int):
        budget = int(_AUTO_SHARE_OF_HOST * (min(wholes) + host) if cpu else _AUTO_SHARE * min(wholes))
    in_place = cpu and len(set(hosts)) == 1 and config.transport != "network"
    return Room(budget, max(*takens, 0), host, cpu, in_place)


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(local_of(tensor).nbytes for tensor in tensors if tensor.layout == torch.strided)


def start(config: Config, layouts: Sequence[Layout], blocks: int, habits: Habits | None, room: Room) -> Start:
    """`habits` is None for a model that comes without an optimizer. Raises `ConfigError` if nothing could fit."""
    rank = max(range(len(layouts[0].cuts) - 1), key=lambda rank: _owned(layouts, rank))
    whole = sum(layout.size * layout.kind.compute.itemsize for layout in layouts)
    given = "stage" in config.model_fields_set
    if not given:
        roomy = whole <= _WHOLE_SHARE * room.budget and not _asks_for_stage_3(config)
        config = config.model_copy(update={"stage": 2 if roomy else 3})

    def counted(config: Config, **known: Any) -> tuple[Options, Footprint]:
        options = Options(config, layouts, blocks, cpu=room.cpu, in_place=room.in_place)
        return options, footprint_of(layouts, rank, options, habits or Habits(), **known)

    config, visit_bytes = _with_optimizer_placed(config, lambda config: counted(config)[1], room)
    options, footprint = counted(config)
    blind = room.taken + _BLIND_SHARE * (room.budget - room.taken)
    choice = options.frugal._replace(rung=_first_rung(footprint, blind - room.taken, room))
    begun = Start(room, options, choice, choice.rung, whole * (not given and config.stage == 3), visit_bytes)
    if habits is None:  # it may never be stepped, nor measured, and another model may follow it
        _, footprint = counted(options.config, trained=[False] * len(layouts))
        profile = Profile.blank(blocks, room.taken + footprint.gathered.max())
        chosen = fastest(footprint, profile, blind)
        begun = replace(begun, choice=options.frugal._replace(rung=chosen.rung, prefetch=chosen.prefetch))
    _require_fit(begun, footprint, layouts)
    return begun


def _owned(layouts: Sequence[Layout], rank: int) -> int:
    places = ((layout.cuts, rank % (len(layout.cuts) - 1)) for layout in layouts if layout.kind.scope == "tensor")
    return sum(cuts[place + 1] - cuts[place] for cuts, place in places)


def _asks_for_stage_3(config: Config) -> bool:
    memory, gathers = config.memory, config.kept_units or config.prefetch_units is not None
    only_weights = memory.offload_dir is not None and not optimizer_share(config)
    return bool(memory.parameter_offloading or only_weights or gathers or not config.reshard_after_forward)


def _with_optimizer_placed(config: Config, count: Callable[[Config], Footprint], room: Room) -> tuple[Config, float]:
    """The device, if a step fits there: then the state may rest anywhere, and move later, and no bit changes.

    If that is too much, the bytes that it needs come with the settings.
    """

    def placed(**memory: bool) -> Config:
        return config.model_copy(update={"memory": memory})

    memory, free = config.memory, offloading_is_free(config, "optimizer_offloading")
    if room.cpu or memory.step_on_device:
        return config, 0
    if not free:
        stays = memory.step_on_device is None and memory.optimizer_offloading is False
        return placed(step_on_device=True) if stays else config, 0
    if memory.step_on_device is False:
        crowded = count(config).rung(0).resident > _BLIND_SHARE * (room.budget - room.taken)
        return placed(optimizer_offloading=crowded), 0
    last = (footprint := count(placed(step_on_device=True))).rung(footprint.frugal.rung)
    if room.taken + (need := last.resident + last.stepping) <= _STEP_SHARE * room.budget:
        return placed(step_on_device=True), 0
    return placed(optimizer_offloading=True), need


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
        raise ConfigError(
            messages.unmet(room.budget, begun.least(need, room.taken), parts, config, cpu=room.cpu, measured=False)
        )
