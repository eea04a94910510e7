"""Formatting numbers and lists for messages, and reading the small text files that users name."""

from collections.abc import Sequence
from pathlib import Path

from paceline.errors import InputError

_MAX_FILE_CHARACTERS = 1 << 20


def format_count(number: int, noun: str) -> str:
    """Such as "1 worker" or "2 workers"."""
    return f"{number} {noun}{'s' * (number != 1)}"


def format_list(items: Sequence[object], most: int = 6) -> str:
    """Such as "a, b, c", or "a, b and 7 more" for a long list."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_rate(bits_per_second: float) -> str:
    return f"{bits_per_second / 1e9:.1f} Gb/s" if bits_per_second >= 1e9 else f"{bits_per_second / 1e6:.0f} Mb/s"


def format_speed(samples_per_second: float) -> str:
    digits = ",.0f" if samples_per_second >= 10 else ".2g"
    return f"{samples_per_second:{digits}} samples/s"


def read_small_text(path: Path, flag: str) -> str:
    """The text of the file that the user gave to `flag`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path after {flag}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text) > _MAX_FILE_CHARACTERS:
        raise InputError(f"{path} is over 1 MiB, too large for {flag}. Check the path.")
    return text
