"""One `schedule.step()`: its micro-batches run as inside `no_sync()`, and the gradients become final at its end."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroshard._engine import Sharded, sharded_in
from zeroshard._engine.runtime import Backward, Engine
from zeroshard._engine.schedule import Session
from zeroshard._errors import ConfigError
from zeroshard._pipelines import overflow, split
from zeroshard._torch_private import foreach_div, has_custom_actions

Method = Callable[..., Any]


class _Step:
    current: "_Step | None" = None

    def __init__(self, *, defers: bool) -> None:
        self.defers = defers  # whether nothing can look at the gradients before the step's end
        self.was_syncing: dict[Engine, bool] = {}  # of the models that have had a backward pass
        self.divisors: list[tuple[nn.Module, int]] = []

    def hold(self, engine: Engine) -> None:
        self.was_syncing.setdefault(engine, engine.backward.syncing)
        engine.backward.syncing = False

    def release(self) -> None:
        for engine, syncing in self.was_syncing.items():
            engine.backward.syncing = syncing

    def finish(self) -> None:
        _finalize([engine for engine, syncing in self.was_syncing.items() if syncing or self.divisors])
        _divide(self.divisors)


def step(stock: Method, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, own = _Step.current, _Step(defers=not has_custom_actions(schedule))
    try:
        _Step.current = own
        result = stock(schedule, *args, **kwargs)
    finally:
        _Step.current = outer
        own.release()
    own.finish()
    return result


def forward(stock: Method, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not ((models := sharded_in(stage.submod)) and torch.is_grad_enabled()):
        return stock(stage, *args, **kwargs)
    with _turn(models, stage, "forward"):
        return stock(stage, *args, **kwargs)


def backward(stock: Method, stage: Any, part: str, given: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """`part` is "full", or for a split pass "input" and later "weight"."""
    if not (models := sharded_in(stage.submod)):
        return stock(stage, part, given, *args, **kwargs)
    for sharded in models:
        overflow.note_backward(sharded)
        if _Step.current is not None:
            _Step.current.hold(sharded.engine)
    with _turn(models, stage, part):
        if part == "weight":
            split.backward_for_weights(stage.submod, given["param_groups"], models[0].engine.device.where)
            return (), None
        if part == "input":
            split.prepare(models)
        return stock(stage, part, given, *args, **kwargs)


def scale_gradients(stock: Method, stage: Any, /, grad_scale_factor: int) -> None:
    """PyTorch divides each gradient in turn, and each write to one would be a meeting."""
    if not (models := sharded_in(stage.submod)) or grad_scale_factor == 1:
        stock(stage, grad_scale_factor)
    elif _Step.current is not None and _Step.current.defers:
        _Step.current.divisors.append((stage.submod, grad_scale_factor))
    else:
        _finalize([sharded.engine for sharded in models])
        _divide([(stage.submod, grad_scale_factor)])


def refuse_shared_ranks(sharded: Sharded, stage: Any) -> None:
    pipeline = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    if len(both := sorted({*pipeline} & {*sharded.engine.names})) > 1:
        raise ConfigError(
            f"Ranks {both[0]} and {both[1]} run different parts of the pipeline, but stage {stage.stage_index} is "
            'sharded over both. Give shard() the ranks that run the same part, as in mesh=mesh["dp"], and give '
            'PipelineStage the others, as in group=mesh["pp"].get_group().'
        )


@contextmanager
def _turn(models: list[Sharded], stage: Any, part: str) -> Iterator[None]:
    """A schedule mixes its passes. Each starts afresh, with a record and an order of prefetching of its own."""
    label, kind = (part, stage.stage_index), "train" if part in ("forward", "input") else "pipeline"
    engines = [sharded.engine for sharded in models]
    try:
        for engine in engines:
            engine.unsharder.follow(label)
        with _one_pass(engines[0].session, kind, label):
            yield
    finally:
        for engine in engines:
            if engine.policy.reshard_after_forward:
                engine.unsharder.rest()
            engine.unsharder.follow(None)


@contextmanager
def _one_pass(session: Session, kind: str, label: object) -> Iterator[None]:
    """The ranks agree once on all the transfers inside."""
    session.recover()
    outermost = session.begin_pass(kind, label)
    try:
        yield
    except BaseException:
        session.recover()
        if outermost:
            session.end_pass(whole=False)
        raise
    if outermost:
        session.end_pass()


def _finalize(engines: list[Engine]) -> None:
    for session in dict.fromkeys(engine.session for engine in engines):
        with _one_pass(session, "pipeline", "end"):
            Backward.end_together([engine.backward for engine in engines if engine.session is session])


def _divide(divisors: list[tuple[nn.Module, int]]) -> None:
    alike: defaultdict[tuple[int, type], list[Tensor]] = defaultdict(list)
    # Two stage modules of one rank may share a parameter, whose gradient is still the sum over the micro-batches.
    for parameter, divisor in {p: divisor for module, divisor in divisors for p in module.parameters()}.items():
        if parameter.grad is not None:
            alike[divisor, type(parameter.grad)].append(parameter.grad)
    with torch.no_grad():
        for (divisor, _), gradients in alike.items():
            foreach_div(gradients, divisor)
