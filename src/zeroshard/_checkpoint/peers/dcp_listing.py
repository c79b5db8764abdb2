"""What the checkpoint of a running `dcp.load` holds of an optimizer.

`dcp.load` fills only the entries that it is offered, and passes over the rest in silence. It does not tell an object
which checkpoint it is about to read, so that is taken from the arguments of the call.
"""

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from zeroshard._errors import CheckpointError

_LOAD = "torch.distributed.checkpoint.state_dict_loader", "load"


@dataclass
class Listing:
    """The format's records of what was saved."""

    groups: dict[int, dict[str, Any]]  # by number and key
    states: dict[str, dict[str, Any]]  # by parameter and key


def listing_for(offered: object, names: Collection[str]) -> Listing | None:
    """For the optimizers of these parameters, which `offered` stands for. None outside `dcp.load`, or if unknown."""
    arguments = _arguments()
    try:
        metadata = arguments["storage_reader"].read_metadata()
        paths = {name: metadata.planner_data[name] for name in metadata.state_dict_metadata}
    except Exception:  # `dcp.load` will report it, or has another way to read
        return None
    start = _path_to(offered, arguments.get("state_dict")) or ()
    roots = {path[:-3] for path in paths.values() if path[-3:] == ("param_groups", 0, "params")}
    found = [_listing(root, paths, metadata.state_dict_metadata) for root in roots if root[: len(start)] == start]
    found = [each for each in found if each.states.keys() & names] or found
    outlines = [{owner: set(keys) for owner, keys in (*each.groups.items(), *each.states.items())} for each in found]
    if any(outline != outlines[0] for outline in outlines):
        raise CheckpointError(
            "The checkpoint has several optimizers that this may be. Pass sharded_state_dict() itself to dcp.load(), "
            "or as a value at the top of its state dict."
        )
    return found[0] if found else None


def _arguments() -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _LOAD:
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)


def _path_to(wanted: object, tree: Any) -> tuple[str, ...] | None:
    if tree is wanted:
        return ()
    for key, value in tree.items() if isinstance(tree, dict) else ():
        if (path := _path_to(wanted, value)) is not None:
            return str(key), *path
    return None


def _listing(root: tuple[Any, ...], paths: dict[str, Any], records: dict[str, Any]) -> Listing:
    sections: dict[str, dict[Any, Any]] = {"param_groups": {}, "state": {}}
    for name, path in paths.items():
        if path[: len(root)] == root and len(path) >= len(root) + 3:
            section, owner, key = path[len(root) :][:3]
            if section in sections:
                sections[section].setdefault(owner, {})[key] = records[name]
    return Listing(sections["param_groups"], sections["state"])
