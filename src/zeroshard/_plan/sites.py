"""The policy that picks which modules run as a whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from zeroshard._errors import ConfigError
from zeroshard._torch_private import fullgraph_entry, own_children, uncompiled

Selection = Iterable[nn.Module | type[nn.Module]]

# A module that is not a repeated block is opened above this many elements, however large the model.
_LARGEST_PLAIN_SITE = 1 << 25
# Opening a block below this many elements saves too little memory to pay for the further transfers.
_CHEAP_BLOCK = 1 << 23


@dataclass(frozen=True)
class Slot:
    """One place where a module holds a parameter. A tied parameter has several."""

    name: str
    module: nn.Module
    attribute: str
    parameter: nn.Parameter


@dataclass
class Site:
    """A module whose `forward` is wrapped, and the slots that are filled while it runs."""

    path: str
    module: nn.Module
    block: bool  # one of the model's repeated layers, or named by the user
    chosen: bool  # named by the user, so never merged with its neighbours
    slots: list[Slot] = field(default_factory=list)
    entry: str = "forward"  # the attribute that is wrapped: the way into the graph, if it is compiled as one


def select(model: nn.Module, selection: Selection | None, argument: str) -> set[nn.Module]:
    """The modules of `model` that the user's list of modules and classes names."""
    if isinstance(selection, type | nn.Module) and not isinstance(selection, nn.ModuleList):
        selection = [selection]
    modules = list(model.modules())
    chosen: set[nn.Module] = set()
    for item in selection or ():
        if isinstance(item, type):
            found, label = [module for module in modules if isinstance(module, item)], item.__name__
        elif isinstance(item, nn.Module):
            found, label = [module for module in modules if module is item], f"the given {type(item).__name__}"
        else:
            raise ConfigError(f"{argument}= takes modules and module classes, not {item!r}.")
        if not found:
            raise ConfigError(f"{argument}= names {label}, but the model holds no such module.")
        chosen.update(found)
    return chosen


def find_sites(model: nn.Module, units: Selection | None = None) -> list[Site]:
    """The model's sites in the order of registration, the root first. Every slot belongs to exactly one."""
    chosen = select(model, units, "units")
    unsplit = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    total = _size(model)
    largest_block = max(total // 4, min(total // 2, _CHEAP_BLOCK))
    sites: list[Site] = []

    def visit(module: nn.Module, path: str, site: Site | None, listed: bool, enclosed: bool) -> None:
        """`site` is the nearest one above; `enclosed` says that it runs as a whole."""
        inner = uncompiled(module)
        entry = fullgraph_entry(module) if site is not None and _has_parameters(module) else None
        if entry is not None:  # nothing can be gathered inside one graph, however large the module
            picked = module in chosen or inner in chosen
            _refuse_units_inside(inner, path, chosen - {inner})
            chosen.difference_update((module, inner))
            if picked or not enclosed:
                block = picked or listed or type(inner).__name__ in unsplit
                sites.append(site := Site(path, module, block=block, chosen=picked, entry=entry))
            enclosed = True
        elif site is None or (_runs(module) and (module in chosen or not enclosed) and _has_parameters(module)):
            named = module in chosen or type(module).__name__ in unsplit
            limit = largest_block if listed else min(total // 8, _LARGEST_PLAIN_SITE)
            enclosed = named or _is_stock_layer(module) or (site is not None and _size(module) <= limit)
            site = Site(path, module, block=named or listed, chosen=module in chosen)
            sites.append(site)
        assert site is not None
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            site.slots.append(Slot(_join(path, attribute), module, attribute, parameter))
        if module in chosen and not _runs(module):
            chosen.update(module.children())
        for name, child in _children(module):
            visit(child, _join(path, name), site, isinstance(module, nn.ModuleList | nn.Sequential), enclosed)

    visit(model, "", None, listed=False, enclosed=False)
    return sites


def _refuse_units_inside(module: nn.Module, path: str, chosen: set[nn.Module]) -> None:
    for name, inner in module.named_modules():
        if inner in chosen and _has_parameters(inner):
            raise ConfigError(
                f"units= names {path}.{name}, but {path} is compiled with fullgraph=True, so it must be gathered as a "
                "whole. Name that module instead, or compile it without fullgraph."
            )


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_children`, but a module held under two names comes twice, as it does in `state_dict()`."""
    return ((name, child) for name, child in own_children(module).items() if child is not None)


def _runs(module: nn.Module) -> bool:
    """False for containers, which are never called, and for `torch.compile`'s wrapper."""
    return type(module).forward is not nn.Module.forward


def _is_stock_layer(module: nn.Module) -> bool:
    """PyTorch's layers that hold weights read their children's too (MultiheadAttention), so they stay whole."""
    holds_weights = next(module.parameters(recurse=False), None) is not None
    return holds_weights and _runs(module) and type(module).__module__.startswith("torch.nn")


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
