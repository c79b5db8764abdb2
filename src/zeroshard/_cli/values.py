"""Reading the numbers of the command line."""

import re
from argparse import ArgumentTypeError

from zeroshard._config.sizes import NUMBER, byte_count


def count(text: str, most: int = 2**16) -> int:
    if not re.fullmatch(r"\d{1,8}", text) or not 1 <= int(text) <= most:
        raise ArgumentTypeError(f"should be a whole number from 1 to {most}, not {text[:40]!r}")
    return int(text)


def length(text: str) -> int:
    return count(text, 2**24)


def memory(text: str) -> int:
    if not (nbytes := byte_count(text)):
        raise ArgumentTypeError(f"should be a size with its unit, such as 24GB or 512MiB, not {text[:40]!r}")
    return nbytes


def parameter_count(text: str) -> int | None:
    """Of `7.5B`, `350M`, `7e9` or `1,000,000`; None if the text is no number."""
    match = re.fullmatch(rf"{NUMBER}(e\+?\d\d?)? ?([kmbt]?)", re.sub(r"(?<=\d)[,_](?=\d{3})", "", text.strip().lower()))
    return match and round(float(match[1] + (match[2] or "")) * 1000 ** ["", "k", "m", "b", "t"].index(match[3]))
