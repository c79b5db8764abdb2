"""Pure functions from a model to who owns what. Nothing here allocates a tensor or knows of processes.

The vocabulary of the whole library:

site    A module whose `forward` we wrap, with the parameters that it needs while it runs.
unit    Parameters of one kind that are laid out in one flat buffer, and are gathered and reduced together.
cuts    The bounds of the ranks' ranges in a flat buffer: rank r owns `[cuts[r], cuts[r + 1])`.
shard   One rank's range of a flat buffer.
scope   What an optimizer must see at once: single elements, or whole tensors.
"""

from zeroshard._plan.kinds import DTYPES, Kind, Scope, scope_of
from zeroshard._plan.layout import Entry, Layout, equal_cuts, shape_of_piece
from zeroshard._plan.planner import Plan, make_plan, shard_group_size
from zeroshard._plan.sites import Selection, Site, Slot

__all__ = [
    "DTYPES",
    "Entry",
    "Kind",
    "Layout",
    "Plan",
    "Scope",
    "Selection",
    "Site",
    "Slot",
    "equal_cuts",
    "make_plan",
    "scope_of",
    "shape_of_piece",
    "shard_group_size",
]
