"""What a budget may choose, given what the user has set, and each choice as ordinary settings."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from zeroshard._budget.planner import Choice
from zeroshard._config import Config
from zeroshard._config.settings import optimizer_share, parameter_share
from zeroshard._engine.state.policy import leaving_order
from zeroshard._plan import Layout

_MOST_PREFETCH = 2

Shares = tuple[float, float]  # of the parameters and of the optimizer's state that are offloaded


class Options:
    def __init__(
        self, config: Config, layouts: Sequence[Layout], blocks: int, *, cpu: bool = False, in_place: bool = False
    ) -> None:
        """`config` is the user's, with the stage and the optimizer's place filled in.

        `in_place` says that the ranks can read each other's memory, so that stage 3 gathers nothing.
        """
        self.config, self.cpu, self.in_place, self._blocks = config, cpu, in_place, blocks
        given, gathers = config.model_fields_set, config.stage == 3 and not in_place
        self.ladder = [(0.0, 0.0)] if cpu and config.memory.offload_dir is None else _ladder(config, layouts)
        offloaded = 0 if cpu else config.memory.activation_offloading
        # Each count's frugal and fastest value, where the budget has a say.
        self._free = {
            "rung": (len(self.ladder) - 1, 0),
            "kept": gathers
            and config.kept_units is None
            and "reshard_after_forward" not in given
            and (0, len(layouts)),
            "recomputed": config.recomputed_blocks is None and "activation_checkpointing" not in given and (blocks, 0),
            "offloaded": offloaded is None and (blocks, 0),
            "prefetch": gathers and config.overlap.enabled and config.prefetch_units is None and (0, _MOST_PREFETCH),
            "pending": "max_pending_syncs" not in config.overlap.model_fields_set
            and (1, config.overlap.max_pending_syncs),
        }
        fixed = Choice(
            rung=0,
            kept=min(config.kept_units or 0, len(layouts)),
            recomputed=min(config.recomputed_blocks or 0, blocks),
            offloaded=math.ceil((offloaded or 0) * blocks),
            prefetch=config.overlap.enabled * (1 if config.prefetch_units is None else config.prefetch_units),
            pending=config.overlap.max_pending_syncs,
        )
        self.frugal, self.fastest = (
            fixed._replace(**{name: ends[end] for name, ends in self._free.items() if ends}) for end in (0, 1)
        )

    def settings(self, choice: Choice) -> Config:
        """The user's settings, and those that the choice stands for."""
        free, update, memory = self._free, dict[str, Any](), dict[str, Any]()
        for index, name in enumerate(("parameter_offloading", "optimizer_offloading")):
            if len({shares[index] for shares in self.ladder}) > 1 and (share := self.ladder[choice.rung][index]):
                memory[name] = share
        if free["offloaded"] and choice.offloaded:
            memory["activation_offloading"] = share_for(choice.offloaded, [1] * self._blocks)
        for name, setting in (("kept", "kept_units"), ("recomputed", "recomputed_blocks")):
            if free[name] and getattr(choice, name):
                update[setting] = getattr(choice, name)
        if free["prefetch"]:
            update["prefetch_units"] = choice.prefetch
        if free["pending"] and choice.pending != self.fastest.pending:
            update["overlap"] = {"max_pending_syncs": choice.pending}
        return self.config.model_copy(update=update | ({"memory": memory} if memory else {}))


def offloading_is_free(config: Config, switch: str) -> bool:
    """Whether the user has left this one of the two offload switches to the budget."""
    memory = config.memory
    return getattr(memory, switch) is None and memory.cpu_offloading is None and memory.offload_dir is None


def share_for(count: int, sizes: Sequence[int]) -> float:
    """The share with the fewest digits for which the first `count` of these leave."""
    if count in (0, len(sizes)):
        return float(count > 0)
    return _shortest(sum(sizes[: count - 1]), sum(sizes[:count]), sum(sizes))


def _shortest(above: int, most: int, total: int) -> float:
    shares = (math.floor(most / total * 10**digits) / 10**digits for digits in range(1, 18))
    return next((share for share in shares if above < share * total <= most), (above + most) / 2 / total)


def _ladder(config: Config, layouts: Sequence[Layout]) -> list[Shares]:
    """From nothing offloaded to everything: frozen weights, then the optimizer's state, then the other weights."""

    @functools.cache
    def steps(*, optimizer: bool) -> list[float]:
        ends = list(accumulate((layouts[i].size for i in leaving_order(layouts, optimizer=optimizer)), initial=0))
        return [
            0.0,
            *(_shortest(ends[i - 1], ends[i], ends[-1]) for i in range(1, len(ends) - 1)),
            *[1.0][: len(ends) - 1],
        ]

    parameters, optimizer = steps(optimizer=False), steps(optimizer=True)
    frozen = sum(not layout.kind.trainable for layout in layouts)
    ladder = [(share, 0.0) for share in parameters[:frozen]]
    ladder += [(parameters[frozen], share) for share in optimizer]
    ladder += [(share, optimizer[-1]) for share in parameters[frozen + 1 :]]
    if config.stage < 3 or not offloading_is_free(config, "parameter_offloading"):
        ladder = [(parameter_share(config), share) for _, share in ladder]
    if not offloading_is_free(config, "optimizer_offloading"):
        ladder = [(share, optimizer_share(config)) for share, _ in ladder]
    return list(dict.fromkeys(ladder))
