"""What parameters must have in common to share a flat buffer: dtypes, trainability and their optimizer's scope."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import optim

from zeroshard._config import Config
from zeroshard._errors import ConfigError

Scope = Literal["element", "tensor"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
_ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_SCOPES: dict[type, Scope] = {
    **{getattr(optim, name): "element" for name in _ELEMENTWISE},
    optim.Adafactor: "tensor",
    optim.Muon: "tensor",
}
_REFUSED: dict[type, str] = {
    optim.LBFGS: "LBFGS couples all parameters in each step, so it cannot step on shards. Use another optimizer.",
    optim.SparseAdam: "SparseAdam needs sparse gradients, and sharded gradients are dense. Use Adam or AdamW.",
}


def scope_of(cls: type, declared: Scope | None = None) -> Scope:
    """The scope of an optimizer class. It is known by exact type only: a subclass may do anything."""
    for refused, reason in _REFUSED.items():
        if issubclass(cls, refused):
            raise ConfigError(reason)
    if declared not in (None, "element", "tensor"):
        raise ConfigError(f'optimizer_scope must be "element" or "tensor", not {declared!r}.')
    scope = _SCOPES.get(cls, declared)
    if scope is None:
        raise ConfigError(
            f'zeroshard does not know how {cls.__name__} steps. Pass optimizer_scope="element" to shard() if it '
            'updates each element on its own, as AdamW does, or optimizer_scope="tensor" if it looks at whole '
            "tensors, as LARS does. One that couples tensors, as Prodigy does, cannot be sharded."
        )
    return scope


@dataclass(frozen=True)
class Kind:
    """The properties that all parameters of a unit share."""

    compute: torch.dtype  # of the parameters, as modules see them and as they are gathered
    exact: torch.dtype  # of what the optimizer updates and checkpoints hold; master weights exist if it differs
    reduce: torch.dtype  # in which gradients travel and are summed
    trainable: bool  # when the model was sharded
    scope: Scope

    @classmethod
    def of(cls, parameter: torch.Tensor, config: Config, scope: Scope, keep_dtype: bool) -> "Kind":
        compute = exact = parameter.dtype
        if config.precision is not None and parameter.is_floating_point():
            exact = torch.promote_types(exact, torch.float32)
            compute = exact if keep_dtype else DTYPES[config.precision]
        reduce = torch.promote_types(exact, torch.float32)
        if config.reduce_dtype is not None and parameter.is_floating_point():
            reduce = DTYPES[config.reduce_dtype]
        return cls(compute, exact, reduce, parameter.requires_grad, scope)

    @property
    def has_master(self) -> bool:
        """Whether master weights exist from the start. A frozen unit gets them when it is first stepped."""
        return self.trainable and self.exact != self.compute

    @property
    def gradient(self) -> torch.dtype:
        """The dtype in which gradients rest. Never fp16 under a master: unscaling would flush small ones to zero."""
        return torch.bfloat16 if self.compute == self.reduce == torch.bfloat16 else self.exact
