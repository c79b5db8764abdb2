"""`gathered`: for a while, some units are as they are at stage 2."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from zeroshard._engine.attach import backward
from zeroshard._engine.attach.bindings import BINDINGS, Bindings
from zeroshard._engine.attach.registry import sharded_in
from zeroshard._engine.device import fingerprint, plain
from zeroshard._engine.runtime import Store
from zeroshard._engine.state import Residence, Unit
from zeroshard._plan.packed import with_parts


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """A context in which the module's parameters are ordinary, whole tensors. All ranks must enter and leave it.

    Edits are kept. If the ranks' differ, all get rank 0's, so it is enough to edit on that one.
    """
    models = sharded_in(module)
    tensors = (tensor for parameter in module.parameters() for tensor in with_parts(parameter))
    units = {BINDINGS[id(tensor)].unit for tensor in tensors if id(tensor) in BINDINGS}
    with ExitStack() as stack:
        for sharded in models:
            stack.enter_context(sharded.initialisation.paused())
            if own := [unit for unit in sharded.engine.units if unit in units]:
                stack.enter_context(_whole(own, sharded.engine.store, sharded.bindings, sharded.steps.doubts))
        yield


@contextmanager
def _whole(units: list[Unit], store: Store, bindings: Bindings, doubts: dict[str, int]) -> Iterator[None]:
    call = f"gathered() of {units[0].name}" + (f" and {len(units) - 1} more units" if len(units) > 1 else "")
    resting = [unit for unit in units if unit.residence is not Residence.WHOLE]
    with ExitStack() as stack:
        with store.meetings.meeting(call, [unit.index for unit in units]):
            for unit in resting:
                stack.enter_context(_ordinary(unit, store, bindings))
        try:
            yield
        except BaseException:
            # The others may not come to a meeting. So each rank keeps its own edits, and the next step compares them.
            with plain():
                store.stepper.take_edits(resting)
                for unit in resting:
                    unit.shard.copy_(unit.exact()[0])
                    for member in filter(lambda member: member.numel, unit.members):
                        doubts[member.name] = int(fingerprint(member.in_whole(unit.whole)))
                edited = {unit: unit.whole for unit in resting}
                stack.close()
                for unit, values in edited.items():
                    if unit.residence is Residence.SHARED:  # it is read in place, and a late rank has yet to write
                        unit.whole.copy_(values)
            raise
        with store.meetings.meeting(f"the exit from {call}"):
            for unit in units:
                bindings.reattach(unit)
                store.broadcast(unit.whole, unit.description, unit)
                for binding in bindings.of[unit]:
                    binding.mark_unedited()
                    doubts.pop(binding.member.name, None)
            store.stepper.take_edits(units)
            stack.close()
            store.stepper.publish(resting)


@contextmanager
def _ordinary(unit: Unit, store: Store, bindings: Bindings) -> Iterator[None]:
    unit.become_whole(store.device.allocate(unit.size, unit.kind.compute))
    resting = []
    try:
        store.stepper.publish([unit])
        for binding in bindings.of[unit]:
            resting.append((binding, binding.accumulator, binding.become(binding.as_its_unit_rests())))
            backward.watch(binding, bindings)
        yield
    finally:
        with plain():
            for binding, accumulator, stand_in in resting:
                binding.become(stand_in)
                binding.accumulator = accumulator
        unit.rest()
