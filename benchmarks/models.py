"""The models that the benchmarks train. Each can build itself, compute its loss and name its blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT = 512
HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, width: int, depth: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


@dataclass(frozen=True)
class Synthetic:
    """A GPT with random weights and an untied head."""

    width: int
    depth: int
    vocabulary: int

    def build(self) -> nn.Module:
        return GPT(self.width, self.depth, self.vocabulary)

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens)

    def units(self, model: nn.Module) -> list[nn.Module]:
        return [model.embedding, *model.blocks, model.head]

    def __str__(self) -> str:
        return f"GPT of width {self.width}, {self.depth} blocks, vocabulary {self.vocabulary}"


@dataclass(frozen=True)
class DistilGPT2:
    """Hugging Face's pretrained model, whose head is tied to its embedding. Dropout is off so that losses compare."""

    lora: bool
    name = "distilbert/distilgpt2"
    vocabulary = 50257

    def build(self) -> nn.Module:
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(self.name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # Weights left in the file's mapping would escape the memory count.
        if self.lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True))
        return model.train()

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, use_cache=False).logits

    def units(self, model: nn.Module) -> list[nn.Module]:
        return list(model.transformer.h)

    def __str__(self) -> str:
        return self.name + (" with LoRA of rank 16" if self.lora else "")
