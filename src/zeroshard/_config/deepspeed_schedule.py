"""DeepSpeed's schedules as Python that gives the same learning rate at every step."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from zeroshard._config.messages import show
from zeroshard._config.translation import Document, Outcome, convert, left_to_loop

_SCHEDULER = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)"
_OWN_RATE = "group_lr"  # in a function that depends on the rate of each group of parameters
_Rate = Annotated[FiniteFloat, Field(gt=0)]


class _Parameters:
    """The schedule's parameters as source text. One that is "auto", or absent with no default, is a variable."""

    def __init__(self, document: Document) -> None:
        section = document.get("scheduler.params")
        self.given = {
            name: value for name, value in (convert(dict[Any, Any], section or {})).items() if value is not None
        }

    def __call__(self, name: str, kind: Any = FiniteFloat, default: object = "auto") -> str:
        value = self.given.get(name, default)
        if isinstance(value, list) and len(value) == 1:  # for the one group of parameters
            (value,) = value
        try:
            return name if value == "auto" else repr(convert(kind, value))
        except ValueError as error:
            raise ValueError(f"its scheduler.params.{name} {error}") from None


def scheduler_rule(kind: Any, document: Document) -> Outcome:
    parameter = _Parameters(document)
    several_groups = any(isinstance(value, list) and len(value) > 1 for value in parameter.given.values())
    if str(kind) not in _WRITERS or several_groups:
        form = "a list of functions of the step, one for each group" if several_groups else "a function of the step"
        detail = f"Write {show(kind)} yourself, as {form}, and step it after the optimizer."
        return left_to_loop(detail, _SCHEDULER, scheduler=_SCHEDULER)
    rate, body = _WRITERS[kind](parameter)
    if (done := parameter("last_batch_iteration", Annotated[int, Field(ge=-1)], -1)) != "-1":
        body.insert(0, f"step += {done} + 1")
    lines = [] if rate is None else ["for group in optimizer.param_groups:", f"    group['lr'] = {rate}"]
    head, last = "def schedule(step):", _SCHEDULER
    if any(_OWN_RATE in line for line in body):
        each = f"[functools.partial(schedule, {_OWN_RATE}=group['lr']) for group in optimizer.param_groups]"
        head, last = f"def schedule(step, {_OWN_RATE}):", _SCHEDULER.replace("schedule)", f"{each})")
    code = "\n".join([*lines, head, *(f"    {line}" for line in body), last])
    return left_to_loop("Step it after the optimizer.", code, scheduler=code)


# The rate that the optimizer is given, unless its own counts; and the lines of a function that gives a factor of it.
_Written = tuple[str | None, list[str]]


def _constant(parameter: _Parameters) -> _Written:
    peak = parameter("warmup_max_lr", _Rate) if "warmup_max_lr" in parameter.given else None
    start = _share(parameter("warmup_min_lr", default=0), peak or _OWN_RATE)
    return peak, [*_warm_up(parameter, start, first="start"), "return 1.0"]


def _linear(parameter: _Parameters) -> _Written:
    peak, total = parameter("warmup_max_lr", _Rate, 0.001), parameter("total_num_steps", int)
    return peak, [
        *_warm_up(parameter, _share(parameter("warmup_min_lr", default=0), peak), first="start"),
        f"return start + (1 - start) * max(0, {total} - step) / max(1, {total} - warmup)",
    ]


def _cosine(parameter: _Parameters) -> _Written:
    total, end = parameter("total_num_steps", int), parameter("cos_min_ratio", default=0.0001)
    return None, [
        *_warm_up(parameter, parameter("warmup_min_ratio", default=0), first="0.0"),
        f"progress = min(1, (step - warmup + 1) / max(1, {total} - warmup))",
        f"return {end} + (1 - {end}) * (1 + math.cos(math.pi * progress)) / 2",
    ]


def _warm_up(parameter: _Parameters, start: str, *, first: str) -> list[str]:
    linear = parameter.given.get("warmup_type") == "linear"
    return [
        f"warmup, start = max(2, {parameter('warmup_num_steps', NonNegativeInt, 1000)}), {start}",
        "step -= 1  # DeepSpeed counts from -1",
        "if step < 0:",
        f"    return {first}",
        "if step < warmup:",
        f"    return start + (1 - start) * {'step / warmup' if linear else 'math.log(step + 1) / math.log(warmup)'}",
    ]


def _one_cycle(parameter: _Parameters) -> _Written:
    peak, given = parameter("cycle_max_lr", _Rate), parameter.given
    up = parameter("cycle_first_step_size", PositiveInt, 2000)
    down = parameter("cycle_second_step_size", NonNegativeInt) if "cycle_second_step_size" in given else up
    first = parameter("cycle_first_stair_count", NonNegativeInt, 0)
    second = parameter("cycle_second_stair_count", NonNegativeInt) if "cycle_second_stair_count" in given else first
    rising, falling = _ramp("step", "up", first), _ramp("(up + down - step)", "down", second)
    interval = parameter("decay_step_size", NonNegativeInt, 0)
    lines = [
        f"up, down, start = {up}, {down}, {_share(parameter('cycle_min_lr'), peak)}",
        f"height = 0 if step >= up + down else {rising} if step <= up else {falling}",
        "late = 0" if interval == "0" else f"late = max(0, step - up - down) / ({interval} or math.inf)",
    ]
    if parameter("cycle_momentum", bool, True) != "False":
        low, high = parameter("cycle_min_mom", default=0.8), parameter("cycle_max_mom", default=0.9)
        lines += [
            f"beta = ({high} - ({high} - {low}) * height) * (1 + {parameter('decay_mom_rate', default=0)} * late)",
            "for group in optimizer.param_groups:",
            "    if 'betas' in group:",
            f"        group['betas'] = (beta if step else {low}, 0.99)",
        ]
    decay = parameter("decay_lr_rate", default=0)
    return peak, [*lines, f"return (start + (1 - start) * height) / (1 + {decay} * late)"]


def _ramp(done: str, length: str, stairs: str) -> str:
    """From 0 to 1. No stairs is the same as one for each step."""
    stairs = f"({stairs} or {length})" if stairs.isidentifier() else stairs
    return f"{done} / {length}" if stairs == "0" else f"{done} * {stairs} // {length} / {stairs}"


def _range_test(parameter: _Parameters) -> _Written:
    divided = "/" if parameter("lr_range_test_staircase", bool, False) == "False" else "//"
    size, rate = (
        parameter("lr_range_test_step_size", PositiveInt, 2000),
        parameter("lr_range_test_step_rate", default=1),
    )
    return parameter("lr_range_test_min_lr", _Rate, 0.001), [f"return 1 + {rate} * (step {divided} {size})"]


def _share(rate: str, peak: str) -> str:
    return rate if rate == "0.0" else f"{rate} / {peak}"


_WRITERS: dict[str, Callable[[_Parameters], _Written]] = {
    "WarmupLR": _constant,
    "WarmupDecayLR": _linear,
    "WarmupCosineLR": _cosine,
    "OneCycle": _one_cycle,
    "LRRangeTest": _range_test,
}
