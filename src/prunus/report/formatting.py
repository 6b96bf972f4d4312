"""Text formatting of numbers, tables and untrusted strings."""

import re
from collections.abc import Sequence

# A directory name may contain spaces, but not the punctuation that delimits a path in a sentence.
_PATH_WORD = r"""[^\s/\\'"`,;:<>]+"""
_DIRECTORY_PREFIX = re.compile(
    rf"""(?<![\w./\\~*)\]}}<-])
    (?:file:/+(?:[A-Za-z]:/)?|[A-Za-z]:(?:\\+|/)|\\{{2,}}|/)
    (?:{_PATH_WORD}(?:\ {_PATH_WORD})*(?<![(\[=])[/\\]+)*
    (?={_PATH_WORD})""",
    re.VERBOSE,
)


def shorten_absolute_paths(text: str) -> str:
    """Return `text` with each absolute POSIX or Windows path reduced to its last component."""
    return _DIRECTORY_PREFIX.sub("", text)


def format_count(value: float, unit: str = "") -> str:
    """Return `value` to three significant digits with an SI prefix and `unit`: 25.6 M, 102 MB."""
    for prefix in ("", "k", "M", "G", "T"):
        if abs(value) < 999.5 or prefix == "T":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip()


def format_milliseconds(value: float) -> str:
    """Return `value` to at least three significant digits, followed by "ms"."""
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def format_score(value: float, sign: str = "") -> str:
    """Return `value` to two decimals, or three significant digits below 0.1. `sign` may be "+"."""
    return f"{value:{sign}.3g}" if 0 < abs(value) < 0.1 else f"{value:{sign}.2f}"


def format_percentage(numerator: float, denominator: float = 1) -> str:
    """Return `numerator / denominator` as a percentage, or "-" if `denominator` is 0."""
    return f"{numerator / denominator:.1%}" if denominator else "-"


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that it cannot control a terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text
    )


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Return `rows` as lines of padded columns. `alignments` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in rows]
