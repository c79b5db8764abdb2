"""From a model and its settings to the whole plan."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from zeroshard._config import Config
from zeroshard._errors import ConfigError
from zeroshard._plan.ignored import Ignored
from zeroshard._plan.kinds import Kind, Scope
from zeroshard._plan.layout import Dealer, Entry, Layout, cut_equally
from zeroshard._plan.packed import Part, is_packed, is_wrapper, parts_of
from zeroshard._plan.places import place_of
from zeroshard._plan.sites import Selection, Site, Slot, find_sites, select
from zeroshard._torch_private import is_batch_or_instance_norm

# Below this many elements a transfer costs more in latency than in bytes, so small sites travel together.
_SMALL_UNIT = 1 << 20

Kept = Iterable[nn.Module | type[nn.Module] | str]  # modules, their classes, and names of arguments of `forward`


@dataclass(frozen=True)
class Plan:
    sites: list[Site]
    layouts: list[Layout]
    parameters: dict[str, nn.Parameter]  # by each entry's first name
    kept_in_fp32: set[nn.Module]  # the modules that `precision` leaves alone
    uncast: set[str]  # and the arguments
    packed: list[tuple[nn.Parameter, list[Part]]]  # the quantised parameters; their parts are among `parameters`

    @property
    def packed_ids(self) -> set[int]:
        return {id(each) for whole, parts in self.packed for each in (whole, *(part.parameter for part in parts))}


@dataclass
class _Draft:
    """A unit that is still taking in neighbours."""

    site: Site
    kind: Kind
    entries: list[Entry] = field(default_factory=list)
    size: int = 0
    merged: bool = False


def shard_group_size(config: Config, world_size: int) -> int:
    """The number of ranks that share one copy of the model."""
    ranks = config.shard_size or world_size
    if world_size % ranks:
        raise ConfigError(f"shard_size={ranks} does not divide the number of ranks, {world_size}.")
    return ranks


def make_plan(
    model: nn.Module,
    ranks: int,
    config: Config,
    *,
    scopes: Mapping[int, Scope] | None = None,
    units: Selection | None = None,
    keep_fp32: Kept | None = None,
    ignored: Ignored | None = None,
    routes: Mapping[int, tuple[int, int]] | None = None,
) -> Plan:
    """The plan for shard groups of `ranks` ranks.

    `scopes` and `routes` are keyed by the `id` of a parameter. An expert's route is a number, and a count of ranks.
    """
    ignored, routes = ignored or Ignored(), routes or {}
    sites = [site for site in find_sites(model, units) if site.module not in ignored.modules]
    single = isinstance(keep_fp32, str | type | nn.Module) and not isinstance(keep_fp32, nn.ModuleList)
    named: list[Any] = [keep_fp32] if single else list(keep_fp32 or ())
    kept = _kept_in_fp32(model, [item for item in named if not isinstance(item, str)])
    kept_ids = {id(parameter) for module in kept for parameter in module.parameters()}
    kept |= {module for module in ignored.modules if torch.float32 in (p.dtype for p in module.parameters())}
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)

    packed = _choose_slots(sites, names, ignored)
    plan = Plan(sites, [], {}, kept, _arguments(model, named), packed)
    packed_ids = plan.packed_ids
    drafts: list[_Draft] = []
    for site in sites:
        by_kind: dict[Kind, _Draft] = {}
        for slot in site.slots:
            parameter, key = slot.parameter, id(slot.parameter)
            if (name := names[key][0]) in plan.parameters:
                continue
            plan.parameters[name], place = parameter, place_of(name, parameter)
            if key in packed_ids:
                kind = Kind(parameter.dtype, parameter.dtype, torch.float32, trainable=False, scope="element")
            else:
                kind = Kind.of(parameter, config, (scopes or {}).get(key, "element"), key in kept_ids)
                kind = replace(kind, route=routes[key][0]) if key in routes else kind
            draft = by_kind.setdefault(kind, _Draft(site, kind))
            draft.entries.append(Entry(tuple(names[key]), place.local_shape if place else tuple(parameter.shape)))
            draft.size += place.mean_numel if place else parameter.numel()  # all ranks must merge alike
        drafts += by_kind.values()
    return replace(plan, layouts=_lay_out(_merge_small(drafts), {0: ranks, **dict(routes.values())}))


def _choose_slots(
    sites: list[Site], names: dict[int, list[str]], ignored: Ignored
) -> list[tuple[nn.Parameter, list[Part]]]:
    """Leave out what is ignored, and add the parts of quantised parameters, with their names. Returns those."""
    packed: dict[int, tuple[nn.Parameter, list[Part]]] = {}
    for site in sites:
        given, site.slots = site.slots, []
        for slot in given:
            if (key := id(parameter := slot.parameter)) in ignored.parameters:
                continue
            site.slots += [] if is_wrapper(parameter) else [slot]
            if is_packed(parameter):
                _, parts = packed.get(key) or packed.setdefault(key, (parameter, parts_of(parameter, slot.module)))
                for part in parts:
                    names[id(part.parameter)] = [f"{name}.{part.path}" for name in names[key]]
                    attribute = f"{slot.attribute}.{part.path}"
                    site.slots.append(Slot(f"{slot.name}.{part.path}", slot.module, attribute, part.parameter))
    return list(packed.values())


def _kept_in_fp32(model: nn.Module, keep_fp32: Selection | None) -> set[nn.Module]:
    """Those the user names, those transformers names, and norms whose running statistics are (uncast) buffers."""
    kept = select(model, keep_fp32, "keep_fp32")
    named = {
        name
        for module in model.modules()
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in getattr(module, attribute, None) or ()
    }
    for path, module in model.named_modules():
        if is_batch_or_instance_norm(module) or any(f".{path}".endswith(f".{name}") for name in named):
            kept.add(module)
    return kept


def _arguments(model: nn.Module, named: list[Any]) -> set[str]:
    names = {item for item in named if isinstance(item, str)}
    forwards = {type(module).forward for module in model.modules()} if names else set()
    if unknown := names - {name for forward in forwards for name in inspect.signature(forward).parameters}:
        raise ConfigError(
            f"keep_fp32= takes modules, module classes and names of arguments, but no forward() has {min(unknown)!r}."
        )
    return names


def _merge_small(drafts: list[_Draft]) -> list[_Draft]:
    total = sum(draft.size for draft in drafts)
    small = _SMALL_UNIT if total >= 3 * _SMALL_UNIT else total // 12  # a toy model is still split, as a real one is
    merged: list[_Draft] = []
    growing: dict[Kind, _Draft] = {}
    for draft in drafts:
        if draft.size >= small or draft.site.chosen:
            merged.append(draft)
            continue
        previous = growing.pop(draft.kind, None)
        if previous is None:
            merged.append(previous := draft)
        else:
            previous.entries += draft.entries
            previous.size += draft.size
            previous.merged = True
        if previous.size < small:
            growing[draft.kind] = previous
    return merged


def _lay_out(drafts: list[_Draft], ranks: Mapping[int, int]) -> list[Layout]:
    """`ranks` gives the number for each route."""
    dealer = Dealer(ranks[0])
    layouts: dict[int, Layout] = {}
    # Blocks are dealt first, so that they are even among themselves whatever the embeddings weigh.
    for index, draft in sorted(enumerate(drafts), key=lambda item: not item[1].site.block):
        name = draft.site.path or "(root)"
        if draft.kind.scope == "tensor":
            layouts[index] = dealer.cut_between_tensors(name, draft.kind, draft.entries)
        else:
            layouts[index] = cut_equally(name, draft.kind, draft.entries, ranks[draft.kind.route])
    return [replace(layouts[index], merged=draft.merged) for index, draft in enumerate(drafts)]
