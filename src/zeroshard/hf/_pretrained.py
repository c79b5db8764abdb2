"""Loading a pretrained model without holding it.

transformers' own loader runs, so keys, ties and new heads come out as they always do. A tensor that it takes unchanged
is a view of the mapped weights file. One that it converts goes to the file of `lazy_init`. Either way the parameters
have values, which PEFT and `resize_token_embeddings` read before `shard`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_child
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from transformers import PreTrainedModel

from zeroshard import ConfigError, lazy_init

_PLACEMENTS = ("device_map", "distributed_config", "tp_plan", "tp_size", "quantization_config", "gguf_file")
_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def from_pretrained(auto_class: Any, name_or_path: str | os.PathLike[str], /, **kwargs: Any) -> Any:
    """`auto_class.from_pretrained(name_or_path, **kwargs)`, with the weights left on disk until `shard` reads them."""
    if not hasattr(auto_class, "from_pretrained"):
        raise ConfigError(
            "from_pretrained() takes a model class first, such as transformers.AutoModelForCausalLM, "
            f"not a {type(auto_class).__name__}."
        )
    for name in _PLACEMENTS:
        if kwargs.get(name) is not None:
            raise ConfigError(f"{name}= cannot be used: shard() places the weights, and needs plain ones. Remove it.")
    models: dict[PreTrainedModel, None] = {}

    def notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, PreTrainedModel):
            models[parent] = None

    def let_go(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """`lazy_init` moves only memory that nothing else refers to, and the loader still refers to this."""
        converted = parameter.is_cpu and parameter.untyped_storage().resizable()
        if converted and not any(_needed_everywhere(model, module) for model in models):
            parameter.data = parameter.data.clone()

    with _one_tensor_at_a_time(), on_new_child(notice), on_new_parameter(let_go), lazy_init():
        return auto_class.from_pretrained(name_or_path, **kwargs)


def _needed_everywhere(model: PreTrainedModel, module: nn.Module) -> bool:
    """Each rank compares tied tensors to decide whether to tie them, and reads the embeddings to resize them."""
    tied = [name for pair in model.all_tied_weights_keys.items() for name in pair]
    holders = [model.get_submodule(name.rpartition(".")[0]) for name in tied]
    return isinstance(module, nn.Embedding) or module in holders or module is model.get_output_embeddings()


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Otherwise the loader's threads convert the whole model ahead of it."""
    before = os.environ.get(_IN_TURN)
    os.environ[_IN_TURN] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_IN_TURN]
        else:
            os.environ[_IN_TURN] = before
