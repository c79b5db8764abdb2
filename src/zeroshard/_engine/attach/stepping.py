"""What every `optimizer.step()` of a model checks and counts."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._engine.attach.bindings import BINDINGS, Binding, Bindings
from zeroshard._engine.attach.buffers import Buffers
from zeroshard._engine.attach.copies import Copies
from zeroshard._engine.attach.initialising import Initialisation
from zeroshard._engine.attach.manager import Manager
from zeroshard._engine.attach.optimizer_state import Groups, StateView
from zeroshard._engine.runtime import Pieces, Store
from zeroshard._engine.schedule import mask_of, ranks_in, reports
from zeroshard._engine.state import GRADIENT
from zeroshard._errors import RankError, UnsupportedError
from zeroshard._torch_private import in_backward, own_children, own_parameters, version_of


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


@dataclass(eq=False)
class Steps:
    store: Store
    bindings: Bindings
    alone: weakref.WeakValueDictionary[int, Tensor]  # by id: what is ignored, and wrappers whose parts are sharded
    _model: weakref.ref[nn.Module]
    _model_buffers: Buffers
    _copies: Copies
    _initialisation: Initialisation
    _manager: Manager
    unused: tuple[str, ...] = ()  # the trainable parameters that no rank used for the last step
    torn: bool = False  # whether the last step ended in an exception, with some weights updated
    doubts: dict[str, int] = field(default_factory=dict)  # fingerprints of edits that the ranks have yet to compare
    _dropped: list[int] = field(default_factory=list)  # of `store.optimizers`; each goes once all ranks agree
    _named: int = 0  # optimizers

    def new_name(self) -> str:
        """How reports name the calls of one more optimizer, with a field for the method."""
        self._named += 1
        return "optimizer.{}()" if self._named == 1 else f"{{}}() of optimizer {self._named}"

    def new_state(self, groups: Callable[[], Groups]) -> StateView:
        view = StateView(self.store, self.bindings, groups)
        weakref.finalize(view, self._dropped.append, view.shards.index)
        return view

    @contextmanager
    def meeting(
        self, call: str, groups: Groups, views: list[StateView], optimizers: list[Optimizer], *, counts: bool = True
    ) -> Iterator[Step]:
        """`optimizers` are all the model's. A call that moves the weights, but is no step, has `counts` false."""
        store, bindings = self.store, list(groups)
        if in_backward() and bindings:
            store.refuse_inside_backward(bindings[0].member)
        self.refuse_strays()
        self._copies.refuse_writes()
        store.session.recover()
        with store.meetings.meeting(call, self._note(bindings, views), restart=True) as meeting:
            notes = list({id(note): note for note in meeting.notes}.values())
            self._require_agreement(bindings, notes, call)
            for gone in set(notes[0]["dropped"]).intersection(*(note["dropped"] for note in notes)):
                store.optimizers[gone].states.clear()
                self._dropped.remove(gone)
            for view in views:
                view.commit()
            if counts:
                self._manager.begin_step(optimizers)
            step = Step([binding for binding in bindings if binding.member.index in binding.unit.gradient.present])
            torn, self.torn = self.torn and not counts, True
            yield step
            self.torn, meeting.result = torn, step.cleared
            # A graph from before the step must fail in backward, as it does unsharded.
            changed = [each for binding in step.graded for each in (binding.parameter, binding.member.counter)]
            torch.autograd.graph.increment_version(changed)
            for binding in bindings:
                binding.mark_unedited()
            self._model_buffers.follow_rank_0([note["buffers"] for note in notes], store.broadcast)
            if counts:
                self._count(bindings)
        for place in set().union(*meeting.results or ()):  # only the owners of a parameter have seen it cleared
            step.graded[place].parameter.grad = None
        if counts:
            self._manager.end_step(call, [note["budget"] for note in notes])

    def refuse_strays(self) -> None:
        """Nothing averages the gradient of a parameter that came after `shard`, so ranks would drift apart."""
        self._initialisation.require_values()  # a step is a first use too
        if (model := self._model()) is None:
            return
        modules, seen = [model], {model}
        for module in modules:  # several times quicker than `parameters()`, which makes every name
            for parameter in own_parameters(module).values():
                if parameter is not None and id(parameter) not in BINDINGS and parameter.requires_grad:
                    if id(parameter) in self.alone:
                        continue
                    name = next(name for name, other in model.named_parameters() if other is parameter)
                    raise UnsupportedError(
                        f"{name} was added to the model after shard(), so its gradient is not averaged over the ranks. "
                        "Add it before shard(), frozen if it is to be trained only later."
                    )
            if children := own_children(module):
                modules += (new := [child for child in children.values() if child is not None and child not in seen])
                seen.update(new)

    def _note(self, bindings: list[Binding], views: list[StateView]) -> dict[str, Any]:
        """What this rank's loop has done since the last step."""
        units = list(dict.fromkeys(binding.unit for binding in bindings))
        for unit in units:
            self.bindings.notice(unit)
        absent = [i for i, binding in enumerate(bindings) if binding.member.index not in binding.unit.gradient.present]
        spoiled = (unit.members[min(unit.gradient.spoiled)].name for unit in units if unit.gradient.spoiled)
        return {
            "present": f"{((1 << len(bindings)) - 1) ^ mask_of(absent):x}",
            "edited": [i for i, binding in enumerate(bindings) if binding.edits],
            "assigned": any(view.assigned for view in views),
            "doubts": self.doubts,
            "spoiled": next(spoiled, ""),
            "buffers": self._model_buffers.signature(),
            "dropped": list(self._dropped),
            "budget": self._manager.step_note(),
        }

    def _require_agreement(self, bindings: list[Binding], notes: list[dict[str, Any]], call: str) -> None:
        if spoiled := next((note["spoiled"] for note in notes if note["spoiled"]), ""):
            raise RankError(
                f"The gradient of {spoiled} holds a part of a backward pass that failed.\n{reports.ABANDONED}"
            )
        if len({note["assigned"] for note in notes}) > 1:
            raise UnsupportedError("Only some ranks have changed optimizer.state. Make the same change on all.")
        masks = [int(note["present"], 16) for note in notes]
        if some := sorted({index for mask in masks for index in ranks_in(mask ^ masks[0]) if index < len(bindings)}):
            names = ", ".join(bindings[index].member.name for index in some[:8])
            raise RankError(f"Only some ranks would step {names}: others dropped the gradient.\n{reports.MISMATCH}")
        edits = [note["doubts"] for note in notes]
        edited = [bindings[index] for index in sorted({index for note in notes for index in note["edited"]})]
        if edited and self.store.session.size > 1:
            own = {b.member.name: b.digest() for b in edited}
            edits = self.store.session.meet(call, own | self.doubts)
        if differing := sorted({name for other in edits for name, _ in other.items() ^ edits[0].items()}):
            raise UnsupportedError(
                f"{differing[0]} was edited differently on different ranks. Make the same edit on all, or make it "
                "inside `with zeroshard.gathered(module):`, after which all ranks have rank 0's values."
            )
        self.doubts.clear()

    def _count(self, bindings: list[Binding]) -> None:
        unused = set(self.unused)
        for binding in bindings:
            unstepped, member = binding.unit.gradient.unstepped, binding.member
            if member.index in unstepped:
                unstepped.remove(member.index)
                unused.discard(member.name)
            else:
                unused.add(member.name) if binding.parameter.requires_grad else unused.discard(member.name)
        self.unused = tuple(sorted(unused))
        self.store.meetings.count_step()
