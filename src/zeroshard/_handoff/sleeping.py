"""`sleep` and `wake`: giving the device to something else for a while, such as an inference engine."""

import functools
import logging
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from zeroshard._engine import MODELS, Sharded, sharded_in, sharded_of
from zeroshard._engine.device import Tier, choose_tier, plain
from zeroshard._engine.runtime import Engine
from zeroshard._engine.state import Phase, Residence
from zeroshard._errors import ConfigError, UnsupportedError
from zeroshard._handoff.blocks import Block, blocks_of
from zeroshard._handoff.inventory import device_tensors, saved_for_backward
from zeroshard._stats import WHILE_ASLEEP, ZeroStats, stats
from zeroshard._torch_private import in_backward

_log = logging.getLogger("zeroshard")
_NOTEWORTHY_BYTES = 1 << 20

_BLOCKS: weakref.WeakKeyDictionary[Sharded, list[Block]] = weakref.WeakKeyDictionary()  # of each sleeping model


def sleep(model: nn.Module, directory: str | os.PathLike[str] | None = None) -> None:
    """Move all of a model's state off the device until `wake`, with that of its optimizers. All ranks must call it.

    That is its weights, master weights, gradients and buffers, and the optimizers' state. Meanwhile every use of them
    is an `UnsupportedError`. If it fails on any rank, the model stays awake on all.

    Args:
        model: A sharded model. One that is asleep stays as it is.
        directory: Where to keep the state, in a file without a name. By default it goes to pinned host memory, so on
            CPU ranks it stays where it is.
    """
    if not isinstance(directory, str | os.PathLike | None):
        raise ConfigError(f"directory= takes a path, not {type(directory).__name__}.")
    for sharded in sharded_in(model) or [sharded_of(model)]:
        if not sharded.engine.asleep:
            _sleep(sharded, stats(_a_module_of(sharded, model)), None if directory is None else Path(directory))


def wake(model: nn.Module) -> None:
    """Bring back, bit for bit, what `sleep` has moved. All ranks must call it.

    If it runs out of memory on any rank, the model stays asleep on all, and it can be called again.
    """
    for sharded in sharded_in(model) or [sharded_of(model)]:
        if sharded.engine.asleep:
            _wake(sharded)


def _sleep(sharded: Sharded, awake: ZeroStats, directory: Path | None) -> None:
    engine, session, call = sharded.engine, sharded.engine.session, "sleep()"
    engine.check_alive()
    sharded.initialisation.require_values()
    _refuse_while_in_use(sharded)
    with _meeting(engine, call):
        _settle(sharded)
        blocks, shared = _find_blocks(sharded)
        with _vacated(sharded, blocks):
            # Memory that all ranks address goes only if none of them has another use for it.
            used = session.meet(call, [block.in_use for block in shared], timeout=engine.policy.timeout)
            staying = {block for block, *uses in zip(shared, *used, strict=True) if any(uses)}
            leaving = [block for block in blocks if not (block.in_use or block in staying)]
            with session.agreeing(call, engine.policy.timeout):
                moved = _copy_away(engine, leaving, directory)
        for block in leaving if moved else ():
            block.memory = None
        engine.asleep, _BLOCKS[sharded] = True, blocks
        WHILE_ASLEEP[sharded] = _after_moving(awake, blocks) if moved else awake
    engine.release_idle()
    if moved and (left := WHILE_ASLEEP[sharded].param_bytes) >= _NOTEWORTHY_BYTES:
        _log.warning(
            "sleep() has left %.0f MiB on the device, since views of the model's tensors are kept, or a graph that "
            "backward has yet to run through. Drop those first.",
            left / 2**20,
        )


def _wake(sharded: Sharded) -> None:
    engine, blocks = sharded.engine, _BLOCKS[sharded]
    with _meeting(engine, "wake()"):
        fetched = {}
        try:
            with engine.session.agreeing("wake()", engine.policy.timeout):
                for block in (block for block in blocks if block.memory is None):
                    fetched[block] = block.fetch()
                engine.device.synchronize(engine.device.mark("the copies of wake()"))
        except BaseException:
            fetched.clear()  # the traceback would hold them
            raise
        _reoccupy(sharded, blocks, fetched)
        engine.asleep = False
        del _BLOCKS[sharded], WHILE_ASLEEP[sharded]
        engine.transfers.written = engine.device.mark()


@contextmanager
def _meeting(engine: Engine, call: str) -> Iterator[None]:
    """Unlike the engine's, it leaves unfinished sums of gradients as they are, which so come to the same bits."""
    with plain(), engine.session.meeting(call, engine.transfers.number, engine.policy.timeout) as meeting:
        if len(set(meeting.notes)) > 1:
            raise UnsupportedError(f"The ranks have called {call} for different models. Keep to one order on all.")
        yield


def _refuse_while_in_use(sharded: Sharded) -> None:
    engine = sharded.engine
    running = in_backward() or any(binding.leaf is not binding.parameter for binding in sharded.bindings)
    gathered = not engine.policy.whole_parameters and any(unit.residence is Residence.WHOLE for unit in engine.units)
    if running or gathered:
        inside = "a forward or backward pass" if running else "`with zeroshard.gathered(...):`"
        raise UnsupportedError(f"sleep() cannot be called inside {inside}. Call it once that has ended.")


def _settle(sharded: Sharded) -> None:
    """End all that is in flight, and drop what need not be kept."""
    engine = sharded.engine
    engine.await_updates()
    engine.unsharder.empty()
    engine.release_idle()
    engine.stepper.release()
    for unit in engine.units:
        sharded.bindings.notice(unit)
        sharded.bindings.reattach(unit)
    gradients = [unit.gradient for unit in engine.units]
    cleared = all(gradient.phase is Phase.FINAL and not gradient.present for gradient in gradients)
    if all(engine.session.meet("sleep()", cleared, timeout=engine.policy.timeout)) and not engine.device.is_host:
        for total in (gradient.total for gradient in gradients):
            if total is not None and not total.tier.offloaded:
                total.vacate()
    engine.device.synchronize(engine.device.mark())


def _find_blocks(sharded: Sharded) -> tuple[list[Block], list[Block]]:
    """All of them, and those that the ranks of a host share. These come first, in an order that all agree on."""
    engine = sharded.engine
    blocks, shared = {block.address: block for block in blocks_of(device_tensors(sharded), engine.device)}, []
    for unit in engine.units:
        route, local = engine.transfers.route(unit), unit.gradient.local
        if local is not None and local.numel():
            blocks[local.data_ptr()].allocate = functools.partial(route.allocate, local.numel(), local.dtype)
        if unit.residence is Residence.SHARED and route.peers.size > 1 and unit.size:
            shared.append(block := blocks.pop(unit.whole.data_ptr()))
            block.own = slice(unit.start * unit.whole.itemsize, unit.stop * unit.whole.itemsize)
            block.allocate = functools.partial(route.share, unit.size, unit.whole.dtype)
    return [*shared, *blocks.values()], shared


@contextmanager
def _vacated(sharded: Sharded, blocks: list[Block]) -> Iterator[None]:
    """For good, unless the context ends in an exception."""
    needed = saved_for_backward(sharded)
    for binding in sharded.bindings:
        binding.memory = None
    for block in blocks:
        block.vacate(needed)
    try:
        yield
    except BaseException:
        _reoccupy(sharded, blocks, {})
        raise


def _reoccupy(sharded: Sharded, blocks: list[Block], fetched: dict[Block, torch.Tensor]) -> None:
    for block in blocks:
        block.reoccupy(fetched.get(block))
    for binding in sharded.bindings:
        if binding.unit.residence is Residence.WHOLE:
            binding.memory = binding.local.untyped_storage()


def _copy_away(engine: Engine, blocks: list[Block], directory: Path | None) -> bool:
    """Returns whether there is anywhere to copy to."""
    sizes = [block.own.stop - block.own.start for block in blocks]
    tier = choose_tier(Tier(engine.device.where), directory, sizes, sum(sizes) + mmap.PAGESIZE * (len(sizes) + 1))
    for block in blocks if tier.offloaded else ():
        block.copy_to(tier)
    engine.device.synchronize(engine.device.mark("the copies of sleep()"))
    return tier.offloaded


def _after_moving(awake: ZeroStats, blocks: list[Block]) -> ZeroStats:
    """What has stayed counts as parameters, which it nearly always is."""
    sizes = {block: block.own.stop - block.own.start for block in blocks}
    left = sum(nbytes for block, nbytes in sizes.items() if block.memory is not None)
    return replace(
        awake,
        param_bytes=left,
        grad_bytes=0,
        optimizer_bytes=0,
        buffer_bytes=0,
        offloaded_bytes=awake.offloaded_bytes + sum(sizes.values()) - left,
        memory_savings=1 - (1 - awake.memory_savings) * left / max(sum(sizes.values()), 1),
        cpu_offload_enabled=True,
    )


def _a_module_of(sharded: Sharded, model: nn.Module) -> nn.Module:
    return next(module for module in model.modules() if MODELS.get(module) is sharded)
