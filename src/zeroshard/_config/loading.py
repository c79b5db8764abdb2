"""From whatever a user hands over (a Config, a dict or a path, in any form) to one checked Config."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeroshard._config.deepspeed import DEEPSPEED
from zeroshard._config.documents import read_document
from zeroshard._config.fairscale import FAIRSCALE
from zeroshard._config.messages import log_once_per_job, plain, show
from zeroshard._config.settings import SECTIONS, Config, merged, setting_names
from zeroshard._config.translation import Finding, Form, Verdict, to, translate
from zeroshard._errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

_OURS = Form("zeroshard", {name: to(name) for name in setting_names() if name not in SECTIONS})
_FORMS = (_OURS, DEEPSPEED, FAIRSCALE)


@dataclass(frozen=True)
class Explanation:
    """What a config file means here."""

    form: str
    """`"zeroshard"`, `"DeepSpeed"` or `"FairScale"`."""
    config: Config | None
    """None if any key is refused."""
    findings: tuple[Finding, ...]
    """In the file's order."""


def resolve(config: Config | ConfigSource | None, settings: Mapping[str, Any]) -> Config:
    """`config` with `settings` laid over its fields. A section given as a dict merges into that section."""
    if config is None or isinstance(config, Config):
        return (config or Config()).model_copy(update=settings)
    data, origin = _read(config)
    form = _form_of(data)
    fields, findings = (data, []) if form is _OURS else translate(form, data)
    if refused := [f"{found.key}: {found.detail}" for found in findings if found.verdict is Verdict.REFUSED]:
        raise ConfigError("\n".join([f"{origin or 'The config'}, read in {form.name}'s form:", *refused]))
    result = _build(merged(fields, settings), f"{origin} and the settings beside it" if origin and settings else origin)
    if chores := [f"  {found.key}: {found.detail}\n    {found.line}" for found in findings if found.line]:
        log_once_per_job("\n".join([f"{origin or 'The config'} leaves this to your training loop:", *chores]))
    return result


def explain(source: ConfigSource) -> Explanation:
    """A verdict for each key. A file that cannot be parsed, or whose settings contradict, is a `ConfigError`."""
    data, origin = _read(source)
    form = _form_of(data)
    fields, findings = translate(form, data)
    refused = any(found.verdict is Verdict.REFUSED for found in findings)
    return Explanation(form.name, None if refused else _build(fields, origin), tuple(findings))


def _read(source: ConfigSource) -> tuple[Mapping[str, Any], str]:
    """The data, and the file's name if there is one."""
    if isinstance(source, Mapping):
        return source, ""
    if isinstance(source, str | os.PathLike):
        return read_document(Path(os.path.expanduser(source))), plain(os.fspath(source))
    raise ConfigError(f"config: should be a Config, a dict or the path of a file; got {show(source)}.")


def _build(fields: Mapping[str, Any], origin: str) -> Config:
    try:
        return Config.model_validate(fields)
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}" if origin else str(error)) from None


def _form_of(data: Mapping[str, Any]) -> Form:
    """The form that knows most of the keys; ours on a tie. Near misses count, so a misspelt key does not mislead."""
    top = [str(name) for name in data]
    inner = {f"{name}.{key}" for name, section in data.items() if isinstance(section, Mapping) for key in section}

    def score(form: Form) -> int:
        known = form.keys()
        outer = [key for key in known if "." not in key]
        near = sum(bool(difflib.get_close_matches(name[:200], outer, n=1, cutoff=0.85)) for name in top[:100])
        return near + len(inner.intersection(known))

    return max(_FORMS, key=score)
