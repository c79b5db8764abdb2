"""One engine for the three stages. A stage only says what stays whole: parameters up to 2, gradients at 1.

member    One parameter of a unit, and the part of it that this rank owns.
stand-in  A tensor with the full shape and no storage: `p.grad`, and `p` at rest in stage 3.
twin      The plain tensor that a module holds in a stand-in's place while it runs.
exact     The values that the optimizer updates: master weights if there are any, else the shard itself.
settle    To finish all reductions and set `.grad` alike on every rank. Every meeting of an engine does it first.
"""

from zeroshard._engine.assembly import assemble
from zeroshard._engine.backward import skip_backward
from zeroshard._engine.checks import check_model
from zeroshard._engine.engine import Engine
from zeroshard._engine.exchange import IN_FLIGHT_BYTES
from zeroshard._engine.gathered import gathered
from zeroshard._engine.modes import plain
from zeroshard._engine.optimizer_state import OptimizerState
from zeroshard._engine.registry import MEMBERS, engine_of, engines_in
from zeroshard._engine.stepping import adopt
from zeroshard._engine.unit import Member, Unit

__all__ = [
    "IN_FLIGHT_BYTES",
    "MEMBERS",
    "Engine",
    "Member",
    "OptimizerState",
    "Unit",
    "adopt",
    "assemble",
    "check_model",
    "engine_of",
    "engines_in",
    "gathered",
    "plain",
    "skip_backward",
]
