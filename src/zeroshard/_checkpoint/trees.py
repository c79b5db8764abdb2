"""Nested Python values as JSON plus tensors, so that reading them back runs no code of the checkpoint's.

A list, string, number, boolean or None stands for itself. Anything else is an object with one key, its kind.
"""

import base64
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zeroshard._checkpoint.tensor_file import DTYPES, Outgoing, Stored, TensorFile, name_of, understanding
from zeroshard._errors import CheckpointError

_KEY = "__tree__"
_DEEPEST = 64
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"Size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_PLAIN = {type(None), bool, int, str}


class Packer:
    """Collects the tensors and the tree of one file."""

    def __init__(self, refer: Callable[[str, Tensor], Outgoing] = Outgoing.of) -> None:
        self._refer = refer
        self._tensors: list[Outgoing] = []

    def finish(self, tree: dict[str, Any]) -> list[Outgoing]:
        """All that the file holds. The keys of `tree` name their values in errors."""
        packed = {key: self._pack(value, key, 0) for key, value in tree.items()}
        text = bytearray(json.dumps(packed, separators=(",", ":"), allow_nan=False).encode())
        return [*self._tensors, Outgoing.of(_KEY, torch.frombuffer(text, dtype=torch.uint8))]

    def _pack(self, value: Any, where: str, depth: int) -> Any:
        if type(value) in _PLAIN:
            return value
        if depth > _DEEPEST:
            raise CheckpointError(f"{where[:60]}... is nested more than {_DEEPEST} deep, or holds itself.")

        def each(items: Any) -> list[Any]:
            return [
                item if type(item) in _PLAIN else self._pack(item, f"{where}[{index}]", depth + 1)
                for index, item in enumerate(items)
            ]

        match value:
            case Tensor() if value.layout == torch.strided and not (value.is_quantized or value.is_meta):
                return {"tensor": self._tensor(value, where)}
            case np.ndarray() | np.generic() if value.dtype.kind in "biufcSUMm":
                data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
                kind = "ndarray" if isinstance(value, np.ndarray) else "numpy"
                return {kind: [value.dtype.str, value.shape, self._tensor(data, where)]}
            case Enum():
                return self._pack(value.value, where, depth + 1)
            case int() | str():
                return value
            case float():
                return value if np.isfinite(value) else {"float": repr(value)}
            case complex():
                return {"complex": each([value.real, value.imag])}
            case bytes() | bytearray():
                return {"bytes": base64.b64encode(value).decode()}
            case list():
                return each(value)
            case tuple() | set() | frozenset():
                return {next(kind for kind, cls in _COLLECTIONS.items() if isinstance(value, cls)): each(value)}
            case Mapping():
                kind = next((kind for kind, cls in _MAPPINGS.items() if isinstance(value, cls)), "dict")
                values = [self._pack(item, f"{where}[{key!r}]", depth + 1) for key, item in value.items()]
                return {kind: [each(value.keys()), values]}
            case deque():
                return {"deque": [each(value), value.maxlen]}
            case range():
                return {"range": [value.start, value.stop, value.step]}
            case torch.dtype():
                return {"dtype": name_of(value)}
            case torch.device():
                return {"device": str(value)}
            case PurePath():
                return {"path": str(value)}
        raise CheckpointError(
            f"{where} is a {type(value).__name__} that a checkpoint cannot hold, since loading one runs no code. "
            "Pass its state_dict(), or turn it into dense tensors, arrays, numbers, strings, lists and dicts."
        )

    def _tensor(self, tensor: Tensor, where: str) -> list[Any]:
        key = f"{len(self._tensors)}:{where[:200]}"
        self._tensors.append(self._refer(key, tensor))
        return [key, name_of(tensor.dtype), tensor.shape]


def unpack(file: TensorFile, key: str, tensor: Callable[[Stored], Any] = Stored.read) -> Any:
    """One entry of the file's tree. `tensor` says what becomes of each tensor in it."""

    def find(key: str, dtype: str, shape: list[int]) -> Stored:
        return file.find(key, DTYPES[dtype], shape)

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, body),) = node.items()
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(*build(body), strict=True)))
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](build(body))
        if kind in ("ndarray", "numpy"):
            array = np.frombuffer(find(*body[2]).read().numpy(), np.dtype(body[0])).reshape(body[1]).copy()
            return array if kind == "ndarray" else array[()]
        makers: dict[str, Callable[[Any], Any]] = {
            "tensor": lambda body: tensor(find(*body)),
            "float": float,
            "complex": lambda body: complex(*build(body)),
            "bytes": base64.b64decode,
            "deque": lambda body: deque(*build(body)),
            "range": lambda body: range(*body),
            "dtype": DTYPES.__getitem__,
            "device": torch.device,
            "path": Path,
        }
        return makers[kind](body)

    with understanding(file.path):
        return build(json.loads(file.find(_KEY, torch.uint8).read().numpy().tobytes())[key])
