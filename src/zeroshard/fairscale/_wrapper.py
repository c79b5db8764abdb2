"""What FairScale's two model wrappers have in common."""

from typing import Any

from torch import nn

from zeroshard import ConfigError


class Wrapper(nn.Module):
    """Holds a model as `module`, and answers for its attributes."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"{type(self).__name__} wraps a torch.nn.Module, not {type(module).__name__}.")
        super().__init__()
        self.module = module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # An underscored name, such as `__deepcopy__`, would be taken for the wrapper's own.
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


def refusal(argument: str, value: object, reason: str) -> ConfigError:
    return ConfigError(f"zeroshard cannot honour FairScale's {argument}={value!r}: {reason}")
