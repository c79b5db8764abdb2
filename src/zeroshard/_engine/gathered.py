"""`gathered`: for a while, some units are as they are at stage 2."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import nn

from zeroshard._engine import backward
from zeroshard._engine.engine import Engine
from zeroshard._engine.modes import plain
from zeroshard._engine.registry import MEMBERS, engines_in
from zeroshard._engine.unit import Unit


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """A context in which the module's parameters are ordinary, whole tensors. All ranks must enter and leave it.

    Edits are kept. If the ranks' differ, all get rank 0's, so it is enough to edit on that one.
    """
    engines = engines_in(module)
    units = dict.fromkeys(MEMBERS[id(p)].unit for p in module.parameters() if id(p) in MEMBERS)
    with ExitStack() as stack:
        for engine in engines:
            own = sorted((unit for unit in units if unit.engine is engine), key=lambda unit: unit.index)
            if own:
                stack.enter_context(_whole(engine, own))
        yield


@contextmanager
def _whole(engine: Engine, units: list[Unit]) -> Iterator[None]:
    call = f"gathered() of {units[0].name}" + (f" and {len(units) - 1} more units" if len(units) > 1 else "")
    resting = [unit for unit in units if unit.whole is None]
    with ExitStack() as stack:
        with engine.meeting(call, [unit.index for unit in units]):
            for unit in resting:
                stack.enter_context(_ordinary(unit))
        yield
        with engine.meeting(f"the exit from {call}"):
            for unit in units:
                assert unit.whole is not None
                unit.absorb()
                if engine.coordinator.size > 1:
                    dist.broadcast(unit.whole.view(torch.uint8), group=engine.coordinator.group, group_src=0)
                    unit.absorb()


@contextmanager
def _ordinary(unit: Unit) -> Iterator[None]:
    """After an exception, edits are dropped: keeping them would take a meeting that the others may not come to."""
    unit.whole = unit.engine.transport.allocate(unit.size, unit.kind.compute)
    unit.engine.exchange.publish(unit).wait()
    resting = []
    for member in unit.members:
        accumulator, ordinary = member.accumulator, nn.Parameter(member.in_whole(unit.whole), requires_grad=False)
        resting.append((member, accumulator, member.become(ordinary)))
        backward.watch(member)
    try:
        yield
    finally:
        with plain():
            for member, accumulator, stand_in in resting:
                member.become(stand_in)
                member.accumulator = accumulator
        unit.whole = None
