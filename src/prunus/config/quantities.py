"""Parsers for the arguments that may be text: sizes, durations and N:M patterns."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

# pydantic's ByteSize is not used, because it accepts "10MB junk".
_BYTE_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmg", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECOND_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _parse_quantity(value: Any, units: dict[str, int], example: str) -> Any:
    """Return the text `value` as a multiple of the base unit, and any other value unchanged."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]*)\s*", value.lower())
    if not match or match[2] not in units:
        raise ValueError(f"Expected a positive amount such as {example}")
    return float(match[1]) * units[match[2]]


def _parse_bytes(value: Any) -> Any:
    amount = _parse_quantity(value, _BYTE_UNITS, '"10MB"')
    return int(amount) if isinstance(amount, float) and abs(amount) < 2**63 else amount


def _parse_seconds(value: Any) -> Any:
    return _parse_quantity(value, _SECOND_UNITS, '"90s", "10m" or "1h"')


def _parse_pattern(value: Any) -> tuple[int, int]:
    text = ":".join(map(str, value)) if isinstance(value, tuple) else str(value)
    match = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", text)
    if not match or not 0 < int(match[1]) < int(match[2]):
        raise ValueError('Expected "N:M", which keeps N of every M weights')
    return int(match[1]), int(match[2])


ByteCount = Annotated[int, Field(ge=1), BeforeValidator(_parse_bytes)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_parse_seconds)]
SparsityPattern = Annotated[tuple[int, int], BeforeValidator(_parse_pattern)]
