"""What `ignore=` leaves alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn

from zeroshard._errors import ConfigError
from zeroshard._plan.sites import select

Ignore = Iterable[nn.Module | type[nn.Module] | Tensor]


@dataclass(frozen=True)
class Ignored:
    modules: set[nn.Module] = field(default_factory=set)  # with all that they hold
    parameters: dict[int, Tensor] = field(default_factory=dict)  # by their ids; a tied one counts everywhere

    @classmethod
    def of(cls, model: nn.Module, ignore: Ignore | None) -> "Ignored":
        single = isinstance(ignore, type | nn.Module | Tensor | str)
        items = [ignore] if single else list(ignore or ())
        own = set(map(id, model.parameters())) if items else set()
        for item in items:
            if not isinstance(item, type | nn.Module | Tensor):
                raise ConfigError(f"ignore= takes modules, module classes and parameters, not {item!r}.")
            if isinstance(item, Tensor) and id(item) not in own:
                raise ConfigError(
                    f"ignore= has a tensor of shape {list(item.shape)} that is no parameter of the model."
                )
        named = select(model, [item for item in items if isinstance(item, type | nn.Module)], "ignore")
        modules = {inner for module in named for inner in module.modules()}
        parameters: list[Tensor] = [parameter for module in named for parameter in module.parameters()]
        parameters += [item for item in items if isinstance(item, Tensor)]
        return cls(modules, {id(parameter): parameter for parameter in parameters})
