"""One model's settings that trade memory for speed, put into effect."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard._config import Config
from zeroshard._engine.attach.manager import Run
from zeroshard._engine.attach.recompute import recomputed
from zeroshard._engine.runtime import Engine
from zeroshard._plan import Plan, Site


class MemoryManager:
    def __init__(self, model: nn.Module, config: Config, device: torch.device) -> None:
        self.chosen: dict[str, Any] | None = None
        self.earlier_peak = 0
        self._config = config

    def settle(self, plan: Plan, optimizers: Sequence[Optimizer], meet: Callable[[Any], list[Any]]) -> Config:
        return self._config

    def attach(self, engine: Engine, sites: list[Site]) -> None:
        self._twice = set(map(id, recomputed(sites, self._config.activation_checkpointing)))

    def wrap(self, site: Site, run: Run, recomputing: Callable[[Run], Run]) -> Run:
        return recomputing(run) if id(site.module) in self._twice else run

    def step_note(self) -> Any:
        return None

    def begin_step(self, optimizers: Sequence[Optimizer]) -> None:
        pass

    def end_step(self, call: str, notes: list[Any]) -> None:
        pass
