"""From a JSON, YAML or TOML file to plain data, within limits of size and depth."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from zeroshard._config.messages import plain, show
from zeroshard._errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_VALUES = 10_000

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which no config needs"
_TOO_MANY = f"holds more than {MAX_VALUES} values, which no config needs"


def read_document(path: Path) -> dict[str, Any]:
    """The file's keys and values. Every fault is a `ConfigError` that starts with the path."""
    try:
        document = _parse(path)
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fault = f"line {line} is not UTF-8 or UTF-16 text. Save the file as UTF-8"
    except json.JSONDecodeError as error:
        fault = f"is not valid JSON: {error}"
    except tomllib.TOMLDecodeError as error:
        fault = f"is not valid TOML: {error}"
    except yaml.YAMLError as error:
        fault = f"is not valid YAML: {' '.join(str(error).split())}"
    except RecursionError:
        fault = _TOO_DEEP
    except ValueError as error:
        fault = str(error)
    else:
        return document
    raise ConfigError(plain(f"{path}: {fault}."))


def _parse(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("is larger than 1 MB, the limit for a config file")
    parser = _PARSERS.get(path.suffix.lower())
    if parser is None:
        raise ValueError(f"has an unknown format. Its name should end in one of {', '.join(_PARSERS)}")
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    if not text.strip():
        raise ValueError("is empty")
    document = parser(text)
    _check_extent(document)
    if not isinstance(document, dict):
        raise ValueError(f"should hold keys and their values; got {show(document)}")
    return document


def _check_extent(document: object) -> None:
    level, count = [document], 0
    for _ in range(MAX_DEPTH + 1):
        count += len(level)
        if count > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise ValueError(_TOO_DEEP)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"has the key {show(key)} twice in one section. Keep one")
        result[key] = value
    return result


_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[}\]])", re.DOTALL)


def _parse_json(text: str) -> object:
    # DeepSpeed reads comments and trailing commas, so its users' files have them. Blanks keep line numbers true.
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    return json.loads(text, object_pairs_hook=_unique)


def _parse_toml(text: str) -> object:
    # The time that tomllib takes grows with the square of a dotted key's depth, so it must not see a long one.
    if any(line.count(".") > 16 * MAX_DEPTH for line in text.split("\n")):
        raise ValueError(_TOO_DEEP)
    return tomllib.loads(text)


class _YamlLoader(yaml.SafeLoader):
    """Stops at the limits while it reads, counting an alias as all that it stands for, and refuses repeated keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self._depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        is_alias, before = self.check_event(yaml.AliasEvent), self._count
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            # A node of no size yet is still being read: it contains itself.
            self._count += self._sizes.get(node, MAX_VALUES)
        else:
            self._count += 1
            self._sizes[node] = self._count - before
        if self._count > MAX_VALUES:
            raise ValueError(f"{_TOO_MANY}, with its aliases written out")
        if isinstance(node, yaml.MappingNode):
            _unique((key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode))
        return node


# PyYAML follows YAML 1.1, in which 5e8 is a string.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(?:\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse_yaml(text: str) -> object:
    try:
        document = yaml.load(text, _YamlLoader)
    except (LookupError, AttributeError):  # What PyYAML raises for a value such as `!!bool maybe`.
        raise ValueError("is not valid YAML: a value does not fit its !! tag") from None
    return {} if document is None else document


_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".toml": _parse_toml,
}
