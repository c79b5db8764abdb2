"""One model's settings that trade memory for speed, put into effect. A budget only hands it other settings."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._budget import messages
from zeroshard._budget.activations import Offloader, saving, watching_saves
from zeroshard._budget.controller import Controller
from zeroshard._budget.footprint import Habits
from zeroshard._budget.meter import Meter
from zeroshard._budget.moving import move_state
from zeroshard._budget.partners import Partners
from zeroshard._budget.planner import last_leaving
from zeroshard._budget.recomputed import close, ours, recomputed_block, skipped
from zeroshard._budget.start import Meet, Start, room_for, start
from zeroshard._config import Config
from zeroshard._engine.attach.manager import Run
from zeroshard._engine.attach.recompute import blocks_of, recomputed
from zeroshard._engine.device import HOST
from zeroshard._engine.runtime import Engine
from zeroshard._engine.state import Policy
from zeroshard._errors import UnsupportedError
from zeroshard._plan import Plan, Site
from zeroshard._torch_private import (
    in_backward,
    in_passing_state,
    saved_tensor_hooks_allowed,
    tree_map_only,
    watch_backward_errors,
)

_MANAGERS: "weakref.WeakSet[MemoryManager]" = weakref.WeakSet()


class MemoryManager:
    """The engine's `Manager`."""

    def __init__(self, model: nn.Module, config: Config, device: torch.device) -> None:
        self.chosen: dict[str, Any] | None = None
        self._model, self._config, self._where = weakref.ref(model), config, device
        self._start: Start | None = None
        self._controller: Controller | None = None
        self._partners: Partners | None = None
        self._optimizers = self._steps = 0
        self._frozen: list[weakref.ref[Tensor]] = []  # under a budget, the parameters that no pass has trained yet
        self._inside = self._met_block = False  # a forward pass, and whether that has come to a block

    @property
    def earlier_peak(self) -> int:
        return 0 if self._controller is None else self._controller.gauge.highest

    @property
    def weight(self) -> tuple[bool, int]:
        """Of several models, the one that trains the most on an accelerator explains an error in backward."""
        return self._where != HOST, sum(unit.size for unit in self._engine.units if unit.kind.trainable)

    def settle(self, plan: Plan, optimizers: Sequence[Optimizer], meet: Meet) -> Config:
        if self._config.memory_budget is None or (model := self._model()) is None:
            return self._config
        room, habits = room_for(model, plan, self._config, self._where, meet), Habits.of(optimizers)
        blocks = len(blocks_of(list({site.module: site for site in plan.sites}.values())))
        self._start = start(self._config, plan.layouts, blocks, habits if optimizers else None, room)
        self._config, self._optimizers = self._start.options.settings(self._start.choice), len(optimizers)
        # On a CPU no state will move, so the engine need not keep it out of shared memory.
        return self._config.model_copy(update={"memory_budget": None}) if room.cpu else self._config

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
            self._frozen = [weakref.ref(slot.parameter) for site in sites for slot in site.slots]
            self._offloader.on_save, self._offloader.on_reach = self._saved, self._reached
            if self._start.options.frugal.recomputed != self._start.options.fastest.recomputed:
                self._partners = Partners(self._where)
        engine.meetings.explain = self.explain
        _MANAGERS.add(self)
        _explain_backward_errors()

    def wrap(self, site: Site, run: Run, recomputing: Callable[[Run], Run]) -> Run:
        number, path = id(site.module), site.path
        block, always, twice = self._blocks.get(number), number in self._always_twice, run
        if block is not None:
            device = self._engine.device
            twice = recomputed_block(
                site, block + 1, device, run, recomputing, self._meter, self._checks, always=always
            )
        usual = twice if always else run
        if self._controller is None and self._offloader.last_leaving < 0 and (block is None or block >= self._first):
            return usual

        @ours
        def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Run, ExitStack, list[Any]]:
            with ExitStack() as stack:
                results: list[Any] = []
                spares = self._enter(stack, number, block, (args, kwargs), results)
                return twice if spares else usual, stack.pop_all(), results

        @skipped
        def spared(*args: Any, **kwargs: Any) -> Any:
            chosen, stack, results = enter(args, kwargs)
            try:
                results.append(chosen(*args, **kwargs))
                return results[0]
            except RuntimeError as error:
                _refuse_transforms(error, path)
                raise
            finally:
                close(stack)

        return spared

    def step_note(self) -> bool:
        return self._controller is not None and self._controller.step_note()

    def begin_step(self, optimizers: Sequence[Optimizer]) -> None:
        if self._controller is not None:
            self._controller.begin_step(optimizers)

    def end_step(self, call: str, notes: list[Any]) -> None:
        self._steps += 1
        if self._controller is not None:
            self._controller.end_step(call, notes)

    def explain(self, error: BaseException) -> None:
        """Add a note to an out-of-memory error, which has ended the pass."""
        notes = getattr(error, "__notes__", ())
        if not (self._engine.released or any(note.startswith(messages.NOTE_START) for note in notes)):
            relaxed = self._controller is not None and self._controller.relaxed
            error.add_note(messages.out_of_memory(self._engine, self._config, relaxed=relaxed))
        if self._controller is not None:
            self._controller.abandon_pass()

    def _meter(self) -> Meter | None:
        return None if self._controller is None else self._controller.meter

    def _checks(self) -> bool:
        """Checking second runs makes an accelerator's host wait, so there only steps 1, 2, 4, 8... do."""
        step = self._steps // max(self._optimizers, 1) + 1
        return self._engine.device.is_host or self._meter() is not None or step.bit_count() == 1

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
        if self._where != HOST:
            move_state(engine, policy.offload_parameters, policy.offload_optimizer)

    def _enter(self, stack: ExitStack, site: int, block: int | None, arguments: Any, results: list[Any]) -> bool:
        """Returns whether to recompute this call."""
        if in_backward():  # the model's own checkpoint
            if block is not None and (meter := self._meter()) is not None and saved_tensor_hooks_allowed():
                stack.enter_context(watching_saves(meter.note))
            return False
        outermost, recording = not self._inside, torch.is_grad_enabled()
        if outermost:
            self._inside, self._met_block = True, False
            stack.callback(self._leave, results)
        if (controller := self._controller) is not None and (outermost or block is not None):
            if recording and outermost and not controller.amid_training and self._thawed():
                controller.start_over()
            if recording or controller.amid_training:
                controller.before_training(site, _tensors_in(arguments), outermost=outermost, block=block)
            elif not self._met_block:
                controller.before_evaluation(site, _tensors_in(arguments))
        self._met_block |= block is not None
        if not saved_tensor_hooks_allowed():
            return False
        hooks = self._see_saves(stack, block, recording=recording)
        # Under another's hooks, as inside the model's own checkpoint, little is kept on the device anyway.
        if block is None or not recording or in_passing_state() or not (hooks is None or isinstance(hooks, Offloader)):
            return False
        if self._partners is None:
            return block < self._first
        return stack.enter_context(self._partners.deciding(block, self._first))

    def _thawed(self) -> bool:
        before = len(self._frozen)
        self._frozen = [each for each in self._frozen if not getattr(each(), "requires_grad", False)]
        return len(self._frozen) < before

    def _see_saves(self, stack: ExitStack, block: int | None, *, recording: bool) -> Any:
        """Let the offloader move or measure what is saved. Returns what had the say on that before."""
        offloader, hooks = self._offloader, saving()
        if offloader.last_leaving >= 0 or self._meter() is not None:
            if hooks is None and recording:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack))
            if block is not None and (recording or hooks is offloader):
                offloader.begin(block + 1)
                if block + 1 == len(self._blocks):
                    stack.callback(self._leave_blocks)
        return hooks

    def _leave_blocks(self) -> None:
        self._offloader.begin(len(self._blocks) + 1)
        if (meter := self._meter()) is not None:
            meter.leave_blocks()

    def _leave(self, results: list[Any]) -> None:
        self._inside = False
        if self._controller is None or self._controller.meter is None:
            return
        if results:
            self._controller.after_forward(_tensors_in(results))
        else:
            self._controller.abandon_pass()

    def _saved(self, place: int, tensor: Tensor) -> None:
        if (meter := self._meter()) is not None:
            meter.saved_outside(place, tensor)

    def _reached(self, place: int) -> None:
        if (meter := self._meter()) is not None:
            meter.reach(place)


@ours
def _refuse_transforms(error: RuntimeError, path: str) -> None:
    if "support saved tensor hooks" in str(error):
        raise UnsupportedError(
            f"torch.func cannot differentiate inside the forward() of {path or 'the model'}, since memory_budget, "
            "recomputed_blocks and activation_offloading need to see what it saves. Use torch.autograd.grad, or leave "
            "those unset."
        ) from error


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:  # containers are rebuilt from what it returns
        found.append(tensor)
        return tensor

    tree_map_only(Tensor, keep, value)
    return found


@functools.cache
def _explain_backward_errors() -> None:
    def explain(error: BaseException) -> None:
        for manager in sorted(_MANAGERS, key=lambda manager: manager.weight, reverse=True):
            manager.explain(error)

    watch_backward_errors(explain)
