"""Experiments on an optimizer: one replica steps whole toy tensors, others step parts of them, and all must agree."""

import contextlib
import io
import itertools
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from zeroshard._plan.layout import shape_of_piece
from zeroshard._plan.replica import PLAIN, Replica, parameters_of
from zeroshard._torch_private import global_step_hooks_muted

_SMALL = 192  # elements of most toys
_LARGE = (1 << 14, 1 << 20)  # the least and the most of a toy that is to pass an optimizer's size thresholds
_MOST_TOYS = 64  # that get gradients in one trial
_LEAST_RATE = 0.01  # at which updates stand out from the rounding of 16-bit weights
# Counters of steps jump to just before this step. It is after any warm-up, a multiple of any round period, and exact
# in fp32.
_LATE_STEP = 2**10 * 3**2 * 5**3 * 7
_TOLERANCE = 1e-4
_UNIFORM_DRAWS = {"rand", "rand_like", "randint", "randint_like", "random_", "uniform_"}

Range = tuple[int, int]
# From a toy's place among those of its trial, and the toy: the range of its elements that each rank holds.
Split = Callable[[int, Tensor], list[Range]]


class TrialError(Exception):
    """The optimizer does not step even on whole toy tensors, so nothing can be learned."""


def cut_within_tensors(place: int, toy: Tensor) -> list[Range]:
    """Uneven pieces, the first as small as can be. Each of four ranks misses some toys, and the fifth has none."""
    # The CPU rounds 16-bit numbers differently in the tail of a vectorized loop, so their pieces leave no tail.
    least = 64 if toy.element_size() == 2 else 8
    cuts = [min(cut, toy.numel()) for cut in (0, least, toy.numel() // 128 * 64 + 40 // least * 8 + 64, toy.numel())]
    ranges = [*itertools.pairwise(cuts), (0, 0)]
    return [*ranges[place % 4 :], *ranges[: place % 4], (0, 0)]


def cut_between_tensors(place: int, toy: Tensor) -> list[Range]:
    """Two ranks take the toys in turn, and the third has none."""
    return [(0, toy.numel() if rank == place % 2 else 0) for rank in range(3)]


@dataclass(frozen=True)
class _Trial:
    sizes: Mapping[int, int]  # of the toys that get gradients, by the parameter's position
    scales: Sequence[float]  # of the gradients, for each step
    rare_events: bool = False  # whether to go on to late steps, and to gradients that are zero or infinite


@dataclass(frozen=True)
class Experiment:
    """Trials of one optimizer. Use it inside `isolated`."""

    optimizer: Optimizer
    device: torch.device
    keep_state: bool

    def take_a_step(self, *, with_all_gradients: bool = False) -> None:
        """Raise `TrialError` unless a whole replica can."""
        chosen = _trainable(self.optimizer) if with_all_gradients else _sample(self.optimizer)
        whole = _Run(self, _Trial(dict.fromkeys(chosen, _SMALL), [1.0]))
        whole.step(whole.draw_gradients(1.0))

    def agrees(self, split: Split) -> bool:
        """Whether ranks that hold the parameters as `split` deals them reach the weights and state of the whole."""
        sample, everyone = _sample(self.optimizer), _trainable(self.optimizer)
        spread = everyone[:: -(-len(everyone) // _MOST_TOYS)]
        # Gradients grow from step to step, since a large one would hide in the momentum what small ones show.
        trials = [_Trial(dict.fromkeys(sample, _SMALL), [10 ** (step / 2 - 5) for step in range(19)])]
        if split is cut_within_tensors:  # only a cut changes the size that the optimizer sees
            trials.append(_Trial(_large_sizes(self.optimizer), [1.0, 1e3]))
        trials.append(_Trial(dict.fromkeys(sample, _SMALL), [1.0] * 7, rare_events=True))
        if len(everyone) > len(sample):  # it may treat a parameter by its name, or by its place in the group
            trials.append(_Trial(dict.fromkeys(spread, _SMALL), [1.0, 1e3]))
        return all(self._agrees_in(trial, split) for trial in trials)

    def begins_with_its_closure(self) -> bool:
        """Whether a closure may as well be called before the step: once at most, and on weights that have not moved."""
        run = _Run(self, _Trial(dict.fromkeys(_sample(self.optimizer), _SMALL), [1.0]))
        moved: list[bool] = []

        def watching(steps: int, before: list[Tensor]) -> Iterator[float]:
            while True:
                moved.append(len(moved) > steps or not all(map(torch.equal, run.replica.toys, before)))
                yield 1.0

        with contextlib.suppress(TrialError):  # it takes no closure
            for steps in range(3):
                run.step(run.draw_gradients(1.0), watching(steps, [toy.detach().clone() for toy in run.replica.toys]))
        return not any(moved)

    def follows_the_loss(self) -> bool:
        """Whether the loss that a closure returns has a say in the step, as in a line search."""
        trial, outcomes = _Trial(dict.fromkeys(_trainable(self.optimizer), _SMALL), [1.0]), []
        for losses in ([1e6 / 2**call for call in range(64)], [1e-6 * call for call in range(1, 65)]):
            torch.default_generator.manual_seed(0)
            try:
                run = _Run(self, trial)
                run.step(run.draw_gradients(1.0), iter(losses))
                outcomes.append(torch.cat([toy.detach().flatten() for toy in run.replica.toys]).nan_to_num())
            except TrialError:
                outcomes.append(torch.empty(0))
        return not torch.equal(*outcomes)

    def _agrees_in(self, trial: _Trial, split: Split) -> bool:
        whole = _Run(self, trial)
        dealt = {index: split(place, whole.start[index]) for place, index in enumerate(trial.sizes)}
        by_rank = [dict(zip(dealt, ranges, strict=True)) for ranges in zip(*dealt.values(), strict=True)]
        try:
            ranks = [_Run(self, trial, ranges) for ranges in by_rank]
        except TrialError:
            return False

        def agree_after(gradients: Mapping[int, Tensor]) -> bool:
            whole.step(gradients)
            try:
                for rank in ranks:
                    rank.step(gradients)
            except TrialError:
                return False
            return all(rank.has_weights_of(whole) for rank in ranks)

        if not all(agree_after(whole.draw_gradients(scale)) for scale in trial.scales):
            return False
        if not all(rank.has_state_of(whole) for rank in ranks):
            return False
        if not trial.rare_events:
            for run in (whole, *ranks):
                run.switch_to("eval")
            return all(rank.has_weights_of(whole) for rank in ranks)
        for run in (whole, *ranks):
            run.jump(len(trial.scales), _LATE_STEP - 3)
        late = [whole.draw_gradients(trial.scales[-1]) for _ in range(8)]
        for gradient in late[-2].values():
            gradient.view(-1)[:64] = 0
        next(iter(late[-1].values())).view(-1)[0] = math.inf
        with contextlib.suppress(TrialError):  # it would fail unsharded too
            if not all(map(agree_after, late)):
                return False
        if not any(whole.updates.values()):
            raise TrialError("it moves no weights")
        return True


class _Run:
    """One replica in one trial. It holds `ranges` of the toys, or all of each."""

    def __init__(self, experiment: Experiment, trial: _Trial, ranges: Mapping[int, Range] | None = None) -> None:
        self._random = torch.Generator().manual_seed(0)
        self._sizes, self._ranges = trial.sizes, ranges
        self.start = [
            self._draw_weights(parameter, index).to(experiment.device)
            for index, parameter in enumerate(parameters_of(experiment.optimizer))
        ]
        self.updates = dict.fromkeys(trial.sizes, 0.0)  # each toy's largest mean update so far
        self._held = [index for index in trial.sizes if ranges is None or ranges[index][0] < ranges[index][1]]
        self._guard = _Guard(rounds=any(self.start[index].element_size() == 2 for index in trial.sizes))
        with _failing_the_trial():
            self.replica = Replica(experiment.optimizer, self.start, self._cut, keep_state=experiment.keep_state)
            _raise_learning_rates(self.replica.optimizers)
        self.switch_to("train")

    def switch_to(self, mode: str) -> None:
        """Schedule-free optimizers step only after `train()`, and move the weights in `eval()`."""
        if callable(method := getattr(self.replica.optimizer, mode, None)):
            with _failing_the_trial(), self._guard:
                method()

    def draw_gradients(self, scale: float) -> dict[int, Tensor]:
        gradients = {}
        for index in self._sizes:
            toy = self.start[index]
            limited = min(scale, math.sqrt(torch.finfo(toy.dtype).max) / 32)  # so that squares stay finite in fp16
            # A slope gives the gradients a steady direction, and each piece another mean and norm.
            slope = torch.linspace(-0.5, 2, toy.numel()).view(toy.shape)
            gradients[index] = (limited * (slope + torch.randn(toy.shape, generator=self._random))).to(toy)
        return gradients

    def step(self, gradients: Mapping[int, Tensor], losses: Iterator[float] | None = None) -> None:
        """With `losses`, the step gets a closure that returns them in turn."""
        toys = {index: self.replica.toys[index] for index in self._held}

        def set_gradients() -> None:
            for index, toy in toys.items():
                toy.grad = self._cut(index, gradients[index])

        def closure() -> Tensor:
            set_gradients()
            assert losses is not None
            return torch.tensor(next(losses), requires_grad=True)

        before = {index: toy.detach().clone() for index, toy in toys.items() if self._ranges is None}
        with _failing_the_trial():
            set_gradients()
            with self._guard:
                self.replica.optimizer.step(*([] if losses is None else [closure]))
            for index, old in before.items():
                self.updates[index] = max(self.updates[index], _magnitude(toys[index].detach() - old))

    def jump(self, now: int, later: int) -> None:
        """Set whatever counts the steps to a later step."""
        for optimizer in self.replica.optimizers:
            for table in (vars(optimizer), optimizer.state, *optimizer.param_groups, *optimizer.state.values()):
                for key, value in list(table.items()) if isinstance(table, dict) else ():
                    scalar = type(value) in (int, float) or (type(value) is Tensor and value.numel() == 1)
                    if scalar and value == now:
                        table[key] = value + (later - now)

    def has_weights_of(self, whole: "_Run") -> bool:
        return all(
            _close(self.replica.toys[index], self._cut(index, whole.replica.toys[index]), whole.updates[index])
            for index in self._held
        )

    def has_state_of(self, whole: "_Run") -> bool:
        """A parameter's `state` is sharded where it has the parameter's shape. All else must be whole on each rank."""
        ours, theirs = self.replica.contents(), whole.replica.contents()
        for owner in (None, *self._held):
            if ours[owner].keys() != theirs[owner].keys():
                return False
            for path, expected in theirs[owner].items():
                if owner is not None and type(expected) is Tensor and expected.shape == self.start[owner].shape:
                    expected = self._cut(owner, expected)
                if not _same(ours[owner][path], expected):
                    return False
        return True

    def _cut(self, index: int, whole: Tensor) -> Tensor:
        if self._ranges is None or index not in self._ranges:
            return whole.detach().clone()
        start, stop = self._ranges[index]
        return whole.detach().flatten()[start:stop].view(shape_of_piece(whole.shape, stop - start)).clone()

    def _draw_weights(self, parameter: Tensor, index: int) -> Tensor:
        if index not in self._sizes:
            return torch.ones(_shape(parameter.dim(), _SMALL), dtype=parameter.dtype)
        shape = _shape(parameter.dim(), self._sizes[index])
        # Small weights show small updates, and large ones reach any limit on the norm.
        magnitudes = torch.rand(shape, generator=self._random).pow_(4).mul_(10 if index % 3 == 0 else 0.1)
        return magnitudes.mul_(torch.randn(shape, generator=self._random)).to(parameter.dtype)


class _Guard(TorchFunctionMode):
    """Keeps a replica from talking to other ranks, and takes the chance out of stochastic rounding.

    That rounding is as good on a piece as on the whole. Any other use of random numbers makes the replicas differ.
    """

    def __init__(self, *, rounds: bool) -> None:
        super().__init__()
        self._rounds = rounds

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise TrialError("it communicates with other ranks")
        result = func(*args, **(kwargs or {}))
        return result.zero_() if self._rounds and getattr(func, "__name__", "") in _UNIFORM_DRAWS else result


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """The same conditions on every rank, and no trace: not in random state, global step hooks, output or compilers."""
    with contextlib.ExitStack() as stack:
        accelerators = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # threads would split loops, and so round, differently for a piece
        stack.enter_context(global_step_hooks_muted())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def _failing_the_trial() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the optimizer is anyone's code
        raise TrialError(str(error).partition("\n")[0] or type(error).__name__) from error


def _trainable(optimizer: Optimizer) -> list[int]:
    """Frozen parameters count, since they may be trained later."""
    return [index for index, p in enumerate(parameters_of(optimizer)) if p.is_floating_point() or p.is_complex()]


def _kinds(optimizer: Optimizer) -> list[list[int]]:
    """The parameters, sorted by all that the optimizer is likely to go by: shape, dtype, attributes and settings."""
    parameters = parameters_of(optimizer)
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    traits: dict[int, dict[Any, str]] = {}
    values: defaultdict[Any, set[str]] = defaultdict(set)
    for index in _trainable(optimizer):
        p = parameters[index]
        tables = ({"dim": p.dim(), "dtype": p.dtype}, groups[id(p)], vars(p))
        traits[index] = {
            (number, key): repr(bool(value) if isinstance(value, float) else value)
            for number, table in enumerate(tables)
            for key, value in table.items()
            if isinstance(value, PLAIN)
        }
        for key, value in traits[index].items():
            values[key].add(value)
    kinds: defaultdict[Any, list[int]] = defaultdict(list)
    for index, own in traits.items():
        kinds[frozenset(item for item in own.items() if len(values[item[0]]) <= 6)].append(index)  # others are names
    return list(kinds.values())[:_MOST_TOYS]


def _sample(optimizer: Optimizer) -> list[int]:
    """Two parameters of each kind."""
    return [index for kind in _kinds(optimizer) for index in kind[:2]]


def _large_sizes(optimizer: Optimizer) -> dict[int, int]:
    """One toy of each kind, as large as the largest real one where that is quick."""
    parameters, kinds = parameters_of(optimizer), _kinds(optimizer)
    least, most = _LARGE[0], _LARGE[1] * 2 // max(len(kinds), 2)
    return {kind[0]: max(least, min(most, max(parameters[index].numel() for index in kind))) for kind in kinds}


def _shape(dimensions: int, size: int) -> tuple[int, ...]:
    """A large toy has over `size` elements, and sides that are multiples of 64, as blocks of 8-bit state ask."""
    side = math.isqrt(size) // 64 * 64 + 64
    rows, columns = (12, _SMALL // 12) if size == _SMALL else (side, side)
    if dimensions < 3:
        return ((), (rows * columns,), (rows, columns))[dimensions]
    return (rows, columns // 2, *(1,) * (dimensions - 3), 2)


def _raise_learning_rates(optimizers: Sequence[Optimizer]) -> None:
    """A scheduler may have set a rate to 0. All groups get the same, since some optimizers allow no two."""
    groups = [group for each in optimizers for group in each.param_groups if group.get("lr") is not None]
    rate = max([_LEAST_RATE, *(float(group.get("initial_lr", group["lr"])) for group in groups)])
    for group in groups:
        group["lr"] = torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().double().nan_to_num_(0, 0, 0).mean())


def _close(actual: Tensor, expected: Tensor, scale: float) -> bool:
    """Whether they differ by no more than rounding, where `scale` is the size of the terms that made them."""
    return actual.shape == expected.shape and (
        torch.equal(actual, expected)
        or torch.allclose(actual, expected, rtol=_TOLERANCE / 10, atol=_TOLERANCE * scale, equal_nan=True)
    )


def _same(actual: Any, expected: Any) -> bool:
    if type(actual) is not type(expected):
        return False
    if type(expected) is Tensor:
        return actual.dtype == expected.dtype and _close(actual, expected, _magnitude(expected))
    if isinstance(expected, Tensor):  # a subclass's contents are compared as its attributes
        return bool(actual.shape == expected.shape)
    return bool(actual == expected or (actual != actual and expected != expected))
