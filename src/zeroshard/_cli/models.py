"""A model with shapes and no memory, from what the user typed."""

import math
import os
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zeroshard import ConfigError
from zeroshard._cli.values import parameter_count

_MOST_PARAMETERS = 10**15
_VOCABULARY = 32_000


def skeleton(name: str) -> nn.Module:
    """For a size such as `7.5B`, or a Hugging Face name or folder."""
    parameters = None if os.path.exists(name) else parameter_count(name)
    if parameters is None:
        return _pretrained(name)
    if not 1000 <= parameters <= _MOST_PARAMETERS:
        raise ConfigError(f"A model's size should be from 1K to 1000T parameters, as in 350M or 7.5B; got {name}.")
    with torch.device("meta"):
        return _Transformer(parameters)


class _Block(nn.Module):
    """Llama's, without its rotation of positions."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.project = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # (batch, time, width). How many heads there are hardly matters
        normed = self.attention_norm(x).unsqueeze(1)
        attended = F.scaled_dot_product_attention(self.query(normed), self.key(normed), self.value(normed))
        x = x + self.project(attended.squeeze(1))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))  # type: ignore[no-any-return]


class _Transformer(nn.Module):
    """About 128 times as wide as deep. A block has 12 * width**2 parameters."""

    def __init__(self, parameters: int) -> None:
        super().__init__()
        depth = max(round((parameters / (12 * 128**2)) ** (1 / 3)), 8)
        width = math.isqrt(parameters // (12 * depth + 16))
        vocabulary = min(8 * width, _VOCABULARY)
        rest = parameters - 2 * vocabulary * width - depth * (4 * width + 2) * width
        hidden, rest = divmod(rest, 3 * width * depth)
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(_Block(width, hidden) for _ in range(depth)))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.rest = nn.Parameter(torch.empty(rest))  # so that the count is exact

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.rest.sum()))  # type: ignore[no-any-return]


def _pretrained(name: str) -> nn.Module:
    """Only config.json is read, and no code of the model's repository is run."""
    if find_spec("transformers") is None:
        raise ConfigError(
            f"{name} is not a size such as 7.5B. To read a Hugging Face model: pip install 'zeroshard[hf]'"
        )
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        with torch.device("meta"):
            model: nn.Module = getattr(architecture, "from_config", architecture)(config)
    except Exception as error:  # transformers and its hub client share no base class of errors
        reason = str(error).strip().partition("\n")[0][:500] or type(error).__name__
        raise ConfigError(
            f"{name[:200]} is neither a size such as 7.5B nor a Hugging Face model that can be read: {reason}"
        ) from error
    return model.float()
