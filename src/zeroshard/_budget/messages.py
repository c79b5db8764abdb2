"""What the user is told about memory: the choice, a budget that cannot be met, and running out."""

from collections.abc import Mapping
from typing import Any

import torch

from zeroshard._config import Config
from zeroshard._config.settings import optimizer_share, parameter_share
from zeroshard._engine.runtime import Engine
from zeroshard._stats import held

NOTE_START = "zeroshard: the device holds"


def size(nbytes: float) -> str:
    unit, name = next(
        pair for pair in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")) if nbytes >= pair[0] or pair[0] == 2**10
    )
    return f"{nbytes / unit:,.1f} {name}"


def keywords(config: Config) -> dict[str, Any]:
    """Those of `shard` that give the same without a budget."""
    return config.model_dump(mode="json", exclude_unset=True, exclude={"memory_budget"})


def chose(budget: int, config: Config) -> str:
    listed = ", ".join(f"{name}={value!r}" for name, value in keywords(config).items())
    return f"For a memory_budget of {size(budget)}, zeroshard chose: {listed}"


def unmet(budget: int, least: int, parts: Mapping[str, float], config: Config, *, cpu: bool, measured: bool) -> str:
    """`config` has the most frugal settings that the budget may choose."""
    bound = "" if measured else " Activations come on top of that, and the first step will tell how much."
    return (
        f"memory_budget: {size(budget)} is too little. The least that would do is {least} bytes ({size(least)}).{bound}"
        f"\n{_table(parts)}\nRaise the budget, or {_remedy(config, cpu=cpu)}."
    )


def parts_of_state(engine: Engine) -> dict[str, float]:
    names = {"param": "parameters", "grad": "gradients", "optimizer": "optimizer state and master weights"}
    parts = dict.fromkeys(names.values(), 0.0)
    for item in (item for unit in engine.units for item in held(unit, engine.optimizers) if not item.offloaded):
        parts[names[item.what]] += item.nbytes
    return parts


def out_of_memory(engine: Engine, config: Config, *, relaxed: bool) -> str:
    """`relaxed` says that a budget has chosen more than the most frugal settings."""
    parts = parts_of_state(engine) | {"gathered weights": engine.unsharder.held_bytes()}
    if not engine.device.is_host:
        allocated = torch.accelerator.memory_allocated(engine.device.where)
        parts["activations, and all else"] = max(allocated - sum(parts.values()), 0)
    remedy = _remedy(config, cpu=engine.device.is_host)
    if config.memory_budget is None:
        advice = f'Pass memory_budget="auto" to shard(), which chooses settings that fit. Or {remedy}.'
    elif relaxed:
        advice = "Lower memory_budget: the device has less, or this step needs more than those that were measured."
    else:
        advice = f"memory_budget has nothing more to spare, so {remedy}."
    return f"{NOTE_START} {size(sum(parts.values()))}:\n{_table(parts)}\n{advice}"


def _table(parts: Mapping[str, float]) -> str:
    return "\n".join(f"{size(nbytes):>14}  {name}" for name, nbytes in parts.items())


def _remedy(config: Config, *, cpu: bool) -> str:
    """The cheapest that these settings have not used yet."""
    memory, offloaded = config.memory, min(parameter_share(config), optimizer_share(config))
    remedies = {
        "set activation_checkpointing=True": not (config.activation_checkpointing or config.recomputed_blocks),
        "set stage=3": config.stage < 3,
        "leave reshard_after_forward and kept_units unset": config.kept_units or not config.reshard_after_forward,
        'set memory={"activation_offloading": True}': not cpu and memory.activation_offloading is not True,
        'set memory={"cpu_offloading": True}': not cpu and offloaded < 1,
        'set memory={"offload_dir": folder}': cpu and memory.offload_dir is None,
        'set precision="bf16", or accumulate smaller batches': config.precision is None,
    }
    last = "accumulate smaller batches, or split the largest modules with units="
    return next((remedy for remedy, unused in remedies.items() if unused), last)
