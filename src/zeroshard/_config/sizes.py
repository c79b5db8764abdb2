"""Sizes of memory as people write them."""

import re

NUMBER = r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})"


def byte_count(text: str) -> int | None:
    """None if it is no size with a unit. GB is read as GiB, since a device that is sold as 24 GB has 24 GiB."""
    match = re.fullmatch(rf"{NUMBER} ?([kmgt])(?:i?b)?", text.strip().lower())
    return match and int(float(match[1]) * 1024 ** (1 + "kmgt".index(match[2])))
