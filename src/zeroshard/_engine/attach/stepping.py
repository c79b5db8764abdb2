"""What every `optimizer.step()` checks and counts, and how one of PyTorch's own optimizers steps some pieces."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroshard._engine.attach.bindings import Binding
from zeroshard._engine.attach.optimizer_state import Groups, StateView
from zeroshard._engine.attach.registry import Sharded
from zeroshard._engine.runtime import Pieces
from zeroshard._engine.schedule import mask_of, ranks_in, reports
from zeroshard._engine.state import GRADIENT, Member, OptimizerShards
from zeroshard._errors import RankError, UnsupportedError
from zeroshard._torch_private import class_step, in_backward, version_of, without_step_hooks


@dataclass
class Step:
    graded: list[Binding]  # the parameters that have a gradient
    cleared: list[int] = field(default_factory=list)  # the places in `graded` of those that the optimizer set to None

    def keep_gradients(self, pieces: Pieces, *, whole: bool) -> None:
        """An optimizer may clear or change the gradients, which it may have been given copies of."""
        for place, binding in enumerate(self.graded):
            member, kind = binding.member, binding.unit.kind
            if member not in pieces:
                continue
            if (gradient := pieces[member].grad) is None:
                self.cleared.append(place)
            elif whole or (kind.gradient != kind.exact and version_of(gradient)):
                (part,), tier = binding.store.parts([member], GRADIENT)
                with tier.using(part, write=True):
                    part.copy_(member.part_of(gradient) if whole else gradient.reshape(-1))


@contextmanager
def step_meeting(
    sharded: Sharded, call: str, groups: Groups, views: list[StateView], *, counts: bool = True
) -> Iterator[Step]:
    """`counts` is false for a call that moves the weights, but is no step of its own."""
    engine, bindings = sharded.engine, list(groups)
    if in_backward() and bindings:
        engine.store.refuse_inside_backward(bindings[0].member)
    sharded.refuse_strays()
    sharded.copies.refuse_writes()
    engine.session.recover()
    units = list(dict.fromkeys(binding.unit for binding in bindings))
    for unit in units:
        sharded.bindings.notice(unit)
    absent = [i for i, binding in enumerate(bindings) if binding.member.index not in binding.unit.gradient.present]
    note = {
        "present": f"{((1 << len(bindings)) - 1) ^ mask_of(absent):x}",
        "edited": [i for i, binding in enumerate(bindings) if binding.edits],
        "assigned": any(view.assigned for view in views),
        "doubts": sharded.doubts,
        "spoiled": next((unit.members[min(unit.gradient.spoiled)].name for unit in units if unit.gradient.spoiled), ""),
        "buffers": sharded.buffers.signature(),
        "dropped": list(sharded.dropped_states),
        "budget": sharded.manager.step_note(),
    }
    with engine.meeting(call, note, restart=True) as meeting:
        notes = list({id(note): note for note in meeting.notes}.values())
        _require_agreement(sharded, bindings, notes, call)
        for gone in set(notes[0]["dropped"]).intersection(*(note["dropped"] for note in notes)):
            engine.optimizers[gone].states.clear()
            sharded.dropped_states.remove(gone)
        for view in views:
            view.commit()
        if counts:
            sharded.manager.begin_step([each.optimizer for each in sharded.optimizers])
        step = Step([binding for binding in bindings if binding.member.index in binding.unit.gradient.present])
        torn, sharded.torn = sharded.torn and not counts, True
        yield step
        sharded.torn, meeting.result = torn, step.cleared
        # A graph from before the step must fail in backward, as it does unsharded.
        torch.autograd.graph.increment_version([each for b in step.graded for each in (b.parameter, b.member.counter)])
        for binding in bindings:
            binding.mark_unedited()
        sharded.buffers.follow_rank_0([note["buffers"] for note in notes], engine.broadcast)
        if counts:
            _count(sharded, bindings)
    for place in set().union(*meeting.results or ()):  # only the owners of a parameter have seen it cleared
        step.graded[place].parameter.grad = None
    if counts:
        sharded.manager.end_step(call, [note["budget"] for note in notes])


def stock_job(
    optimizer: Optimizer,
    groups: dict[Member, dict[str, Any]],
    shards: OptimizerShards,
    device: torch.device,
    kwargs: dict[str, Any],
) -> Callable[[Pieces], Callable[[], object]]:
    """PyTorch's optimizers keep nothing outside `state`. So a copy of one can step any pieces, on any thread."""
    step, stock = class_step(optimizer), without_step_hooks(optimizer)

    @functools.cache
    def attributes(where: torch.device) -> dict[str, Any]:
        # A scaler leaves these on the device. A fused optimizer would fetch them without waiting for the copy.
        return stock | {k: stock[k].to(where) for k in ("grad_scale", "found_inf") if stock.get(k) is not None}

    def prepare(pieces: Pieces) -> Callable[[], object]:
        own: dict[int, dict[str, Any]] = {}
        state, where = {}, next((piece.device for piece in pieces.values()), device)
        for member, piece in pieces.items():
            if (group := groups.get(member)) is not None:
                if id(group) not in own:
                    own[id(group)] = {**group, "params": []} | (_on_host(optimizer, group) if where != device else {})
                own[id(group)]["params"].append(piece)
                state[piece] = shards.states.setdefault(member, {})
        copy = object.__new__(type(optimizer))
        vars(copy).update(attributes(where), state=state, param_groups=list(own.values()))
        return lambda: step(copy, **kwargs) if own else None

    return prepare


def _on_host(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """What a group needs changed to step on the host while the model is on an accelerator."""
    settings: dict[str, Any] = {"foreach": False, "capturable": False}
    # The step is then the slowest part, and the fused kernel is several times faster. But it takes no complex
    # numbers, and SGD's cannot start one parameter's momentum later than another's.
    if type(optimizer) is not torch.optim.SGD and not any(map(Tensor.is_complex, group["params"])):
        settings["fused"] = True
    if isinstance(group["lr"], Tensor):
        settings["lr"] = group["lr"].to("cpu", copy=True)
    return {key: value for key, value in settings.items() if key in group}


def _require_agreement(sharded: Sharded, bindings: list[Binding], notes: list[dict[str, Any]], call: str) -> None:
    if spoiled := next((note["spoiled"] for note in notes if note["spoiled"]), ""):
        raise RankError(f"The gradient of {spoiled} holds a part of a backward pass that failed.\n{reports.ABANDONED}")
    if len({note["assigned"] for note in notes}) > 1:
        raise UnsupportedError("Only some ranks have changed optimizer.state. Make the same change on all.")
    masks = [int(note["present"], 16) for note in notes]
    if some := sorted({index for mask in masks for index in ranks_in(mask ^ masks[0]) if index < len(bindings)}):
        names = ", ".join(bindings[index].member.name for index in some[:8])
        raise RankError(f"Only some ranks would step {names}: others dropped the gradient.\n{reports.MISMATCH}")
    edits = [note["doubts"] for note in notes]
    edited = [bindings[index] for index in sorted({index for note in notes for index in note["edited"]})]
    if edited and sharded.engine.session.size > 1:
        own = {b.member.name: b.digest() for b in edited}
        edits = sharded.engine.session.meet(call, own | sharded.doubts)
    if differing := sorted({name for other in edits for name, _ in other.items() ^ edits[0].items()}):
        raise UnsupportedError(
            f"{differing[0]} was edited differently on different ranks. Make the same edit on all, or make it inside "
            "`with zeroshard.gathered(module):`, after which all ranks have rank 0's values."
        )
    sharded.doubts = {}


def _count(sharded: Sharded, bindings: list[Binding]) -> None:
    unused = set(sharded.unused)
    for binding in bindings:
        unstepped, member = binding.unit.gradient.unstepped, binding.member
        if member.index in unstepped:
            unstepped.remove(member.index)
            unused.discard(member.name)
        else:
            unused.add(member.name) if binding.parameter.requires_grad else unused.discard(member.name)
    sharded.unused = tuple(sorted(unused))
    sharded.engine.reductions.steps += 1
    sharded.engine.device.waits.end_step(sharded.engine.session.waited_for_ranks)
