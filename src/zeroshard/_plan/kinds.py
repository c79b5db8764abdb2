"""What parameters must have in common to share a flat buffer: dtypes, trainability and their optimizer's scope."""

from dataclasses import dataclass
from typing import Literal

import torch

from zeroshard._config import Config

# "element": a rank steps any range of a parameter. "tensor": it steps some whole parameters. "model": it steps all.
Scope = Literal["element", "tensor", "model"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}


@dataclass(frozen=True)
class Kind:
    """The properties that all parameters of a unit share."""

    compute: torch.dtype  # of the parameters, as modules see them and as they are gathered
    exact: torch.dtype  # of what the optimizer updates and checkpoints hold; master weights exist if it differs
    reduce: torch.dtype  # in which gradients travel and are summed
    trainable: bool  # when the model was sharded
    scope: Scope
    route: int = 0  # which ranks share it: 0 for a whole shard group, and another for those that have the same experts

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
