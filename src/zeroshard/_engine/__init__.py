"""One engine for the three stages. A stage only says what stays whole: parameters up to 2, gradients at 1.

Its layers, from the top. Each imports only from those below, and docs/architecture.md has the glossary.

attach            all that touches an object of the user's or a global of PyTorch's
proxy, runtime    the stand-in tensor; and when weights are gathered, gradients reduced and shards stepped
schedule, comm    who launches what in which order; and moving ranges of flat buffers
state             what a rank holds
device            streams, memory and tiers
"""

from zeroshard._engine.attach.assembly import assemble
from zeroshard._engine.attach.bindings import BINDINGS, Binding
from zeroshard._engine.attach.checks import check_model
from zeroshard._engine.attach.contexts import any_failure, context_for
from zeroshard._engine.attach.gathered import gathered
from zeroshard._engine.attach.late_optimizers import adopted
from zeroshard._engine.attach.modules import patch_of
from zeroshard._engine.attach.optimizer_state import StateView
from zeroshard._engine.attach.optimizers import Adopted, adoption_of
from zeroshard._engine.attach.registry import MODELS, Sharded, sharded_in, sharded_of

__all__ = [
    "BINDINGS",
    "MODELS",
    "Adopted",
    "Binding",
    "Sharded",
    "StateView",
    "adopted",
    "adoption_of",
    "any_failure",
    "assemble",
    "check_model",
    "context_for",
    "gathered",
    "patch_of",
    "sharded_in",
    "sharded_of",
]
