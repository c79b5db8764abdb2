"""Models as they would be with LoRA or with quantised weights, which takes neither peft nor bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._errors import ConfigError
from zeroshard._estimate.shapes import META
from zeroshard._plan.sites import find_sites

_BLOCK = 64  # 4-bit weights that share one fp32 scale. 8-bit ones have one for each row


def adapt(model: nn.Module, lora_rank: int | None, weight_bits: int | None) -> None:
    """Change the linear layers of the model's blocks, in place. All but the adapters is frozen."""
    inside = {module: None for site in find_sites(model) if site.block for module in site.module.modules()}
    replacements = {
        module: _adapted(module, lora_rank, weight_bits) for module in inside if _features(module) is not None
    }
    if not replacements:
        name = "lora_rank" if lora_rank else "weight_bits"
        raise ConfigError(f"{name}: the model has no linear layer in a ModuleList or Sequential.")
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in replacements and not isinstance(parent, nn.MultiheadAttention):  # which reads the weight
                setattr(parent, name, replacements[child])


def _features(module: nn.Module) -> tuple[int, int] | None:
    """The inputs and outputs of a linear layer, or of GPT-2's."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return (module.nx, module.nf) if type(module).__name__ == "Conv1D" else None  # type: ignore[return-value]


def _adapted(layer: Any, lora_rank: int | None, weight_bits: int | None) -> nn.Module:
    inputs, outputs = _features(layer) or (0, 0)
    base = layer if weight_bits is None else _Quantised(inputs, outputs, weight_bits, layer.bias)
    return base if lora_rank is None else _LowRank(base, inputs, outputs, lora_rank)


class _LowRank(nn.Module):
    """As peft's, whose adapters are in fp32."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        self.down = nn.Linear(inputs, rank, bias=False, device=META, dtype=torch.float32)
        self.up = nn.Linear(rank, outputs, bias=False, device=META, dtype=torch.float32)

    weight = property(lambda self: self.base_layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base_layer(x)
        return (result + self.up(self.down(x.to(self.down.weight.dtype))) * 2).to(result.dtype)  # type: ignore[no-any-return]


class _Quantised(nn.Module):
    def __init__(self, inputs: int, outputs: int, bits: int, bias: nn.Parameter | None) -> None:
        super().__init__()
        scales = -(-inputs * outputs // _BLOCK) if bits == 4 else outputs
        nbytes = -(-inputs * outputs * bits // 8) + 4 * scales
        self.weight = nn.Parameter(torch.empty(nbytes, dtype=torch.uint8, device=META), requires_grad=False)
        self.bias = None if bias is None else bias.requires_grad_(False)
        self.out_features = outputs

    def forward(self, x: Tensor) -> Tensor:
        return packed_forward(self, [], x)


def packed_forward(layer: Any, scales: list[Tensor], x: Tensor) -> Tensor:
    """As bitsandbytes' layers: the weight is unpacked for each product, and only the packed one is saved."""
    result: Tensor = _PackedProduct.apply(x, layer.out_features, layer.weight, *scales)  # type: ignore[no-untyped-call]
    return result if layer.bias is None else result.add_(layer.bias)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, outputs: int, *parts: Tensor) -> Tensor:
        context.parts, context.inputs = parts, x.shape[-1]
        return _product(x, parts, outputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _product(gradient, context.parts, context.inputs), None, *(None for _ in context.parts)


def _product(x: Tensor, parts: tuple[Tensor, ...], columns: int) -> Tensor:
    for part in parts:
        part.new_empty(0)  # so that it is seen to be read
    return x @ x.new_empty(x.shape[-1], columns)
