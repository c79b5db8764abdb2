"""A model with shapes and no memory, from what the user typed."""

import os
from importlib.util import find_spec

import torch
from torch import nn

from zeroshard import ConfigError
from zeroshard._cli.values import parameter_count

_MOST_PARAMETERS = 10**15


def skeleton(name: str) -> nn.Module:
    """For a size such as `7.5B`, or a Hugging Face name or folder."""
    parameters = None if os.path.exists(name) else parameter_count(name)
    if parameters is None:
        return _pretrained(name)
    if not 1000 <= parameters <= _MOST_PARAMETERS:
        raise ConfigError(f"A model's size should be from 1K to 1000T parameters, as in 350M or 7.5B; got {name}.")
    return _of_size(parameters)


def _of_size(parameters: int) -> nn.Module:
    """Equal blocks, as many as in a transformer that is 128 times as wide as deep. A block has 12 * width**2."""
    depth = max(round((parameters / (12 * 128**2)) ** (1 / 3)), 8)
    sizes = [(parameters + index) // depth for index in range(depth)]
    return nn.Sequential(*(nn.Linear(size, 1, bias=False, device="meta") for size in sizes))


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
