"""What one rank holds of a model: passive records. They know nothing of other ranks, or of when anything happens."""

from zeroshard._engine.state.gradient import Gradient, Phase, Sum
from zeroshard._engine.state.member import GRADIENT, PARAMETER, Field, Member
from zeroshard._engine.state.optimizer import Elsewhere, OptimizerShards, State
from zeroshard._engine.state.policy import Policy, Residence, Tiers, offloaded_sizes
from zeroshard._engine.state.unit import Unit, keep_edits

__all__ = [
    "GRADIENT",
    "PARAMETER",
    "Elsewhere",
    "Field",
    "Gradient",
    "Member",
    "OptimizerShards",
    "Phase",
    "Policy",
    "Residence",
    "State",
    "Sum",
    "Tiers",
    "Unit",
    "keep_edits",
    "offloaded_sizes",
]
