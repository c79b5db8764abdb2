"""Reading the numbers of the command line."""

import re
from argparse import ArgumentTypeError

_NUMBER = r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})"


def count(text: str) -> int:
    if not re.fullmatch(r"\d{1,7}", text) or not 1 <= int(text) <= 2**16:
        raise ArgumentTypeError(f"should be a whole number from 1 to 65536, not {text[:40]!r}")
    return int(text)


def memory(text: str) -> int:
    """Bytes. GB is read as GiB, since a device that is sold as 24 GB has 24 GiB."""
    match = re.fullmatch(rf"{_NUMBER} ?([kmgt])(?:i?b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ArgumentTypeError(f"should be a size with its unit, such as 24GB or 512MiB, not {text[:40]!r}")
    return int(float(match[1]) * 1024 ** (1 + "kmgt".index(match[2])))


def parameter_count(text: str) -> int | None:
    """Of `7.5B`, `350M`, `7e9` or `1,000,000`; None if the text is no number."""
    match = re.fullmatch(
        rf"{_NUMBER}(e\+?\d\d?)? ?([kmbt]?)", re.sub(r"(?<=\d)[,_](?=\d{3})", "", text.strip().lower())
    )
    return match and round(float(match[1] + (match[2] or "")) * 1000 ** ["", "k", "m", "b", "t"].index(match[3]))
