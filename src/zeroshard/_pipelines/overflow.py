"""Loss scaling over a pipeline. An overflow on one of its ranks must make all skip the step and lower their scale.

It does not reach the later stage modules by itself, and they would go on with a scale that the others do not undo.
"""

import functools
import math
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zeroshard._engine import BINDINGS, Sharded
from zeroshard._torch_private import watch_overflow_checks

# The models that have had a pipeline's backward pass, and once a scaler has asked, whether any rank overflowed in it.
_VERDICTS: weakref.WeakKeyDictionary[Sharded, Tensor | None] = weakref.WeakKeyDictionary()


@functools.cache
def watch_scalers() -> None:
    watch_overflow_checks(_is_pipelined, _share)


def note_backward(sharded: Sharded) -> None:
    if sharded.pipeline is not None:
        _VERDICTS[sharded] = None


def _is_pipelined(optimizer: Optimizer) -> bool:
    return _model_of(optimizer) is not None


def _model_of(optimizer: Optimizer) -> Sharded | None:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    store = next((BINDINGS[id(p)].store for p in parameters if id(p) in BINDINGS), None) if _VERDICTS else None
    return next((sharded for sharded in _VERDICTS if sharded.engine.store is store), None)


def _share(optimizer: Optimizer, flags: dict[torch.device, Tensor]) -> None:
    """`flags` say whether this optimizer's gradients overflowed. A rank may have any number of optimizers."""
    own = _model_of(optimizer)
    assert own is not None
    device = own.engine.device.where
    if (verdict := _VERDICTS[own]) is None:
        models = [sharded for sharded, known in _VERDICTS.items() if sharded.pipeline is own.pipeline and known is None]
        checked = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        found = [flag.to(device) for flag in flags.values()]
        for sharded in models:
            others = [b.parameter.grad for b in sharded.bindings if id(b.parameter) not in checked]
            found += _overflows([gradient for gradient in others if gradient is not None and gradient.numel()])
        verdict = sum(found, torch.zeros((), device=device)).clamp(max=1)
        dist.all_reduce(verdict, dist.ReduceOp.MAX, own.pipeline)
        _VERDICTS.update(dict.fromkeys(models, verdict))
    flags[device] = torch.maximum(flags.get(device, verdict), verdict)


def _overflows(gradients: list[Tensor]) -> list[Tensor]:
    if not gradients:
        return []
    largest = torch.nn.utils.get_total_norm(gradients, math.inf)
    return [(largest.full_tensor() if isinstance(largest, DTensor) else largest).isfinite().logical_not().float()]
