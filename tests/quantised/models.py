"""LoRA adapters over a quantised base, and the unsharded reference's way to start from rank 0's."""

import os

import torch
from torch import nn

from tests import devices

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes looks there for a kernel
WIDTH = 128
KINDS = ["nf4", "nested-fp4", "int8", "torchao-int8", "torchao-nf4"]


def quantised(kind, linear, device):
    if kind.startswith("torchao"):
        from torchao import quantization

        linear = nn.Sequential(linear).requires_grad_(False)
        if kind == "torchao-int8":
            quantization.quantize_(linear, quantization.Int8WeightOnlyConfig())
            return linear[0]
        return NormalFloat(linear[0])
    import bitsandbytes as bnb

    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)
    else:  # the second also has a bias that is wider than what it computes in
        dtype = torch.float32 if kind == "nf4" else torch.bfloat16
        layer = bnb.nn.Linear4bit(WIDTH, WIDTH, True, dtype, kind != "nf4", kind[-3:])
        layer.support_avx512bf16_for_cpu = False
    layer.load_state_dict(linear.state_dict())
    return layer.requires_grad_(False).to(device)


class NormalFloat(nn.Module):
    def __init__(self, linear):
        from torchao.quantization import to_nf4

        super().__init__()
        self.weight = nn.Parameter(to_nf4(linear.weight), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


class Adapted(nn.Module):
    def __init__(self, kind, device):
        super().__init__()
        self.base = quantised(kind, nn.Linear(WIDTH, WIDTH), device)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.b(self.a(x)))


def build(kind, seed, depth=3, device="cpu"):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(*(Adapted(kind, device) for _ in range(depth))).to(device)


def plain_parts(state):
    """A state dict with each wrapper replaced by the tensors inside it."""
    found = {}
    for key, value in state.items():
        if hasattr(value, "__tensor_flatten__"):
            found |= plain_parts({f"{key}.{name}": getattr(value, name) for name in value.__tensor_flatten__()[0]})
        else:
            found[key] = value.detach().cpu()
    return found


def data(step, rank):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank)).to(devices.current())
