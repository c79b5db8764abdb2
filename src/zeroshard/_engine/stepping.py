"""`optimizer.step()`: the user's own optimizer, unchanged, with this rank's pieces in its groups for the moment."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroshard._coordination import reports
from zeroshard._engine.engine import Engine
from zeroshard._engine.modes import plain
from zeroshard._engine.optimizer_state import OptimizerState
from zeroshard._engine.registry import MEMBERS
from zeroshard._engine.settling import from_mask, to_mask
from zeroshard._engine.unit import Member, Unit
from zeroshard._errors import RankError, UnsupportedError
from zeroshard._plan import Scope
from zeroshard._storage import reuse_heap, spare_heap
from zeroshard._torch_private import label, own_children, own_parameters, step_hooks_muted, with_step_hooks

_BATCH_ELEMENTS = 1 << 23

_Groups = dict[Member, dict[str, Any]]
_Staged = tuple[Tensor, torch.Event | None]


def adopt(engine: Engine, optimizer: Optimizer, scope: Scope) -> None:
    """Make `optimizer` step on shards. State that it has already is cut to pieces."""
    state = OptimizerState(engine, optimizer, scope)
    members = state.groups()
    with plain():
        state.put_whole({m: optimizer.state[m.parameter] for m in members if optimizer.state.get(m.parameter)})
    engine.optimizers.append(state)
    stepper = Stepper(state)
    add_param_group = optimizer.add_param_group

    def add_checked_group(group: dict[str, Any]) -> None:
        add_param_group(group)
        try:
            state.groups()
        except UnsupportedError:
            optimizer.param_groups.pop()
            raise

    vars(optimizer).update(
        step=MethodType(with_step_hooks(lambda _, *args, **kwargs: stepper.step(*args, **kwargs)), optimizer),
        state_dict=state.state_dict,
        load_state_dict=state.load_state_dict,
        add_param_group=add_checked_group,
        __getstate__=state.getstate,
    )


class Stepper:
    def __init__(self, state: OptimizerState) -> None:
        self._state = state
        self._engine = state.engine
        self._optimizer = state.optimizer
        self._step = state.optimizer.step
        # PyTorch's optimizers keep nothing outside `state`, so they can step some units while those before
        # are on their way. Another may count its calls.
        self._stock = type(state.optimizer).__module__.startswith("torch.optim.")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engine, groups = self._engine, self._state.groups()
        refuse_strays(engine)
        for unit in dict.fromkeys(member.unit for member in groups):
            unit.gradient.notice()
        members = engine.members
        graded = to_mask(i for i, member in enumerate(members) if member in groups and _has_gradient(member))
        call = "optimizer.step()" if not self._state.index else f"step() of optimizer {self._state.index + 1}"
        dropped = [state.index for state in engine.optimizers if state.optimizer is None]
        with engine.meeting(call, [graded, engine.buffers.signature(), dropped]) as meeting:
            masks, signatures, drops = zip(*meeting.notes, strict=True)
            engine.coordinator.tally.restart()
            _require_same_gradients(members, set(masks))
            for index in set(dropped).intersection(*drops):
                engine.optimizers[index].release()
            self._step_units({member: group for member, group in groups.items() if _has_gradient(member)}, kwargs)
            engine.buffers.follow_rank_0(list(signatures))
            self._count(groups)
        return loss

    def _step_units(self, groups: _Groups, kwargs: dict[str, Any]) -> None:
        engine = self._engine
        units = sorted({member.unit for member in groups}, key=lambda unit: unit.index)
        # Batches let transfers overlap the step, and bound what is staged, cast or newly made at one time.
        staging = engine.offloaded or any(not unit.steps or unit.kind.gradient != unit.kind.exact for unit in units)
        batches = _batches(units) if self._stock and (staging or engine.transport.overlaps) else [units]
        published = []
        staged = [self._stage(unit) for unit in batches[0]] if batches else []
        for batch, following in zip(batches, [*batches[1:], []], strict=False):
            values, staged = staged, [self._stage(unit) for unit in following]
            with label("step", ", ".join(unit.name for unit in batch)), ExitStack() as stack:
                pieces: dict[Member, Tensor] = {}
                for unit, exact in zip(batch, values, strict=True):
                    pieces |= stack.enter_context(self._pieces(unit, exact, groups))
                if engine.tends_heap and not all(unit.steps for unit in batch):
                    spare_heap()
                    stack.callback(reuse_heap)
                with self._holding(pieces, groups), step_hooks_muted(self._optimizer), _our_own_step():
                    self._step(**kwargs)
            published += [engine.exchange.publish(unit) for unit in batch]
        for pending in published:
            pending.wait()
        # A graph from before the step must fail in backward, as it does unsharded.
        torch.autograd.graph.increment_version([member.parameter for member in groups])
        for unit in units:
            unit.steps += 1
            if unit.common is not None:
                torch.autograd.graph.increment_version(unit.common)

    def _stage(self, unit: Unit) -> _Staged:
        """Set the unit's state on its way to where it is stepped."""
        engine = self._engine
        unit.ensure_master()
        unit.absorb()
        exact, place = unit.exact()
        place.read_ahead(exact)
        if engine.optimizer_place.offloaded and unit.gradient.total is not None:
            for tensor in (unit.gradient.total.tensor, *self._state.tensors(unit)):
                engine.optimizer_place.read_ahead(tensor)
        return engine.downloads.start(exact, engine.optimizer_place.device)

    @contextmanager
    def _pieces(self, unit: Unit, staged: _Staged, groups: _Groups) -> Iterator[dict[Member, Tensor]]:
        """The tensors that the optimizer is to update in place of the unit's parameters."""
        (values, arrival), total, place = staged, unit.gradient.total, self._engine.optimizer_place
        assert total is not None
        if arrival is not None:
            arrival.synchronize()
        gradients = total.values()
        resting = self._state.tensors(unit) if place.offloaded else []
        with unit.editing() as exact, place.using(gradients, write=False), place.using(*resting, write=True):
            views = self._state.views.get(unit) or _cut(unit, values, gradients.to(values.dtype))
            if self._stock and values is exact and gradients.dtype == values.dtype:
                self._state.views[unit] = views
            pieces = {member: piece for member, piece in views.items() if member in groups}
            new = not self._stock or not all(self._state.pieces.get(member.parameter) for member in pieces)
            yield pieces
            for member, piece in () if self._stock else pieces.items():
                if piece.data_ptr() != (own := member.in_shard(values)).data_ptr():  # after `p.data = ...`
                    own.copy_(piece.reshape(-1))
            if values is not exact:
                exact.copy_(values, non_blocking=True)
        if new:
            self._state.pack(unit)

    @contextmanager
    def _holding(self, pieces: dict[Member, Tensor], groups: _Groups) -> Iterator[None]:
        state, all_groups = self._state.pieces, self._optimizer.param_groups
        changes = [{"params": [], **self._host_settings(group, pieces)} for group in all_groups]
        before = [{key: group[key] for key in changed} for group, changed in zip(all_groups, changes, strict=True)]
        for group, changed in zip(all_groups, changes, strict=True):
            group.update(changed)
        # A scaler leaves these on the device. A fused optimizer would fetch them without waiting for the copy.
        attributes, device = vars(self._optimizer), self._engine.optimizer_place.device
        scaling = {key: attributes[key] for key in ("grad_scale", "found_inf") if attributes.get(key) is not None}
        attributes.update({key: value.to(device) for key, value in scaling.items()})
        for member, piece in pieces.items():
            groups[member]["params"].append(piece)
            if not self._stock:
                vars(piece).update({k: v for k, v in vars(member.parameter).items() if not k.startswith("_")})
            if member.parameter in state:
                state[piece] = state.pop(member.parameter)
        try:
            yield
        finally:
            attributes.update(scaling)
            for group, values in zip(all_groups, before, strict=True):
                group.update(values)
            for member, piece in pieces.items():
                if piece in state:
                    state[member.parameter] = state.pop(piece)

    def _host_settings(self, group: dict[str, Any], pieces: dict[Member, Tensor]) -> dict[str, Any]:
        """What a group needs changed to step on the host while the model is on an accelerator."""
        if not self._stock or self._engine.optimizer_place.device == self._engine.device:
            return {}
        settings: dict[str, Any] = {"foreach": False, "capturable": False}
        # The step is then the slowest part, and the fused kernel is several times faster. But it takes no complex
        # numbers, and SGD's cannot start one parameter's momentum later than another's.
        if type(self._optimizer) is not torch.optim.SGD and not any(map(Tensor.is_complex, pieces.values())):
            settings["fused"] = True
        if isinstance(group["lr"], Tensor):
            settings["lr"] = group["lr"].cpu()
        return {key: value for key, value in settings.items() if key in group}

    def _count(self, groups: _Groups) -> None:
        engine = self._engine
        own = {member.name for member in groups}
        unused = {member.name for member in groups if member.parameter.requires_grad and member not in engine.used}
        engine.unused = tuple(sorted(unused | (set(engine.unused) - own)))
        engine.used -= groups.keys()
        engine.steps += 1
        engine.warm_steps += 1
        engine.vacancy.due = True
        if engine.tends_heap:
            engine.trimmer.after_step()


def refuse_strays(engine: Engine) -> None:
    """Nothing averages the gradient of a parameter that came after `shard`, so ranks would drift apart."""
    model = engine.model()
    if model is None:
        return
    modules, seen = [model], {model}
    for module in modules:  # several times quicker than `parameters()`, which makes every name
        for parameter in own_parameters(module).values():
            if parameter is not None and id(parameter) not in MEMBERS and parameter.requires_grad:
                name = next(name for name, other in model.named_parameters() if other is parameter)
                raise UnsupportedError(
                    f"{name} was added to the model after shard(), so its gradient is not averaged over the ranks. "
                    "Add it before shard(), frozen if it is to be trained only later."
                )
        if children := own_children(module):
            modules += (new := [child for child in children.values() if child is not None and child not in seen])
            seen.update(new)


def _cut(unit: Unit, values: Tensor, gradients: Tensor) -> dict[Member, Tensor]:
    """This rank's piece of each member, with its gradient."""
    pieces = {}
    for member in unit.members:
        if member.owns_part or not member.numel:
            piece = pieces[member] = member.in_shard(values).view(member.piece_shape).detach()
            piece.requires_grad_().grad = member.in_shard(gradients).view(member.piece_shape)
    return pieces


def _batches(units: list[Unit]) -> list[list[Unit]]:
    """Runs of units that are large enough to hide the cost of a call of the optimizer."""
    batches: list[list[Unit]] = []
    for unit in units:
        if not batches or sum(other.size for other in batches[-1]) + unit.size > _BATCH_ELEMENTS:
            batches.append([])
        batches[-1].append(unit)
    return batches


def _has_gradient(member: Member) -> bool:
    return member.index in member.unit.gradient.present


def _require_same_gradients(members: list[Member], masks: set[str]) -> None:
    if len(masks) > 1:
        sets = [from_mask(mask) for mask in masks]
        names = ", ".join(members[index].name for index in sorted(set.union(*sets) - set.intersection(*sets))[:8])
        raise RankError(f"Only some ranks would step {names}: others dropped the gradient.\n{reports.MISMATCH}")


_depth = 0  # of steps that are ours


@contextmanager
def _our_own_step() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def inside_our_step() -> bool:
    """Whether an optimizer that steps now was called by a `Stepper`, or by the optimizer that one is running."""
    return _depth > 0
