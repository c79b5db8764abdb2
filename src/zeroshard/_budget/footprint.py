"""One rank's bytes, as far as the plan and the optimizers tell them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.optim import Optimizer

from zeroshard._budget.activations import ALIGNMENT_BYTES
from zeroshard._budget.options import Options
from zeroshard._budget.planner import Footprint, Numbers, Rung
from zeroshard._engine.runtime import IN_FLIGHT_BYTES
from zeroshard._engine.runtime.stepper import BATCH_ELEMENTS
from zeroshard._engine.state import Policy
from zeroshard._engine.state.policy import offloads
from zeroshard._plan import Layout, is_stock


@dataclass(frozen=True)
class Habits:
    """What optimizers need, in multiples of the values that they step. The defaults are Adam's."""

    state: float = 2.0
    temporaries: float = 1.0
    at_once: bool = False  # whether one of them must be given all units in one call
    whole: float = 0.0  # for one that steps whole tensors on every rank: in multiples of those

    @classmethod
    def of(cls, optimizers: Sequence[Optimizer]) -> "Habits":
        """Bounds, for as long as there is no state to count."""
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        if not groups:
            return cls()
        state, temporaries = np.max([_needs(*each) for each in groups], axis=0).tolist()
        return cls(state, temporaries, not all(map(is_stock, optimizers)))


def _needs(optimizer: Optimizer, group: dict[str, object]) -> tuple[int, int]:
    altered = bool(group.get("maximize") or (group.get("weight_decay") and not group.get("decoupled_weight_decay")))
    if type(optimizer) is torch.optim.SGD:
        state, temporaries = int(bool(group["momentum"])), int(altered)
    elif type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        state, temporaries = 2 + bool(group["amsgrad"]), 1 + altered + (group["foreach"] is False)
    else:  # one from outside `torch.optim` steps all at once, but seldom has temporaries of all at once
        state, temporaries = 2 + bool(group.get("amsgrad") or group.get("centered")), 3 if is_stock(optimizer) else 1
    return state, 0 if group.get("fused") else temporaries


def footprint_of(
    layouts: Sequence[Layout],
    rank: int,
    options: Options,
    habits: Habits,
    *,
    trained: Iterable[bool] | None = None,
    states: Iterable[float] | None = None,
) -> Footprint:
    """`trained` and `states`, the multiple that `habits.state` bounds, are of each unit, once they have been seen."""
    policy, kinds = Policy.of(options.config), [layout.kind for layout in layouts]

    def column(values: Iterable[float]) -> Numbers:
        return np.fromiter(values, np.float64)

    size, ranks = column(layout.size for layout in layouts), column(len(layout.cuts) - 1 for layout in layouts)
    own = column(np.diff(layout.cuts)[rank % (len(layout.cuts) - 1)] for layout in layouts)
    trains = column((kind.trainable for kind in kinds) if trained is None else trained)
    compute, exact, reduce, gradient = (
        column(getattr(kind, name).itemsize for kind in kinds) for name in ("compute", "exact", "reduce", "gradient")
    )
    values, gradients = own * exact * trains, own * gradient * trains
    master, state = values * (exact != compute), values * (habits.state if states is None else column(states))
    temporaries = values * (habits.temporaries + (gradient != exact))
    # Stage 3 can gather from these master weights.
    merged = column(kind.trainable for kind in kinds) * (master > 0) * (not options.in_place)
    whole = size * compute * policy.whole_parameters + size * gradient * trains * policy.whole_gradients

    @functools.cache
    def rung(index: int) -> Rung:
        parameters, optimizer = options.ladder[index]
        shares = replace(policy, offload_parameters=parameters, offload_optimizer=optimizer)
        shard_away, state_away = np.array(offloads(layouts, shares)).T
        only_master = merged * (shard_away == state_away) * (not policy.whole_parameters)
        shard = own * compute * (1 - only_master) * (not policy.whole_parameters)
        parts = [whole, shard * ~shard_away, master * ~state_away, state * ~state_away]
        parts.append(gradients * ~state_away * (not policy.whole_gradients))
        on_device = (trains > 0) & (~state_away | policy.step_on_device | options.cpu)
        visiting = (
            values * np.where(master > 0, state_away, shard_away) + (gradients + state) * state_away
        ) * on_device
        if habits.at_once:
            stepping = visiting.sum() + (temporaries * on_device).sum()
        else:
            together = on_device & (visiting == 0)
            batch = min((temporaries * together).sum(), BATCH_ELEMENTS * (temporaries / size).max())
            packed = (state * together).max()  # new state is copied into one block
            stepping = np.sort(visiting)[-2:].sum() + max(batch, (temporaries * on_device).max(), packed)
        return Rung(
            resident=float(sum((np.ceil(part / ALIGNMENT_BYTES) * ALIGNMENT_BYTES).sum() for part in parts)),
            stepping=float(stepping + habits.whole * (size * exact * trains).sum()),
            fetched=np.where(only_master, master, shard) * shard_away,
            returned=float((gradients * state_away).sum()),
            visiting=visiting + gradients * state_away,  # clipping fetches the gradients too
        )

    return Footprint(
        rung,
        gathered=size * compute * (not policy.whole_parameters),
        reduced=size * reduce * trains,
        sent=(ranks - 1) / ranks,
        small=size * 8 < size.max(),
        in_flight=IN_FLIGHT_BYTES,
        frugal=options.frugal,
        fastest=options.fastest,
    )
