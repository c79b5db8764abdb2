"""What both peers' checkpoints have in common: they name no optimizer class, and have their own parameter groups."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from zeroshard._checkpoint.files import understanding
from zeroshard._checkpoint.holdings import Held, HeldOptimizer
from zeroshard._checkpoint.optimizers import State
from zeroshard._checkpoint.reader import Reader, some
from zeroshard._checkpoint.regions import Region
from zeroshard._checkpoint.states import SavedPiece, fit_state
from zeroshard._checkpoint.tensors import DTYPES, Unread
from zeroshard._errors import CheckpointError

# The settings by which each of PyTorch's optimizers is known. The first that fits counts.
_MARKS = {
    "Muon": {"ns_steps", "ns_coefficients"},
    "Adafactor": {"beta2_decay", "d"},
    "ASGD": {"lambd", "t0"},
    "Rprop": {"etas", "step_sizes"},
    "Adadelta": {"rho", "foreach"},
    "Adagrad": {"lr_decay", "foreach"},
    "RMSprop": {"alpha", "centered"},
    "SGD": {"dampening", "nesterov"},
    "NAdam": {"betas", "momentum_decay"},
    "Adam": {"betas", "amsgrad", "foreach"},
    "RAdam": {"betas", "decoupled_weight_decay", "foreach"},
    "Adamax": {"betas", "foreach", "maximize"},
}
_LAMB_MARKS = {"max_coeff", "grad_averaging"}  # it has Adam's settings and state besides
_ADAMS = {False: ["Adam"], True: ["AdamW"], None: ["Adam", "AdamW"]}
# These say where and how fast a step runs, or what it runs on, so the loading optimizer keeps its own.
_NOT_LOADED = {"foreach", "fused", "capturable", "differentiable", "param_names", "params"}


@dataclass(frozen=True, eq=False)
class SavedGroup:
    settings: dict[str, Any]
    parameters: list[Any]  # their names, or their numbers if the optimizer's own `state_dict()` was saved


class PeerReader(Reader):
    _groups: list[SavedGroup]

    @abstractmethod
    def _state(self, parameter: Any) -> State:
        """The whole state of one of a group's parameters, with its tensors unread."""

    def _set_groups(self, groups: list[SavedGroup]) -> None:
        self._groups = groups
        self.optimizers = list(dict.fromkeys(" or ".join(_classes(group.settings)) for group in groups))

    def match(self, optimizers: list[HeldOptimizer]) -> list[tuple[dict[str, Any], dict[Held, State]]]:
        if not self._groups:
            raise CheckpointError(
                f"{self.folder} holds no optimizer's groups. Leave the optimizer out to load the weights alone."
            )
        places = self._places(optimizers)
        matches = []
        for each in optimizers:
            if not each.has_only_parameter_state:
                raise CheckpointError(
                    f"The {each.kind} keeps more than a state for each parameter, which is all that {self.folder} "
                    "holds. Leave the optimizer out to load the weights alone."
                )
            pairs = zip(each.optimizer.param_groups, each.groups, strict=True)
            groups = [self._group(each, own, {h: places[h][0] for h in held if h in places}) for own, held in pairs]
            stepped = [held for held in each.parameters if held.is_stepped_here and held in places]
            states = {held: self._fit(each, held, places[held][1]) for held in stepped}
            matches.append(({**each.settings(), "param_groups": groups}, states))
        return matches

    def _places(self, optimizers: list[HeldOptimizer]) -> dict[Held, tuple[SavedGroup, Any]]:
        """Each parameter's group and key in the checkpoint. DeepSpeed leaves out frozen and empty ones."""
        given = [held for each in optimizers for held in each.parameters]
        saved = [(group, key) for group in self._groups for key in group.parameters]
        if all(type(key) is int for _, key in saved):
            sizes = [len(group) for each in optimizers for group in each.groups]
            if sizes != (theirs := [len(group.parameters) for group in self._groups]):
                raise CheckpointError(f"The parameter groups have {sizes} parameters, but {theirs} in {self.folder}.")
            return dict(zip(given, saved, strict=True))
        by_name = {name: held for held in given for name in held.names}
        held_anywhere = {*by_name, *(self.seat.stepped or ())}
        if surplus := [str(key) for _, key in saved if key not in held_anywhere and self._state(key)]:
            raise CheckpointError(f"{self.folder} has optimizer state for {some(surplus)}, which no optimizer holds.")
        places = {by_name[key]: (group, key) for group, key in saved if key in by_name}
        if lacking := [held.name for held in given if held not in places and held.kind == "trainable" and held.numel]:
            raise CheckpointError(f"The optimizer in {self.folder} does not train {some(lacking)}, but this one does.")
        return places

    def _group(self, each: HeldOptimizer, own: dict[str, Any], saved: dict[Held, SavedGroup]) -> dict[str, Any]:
        """Groups may be split or merged, so long as each parameter keeps its settings."""
        names = {group: held.name for held, group in saved.items()}
        if not names:
            return dict(own)
        first, *rest = names
        classes, loaded = _classes(first.settings), _loaded(first)
        alike = _ADAMS[None] if classes[0] in _ADAMS[None] and not loaded.get("weight_decay") else classes
        known = each.is_stock or each.optimizer.defaults.keys() <= first.settings.keys()
        if not (known and {*alike} & {*_classes(own)}):
            raise CheckpointError(
                f"{self.folder} was saved with {' or '.join(classes)} for {names[first]}, by its settings, not "
                f"{each.kind}. Leave the optimizer out to load the weights alone."
            )
        for other in rest:
            theirs = _loaded(other)
            if differing := sorted(key for key in {*loaded, *theirs} if loaded.get(key) != theirs.get(key)):
                raise CheckpointError(
                    f"{names[first]} and {names[other]} are in one group of the {each.kind}, but differ in "
                    f"{some(differing)} in {self.folder}. Give the optimizer the groups that it had then."
                )
        return {**own, **loaded}

    def _fit(self, each: HeldOptimizer, held: Held, key: Any) -> State:
        with understanding(self.folder):
            state = self._state(key)
        for name, value in state.items() if each.is_stock and each.kind != "Adafactor" else ():
            if isinstance(value, Unread) and value.shape not in ((), held.shape):
                raise CheckpointError(
                    f"The {name!r} of {held.name} has shape {[*value.shape]} in {self.folder}, not {[*held.shape]}."
                )
        dtype = DTYPES[self.by_name[held.name].dtype]
        return fit_state([SavedPiece(state, Region.whole(held.shape))], held, each, dtype)


def _loaded(group: SavedGroup) -> dict[str, Any]:
    return {key: value for key, value in group.settings.items() if key not in _NOT_LOADED}


def _classes(settings: dict[str, Any]) -> list[str]:
    """The classes of PyTorch's that a group with these settings may be of, or step like."""
    found = next((name for name, marks in _MARKS.items() if marks <= settings.keys()), "another optimizer")
    fused_adam = settings.get("bias_correction") is True and not _LAMB_MARKS & settings.keys()  # DeepSpeed's, or Apex's
    return _ADAMS[settings.get("decoupled_weight_decay")] if found == "Adam" or fused_adam else [found]
