"""The one mechanism behind every form of config file: a table of rules gives each key a verdict."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from zeroshard._config.messages import MAX_FAULTS, plain, show, unknown_key

T = TypeVar("T")

SCALER_LINE = "scaler = zeroshard.ShardedGradScaler(config.grad_scaler)"

Check = Callable[[str, Any], Any]
"""From a setting's dotted name and a value to the value as that field holds it. Raises `ValueError`."""


class Verdict(enum.StrEnum):
    """What becomes of one key."""

    MAPPED = "mapped"
    NOT_NEEDED = "not needed"
    LOOP = "left to the loop"
    REFUSED = "refused"


@dataclass(frozen=True)
class Outcome:
    """A rule's answer for one value."""

    verdict: Verdict
    detail: str
    line: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """One key of a file and what becomes of it. `key`, `detail` and `line` hold no escape codes."""

    key: str
    """Dotted, as in `zero_optimization.stage`."""
    value: Any
    """As in the file; None for a key whose absence has a meaning."""
    verdict: Verdict
    detail: str
    line: str = ""
    """The Python that the user's loop needs for this key, if any."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """The same, as the parts of a whole loop that `program.py` lists."""


@dataclass(frozen=True)
class Document:
    """A file's data, for a rule whose answer depends on other keys."""

    data: Mapping[str, Any]

    def get(self, key: str) -> Any:
        value: Any = self.data
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        return value


Rule = Callable[[Any, Document], Outcome]
"""Judges one value, which is never null. It refuses the value by raising `ValueError` with the reason."""


@dataclass(frozen=True)
class Form:
    """One way of writing a config."""

    name: str
    rules: Mapping[str, Rule]
    """By dotted key. A section may have a rule of its own, beside those of its keys."""
    if_absent: Mapping[str, Outcome] = field(default_factory=dict)

    def sections(self) -> set[str]:
        return {key[:at] for key in self.rules for at, char in enumerate(key) if char == "."}

    def keys(self) -> list[str]:
        return [*self.rules, *sorted(self.sections() - set(self.rules))]


def mapped(settings: Mapping[str, Any], note: str = "", line: str = "") -> Outcome:
    """The key becomes these settings of ours, by dotted name. `translate` checks each value as its field does."""
    return Outcome(Verdict.MAPPED, note, line, settings)


def not_needed(reason: str) -> Outcome:
    return Outcome(Verdict.NOT_NEEDED, reason)


def left_to_loop(detail: str, line: str = "", **parts: str) -> Outcome:
    return Outcome(Verdict.LOOP, detail, line, parts=parts)


def scaled_fp16() -> Outcome:
    return Outcome(
        Verdict.MAPPED, "The loop scales the loss.", SCALER_LINE, {"precision": "fp16"}, {"scaler": SCALER_LINE}
    )


def to(setting: str) -> Rule:
    """The rule of a key that is one of our settings under another name."""
    return lambda value, _: mapped({setting: value})


def if_on(settings: Mapping[str, Any]) -> Rule:
    """The rule of a switch that stands for these settings."""
    return lambda value, _: mapped(settings) if convert(bool, value) else not_needed("It is switched off.")


def each(section: str, names: str, outcome: Outcome) -> dict[str, Rule]:
    """Rules that give one outcome to several keys of a section, whatever their values."""
    return {f"{section}.{name}".lstrip("."): lambda *_: outcome for name in names.split()}


def refused_if_on(reason: str) -> Rule:
    """The rule of a switch, or a section with an `enabled` key, for a feature that zeroshard does not have."""

    def rule(value: Any, _: Document) -> Outcome:
        if convert(bool, value.get("enabled", bool(value)) if isinstance(value, Mapping) else value):
            raise ValueError(reason)
        return not_needed("It is switched off.")

    return rule


def convert(kind: type[T], value: object) -> T:
    """`value` as a `kind`, by the same lenient rules as our own settings: `5e8` and `"4"` are whole numbers."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{error.errors()[0]['msg'].removeprefix('Input ')}; got {show(value)}.") from None


def translate(form: Form, data: Mapping[str, Any], check: Check) -> tuple[dict[str, Any], list[Finding]]:
    """The fields of a `Config` that `data` stands for, and a finding for each of its keys."""
    document = Document(data)
    absent = [(key, None, outcome) for key, outcome in form.if_absent.items() if document.get(key) is None]
    fields: dict[str, Any] = {}
    sources: dict[str, tuple[str, Any]] = {}
    findings, refusals = [], 0
    for key, value, outcome in chain(_judge(form, document, data, ""), absent):
        outcome = _checked(outcome, key, check)
        for name, setting in outcome.settings.items():
            rival, earlier = sources.setdefault(name, (key, setting))
            if earlier != setting:
                clash = f"means {name}={show(setting)}, but {rival} means {show(earlier)}. Make them agree."
                outcome = Outcome(Verdict.REFUSED, clash)
            section, _, leaf = name.rpartition(".")
            fields = merged(fields, {section: {leaf: earlier}} if section else {leaf: earlier})
        code = "\n".join(map(plain, outcome.line.split("\n")))
        findings.append(Finding(plain(key), value, outcome.verdict, plain(outcome.detail), code, outcome.parts))
        if (refusals := refusals + (outcome.verdict is Verdict.REFUSED)) == MAX_FAULTS:
            findings.append(Finding("...", None, Verdict.REFUSED, f"Reading stops after {MAX_FAULTS} refused keys."))
            break
    return fields, findings


def merged(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`fields` with `overrides` laid over them. A dict merges into its section; anything else replaces."""
    result = dict(fields)
    for name, value in overrides.items():
        below = result.get(name)
        below = below.model_dump(exclude_unset=True) if isinstance(below, BaseModel) else below
        result[name] = {**below, **value} if isinstance(below, Mapping) and isinstance(value, Mapping) else value
    return result


def _checked(outcome: Outcome, key: str, check: Check) -> Outcome:
    """The outcome with its settings as their fields hold them, and named in its detail; or a refusal."""
    if not outcome.settings:
        return outcome
    try:
        settings = {name: check(name, value) for name, value in outcome.settings.items()}
    except ValueError as error:
        return Outcome(Verdict.REFUSED, str(error).removeprefix(f"{key}: "))
    listed = ", ".join(f"{name}={show(value)}" for name, value in settings.items())
    return replace(outcome, settings=settings, detail=f"{listed}. {outcome.detail}" if outcome.detail else listed)


def _judge(form: Form, document: Document, data: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any, Outcome]]:
    known, sections = form.keys(), form.sections()
    for name, value in data.items():
        key = f"{prefix}{name}"[:200]
        if key not in known or "." in str(name):
            yield key, value, Outcome(Verdict.REFUSED, unknown_key(key, known))
        elif value is None:
            if key not in form.if_absent:
                yield key, value, not_needed("It is null, so unset.")
        elif key in sections and not isinstance(value, Mapping):
            yield key, value, Outcome(Verdict.REFUSED, f"should be a section of keys; got {show(value)}.")
        else:
            if key in form.rules:
                yield key, value, _apply(form.rules[key], value, document)
            if key in sections:
                yield from _judge(form, document, value, f"{key}.")


def _apply(rule: Rule, value: Any, document: Document) -> Outcome:
    try:
        return rule(value, document)
    except ValueError as error:
        return Outcome(Verdict.REFUSED, str(error))
