"""One model's settings that trade memory for speed, put into effect. A budget only hands it other settings."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._budget import messages
from zeroshard._budget.activations import Offloader, saving
from zeroshard._budget.controller import Controller
from zeroshard._budget.footprint import Habits
from zeroshard._budget.meter import Meter
from zeroshard._budget.moving import move_state
from zeroshard._budget.planner import last_leaving
from zeroshard._budget.replay import Replay
from zeroshard._budget.start import Start, bytes_to_come, room_for, start
from zeroshard._config import Config
from zeroshard._engine.attach.manager import Run
from zeroshard._engine.attach.recompute import blocks_of, recomputed
from zeroshard._engine.device import HOST
from zeroshard._engine.runtime import Engine
from zeroshard._engine.state import Policy
from zeroshard._errors import ConfigError
from zeroshard._plan import Plan, Site
from zeroshard._torch_private import (
    in_backward,
    never_compiled,
    saved_tensor_hooks,
    saved_tensor_hooks_allowed,
    tree_map_only,
    watch_backward_errors,
)

_ON_ACCELERATORS: "weakref.WeakSet[MemoryManager]" = weakref.WeakSet()

# As in the engine's wrapper, torch.compile skips the frames that call the model's code, and all of ours besides.
_skipped: Any = torch.compiler.disable(recursive=False)
_ours: Any = torch.compiler.disable


@dataclass
class _Call:
    """One call of a block that is recomputed."""

    replay: Replay | None = None  # from its first run on


class MemoryManager:
    """The engine's `Manager`."""

    def __init__(self, model: nn.Module, config: Config, device: torch.device) -> None:
        if config.memory_budget is not None and device == HOST:
            raise ConfigError(
                "memory_budget: needs an accelerator, whose allocator tells what a step takes, but the model is on the "
                "CPU. Choose the settings by hand: zeroshard.estimate() counts what they need."
            )
        self.chosen: dict[str, Any] | None = None
        self._model, self._config, self._where = weakref.ref(model), config, device
        self._start: Start | None = None
        self._controller: Controller | None = None
        self._optimizers = 0
        self._inside = False  # a forward pass

    @property
    def earlier_peak(self) -> int:
        return 0 if self._controller is None else self._controller.gauge.highest

    def settle(self, plan: Plan, optimizers: Sequence[Optimizer], meet: Callable[[Any], list[Any]]) -> Config:
        if self._config.memory_budget is not None and (model := self._model()) is not None:
            to_come = bytes_to_come(model, list(plan.parameters.values()), self._where)
            room, habits = room_for(to_come, self._config, self._where, meet), Habits.of(optimizers)
            blocks = len(blocks_of(list({site.module: site for site in plan.sites}.values())))
            self._start = start(self._config, plan.layouts, blocks, habits if optimizers else None, room)
            self._config, self._optimizers = self._start.options.settings(self._start.choice), len(optimizers)
        return self._config

    def attach(self, engine: Engine, sites: list[Site]) -> None:
        self._engine, self._offloader, blocks = engine, Offloader(engine.device), blocks_of(sites)
        self._blocks = {id(site.module): index for index, site in enumerate(blocks)}
        self._always_twice = set(map(id, recomputed(sites, self._config.activation_checkpointing)))
        self._apply(self._config)
        if self._start is not None:
            numel = {
                name: entry.numel for unit in engine.units for entry in unit.layout.entries for name in entry.names
            }
            sizes = [sum(numel.get(slot.name, 0) for slot in site.slots) for site in blocks]
            self._controller = Controller(self._start, engine, sizes, self._optimizers, self._change)
            self._offloader.on_save, self._offloader.on_reach = self._saved, self._reached
        if self._where != HOST:
            engine.explain = self.explain
            self.trained_elements = sum(unit.size for unit in engine.units if unit.kind.trainable)
            _ON_ACCELERATORS.add(self)
            _explain_backward_errors()

    def wrap(self, site: Site, run: Run, recomputing: Callable[[Run], Run]) -> Run:
        block, always = self._blocks.get(id(site.module)), id(site.module) in self._always_twice
        twice = run if block is None else self._recomputed(site.module, block, run, recomputing, numbers=not always)
        usual, number = twice if always else run, id(site.module)
        if self._controller is None and self._offloader.last_leaving < 0 and (block is None or block >= self._first):
            return usual

        @_ours
        def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Run, ExitStack]:
            with ExitStack() as stack:
                # Under another's hooks, as inside the model's own checkpoint, little is kept on the device anyway.
                ours = not in_backward() and self._enter(stack, number, block, (args, kwargs))
                return twice if ours and block is not None and block < self._first else usual, stack.pop_all()

        @_skipped
        def spared(*args: Any, **kwargs: Any) -> Any:
            chosen, stack = enter(args, kwargs)
            try:
                return chosen(*args, **kwargs)
            finally:
                _close(stack)

        return spared  # type: ignore[no-any-return]

    def step_note(self) -> bool:
        return self._controller is not None and self._controller.step_note()

    def begin_step(self, optimizers: Sequence[Optimizer]) -> None:
        if self._controller is not None:
            self._controller.begin_step(optimizers)

    def end_step(self, call: str, notes: list[Any]) -> None:
        if self._controller is not None:
            self._controller.end_step(call, notes)

    def explain(self, error: BaseException) -> None:
        """Add a note to an out-of-memory error."""
        if self._engine.released or any(
            note.startswith(messages.NOTE_START) for note in getattr(error, "__notes__", ())
        ):
            return
        relaxed, allocated = (
            bool(self._controller and self._controller.relaxed),
            torch.accelerator.memory_allocated(self._where),
        )
        error.add_note(messages.out_of_memory(self._engine, self._config, allocated, relaxed=relaxed))

    @property
    def _meter(self) -> Meter | None:
        return None if self._controller is None else self._controller.meter

    def _apply(self, config: Config) -> None:
        engine, blocks = self._engine, len(self._blocks)
        self._config, self._first = config, config.recomputed_blocks or 0
        offloaded = 0 if self._where == HOST else math.ceil((config.memory.activation_offloading or 0) * blocks)
        self._offloader.last_leaving = last_leaving(offloaded, blocks)
        engine.unsharder.kept = set(engine.units[::-1][: config.kept_units or 0])
        engine.unsharder.prefetch = 1 if config.prefetch_units is None else config.prefetch_units
        self.chosen = None if config.memory_budget is None else messages.keywords(config)

    def _change(self, config: Config) -> None:
        engine, policy = self._engine, Policy.of(config)
        engine.check_alive()
        self._apply(config)
        engine.policy.most_reductions = policy.most_reductions
        engine.unsharder.rest()
        # A grant that one rank could not keep would split a sum in two, which rounds differently.
        engine.session.forget_passes(engine.transfers.number)
        move_state(engine, policy.offload_parameters, policy.offload_optimizer)

    def _enter(self, stack: ExitStack, site: int, block: int | None, arguments: Any) -> bool:
        """Returns whether it is for us to say what autograd keeps here."""
        outermost, recording, controller = not self._inside, torch.is_grad_enabled(), self._controller
        if outermost:
            self._inside = True
            stack.callback(self._leave)
        if controller is not None and (outermost or (recording and block is not None)):
            inputs: list[Tensor] = []
            tree_map_only(Tensor, inputs.append, arguments)
            if recording:
                controller.before_training(site, inputs, outermost=outermost, block=block)
            else:
                controller.before_evaluation(site, inputs)
        if not saved_tensor_hooks_allowed():
            return False
        offloader, hooks = self._offloader, saving()
        if offloader.last_leaving >= 0 or self._meter is not None:
            if hooks is None and recording:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack))
            if block is not None and (recording or hooks is offloader):
                offloader.begin(block + 1)
                if block + 1 == len(self._blocks):
                    stack.callback(self._leave_blocks)
        return recording and (hooks is None or isinstance(hooks, Offloader))

    def _leave_blocks(self) -> None:
        self._offloader.begin(len(self._blocks) + 1)
        if (meter := self._meter) is not None:
            meter.leave_blocks()

    def _leave(self) -> None:
        self._inside = False
        if self._controller is not None:
            self._controller.after_forward()

    def _saved(self, place: int, tensor: Tensor) -> None:
        if (meter := self._meter) is not None:
            meter.saved_outside(place, tensor)

    def _reached(self, place: int) -> None:
        if (meter := self._meter) is not None:
            meter.reach(place)

    def _recomputed(
        self, module: nn.Module, block: int, run: Run, recomputing: Callable[[Run], Run], *, numbers: bool
    ) -> Run:
        """`run`, keeping no activations."""

        @_ours
        def begin(call: _Call) -> ExitStack:
            stack, meter = ExitStack(), self._meter
            if call.replay is not None:
                stack.enter_context(call.replay.again())
                if meter is not None:
                    meter.recompute(block + 1)
            elif torch.is_grad_enabled():
                call.replay = Replay(module, numbers=numbers)
                if meter is not None and numbers:
                    stack.enter_context(_watching_saves(functools.partial(meter.saved_inside, block + 1)))
            return stack

        @_skipped
        def each_run(*args: Any, _zeroshard_call: _Call, **kwargs: Any) -> Any:
            stack = begin(_zeroshard_call)
            try:
                return run(*args, **kwargs)
            finally:
                _close(stack)

        checkpointed = recomputing(each_run)

        @_skipped
        def twice(*args: Any, **kwargs: Any) -> Any:
            return checkpointed(*args, _zeroshard_call=_new_call(), **kwargs)

        return twice  # type: ignore[no-any-return]


_new_call, _close = _ours(lambda: _Call()), _ours(ExitStack.close)


def _watching_saves(notify: Callable[[Tensor], None]) -> Any:
    """A context that shows each saved tensor to `notify`, and passes it on to the hooks in force."""
    hooks = saved_tensor_hooks()
    assert hooks is not None

    @never_compiled
    def pack(tensor: Tensor) -> Any:
        notify(tensor)
        return hooks[0](tensor)

    return torch.autograd.graph.saved_tensors_hooks(pack, hooks[1])


@functools.cache
def _explain_backward_errors() -> None:
    def explain(error: BaseException) -> None:
        """Of several models, the one that trains the most."""
        for manager in sorted(_ON_ACCELERATORS, key=lambda manager: -manager.trained_elements):
            manager.explain(error)

    watch_backward_errors(explain)
