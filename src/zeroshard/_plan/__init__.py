"""From a model and its optimizers to who owns what. Nothing here communicates, or changes an object of the user's."""

from zeroshard._plan.ignored import Ignore, Ignored
from zeroshard._plan.kinds import DTYPES, Kind, Scope
from zeroshard._plan.layout import Entry, Layout, equal_cuts, shape_of_piece
from zeroshard._plan.places import Place, place_of
from zeroshard._plan.planner import Kept, Plan, make_plan, shard_group_size
from zeroshard._plan.scopes import check_scope, find_scope, is_stock
from zeroshard._plan.sites import Selection, Site, Slot

__all__ = [
    "DTYPES",
    "Entry",
    "Ignore",
    "Ignored",
    "Kept",
    "Kind",
    "Layout",
    "Place",
    "Plan",
    "Scope",
    "Selection",
    "Site",
    "Slot",
    "check_scope",
    "equal_cuts",
    "find_scope",
    "is_stock",
    "make_plan",
    "place_of",
    "shape_of_piece",
    "shard_group_size",
]
