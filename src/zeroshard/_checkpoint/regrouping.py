"""Loading optimizers that divide the parameters otherwise than those that were saved, as another pipeline's do."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from zeroshard._checkpoint.holdings import Held, HeldOptimizer
from zeroshard._checkpoint.optimizers import Settings, has_only_groups
from zeroshard._checkpoint.reader import some
from zeroshard._checkpoint.trees import map_tree
from zeroshard._errors import CheckpointError


@dataclass(frozen=True, eq=False)
class SavedOptimizer:
    leader: int  # the rank that wrote its settings
    index: int  # among that rank's optimizers
    layers: list[str]  # its class, then those that it wraps, if the checkpoint tells
    whole: bool  # whether the leader wrote all its state
    settings: Settings

    @cached_property
    def groups(self) -> dict[str, dict[str, Any]]:
        """By each parameter's name."""
        return {name: group for group in self.settings["param_groups"] for name in group["params"]}


class Regrouping:
    """Each parameter gets the state and the settings that it had."""

    def __init__(self, saved: list[SavedOptimizer], saved_name: Callable[[Held], str], folder: Path) -> None:
        self._saved, self._saved_name, self._folder = saved, saved_name, folder
        self._taken: Counter[tuple[int, str]] = Counter()  # a parameter may be in several optimizers of one class

    def require_all_held(self, trainable: Collection[str], held: Collection[str]) -> None:
        names = dict.fromkeys(name for saved in self._saved for name in saved.groups)
        if surplus := [name for name in names if name in trainable and name not in held]:
            raise CheckpointError(f"{self._folder} has optimizer state for {some(surplus)}, which no optimizer holds.")

    def match(self, each: HeldOptimizer) -> tuple[Settings, dict[Held, SavedOptimizer]]:
        """Its settings, and where each parameter's state is."""
        sources = {held: self._source(each, held) for held in each.parameters}
        names = [[self._saved_name(held) for held in group] for group in each.groups]
        for saved in dict.fromkeys(sources.values()):
            if [group["params"] for group in saved.settings["param_groups"]] == names:
                return saved.settings, sources
        if not all(has_only_groups(saved.settings) for saved in sources.values()):
            raise CheckpointError(
                f"The {each.kind} keeps more than a state for each parameter, so it must have the parameters that it "
                f"had in {self._folder}, in their order. Leave the optimizer out to load the weights alone."
            )
        groups = [self._group(each, index, sources) for index in range(len(names))]
        return {"state": {}, "param_groups": groups}, sources

    def _source(self, each: HeldOptimizer, held: Held) -> SavedOptimizer:
        name, layers = self._saved_name(held), [type(layer).__name__ for layer in each.layers]
        holding = [saved for saved in self._saved if name in saved.groups]
        alike = [saved for saved in holding if saved.layers == layers and saved.leader == holding[0].leader]
        if (turn := self._taken[id(held.tensor), each.kind]) >= len(alike):
            classes = " and ".join(" round ".join(saved.layers) for saved in holding) or "no optimizer"
            raise CheckpointError(
                f"{self._folder} was saved with {classes} for {name}, not {' round '.join(layers)}. Leave the "
                "optimizer out to load the weights alone."
            )
        self._taken[id(held.tensor), each.kind] += 1
        return alike[turn]

    def _group(self, each: HeldOptimizer, index: int, sources: dict[Held, SavedOptimizer]) -> dict[str, Any]:
        found = {held.name: _settings(sources[held].groups[self._saved_name(held)]) for held in each.groups[index]}
        if not found:  # this stage has no parameter for it, but a scheduler still counts on it
            alike = (saved.settings["param_groups"] for saved in sources.values())
            groups = next((groups for groups in alike if len(groups) == len(each.groups)), each.optimizer.param_groups)
            return _settings(groups[index])
        (first, settings), *rest = found.items()
        for name, theirs in rest:
            if differing := list(_differences(settings, theirs)):
                raise CheckpointError(
                    f"{first} and {name} are in one group of the {each.kind}, but differ in {some(differing)} in "
                    f"{self._folder}. Give the optimizer the groups that it had then."
                )
        return settings


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, as values that `==` can compare."""
    return dict(map_tree(_settings(settings), lambda value: value.tolist() if isinstance(value, Tensor) else value))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Iterable[str]:
    first, second = comparable(first), comparable(second)
    return sorted(key for key in {*first, *second} if first.get(key) != second.get(key))
