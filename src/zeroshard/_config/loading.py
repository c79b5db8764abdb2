"""From whatever a user hands over (a Config, a dict or a path) to one checked Config."""

import os
from collections.abc import Mapping
from typing import Any

from zeroshard._config.settings import Config, merged


def resolve(config: Config | Mapping[str, Any] | str | os.PathLike[str] | None, settings: Mapping[str, Any]) -> Config:
    """`config` with `settings` laid over its fields. A section given as a dict merges into that section."""
    fields = config.model_dump(exclude_unset=True) if isinstance(config, Config) else config or {}
    return Config.model_validate(merged(fields, settings))
