"""Where a layer above the engine has its say on one model's memory."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch.optim import Optimizer

from zeroshard._config import Config
from zeroshard._engine.runtime import Engine
from zeroshard._plan import Plan, Site

Run = Callable[..., Any]


class Manager(Protocol):
    """It must hold no module."""

    chosen: dict[str, Any] | None  # the keywords of `shard` that a budget has come to

    @property
    def earlier_peak(self) -> int:
        """The device's, up to the last time that a budget has reset it."""

    def settle(self, plan: Plan, optimizers: Sequence[Optimizer], meet: Callable[[Any], list[Any]]) -> Config:
        """Before anything is changed: the settings to build the engine with. `meet` gives all ranks' notes."""

    def attach(self, engine: Engine, sites: list[Site]) -> None:
        """Before `wrap`. The engine's units have their values."""

    def wrap(self, site: Site, run: Run, recomputing: Callable[[Run], Run]) -> Run:
        """The site's `forward`, given the one that gathers, and what makes a function keep no activations."""

    def step_note(self) -> Any:
        """This rank's part of the note of a step's meeting."""

    def begin_step(self, optimizers: Sequence[Optimizer]) -> None:
        """Inside that meeting, before the optimizer runs. These are all of the model's."""

    def end_step(self, call: str, notes: list[Any]) -> None:
        """After that meeting, with the ranks' notes."""
