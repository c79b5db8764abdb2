"""The training loop that a config file asks for, as a program that runs from top to bottom.

Its text holds only checked numbers, names of ours, and `repr`s of checked settings. The parts that a key may give:

optimizer, compile, scheduler, scaler, clipping  statements
autocast                                         the head of a `with` block
batch, global_batch, accumulation                numbers, or variables for "auto"
drop_last                                        anything, as a switch
"""

import ast
import builtins
from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent
from typing import Any

from zeroshard._config.translation import Finding

_IMPORTS = {
    "functools": "import functools",
    "math": "import math",
    "torch": "import torch",
    "DataLoader": "from torch.utils.data import DataLoader, DistributedSampler",
    "DistributedSampler": "",
    "zeroshard": "import zeroshard",
}


def write_program(settings: Mapping[str, Any], findings: Sequence[Finding]) -> str:
    """`settings` are the fields of the file's `Config`. A comment lists the names that the user must define first."""
    parts = {name: text for found in findings for name, text in found.parts.items()}
    body = "\n".join(_statements(settings, parts))
    undefined = _undefined(body)
    yours = ", ".join(name for name in undefined if name not in _IMPORTS)
    head = [line for name, line in _IMPORTS.items() if name in undefined and line]
    head += ["", f"# Define these first: {yours}"]
    head += [f"# For {found.key}: {line}" for found in findings if not found.parts for line in found.line.splitlines()]
    return "\n".join([*head, body])


def _statements(settings: Mapping[str, Any], parts: Mapping[str, str]) -> Iterator[str]:
    scaled = "scaler" in parts
    yield f"config = zeroshard.Config({', '.join(f'{name}={value!r}' for name, value in settings.items())})"
    yield from _given(parts, "optimizer")
    yield "zeroshard.shard(model, optimizer, config)"
    yield from _given(parts, "compile", "scheduler", "scaler")

    batch, accumulation = parts.get("batch"), parts.get("accumulation")
    if (total := parts.get("global_batch")) and not (batch and accumulation):
        share = f"{total} // torch.distributed.get_world_size()"
        if batch:
            yield f"accumulation_steps = {share} // {batch}"
            accumulation = "accumulation_steps"
        else:
            batch = f"{share} // {accumulation}" if accumulation else share
    if batch or "drop_last" in parts:
        rest = ", drop_last=True" * ("drop_last" in parts)
        yield f"loader = DataLoader(data, {batch or 'batch_size'}, sampler=DistributedSampler(data){rest})"

    accumulates = accumulation not in (None, "1")
    forward = "loss = model(batch)  # your own forward pass, with the batch on the model's device"
    loss = f"(loss / {accumulation})" if accumulates else "loss"
    step = "\n".join(_step(parts, scaled))
    loop = [
        f"{parts['autocast']}\n    {forward}" if "autocast" in parts else forward,
        f"scaler.scale({loss.strip('()')}).backward()" if scaled else f"{loss}.backward()",
        f"if number % {accumulation} == 0:\n{indent(step, '    ')}" if accumulates else step,
    ]
    yield "for number, batch in enumerate(loader, 1):" if accumulates else "for batch in loader:"
    yield indent("\n".join(loop), "    ")


def _step(parts: Mapping[str, str], scaled: bool) -> Iterator[str]:
    if scaled and "clipping" in parts:
        yield "scaler.unscale_(optimizer)"
    yield from _given(parts, "clipping")
    if scaled and "scheduler" in parts:
        yield "scale = scaler.get_scale()"
    yield "scaler.step(optimizer)\nscaler.update()" if scaled else "optimizer.step()"
    if "scheduler" in parts:
        yield "if scaler.get_scale() >= scale:  # no overflow\n    " * scaled + "scheduler.step()"
    yield "optimizer.zero_grad()"


def _given(parts: Mapping[str, str], *names: str) -> list[str]:
    return [parts[name] for name in names if name in parts]


def _undefined(code: str) -> list[str]:
    """The names that `code` uses and never binds."""
    used: set[str] = set()
    bound = set(dir(builtins))
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.FunctionDef):
            bound.update([node.name, *(argument.arg for argument in node.args.args)])
    return sorted(used - bound)
