"""The weights' part of a split backward pass.

PyTorch takes these gradients with `autograd.grad` and adds them to `.grad` by hand, so that nothing would average them.
Here they reach the parameters' accumulators, as those of any backward pass do.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from zeroshard._engine import BINDINGS, Sharded

# What the inputs' part leaves: "params" are accumulators, "intermediates" the nodes at which their paths branch off
# from those of the inputs, and "grads" what reached each of these nodes.
Group = dict[str, Any]


def prepare(models: list[Sharded]) -> None:
    """At stage 3 one node links all of a unit's parameters, and the weights' part would repeat the inputs' for them.

    Under recomputation that is the cheaper way, since each group of parameters runs its block's forward again.
    """
    for sharded in models:
        if not sharded.config.activation_checkpointing:
            for binding in sharded.bindings:
                binding.apart = True


def backward_for_weights(module: nn.Module, groups: list[Group], device: torch.device) -> None:
    """The groups run inside one outer pass, from the last unit to the first, so that each unit is reduced once."""
    bindings = (BINDINGS[id(p)] for p in module.parameters() if id(p) in BINDINGS)
    units = {binding.accumulator: binding.unit.index for binding in bindings}
    groups.sort(key=lambda group: max(units.get(accumulator, -1) for accumulator in group["params"]))

    def run_groups() -> None:
        done: set[Node] = set()
        # A group with several branches runs through the nodes of others, so none may let go of what it has saved.
        keeps = any(len(group["intermediates"]) > 1 for group in groups)
        while groups:
            _run(group := groups.pop(), group["params"] - done, keeps_graph=keeps)
            done |= group["params"]

    with torch.enable_grad():
        start = torch.zeros((), device=device, requires_grad=True)  # on the device, whose thread runs inner passes too
        _Inside.apply(start, run_groups).backward()  # type: ignore[no-untyped-call]


def _run(group: Group, accumulators: set[Node], *, keeps_graph: bool) -> None:
    nodes = group.pop("intermediates")
    reached = {node: found for node, found in zip(nodes, group.pop("grads", ()), strict=False) if found is not None}
    starts = {
        GradientEdge(node, index): gradient
        for node, gradients in reached.items()
        for index, gradient in enumerate(gradients)
        if gradient is not None
    }
    if not (starts and accumulators):
        return
    with ExitStack() as stack:
        for node, gradients in reached.items() if len(reached) > 1 else ():
            # What reached a branch already holds all that comes to it from the later ones.
            stack.enter_context(node.register_prehook(lambda _, gradients=gradients: gradients))
        targets = [GradientEdge(accumulator, 0) for accumulator in accumulators]
        torch.autograd.backward([*starts], [*starts.values()], retain_graph=keeps_graph, inputs=targets)


class _Inside(torch.autograd.Function):
    """Calls a function from within a backward pass, so that the passes which it runs count as parts of that one."""

    @staticmethod
    def forward(context: Any, start: Tensor, function: Callable[[], None]) -> Tensor:
        context.function = function
        return start.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        context.function()
        return None, None
